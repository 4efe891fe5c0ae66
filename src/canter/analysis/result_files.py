"""A run's curves and final scores, from result files that agree with each other and its record."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.analysis.phrases import counted
from canter.analysis.result_tables import Damaged, ResultTable, empty_table, read_table
from canter.analysis.statistics import Floats
from canter.core.errors import StorageError
from canter.storage import as_cell
from canter.tracking import RunFolder
from canter.tracking.log import EPISODE_COLUMNS, METRIC_COLUMNS, SCORE_COLUMNS, info_column

COMPLETE = ("finished", "untrained")
"""The statuses of a run that has used up its budget."""
ENDED = (*COMPLETE, "stopped")
EPISODE_METRICS = ("return", "length")
CLOCK = "time/elapsed"

_ROUNDING = 1e-4
"""Of the largest value, how far a spreadsheet's rounding may move a mean."""


class Series(NamedTuple):
    """Finite values by rising step."""

    steps: Floats
    values: Floats


NO_SERIES = Series(np.empty(0), np.empty(0))


class Played(NamedTuple):
    """The episodes of one evaluation that have a value. A seed is ``None`` where it is unknown."""

    seeds: list[int | None]
    values: Floats
    longest: float

    @classmethod
    def of(cls, seeds: Sequence[int | None], values: Floats, lengths: Floats) -> "Played":
        known = ~np.isnan(values)
        kept = [seed for seed, is_known in zip(seeds, known, strict=True) if is_known]
        return cls(kept, values[known], lengths.max(initial=0))

    def on(self, seeds: Sequence[int | None]) -> Floats:
        by_seed = dict(zip(self.seeds, self.values, strict=True))
        return np.array([by_seed[seed] for seed in seeds])


class ResultFiles:
    """A damaged file counts as empty, and ``problems`` says what is wrong with it.

    Only the final scores of a run that has ended raise, since nothing else can stand in for them.
    ``metric`` is what will be read from the files.
    """

    def __init__(self, folder: RunFolder, record: Mapping[str, Any], metric: str) -> None:
        self._metric = metric
        self.problems: list[str] = []
        self.damaged: set[Path] = set()
        self._ended, self._step = record.get("status") in ENDED, record.get("step", 0)
        # What the run was told, and so what it must have written. An edit to the config is not.
        told = record.get("config", {})
        seeds = told.get("eval_seeds")
        self._episodes = len(seeds) if isinstance(seeds, list) else told.get("eval_episodes")
        self._whole = self._ended and bool(told)
        self.metrics = self._read(folder.metrics, METRIC_COLUMNS, self._check_metrics)
        self.episodes = self._read(folder.episodes, EPISODE_COLUMNS, self._check_episodes)
        self.evaluations = self._read(folder.evaluations, SCORE_COLUMNS, self._check_evaluations)
        logged = self.logged("eval/capped").finite("step")  # an evaluation's last row
        lost = np.setdiff1d(self.evaluations.finite("step"), logged)
        if self._whole and len(self.metrics) and len(lost):
            error = Damaged(folder.metrics, f"it lacks the evaluation at step {lost[0]:,.0f}")
            self.metrics = self._set_aside(folder.metrics, METRIC_COLUMNS, error)
        self._evaluated = bool(len(self.evaluations) or len(self.logged("eval/return")))
        self.scores = self._read(folder.scores, ("policy", *SCORE_COLUMNS), self._check_scores)
        if self._ended and folder.scores in self.damaged:
            raise StorageError(self.problems[-1])
        if self._whole and self._evaluated and not folder.scores.exists():
            self.problems.append(f"{folder.scores} is missing.")
        if len(self.scores) and not record:
            self.problems.append(f"{folder.record} is missing, so the run counts as unfinished.")

    def logged(self, name: str) -> ResultTable:
        return self.metrics[self.metrics.text("name") == as_cell(name).strip()]

    def logged_curve(self, name: str) -> Series:
        return _last_at_each_step(*self.logged(name).by_step("value"))

    def evaluation_curve(self, metric: str) -> Series:
        steps, values = self.evaluations.by_step(metric)
        steps, which, counts = np.unique(steps, return_inverse=True, return_counts=True)
        return Series(steps, np.bincount(which, values) / counts)

    def training_curve(self, metric: str) -> Series:
        """A trailing mean over a tenth of the episodes, and at most 100."""
        steps, values = self.episodes.by_step(metric)
        ends = np.arange(1, len(values) + 1)
        starts = np.maximum(ends - np.clip(len(values) // 10, 1, 100), 0)
        sums = np.concatenate([[0.0], values.cumsum()])
        return _last_at_each_step(steps, (sums[ends] - sums[starts]) / (ends - starts))

    def held_out(self, column: str) -> dict[str, float]:
        """By policy, the mean over the episodes that have this column."""
        return {
            name: sum(x.values.tolist()) / len(x.values) for name, x in self.played(column).items()
        }

    def played(self, column: str) -> dict[str, Played]:
        """By policy, the held-out episodes that have this column."""
        found = {}
        for name in ("last", "best") if column in self.scores.header else ():
            rows = self.scores[self.scores.text("policy") == name]
            # Many envs report success only when there is one.
            values = rows.numbers(column, blank="0" if column == "is_success" else "nan")
            seeds = [int(seed) if seed.isdecimal() else None for seed in rows.text("seed")]
            found[name] = Played.of(seeds, values, rows.numbers("length"))
        return {name: played for name, played in found.items() if played.seeds}

    def _read(
        self, path: Path, columns: tuple[str, ...], check: Callable[[ResultTable], ResultTable]
    ) -> ResultTable:
        if path.exists():
            try:
                return check(read_table(path, columns, growing=not self._ended))
            except StorageError as error:
                return self._set_aside(path, columns, error)
        return empty_table(path, columns)

    def _set_aside(self, path: Path, columns: tuple[str, ...], error: StorageError) -> ResultTable:
        self.problems.append(str(error))
        self.damaged.add(path)
        return empty_table(path, columns)

    def _check_metrics(self, table: ResultTable) -> ResultTable:
        table.numbers("value")
        for name in (CLOCK, self._metric, f"eval/{self._metric}"):
            table[table.text("name") == as_cell(name)].check_ends("value")
        steps = table.finite("step")
        table[table.text("name") == CLOCK].check_distinct(*METRIC_COLUMNS)
        # The count of updates comes after the losses.
        closed = any(x.startswith("train/updates") for x in table[steps == self._step].text("name"))
        if self._whole and not closed:
            raise Damaged(table.path, f"it lacks the run's last step, {self._step:,}")
        return table

    def _check_episodes(self, table: ResultTable) -> ResultTable:
        values = {name: table.finite(name) for name in EPISODE_METRICS}
        table.check_distinct(*EPISODE_COLUMNS)
        steps, logs = table.finite("step"), np.unique(self.logged(CLOCK).finite("step"))
        # Each row of metrics holds the means of the episodes since the row before.
        which = np.searchsorted(logs, steps)
        counts = np.bincount(which, minlength=len(logs) + 1)
        for name in EPISODE_METRICS if self._whole else ():
            logged = self.logged(f"train/{name}")
            rows = np.searchsorted(logs, ends := logged.finite("step"))
            means = np.bincount(which, values[name], len(counts))[rows] / counts[rows].clip(1)
            slack = _ROUNDING * np.abs(values[name]).max(initial=0)
            unlike = (counts[rows] == 0) | (np.abs(means - logged.numbers("value")) > slack)
            if unlike.any():
                problem = f"its episodes up to step {ends[unlike][0]:,.0f} are not those that the "
                raise Damaged(table.path, f"{problem}run's metrics were taken over")
        return table

    def _check_evaluations(self, table: ResultTable) -> ResultTable:
        table.check_ends(self._metric)
        steps = table.finite("step")
        known, counts = np.unique(steps, return_counts=True)
        wanted = self._episodes or counts.max(initial=0)
        if not self._ended and len(known) and counts[-1] < wanted:  # it is still being written
            table, known = table[steps < known[-1]], known[:-1]
            steps = table.finite("step")
        for step in known:
            _check_played(table[steps == step], wanted, f"at step {step:,.0f}")
        logged = self.logged("eval/return").finite("step")
        if self._ended and len(lost := np.setdiff1d(logged, known)):
            raise Damaged(table.path, f"it lacks the evaluation at step {lost[0]:,.0f}")
        return table

    def _check_scores(self, table: ResultTable) -> ResultTable:
        if not len(table) and not (self._whole and self._evaluated):
            return table
        table.check_ends(as_cell(info_column(self._metric)))
        policies = table.text("policy")
        if len(lines := table.lines[(policies != "last") & (policies != "best")]):
            raise Damaged(table.path, f"the policy in line {lines[0]} is neither last nor best")
        last, best = table[policies == "last"], table[policies == "best"]
        for name, rows in (("last", last), ("best", best)):
            _check_played(
                rows, self._episodes or max(len(last), len(best)), f"of the {name} policy"
            )
        if self._whole and (last.finite("step") != self._step).any():
            raise Damaged(table.path, f"its last policy is not that of step {self._step:,}")
        return table


def _check_played(rows: ResultTable, wanted: int, whose: str) -> None:
    """One evaluation: each of its episodes, once."""
    for name in ("step", *EPISODE_METRICS):
        rows.finite(name)
    # An env may take no seeds, and a spreadsheet may round them: 1.61E+09.
    seeded = np.array([seed.isdigit() for seed in rows.text("seed")], bool)
    rows[seeded].check_distinct("seed")
    if len(rows) != wanted:
        raise Damaged(rows.path, f"it has {counted(len(rows), 'episode')} {whose}, not {wanted}")


def _last_at_each_step(steps: Floats, values: Floats) -> Series:
    kept = (np.diff(steps, append=np.inf) > 0) & np.isfinite(values)
    return Series(steps[kept], values[kept])
