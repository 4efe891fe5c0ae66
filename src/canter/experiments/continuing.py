"""What may differ when a run goes on."""

from typing import Any

from canter.core.errors import StorageError, UsageError
from canter.experiments.config import Config
from canter.experiments.config_files import UNNAMED, ConfigFile, read_config, to_table, written
from canter.runs import RunFolder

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
RESUPPLIED = ("algorithm", "env", "env_kwargs", "wrappers", "eval_env", "data", "init")
FACTORIES = ("encoder", "actor", "critic")
"""With ``RESUPPLIED``, what may have had no import name and is then passed again."""


def check_same_experiment(config: Config, folder: RunFolder) -> Config:
    """``config`` with the intervals that the folder's run has, if nothing else differs."""
    file = read_config(folder.config)
    kept = {name: file.settings.get(name) for name in ("eval_every", "log_every", "n_envs")}
    if config.steps == file.settings.get("steps"):  # otherwise their defaults differ by right
        kept = {"n_envs": kept["n_envs"]}
    config = config.replace(**{**kept, "n_envs": config.n_envs or kept["n_envs"]})
    if changed := _first_change(_as_table(file), to_table(config)):
        raise UsageError(
            f"{folder.path} holds another experiment: its {changed}. Choose another folder, or "
            "overwrite this one."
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
