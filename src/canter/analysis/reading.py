"""Finding run folders, and reading one that may be unfinished or still being written."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from canter.analysis.options import flatten
from canter.analysis.phrases import counted, printable
from canter.analysis.result_files import CLOCK, COMPLETE, ENDED, EPISODE_METRICS, ResultFiles
from canter.analysis.series import (
    Series,
    evaluation_curve,
    held_out_scores,
    logged_curve,
    training_curve,
)
from canter.core.errors import StorageError, UsageError, first_line
from canter.storage import as_cell, from_cell
from canter.storage.files import FilePath, read_text
from canter.storage.migrations import CONFIG_VERSION, migrate_config
from canter.tracking import RunFolder
from canter.tracking.log import info_column

EVALUATIONS, TRAINING, LOGGED = "evaluation", "training episodes", "logged value"

_NOT_OPTIONS = frozenset(
    (
        *("version", "env", "env_kwargs", "env_label", "seed", "label", "algorithm", "out"),
        *("workers", "eval_workers", "worker_timeout", "device", "compile", "threads"),
        *("loggers", "progress", "checkpoint_every", "keep_checkpoints", "log_every"),
        "eval_transitions",
    )
)


@dataclass(frozen=True, eq=False)
class StoredRun:
    """What a report needs of one run, for one metric."""

    path: Path
    label: str | None
    algorithm: str
    env: str
    """The env's label, or else its own name."""
    env_source: str
    """The env as the config has it: an id, an import name, or a mark that it had neither."""
    env_kwargs: dict[str, str]
    options: dict[str, str]
    """The run's and the algorithm's options that are part of the experiment, as text."""
    seed: int
    status: str
    budget: int
    step: int
    curve: Series
    source: str
    """Where the curve comes from."""
    held_out: dict[str, float]
    """The final score of the ``"last"`` and ``"best"`` policies, where there is one."""
    episodes: int
    """How many held-out episodes each of those is over."""
    best_step: int | None
    code: dict[str, str]
    """A digest of each part that the user wrote."""
    clock: Series
    met_target: bool
    """Whether ``stop_at`` ended it early, so that its score stands for its whole budget."""
    notices: list[str]
    problems: list[str]
    """What is wrong with the files that are left unused."""
    metric_names: set[str]
    """What it has logged, and what its evaluations have recorded."""

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def complete(self) -> bool:
        return self.status in COMPLETE or self.met_target

    @property
    def reach(self) -> int:
        """The largest budget at which it has a score."""
        # A finished run overshoots by up to a round, which is no difference in budget.
        if self.complete:
            return self.budget
        if self.ended and self.held_out:
            return self.step
        return min(int(self.curve.steps[-1]), self.budget) if len(self.curve.steps) else 0


def find_runs(paths: Sequence[FilePath]) -> list[Path]:
    """The run folders at or under the paths, each once however many links lead to it."""
    found: list[Path] = []
    seen: set[str] = set()
    for path in paths:
        root = Path(os.path.expanduser(path))
        if not root.is_dir():
            problem = "is a file" if root.exists() else "does not exist"
            raise UsageError(f"{root} {problem}. Name a run folder, or a folder that holds some.")
        # A folder that cannot be listed may be a run, so let the reader say what is wrong with it.
        walk = os.walk(root, onerror=lambda e: found.append(Path(e.filename)), followlinks=True)
        for folder, children, files in walk:
            if (real := os.path.realpath(folder)) in seen:
                children.clear()
                continue
            seen.add(real)
            children[:] = sorted(child for child in children if not child.startswith("."))
            if "config.toml" in files or "run.json" in files:
                found.append(Path(folder))
    return found


def read_run(path: Path, metric: str) -> StoredRun:
    """One run, or a ``StorageError`` that says why it cannot be read."""
    folder = RunFolder(path)
    config = _read_config(folder.config)
    record = _read_record(folder) if folder.record.exists() else {}
    files = ResultFiles(folder, record, metric)
    curve, source, held_out = _measurements(files, metric)
    algorithm, label = dict(config["algorithm"]), config.get("label", "none")
    name, env_kwargs = algorithm.pop("name"), config.get("env_kwargs")
    options = {key: value for key, value in config.items() if key not in _NOT_OPTIONS}
    if record.get("ranks", 1) != 1:  # each has the config's batch, so it is another experiment
        options["ranks"] = record["ranks"]
    if stretched := record.get("stretched"):  # its schedules took another course
        options["schedules stretched at step"] = stretched
    if isinstance(objects := record.get("callbacks"), dict):  # a config holds only import names
        options["callbacks"] = [*options.get("callbacks", ()), *objects]
    status, policies = record.get("status", "unknown"), files.scores.text("policy")
    if status == "finished" and _learned_nothing(files, config, record.get("ranks", 1)):
        status = "untrained"
    logged = {from_cell(name) for name in set(files.metrics.text("name"))}
    # A user's algorithm may have an option that is named like one of the run's.
    options |= {f"algorithm.{k}" if k in config else k: v for k, v in algorithm.items()}
    return StoredRun(
        path=path,
        label=None if label in ("none", "") else printable(label),
        algorithm=printable(name),
        env=printable(record.get("env") or config.get("env", "none")),
        env_source=printable(config.get("env", "none")),
        env_kwargs=flatten(env_kwargs) if isinstance(env_kwargs, dict) else {},
        options=flatten(options),
        seed=config["seed"],
        status=printable(status),
        budget=config["steps"],
        step=record.get("step", 0),
        curve=curve,
        source=source,
        held_out=held_out,
        episodes=int((policies == "last").sum()),
        best_step=next(map(int, files.scores[policies == "best"].finite("step")), None),
        code=flatten(record.get("code", {})),
        clock=logged_curve(files, CLOCK),
        met_target=status == "stopped" and _met_target(files, config),
        notices=[printable(each) for each in record.get("notices", ())],
        problems=[*files.problems, *_gaps(files, metric)],
        metric_names=logged | {name.removeprefix("eval/") for name in logged},
    )


def _read_record(folder: RunFolder) -> dict[str, Any]:
    record = {"notices": [], "code": {}, "config": {}, "ranks": 1, **folder.read_record()}
    kinds = {
        "status": str,
        "step": int,
        "notices": list,
        "code": dict,
        "config": dict,
        "ranks": int,
    }
    for key, kind in kinds.items():
        if not isinstance(record.get(key), kind):
            raise StorageError(f"{folder.record} has no valid {key!r}. Restore the file.")
    return record


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = tomllib.loads(read_text(path))
    except ValueError as error:
        raise StorageError(f"{path} is not valid TOML ({first_line(error)}). Repair it.") from error
    version = config.get("version", CONFIG_VERSION)
    if isinstance(version, int) and version > CONFIG_VERSION:
        raise StorageError(f"{path} has version {version}, which is too new. Upgrade Canter.")
    algorithm = config.get("algorithm")
    if not isinstance(algorithm, dict) or "name" not in algorithm:
        raise StorageError(f"{path} names no algorithm. Check that it is the config of a run.")
    for key in ("seed", "steps"):
        if not isinstance(config.get(key), int):
            raise StorageError(f"{path} has no whole number for {key!r}. Repair it.")
    return migrate_config(config, version) if isinstance(version, int) else config


def _measurements(files: ResultFiles, metric: str) -> tuple[Series, str, dict[str, float]]:
    """A metric's curve, where that comes from, and its held-out scores."""
    if metric in EPISODE_METRICS:
        curve, source = evaluation_curve(files, metric), EVALUATIONS
        # The untrained policy's evaluation alone says less than the training episodes do.
        if not curve.steps.any() and files.evaluations.path not in files.damaged:
            training = training_curve(files, metric)
            curve, source = (training, TRAINING) if len(training.steps) else (curve, source)
        return curve, source, held_out_scores(files, metric)
    curve, column = logged_curve(files, f"eval/{metric}"), as_cell(info_column(metric))
    recorded = column in files.scores.header and any(files.scores.text(column))
    if len(curve.steps) or recorded:
        return curve, EVALUATIONS, held_out_scores(files, column)
    return logged_curve(files, metric), LOGGED, {}


def _gaps(files: ResultFiles, metric: str) -> list[str]:
    """A run may log NaN, so that is no damage. But an earlier value then stands in for it."""
    rows = [files.logged(name).numbers("value") for name in (metric, f"eval/{metric}")]
    count = int((~np.isfinite(np.concatenate(rows))).sum())
    if not count or metric in EPISODE_METRICS:
        return []
    return [f"{files.metrics.path} is not finite for {metric} in {counted(count, 'row')}."]


def _learned_nothing(files: ResultFiles, config: Mapping[str, Any], ranks: int) -> bool:
    """Whether the metrics show no update, or none while the learning rate was above 0."""
    names = files.metrics.text("name").astype(str)
    updates = files.metrics[np.strings.startswith(names, "train/updates")]
    updated = updates.finite("step")[updates.numbers("value") != 0]
    if not len(updated):
        return len(updates) > 0
    rates = files.metrics[np.strings.startswith(names, "schedule/lr")]
    if not len(rates) or rates.numbers("value")[rates.finite("step") >= updated.min()].any():
        return False
    # A schedule may have run out between two rows, unless the first covers one round alone.
    lr, rollout = (config["algorithm"].get(name) for name in ("lr", "rollout_steps"))
    return lr == 0 or (isinstance(rollout, int) and updated.min() <= rollout * ranks)


def _met_target(files: ResultFiles, config: Mapping[str, Any]) -> bool:
    """A callback can stop a run too, so the status alone does not tell."""
    target, by = config.get("stop_at"), config.get("score_by", "return")
    if not isinstance(target, int | float):
        return False
    scores = logged_curve(files, f"eval/{by}").values
    if by in EPISODE_METRICS:
        scores = np.append(scores, evaluation_curve(files, by).values)
    # The trainer sums the same episodes in another order.
    return bool(((scores >= target) | np.isclose(scores, target, rtol=1e-9, atol=0)).any())
