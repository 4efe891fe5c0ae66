"""Finding run folders, and reading one that may be unfinished or still being written."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from canter.analysis.options import flatten
from canter.analysis.phrases import counted, printable
from canter.analysis.result_files import (
    CLOCK,
    COMPLETE,
    ENDED,
    EPISODE_METRICS,
    ResultFiles,
    Series,
)
from canter.core.errors import StorageError, UsageError, first_line
from canter.storage import as_cell, from_cell
from canter.storage.files import FilePath, read_text
from canter.storage.migrations import CONFIG_VERSION, SETTINGS_IN_1, migrate_config
from canter.tracking import RunFolder
from canter.tracking.log import info_column

EVALUATIONS, TRAINING, LOGGED = "evaluation", "training episodes", "logged value"

RUN_FILES = ("config.toml", "run.json")
DIAGNOSTICS = (
    *("policy/entropy", "policy/kl", "policy/clip_fraction", "critic/explained_variance"),
    *("critic/value", "loss/critic", "loss/actor", "grad_norm/all", "grad_norm/actor"),
)
"""The logged values that a report draws, of those runs that have them."""
_ALL_DRAWN = ("loss/", "multiplier/", "reward/")
_CANTERS = (
    *("train", "eval", "time", "schedule", "exploration", "self_play", "holdout", "relabel"),
    *("policy", "critic", "grad_norm"),
)

_NOT_OPTIONS = frozenset(
    (
        *("version", "env", "env_kwargs", "env_label", "seed", "label", "algorithm", "out"),
        *("workers", "eval_workers", "worker_timeout", "device", "compile", "threads"),
        *("loggers", "progress", "checkpoint_every", "keep_checkpoints", "log_every"),
        *("eval_transitions", "chosen_by_auto"),
    )
)


class StoredRun:
    """What a report needs of one run, for one metric. A ``StorageError`` says why there is none."""

    is_baseline = False

    def __init__(self, path: Path, metric: str) -> None:
        folder = RunFolder(path)
        config = _read_config(folder.config)
        record = _read_record(folder) if folder.record.exists() else {}
        files = ResultFiles(folder, record, metric)
        label, env_kwargs = config.get("label", "none"), config.get("env_kwargs")
        self.path = path
        self.label = None if label in ("none", "") else printable(label)
        self.algorithm = printable(config["algorithm"]["name"])
        self.env = printable(record.get("env") or config.get("env", "none"))
        """The env's label, or else its own name."""
        self.env_source = printable(config.get("env", "none"))
        """The env as the config has it: an id, an import name, or a mark that it had neither."""
        self.env_kwargs = flatten(env_kwargs) if isinstance(env_kwargs, dict) else {}
        self.options = _options(config, record)
        self.code = flatten(record.get("code", {}))
        """A digest of each part that the user wrote."""
        self.seed: int = config["seed"]
        self.budget: int = config["steps"]
        self.step: int = record.get("step", 0)
        self.status = printable(record.get("status", "unknown"))
        if self.status == "finished" and _learned_nothing(files, config, record["ranks"]):
            self.status = "untrained"
        self.met_target = self.status == "stopped" and _met_target(files, config)
        """Whether ``stop_at`` ended it early, so that its score stands for its whole budget."""

        self.curve, self.source, self.held_out = _measurements(files, metric)
        column = metric if metric in EPISODE_METRICS else as_cell(info_column(metric))
        self.played = files.played(column) if self.held_out else {}
        """By policy, the episodes behind its held-out score."""
        self.training = (
            files.training_curve(metric)
            if metric in EPISODE_METRICS
            else files.logged_curve(f"train/{metric}")
        )
        self.limits = limits_in(config)
        summed = [x for x in config.get("step_keys", ()) if isinstance(x, str)]
        self.costs = {key: files.played(as_cell(info_column(key))) for key in summed}
        """Each step key's held-out episodes, by policy."""
        self.clock = files.logged_curve(CLOCK)
        policies = files.scores.text("policy")
        self.episodes = int((policies == "last").sum())
        """How many episodes each held-out score is over."""
        self.best_step = next(map(int, files.scores[policies == "best"].finite("step")), None)
        self.notices = [printable(each) for each in record.get("notices", ())]
        self.problems = [*files.problems, *_gaps(files, metric)]
        logged = {from_cell(name) for name in set(files.metrics.text("name"))}
        costs = {f"eval/{key}" for key in self.limits}
        drawn = [name for name in sorted(logged) if _is_drawn(name) or name in costs]
        self.diagnostics = {name: files.logged_curve(name) for name in drawn}
        self.metric_names = logged | {name.removeprefix("eval/") for name in logged}

    def mean_cost(self, key: str, best: bool) -> float | None:
        played = self.costs.get(key, {}).get("best" if best else "last")
        return None if played is None else float(played.values.mean())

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


def find_runs(paths: Sequence[FilePath], marks: Sequence[str] = RUN_FILES) -> list[Path]:
    """The folders at or under the paths that hold one of those files, each once however many
    links lead to it."""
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
            if any(mark in files for mark in marks):
                found.append(Path(folder))
    return found


def limits_in(stored: Mapping[str, Any]) -> dict[str, float]:
    limits = stored.get("limits")
    pairs = limits.items() if isinstance(limits, dict) else ()
    return {str(key): x for key, x in pairs if isinstance(x, int | float)}


def _is_drawn(name: str) -> bool:
    """With several learners, each one's metrics end in its name. A user's own are all drawn."""
    is_own = name.partition("/")[0] not in _CANTERS
    return is_own or "/".join(name.split("/")[:2]) in DIAGNOSTICS or name.startswith(_ALL_DRAWN)


def _read_record(folder: RunFolder) -> dict[str, Any]:
    optional = {"notices": [], "code": {}, "config": {}, "ranks": 1}
    record = optional | folder.read_record()
    kinds = {"status": str, "step": int} | {key: type(x) for key, x in optional.items()}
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


def _options(config: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, str]:
    """The run's and the algorithm's options that are part of the experiment, as text."""
    options = SETTINGS_IN_1 | {key: x for key, x in config.items() if key not in _NOT_OPTIONS}
    if options.get("data", "none") == "none":
        options.pop("data_share", None)
    if record.get("ranks", 1) != 1:  # each has the config's batch, so it is another experiment
        options["ranks"] = record["ranks"]
    if stretched := record.get("stretched"):  # its schedules took another course
        options["schedules stretched at step"] = stretched
    if isinstance(objects := record.get("callbacks"), dict):  # a config holds only import names
        options["callbacks"] = [*options.get("callbacks", ()), *objects]
    # A user's algorithm may have an option that is named like one of the run's.
    own = {key: value for key, value in config["algorithm"].items() if key != "name"}
    return flatten(options | {f"algorithm.{k}" if k in config else k: v for k, v in own.items()})


def _measurements(files: ResultFiles, metric: str) -> tuple[Series, str, dict[str, float]]:
    """A metric's curve, where that comes from, and the held-out score of each policy."""
    if metric in EPISODE_METRICS:
        curve, source = files.evaluation_curve(metric), EVALUATIONS
        # The untrained policy's evaluation alone says less than the training episodes do.
        if not curve.steps.any() and files.evaluations.path not in files.damaged:
            training = files.training_curve(metric)
            curve, source = (training, TRAINING) if len(training.steps) else (curve, source)
        return curve, source, files.held_out(metric)
    curve, column = files.logged_curve(f"eval/{metric}"), as_cell(info_column(metric))
    recorded = column in files.scores.header and any(files.scores.text(column))
    if len(curve.steps) or recorded:
        return curve, EVALUATIONS, files.held_out(column)
    return files.logged_curve(metric), LOGGED, {}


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
    scores = files.logged_curve(f"eval/{by}").values
    if by in EPISODE_METRICS:
        scores = np.append(scores, files.evaluation_curve(by).values)
    # The trainer sums the same episodes in another order.
    return bool(((scores >= target) | np.isclose(scores, target, rtol=1e-9, atol=0)).any())
