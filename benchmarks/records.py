"""Per-seed results as CSV files, and the sweeps that add the seeds which they lack."""

import csv
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import canter

RESULTS = Path(__file__).parent / "results"
TRAINING_EPISODES = 100


class Row(NamedTuple):
    """One score of one run.

    ``kind`` is ``final`` or ``best`` for that policy on held-out episodes, ``curve`` for a periodic
    evaluation, or ``training`` for the mean of the last training episodes.
    """

    label: str
    env: str
    seed: int
    kind: str
    step: int
    score: float
    seconds: float | None = None
    """The CPU time of training up to ``step``, with any compiling and without evaluation."""


class Records:
    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self, label: str, env: str, kind: str = "final") -> list[Row]:
        lines = self.path.read_text().splitlines()[1:] if self.path.exists() else []
        rows = (
            Row(*names, int(seed), kind, int(step), float(score), float(time) if time else None)
            for *names, seed, kind, step, score, time in csv.reader(lines)
        )
        return sorted(row for row in rows if (row.label, row.env, row.kind) == (label, env, kind))

    def scores(self, label: str, env: str, kind: str = "final") -> list[float]:
        return [row.score for row in self.rows(label, env, kind)]

    def missing(self, label: str, env: str, seeds: Iterable[int]) -> list[int]:
        done = {row.seed for row in self.rows(label, env)}
        return [seed for seed in seeds if seed not in done]

    def add(self, rows: Sequence[Row]) -> None:
        """In one write, so that several processes can fill a file."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lines = [] if self.path.exists() else [",".join(Row._fields)]
        for *cells, score, seconds in rows:
            time = "" if seconds is None else f"{seconds:.1f}"
            lines.append(",".join([*map(str, cells), f"{score:.2f}", time]))
        with self.path.open("a") as file:
            file.write("".join(f"{line}\n" for line in lines))


def cpu_seconds() -> float:
    """Of this process and of the compilers that it has run."""
    return sum(os.times()[:4])


class Stopwatch:
    """A callback that logs the CPU time of training at each evaluation."""

    def __init__(self) -> None:
        self.seconds = self._mark = 0.0

    def on_start(self, context: Any) -> None:
        self._mark = cpu_seconds()

    def on_round(self, context: Any) -> None:
        before, self._mark = self._mark, cpu_seconds()
        self.seconds += self._mark - before

    def on_evaluation(self, context: Any) -> None:
        context.log("time/cpu", self.seconds)
        self._mark = cpu_seconds()

    def state_dict(self) -> dict[str, float]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.seconds = state["seconds"]


def sweep_rows(
    label: str,
    algorithm: Any,
    env: str,
    seeds: Sequence[int],
    episodes: int | None,
    **settings: Any,
) -> Iterator[list[Row]]:
    """Each run's rows. ``settings`` go to the sweep, which finishes any run that was begun.

    ``episodes`` asks for more held-out episodes than the periodic evaluations have.
    """
    swept = canter.sweep(
        {label: algorithm}, env, seeds=seeds, callbacks=["records:Stopwatch"], **settings
    )
    yield from (_rows(run, episodes) for run in swept.runs if run.status == "finished")
    if swept.failed or swept.signal:
        raise SystemExit(f"{label} on {env} is unfinished: {swept}. Run this again to go on.")


def _rows(run: Any, episodes: int | None) -> list[Row]:
    logged = {(x["name"], int(x["step"])): float(x["value"]) for x in _read(run, "metrics.csv")}
    steps = [step for name, step in logged if name == "eval/return"]

    def row(kind: str, step: int, score: float) -> Row:
        return Row(run.label, run.env, run.seed, kind, step, score, logged["time/cpu", step])

    def held_out(best: bool) -> float:
        return canter.report(run.path, best=best).scores[run.env][run.label][run.seed]

    if len(steps) == 1:
        return [row("final", steps[0], held_out(best=False))]
    curve = [row("curve", step, logged["eval/return", step]) for step in steps]
    if episodes:
        score = canter.evaluate(canter.load(run.path), run.env, episodes)
        return [*curve, row("final", steps[-1], score.mean)]
    chosen = max(curve, key=lambda point: (point.score, point.step))
    latest = [float(x["return"]) for x in _read(run, "episodes.csv")[-TRAINING_EPISODES:]]
    return [
        *curve,
        row("training", steps[-1], statistics.mean(latest)),
        row("best", chosen.step, held_out(best=True)),
        row("final", steps[-1], held_out(best=False)),
    ]


def _read(run: Any, name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((run.path / name).read_text().splitlines()))
