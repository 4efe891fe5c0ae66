"""What may differ when a run goes on."""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import Any

from canter.core.errors import StorageError, UsageError, unknown
from canter.core.options import declared
from canter.experiments.config import Config
from canter.experiments.config_reading import ConfigFile, read_config
from canter.experiments.config_writing import UNNAMED, to_table, written
from canter.experiments.registry import algorithm_name
from canter.runs import RunFolder
from canter.training.settings import default_intervals

FREE = (
    *("steps", "workers", "eval_workers", "worker_timeout", "device", "threads", "compile"),
    *(
        "progress",
        "loggers",
        "callbacks",
        "checkpoint_every",
        "keep_checkpoints",
        "stop_at",
        "label",
        "env_label",
    ),
)
RESUPPLIED = (
    *("algorithm", "env", "env_kwargs", "wrappers", "eval_env", "data", "init"),
    *("policies", "eval_opponent"),
)
FACTORIES = ("encoder", "actor", "critic")
"""With ``RESUPPLIED``, what may have had no import name and is then passed again."""
FROM_INIT = (
    *("hidden", "activation", "network", "memory", "memory_size"),
    *("normalize_obs", "action_bound"),
)
"""What a run takes from ``init``, which may be gone by the time that it goes on."""


def check_changes(names: Iterable[str]) -> None:
    allowed = FACTORIES + FREE + RESUPPLIED
    for name in (name for name in names if name not in allowed):
        if not difflib.get_close_matches(name, allowed, cutoff=0.8) or name in declared(Config):
            raise UsageError(
                f"{name} cannot change on resume. For that, start a new run with init."
            )
        raise unknown("argument of resume:", name, allowed)


def check_same_experiment(config: Config, folder: RunFolder) -> Config:
    """``config`` with the intervals that the folder's run has, if nothing else differs."""
    file = read_config(folder.config)
    defaults = {**default_intervals(config.steps or 1), "n_envs": None}
    unchosen = [name for name, default in defaults.items() if getattr(config, name) == default]
    config = config.replace(**{name: file.settings.get(name) for name in unchosen})
    if config.init is not None and algorithm_name(config.algorithm) == file.algorithm:
        taken = {name: file.options[name] for name in FROM_INIT if name in file.options}
        config = config.replace(algorithm=dataclasses.replace(config.algorithm, **taken))
    if changed := _first_change(_as_table(file), to_table(config)):
        raise UsageError(
            f"{folder.path} holds another experiment: its {changed}. Give the same, or "
            "choose another folder."
        )
    return config


def check_unedited(file: ConfigFile, folder: RunFolder) -> None:
    """A config that was cut short could still be valid, and would quietly take the defaults."""
    began = folder.read_record().get("config", {}) if folder.record.exists() else {}
    if changed := _first_change(began, _as_table(file)):
        raise StorageError(
            f"{file.path} was edited or cut short: the run's {changed}. Restore it from the copy "
            "in run.json. To change the experiment, start a new run with init."
        )


def _as_table(file: ConfigFile) -> dict[str, Any]:
    settings = {name: written(name, value) for name, value in file.settings.items()}
    return {**settings, "algorithm": {"name": file.algorithm, **file.options}}


def _first_change(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    for name, then in before.items():
        value = now.get(name, "missing")
        if name == "algorithm":
            if changed := _first_change(then, value):
                return changed
        elif name not in (*FREE, "version") and value != then and UNNAMED not in f"{then}{value}":
            return f"{name} is {then}, not {value}"
    return None
