"""What may differ when a run goes on."""

import dataclasses
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.config.config import Config, signals_in
from canter.config.paths import without_paths
from canter.config.reading import ConfigFile, read_config
from canter.config.registry import algorithm_name
from canter.config.stored_defaults import with_defaults_of
from canter.config.trainer_settings import default_intervals
from canter.config.writing import UNNAMED, to_table, unnamed_in, written
from canter.core.errors import StorageError, UsageError, notice, unknown
from canter.core.habits import advice
from canter.core.memories import KINDS, MEMORY
from canter.core.names import package_of
from canter.core.options import declared
from canter.core.schedules import Linear
from canter.core.shell import quoted
from canter.storage.migrations import CONFIG_VERSION, migrate_config
from canter.tracking import RunFolder

FREE = (
    *("steps", "workers", "eval_workers", "worker_timeout", "device", "threads", "compile"),
    *("progress", "loggers", "callbacks", "checkpoint_every", "keep_checkpoints", "stop_at"),
    *("label", "env_label", "accept_changes"),
)
UNCOMPARED = (*FREE, "version", "chosen_by_auto")
RESUPPLIED = (
    *("algorithm", "env", "env_kwargs", "wrappers", "eval_env", "data", "init"),
    *("policies", "eval_opponent", "teacher", "rewards"),
)
FACTORIES = ("encoder", "actor", "critic", "memory", "symmetry")
"""With ``RESUPPLIED``, what may have had no import name and is then passed again."""
GENTLE_START = {"random_steps": 0, "initial_entropy_coef": 0.05, "epsilon": 0.05}
"""In place of the defaults that would undo a policy to start from."""
FROM_INIT = (
    *("hidden", "activation", "network", "cnn", "bottleneck", *MEMORY),
    *("normalize_obs", "preprocessing", "action_bound", "share_encoder", *GENTLE_START),
)
"""What a run takes from ``init``, which may be gone by the time that it goes on."""


def check_changes(changes: Mapping[str, Any]) -> None:
    allowed = [*FACTORIES, *FREE, *RESUPPLIED]
    if changes.get("memory") in (None, *KINDS):  # only a factory is passed again
        allowed.remove("memory")
    for name in (name for name in changes if name not in allowed):
        is_known = name in declared(Config) or name in MEMORY
        is_habit = (advised := advice("argument", name, allowed)) and advised[0]
        if is_known or not (is_habit or difflib.get_close_matches(name, allowed, cutoff=0.8)):
            raise UsageError(
                f"{name} cannot change on resume. For that, start a new run with init."
            )
        raise unknown("argument of resume:", name, allowed)


def check_same_experiment(config: Config, folder: RunFolder) -> Config:
    """``config`` with the intervals and defaults of the folder's run, if nothing else differs."""
    file = read_config(folder.config)
    config = with_defaults_of(config, folder)
    defaults = {**default_intervals(config.steps or 1), "n_envs": None}
    defaults |= {"eval_episodes": None, "critic_warm_up": None, "imitation_steps": None}
    unchosen = [name for name, default in defaults.items() if getattr(config, name) == default]
    unchosen += ["action_repeat"] * (config.init is not None and config.action_repeat is None)
    config = config.replace(**{name: file.settings.get(name) for name in unchosen})
    if config.init is not None and not config.agent_id:
        config = config.replace(agent_id=file.settings.get("agent_id", False))
    if not (config.entities or (config.init is None and config.data is None)):
        config = config.replace(entities=file.settings.get("entities", ()))
    if config.init is not None and algorithm_name(config.algorithm) == file.algorithm:
        fields = declared(type(config.algorithm))
        taken = {k: file.options[k] for k in FROM_INIT if k in file.options and k in fields}
        for name in taken.keys() & {*MEMORY, *GENTLE_START}:  # where a user's own choice holds
            if getattr(config.algorithm, name) != fields[name].default:
                del taken[name]
        config = config.replace(algorithm=dataclasses.replace(config.algorithm, **taken))
    has_digests = folder.record.exists() and "inputs" in folder.read_record()
    tables = without_paths([_as_table(file), to_table(config)], keep_names=not has_digests)
    if changed := _first_change(*tables):
        raise UsageError(
            f"{folder.path} holds another experiment: its {changed}. Give the same, or "
            "choose another folder."
        )
    return config


def check_unedited(file: ConfigFile, folder: RunFolder) -> None:
    """A config that was cut short could still be valid, and would quietly take the defaults."""
    began = folder.read_record().get("config", {}) if folder.record.exists() else {}
    players = migrate_config(began, began.get("version", CONFIG_VERSION)).get("policies")
    tables = [began | {"policies": players} if players else began, _as_table(file)]
    if changed := _first_change(*without_paths(tables, keep_names=True)):
        raise StorageError(
            f"{file.path} was edited or cut short: the run's {changed}. Restore it from the copy "
            "in run.json. To change the experiment, start a new run with init."
        )


def used_once(config: Config) -> tuple[str, ...]:
    """What only the start of a run reads, since from then on it is in the checkpoints."""
    is_read_on = config.algorithm.needs.offline or "data" in signals_in(config)
    return ("init",) if is_read_on else ("init", "data")


def to_pass_again(config: Config) -> list[str]:
    return [name for name in unnamed_in(to_table(config)) if name not in used_once(config)]


def callback_objects(config: Config) -> dict[str, bool]:
    """Those that a config cannot hold, by class name, and whether each has state."""
    objects = [each for each in config.callbacks if not isinstance(each, str)]
    own = [each for each in objects if package_of(each) != "canter"]
    return {type(each).__name__: hasattr(each, "state_dict") for each in own}


def check_callbacks_left_out(folder: RunFolder) -> None:
    """For a resume that names none."""
    had = folder.read_record().get("callbacks", {}) if folder.record.exists() else {}
    if stateful := [name for name, has_state in had.items() if has_state]:
        raise UsageError(
            f"the run has the callback {', '.join(stateful)}, whose state would be lost. Pass it "
            "again, as callbacks=[...] or --callbacks MODULE:NAME. To go on without it, pass "
            "callbacks=[] or --callbacks ''."
        )
    if had:
        notice(f"the run had the callback {', '.join(had)}, and goes on without.")


def way_on(config: Config, record: dict[str, Any], path: Path | None) -> str:
    if path is None:
        return "canter.resume(run)"
    if again := [*to_pass_again(config), *["callbacks"] * bool(record["callbacks"])]:
        return f"canter.resume({str(path)!r}, {', '.join(f'{name}=...' for name in again)})"
    command = "torchrun ... -m canter" if record["ranks"] > 1 else "canter"
    return f"{command} resume {quoted(str(path))}"


def stretches(past: dict[str, Any], config: Config, step: int) -> list[int]:
    """The steps at which a new budget has stretched the run's schedules."""
    rates = vars(config.algorithm).values()
    spans = any(isinstance(rate, Linear) and rate.steps is None for rate in rates)
    changed = past.get("config", {}).get("steps", config.steps) != config.steps
    return [*past.get("stretched", []), *[step] * bool(spans and changed and step)]


def _as_table(file: ConfigFile) -> dict[str, Any]:
    settings = {name: written(name, value) for name, value in file.settings.items()}
    options = {name: x for name, x in file.options.items() if name not in file.implied}
    return {**settings, "algorithm": {"name": file.algorithm, **options}}


def _first_change(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    for name, then in before.items():
        value = now.get(name, "missing")
        if name == "algorithm":
            if changed := _first_change(then, value):
                return changed
        elif name in UNCOMPARED or (name == "policies" and same_players(then, value)):
            continue
        elif value != then and UNNAMED not in f"{then}{value}":
            return f"{name} is {then}, not {value}"
    return None


def same_players(then: Any, now: Any) -> bool:
    """Two ``policies``, as stored. An option that a later release has added is no change."""
    if not (isinstance(then, dict) and isinstance(now, dict) and then.keys() == now.keys()):
        return then == now
    return all(
        not _first_change(x, now[key]) if {type(x), type(now[key])} == {dict} else x == now[key]
        for key, x in then.items()
    )
