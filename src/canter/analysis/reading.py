"""Finding run folders, and reading one that may be unfinished or still being written."""

import csv
import io
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.analysis.phrases import printable
from canter.analysis.statistics import Floats
from canter.core.errors import StorageError, UsageError, first_line
from canter.runs import RunFolder
from canter.runs.log import info_column
from canter.storage import as_cell, from_cell
from canter.storage.files import FilePath, read_bytes
from canter.storage.migrations import CONFIG_VERSION, migrate_config

EPISODE_METRICS = ("return", "length")
EVALUATIONS, TRAINING, LOGGED = "evaluation", "training episodes", "logged value"

_CLOCK = "time/elapsed"
_NOT_OPTIONS = frozenset(
    (
        *("version", "env", "env_kwargs", "env_label", "seed", "label", "algorithm", "out"),
        *("workers", "eval_workers", "worker_timeout", "device", "compile", "threads"),
        *("loggers", "progress", "checkpoint_every", "keep_checkpoints", "log_every"),
        "eval_transitions",
    )
)


class Series(NamedTuple):
    """Finite values by rising step."""

    steps: Floats
    values: Floats


@dataclass(frozen=True, eq=False)
class StoredRun:
    """What a report needs of one run, for one metric."""

    path: Path
    label: str | None
    algorithm: str
    env: str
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

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "stopped")

    @property
    def reach(self) -> int:
        """The largest budget at which it has a score."""
        # A finished run overshoots by up to a round, which is no difference in budget.
        if self.status == "finished" or self.met_target:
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
    record = folder.read_record() if folder.record.exists() else {}
    if not isinstance(record, dict) or not isinstance(record.get("step", 0), int):
        raise StorageError(f"{folder.record} has no whole number for 'step'. Restore the file.")
    held_out: dict[str, float] = {}
    if metric in EPISODE_METRICS:
        curve, source = _episode_curve(folder, metric)
        held_out = _held_out(folder.scores, metric)
    elif len((curve := _logged(folder.metrics, f"eval/{metric}")).steps):
        source, held_out = EVALUATIONS, _held_out_info(folder.scores, metric)
    else:
        curve, source = _logged(folder.metrics, metric), LOGGED
    algorithm, label = dict(config["algorithm"]), config.get("label", "none")
    name, env_kwargs = algorithm.pop("name"), config.get("env_kwargs")
    options = {key: value for key, value in config.items() if key not in _NOT_OPTIONS}
    if record.get("ranks", 1) != 1:  # each has the config's batch, so it is another experiment
        options["ranks"] = record["ranks"]
    if stretched := record.get("stretched"):  # its schedules took another course
        options["schedules stretched at step"] = stretched
    if isinstance(objects := record.get("callbacks"), dict):  # a config holds only import names
        options["callbacks"] = [*options.get("callbacks", ()), *objects]
    finals = [row for row in _rows(folder.scores, "policy", "step") if row[1].isdigit()]
    code = record.get("code")
    # A user's algorithm may have an option that is named like one of the run's.
    options |= {f"algorithm.{k}" if k in config else k: v for k, v in algorithm.items()}
    return StoredRun(
        path=path,
        label=None if label in ("none", "") else printable(label),
        algorithm=printable(name),
        env=printable(record.get("env") or config.get("env", "none")),
        env_kwargs=_flatten(env_kwargs) if isinstance(env_kwargs, dict) else {},
        options=_flatten(options),
        seed=config["seed"],
        status=printable(record.get("status", "unknown")),
        budget=config["steps"],
        step=record.get("step", 0),
        curve=curve,
        source=source,
        held_out=held_out,
        episodes=sum(policy == "last" for policy, _ in finals),
        best_step=next((int(step) for policy, step in finals if policy == "best"), None),
        code=_flatten(code) if isinstance(code, dict) else {},
        clock=_logged(folder.metrics, _CLOCK),
        met_target=record.get("status") == "stopped" and _met_target(folder, config),
    )


def metric_names(path: Path) -> set[str]:
    """What a run has logged, and what its evaluations have recorded."""
    logged = {from_cell(name) for (name,) in _rows(RunFolder(path).metrics, "name")}
    return logged | {name.removeprefix("eval/") for name in logged}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = tomllib.loads(read_bytes(path).decode())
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


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[printable(prefix + key)] = printable(_option_text(value))
    return flat


def _option_text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_option_text, value))}]"
    # 1 and 1.0 are one setting, and must not make two groups.
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _rows(path: Path, *columns: str) -> Iterator[list[str]]:
    """These columns of the whole lines. A line cut short could pass for one with other numbers."""
    try:
        data = path.read_bytes()
        text = data[: data.rfind(b"\n") + 1].decode(errors="replace")
        reader = csv.reader(io.StringIO(text, newline=""))
        if (header := next(reader, None)) is None:
            return
        if missing := [column for column in columns if column not in header]:
            raise StorageError(f"{path} has no column {missing[0]!r}. Restore it or remove it.")
        indices = [header.index(column) for column in columns]
        yield from ([row[i] for i in indices] for row in reader if len(row) == len(header))
    except FileNotFoundError:
        return
    except (OSError, csv.Error) as error:
        raise StorageError(f"cannot read {path}: {error}. Restore it or remove it.") from error


def _pairs(rows: Iterator[list[str]]) -> tuple[Floats, Floats]:
    """Steps and values in order of step, without the rows that are garbled."""
    pairs = []
    for step, value in rows:
        with suppress(ValueError):
            pairs.append((int(step), float(value)))
    steps, values = np.array(pairs, np.float64).reshape(-1, 2).T
    order = np.argsort(steps, kind="stable")
    return steps[order], values[order]


def _finite(steps: Floats, values: Floats) -> Series:
    finite = np.isfinite(values)
    return Series(steps[finite], values[finite])


def _last_at_each_step(steps: Floats, values: Floats) -> Series:
    last = np.diff(steps, append=np.inf) > 0
    return _finite(steps[last], values[last])


def _logged(path: Path, name: str) -> Series:
    rows = _rows(path, "name", "step", "value")
    return _last_at_each_step(*_pairs(row[1:] for row in rows if from_cell(row[0]) == name))


def _episode_curve(folder: RunFolder, metric: str) -> tuple[Series, str]:
    evaluations = _evaluations(folder.evaluations, metric)
    # The untrained policy's evaluation alone says less than the training episodes do.
    if not evaluations.steps.any():
        training = _training(folder.episodes, metric)
        if len(training.steps):
            return training, TRAINING
    return evaluations, EVALUATIONS


def _evaluations(path: Path, metric: str) -> Series:
    steps, values = _pairs(_rows(path, "step", metric))
    steps, which, counts = np.unique(steps, return_inverse=True, return_counts=True)
    means = np.bincount(which, values) / counts
    # Every evaluation of a run plays the same episodes, so a shorter one is still being written.
    whole = len(steps) - (len(steps) > 1 and counts[-1] < counts[-2])
    return _finite(steps[:whole], means[:whole])


def _training(path: Path, metric: str) -> Series:
    """A trailing mean over a tenth of the episodes, and at most 100."""
    steps, values = _finite(*_pairs(_rows(path, "step", metric)))
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - np.clip(len(values) // 10, 1, 100), 0)
    sums = np.concatenate([[0.0], values.cumsum()])
    return _last_at_each_step(steps, (sums[ends] - sums[starts]) / (ends - starts))


def _met_target(folder: RunFolder, config: Mapping[str, Any]) -> bool:
    """A callback can stop a run too, so the status alone does not tell."""
    target, by = config.get("stop_at"), config.get("score_by", "return")
    if not isinstance(target, int | float):
        return False
    if by in EPISODE_METRICS:
        scores = _evaluations(folder.evaluations, by).values
    else:
        scores = _logged(folder.metrics, f"eval/{by}").values
    # The trainer sums the same episodes in another order.
    return bool(((scores >= target) | np.isclose(scores, target, rtol=1e-9, atol=0)).any())


def _held_out_info(path: Path, key: str) -> dict[str, float]:
    try:
        # Many envs report success only when there is one.
        return _held_out(path, as_cell(info_column(key)), "0" if key == "is_success" else "")
    except StorageError:  # something else that is logged under eval/, with no column
        return {}


def _held_out(path: Path, metric: str, blank: str = "") -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for policy, value in _rows(path, "policy", metric):
        with suppress(ValueError):
            number = float(value or blank)
            values.setdefault(policy, []).append(number)
    return {policy: sum(numbers) / len(numbers) for policy, numbers in values.items()}
