"""Curves and final scores, from a run's result files."""

from typing import NamedTuple

import numpy as np

from canter.analysis.result_files import ResultFiles
from canter.analysis.result_tables import ResultTable
from canter.analysis.statistics import Floats


class Series(NamedTuple):
    """Finite values by rising step."""

    steps: Floats
    values: Floats


def logged_curve(files: ResultFiles, name: str) -> Series:
    return _last_at_each_step(*_by_step(files.logged(name), "value"))


def evaluation_curve(files: ResultFiles, metric: str) -> Series:
    steps, values = _by_step(files.evaluations, metric)
    steps, which, counts = np.unique(steps, return_inverse=True, return_counts=True)
    return Series(steps, np.bincount(which, values) / counts)


def training_curve(files: ResultFiles, metric: str) -> Series:
    """A trailing mean over a tenth of the episodes, and at most 100."""
    steps, values = _by_step(files.episodes, metric)
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - np.clip(len(values) // 10, 1, 100), 0)
    sums = np.concatenate([[0.0], values.cumsum()])
    return _last_at_each_step(steps, (sums[ends] - sums[starts]) / (ends - starts))


def held_out_scores(files: ResultFiles, column: str) -> dict[str, float]:
    """By policy, the mean over the episodes that have this column."""
    if column not in files.scores.header:
        return {}
    table = files.scores
    # Many envs report success only when there is one.
    values = table.numbers(column, blank="0" if column == "is_success" else "nan")
    parts = {name: values[table.text("policy") == name] for name in ("last", "best")}
    known = {name: part[~np.isnan(part)].tolist() for name, part in parts.items()}
    return {name: sum(numbers) / len(numbers) for name, numbers in known.items() if numbers}


def _by_step(table: ResultTable, column: str) -> tuple[Floats, Floats]:
    steps, values = table.finite("step"), table.numbers(column)
    order = np.argsort(steps, kind="stable")
    return steps[order], values[order]


def _last_at_each_step(steps: Floats, values: Floats) -> Series:
    kept = (np.diff(steps, append=np.inf) > 0) & np.isfinite(values)
    return Series(steps[kept], values[kept])
