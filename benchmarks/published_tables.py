"""The tables of docs/learning.md."""

import math
from collections.abc import Iterable, Sequence
from statistics import mean, median, stdev
from typing import Any

from published_scores import CLEANRL_PPO, TIANSHOU_PPO, ZOO
from records import Records, Row

STUDENT = dict(enumerate((12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262), 2))
"""By the number of seeds, the standard errors that a 95% interval reaches to each side."""

PPO_SCORES = {
    **dict.fromkeys(("best", "peak"), ("Tianshou", TIANSHOU_PPO)),
    **dict.fromkeys(("final", "training"), ("CleanRL", CLEANRL_PPO)),
}


def ppo(records: Records, cells: Sequence[Any]) -> str:
    lines = []
    for cell in cells:
        for kind in PPO_SCORES:
            scores = records.scores(cell.label, cell.env, kind)
            if kind == "peak":
                scores = _at_peak(records.rows(cell.label, cell.env, "curve"))
            source, others = PPO_SCORES[kind]
            beside = f"{source} {others[cell.env]:,}" if cell.env in others else ""
            env = cell.env if kind == "best" else ""
            lines.append([env, kind, listed(scores), _estimate(scores), beside])
    return table(["env", "score", "by seed", "mean", "published"], lines)


def ant(records: Records, cells: Sequence[Any]) -> str:
    lines = []
    for cell in cells:
        library = "Tianshou" if cell.label.startswith("tianshou-") else "Canter"
        peaks = _at_peak(records.rows(cell.label, cell.env, "curve"))
        final = _estimate(records.scores(cell.label, cell.env))
        lines.append([cell.env, library, listed(peaks), _estimate(peaks), final])
    return table(["env", "library", "peak, by seed", "peak", "final"], lines)


def sb3(records: Records, cells: Sequence[Any]) -> str:
    lines = []
    for cell in cells:
        scores, is_peer = records.scores(cell.label, cell.env), cell.label.startswith("sb3-")
        task = ["", "", "SB3"] if is_peer else [cell.label.upper(), cell.env, "Canter"]
        lines.append([*task, listed(scores), _estimate(scores)])
    return table(["algorithm", "env", "library", "by seed", "mean"], lines)


def presets(records: Records, cells: Sequence[Any]) -> str:
    lines = []
    for cell in cells:
        rows, (score, steps) = records.rows(cell.label, cell.env), ZOO[cell.label, cell.env]
        scores = [row.score for row in rows]
        ours = [f"{rows[0].step:,}", listed(scores, 1), number(median(scores), 1)]
        zoo = f"{score:g} at {steps:,}".replace("-", "−")
        lines.append([cell.env, cell.label.upper(), *ours, zoo])
    return table(["env", "algorithm", "steps", "by seed", "median", "Zoo"], lines)


def defaults(records: Records, cells: Sequence[Any]) -> str:
    lines = []
    for cell in cells:
        if cell.label != "random":
            scores = [listed(records.scores(x, cell.env), 2) for x in (cell.label, "random")]
            lines.append([cell.env, cell.label.upper(), f"{cell.settings['steps']:,}", *scores])
    return table(["env", "algorithm", "steps", "by seed", "random policy"], lines)


def _at_peak(curves: Sequence[Row]) -> list[float]:
    """The seeds' scores at the step where their mean is highest."""
    steps = sorted({row.step for row in curves})
    by_step = ([row.score for row in curves if row.step == step] for step in steps)
    return max(by_step, key=mean, default=[])


def _estimate(scores: Sequence[float]) -> str:
    if len(scores) < 2:
        return ""
    reach = STUDENT[len(scores)] * stdev(scores) / math.sqrt(len(scores))
    return f"{number(mean(scores))} ± {number(reach)}"


def number(value: float, places: int = 0) -> str:
    return f"{value:,.{places if abs(value) < 100 else 0}f}".replace("-", "−")


def listed(scores: Sequence[float], places: int = 0) -> str:
    return "; ".join(number(score, places) for score in scores) or "not run"


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    head = f"| {' | '.join(header)} |\n|{'---|' * len(header)}"
    return "\n".join([head, *(f"| {' | '.join(line)} |".replace("  ", " ") for line in lines)])
