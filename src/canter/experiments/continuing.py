"""What may differ when a run goes on."""

from typing import Any

from canter.core.errors import UsageError
from canter.experiments.config import Config
from canter.experiments.config_files import UNNAMED, read_config, to_table, written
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
    ours = to_table(config)
    options = ours.pop("algorithm")
    stored = {name: written(name, value) for name, value in file.settings.items()}
    for now, before in ((ours, stored), (options, {"name": file.algorithm, **file.options})):
        for name, then in before.items():
            if name not in FREE and _differs(now.get(name), then):
                raise UsageError(
                    f"{folder.path} holds another experiment: its {name} is {then}, not "
                    f"{now.get(name)}. Choose another folder, or overwrite this one."
                )
    return config


def _differs(now: Any, then: Any) -> bool:
    return now != then and UNNAMED not in f"{now}{then}"
