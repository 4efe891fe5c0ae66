"""The figures of docs/learning.md, from the per-seed files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from published_scores import TIANSHOU_PPO
from records import Records

OURS, THEIRS = "#0072b2", "#d55e00"


def draw(part: str, records: Records, cells: Sequence[Any], folder: Path) -> None:
    if make := {"ppo": _ppo, "sb3": _sb3}.get(part):
        folder.mkdir(parents=True, exist_ok=True)
        make(records, cells).savefig(folder / f"learning_{part}.png", dpi=80)


def _ppo(records: Records, cells: Sequence[Any]) -> Figure:
    figure = Figure((11, 2.8), layout="constrained")
    for axes, cell in zip(figure.subplots(1, len(cells)), cells, strict=True):
        _curves(axes, records, cell.label, cell.env, "Canter", OURS)
        if axes.lines:
            axes.axhline(TIANSHOU_PPO[cell.env], color=THEIRS, ls="--", label="Tianshou's peak, v3")
        _finish(axes, cell.env)
    return figure


def _sb3(records: Records, cells: Sequence[Any]) -> Figure:
    figure = Figure((11, 2.8), layout="constrained")
    ours = [cell for cell in cells if not cell.label.startswith("sb3-")]
    for axes, cell in zip(figure.subplots(1, len(ours)), ours, strict=True):
        _curves(axes, records, cell.label, cell.env, "Canter", OURS)
        _curves(axes, records, f"sb3-{cell.label}", cell.env, "SB3", THEIRS)
        _finish(axes, f"{cell.label.upper()}, {cell.env}")
    return figure


def _curves(axes: Any, records: Records, label: str, env: str, name: str, color: str) -> None:
    """A thin line for each seed, and a thick one for their mean."""
    if not (rows := records.rows(label, env, "curve")):
        return
    seeds = len({row.seed for row in rows})
    x, y = (
        np.reshape([getattr(row, key) for row in rows], (seeds, -1)) for key in ("step", "score")
    )
    axes.plot(x.T, y.T, color=color, lw=0.7, alpha=0.45)
    axes.plot(x.mean(0), y.mean(0), color=color, lw=2, label=f"{name}, n={seeds}")


def _finish(axes: Any, title: str) -> None:
    axes.set(title=title, xlabel="steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_subplotspec().is_first_col():
        axes.set_ylabel("return")
    if not axes.lines:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "not run", ha="center", color="grey")
    else:
        axes.margins(y=0)
        low, high = axes.get_ylim()
        axes.set_ylim(low, high + 0.25 * (high - low))  # room for the legend
        axes.legend(frameon=False, fontsize="small", loc="upper left")
