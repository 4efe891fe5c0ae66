"""The panels, lines, bars and legends that a report's figures are made of."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.analysis.comparison import Comparison
from canter.analysis.statistics import Band, Estimate, Floats
from canter.core.errors import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
_DASHES = ("-", "--", ":", "-.")
_GREYS = ("#111111", "#8a94a0", "#8c6d31", "#6b5b95")
"""For baselines."""
MARKERS = "osD^v<>ph8"
_LIMIT = "#b3430b"
_MARKS = 5
_NEAR, _STRETCH = 0.008, 0.03
"""A line is hidden where it is that near another for that long, in shares of the panel's sides."""
_INK, FAINT, _GRID = "#1f2933", "#66717e", "#e6e9ed"
# A user's text is neither mathtext nor TeX.
TEXT: dict[str, Any] = {"parse_math": False, "usetex": False, "color": _INK, "fontsize": "small"}
WIDTH = 10.0


def colour(comparison: Comparison, group: str) -> str:
    colours, index = _place(comparison, group)
    return colours[index % len(colours)]


def _place(comparison: Comparison, group: str) -> tuple[Sequence[str], int]:
    """Adding a baseline changes the colour of no group."""
    is_stored = group in comparison.stored
    peers = [name for name in comparison.palette if (name in comparison.stored) == is_stored]
    return _GREYS if is_stored else COLOURS, peers.index(group)


def make_panels(titles: Sequence[str], height: float) -> tuple["Figure", list["Axes"]]:
    """A panel for each title, or one that says there is nothing to draw."""
    count = max(len(titles), 1)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = (6.4 if count == 1 else WIDTH, rows * height + 0.3)
    figure = require("matplotlib.figure", "report").Figure(size, layout="constrained")
    figure.get_layout_engine().set(wspace=0.04, hspace=0.06)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes, title in zip(panels, titles, strict=False):
        axes.set_title(title, loc="left", fontweight="bold", **(TEXT | {"fontsize": "medium"}))
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#b8c0c9")
        axes.tick_params(color="#b8c0c9", labelcolor=FAINT, labelsize="small")
        axes.locator_params(nbins=5)
        axes.grid(color=_GRID, linewidth=0.8)
        axes.set_axisbelow(True)
    if not titles:
        say_empty(panels[0])
    return figure, panels


def say_empty(axes: "Axes") -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, "nothing to draw", ha="center", transform=axes.transAxes, **TEXT)


def line_style(comparison: Comparison, group: str) -> dict[str, Any]:
    (colours, index), is_stored = _place(comparison, group), group in comparison.stored
    dashes = _DASHES[(index // len(colours) + is_stored) % len(_DASHES)]
    width = 1.2 if is_stored else 1.8
    return {"color": colour(comparison, group), "linestyle": dashes, "linewidth": width}


def _marker(comparison: Comparison, group: str) -> str:
    return MARKERS[comparison.palette.index(group) % len(MARKERS)]


def mark_hidden(axes: "Axes", comparison: Comparison) -> None:
    """Where one group's line lies on another's, each has markers, at places of its own."""
    lines = [
        (str(line.get_label()), line)
        for line in axes.lines
        if line.get_label() in comparison.groups
    ]
    present = list(dict.fromkeys(group for group, _ in lines))
    if len(present) < 2:
        return
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    count = max(2, min(_MARKS, 24 // len(present))) * len(present)
    x = left + (right - left) * np.linspace(2 * _STRETCH, 1 - 2 * _STRETCH, count)
    # On both sides too, since lines that only cross hide nothing.
    around = x[:, None] + (right - left) * np.array([0, -_STRETCH, _STRETCH])
    heights = np.array([_heights(line, around) for _, line in lines])
    owners = np.array([present.index(group) for group, _ in lines])
    for turn, group in enumerate(present):
        places = slice(turn, None, len(present))
        own, others = heights[owners == turn, places], heights[owners != turn, places]
        is_near: Any = (np.abs(own[:, None] - others) < _NEAR * (top - bottom)).all(axis=-1)
        rows, columns = np.nonzero(is_near.any(axis=1))
        if len(rows):
            tint, marker = colour(comparison, group), _marker(comparison, group)
            style: dict[str, Any] = {"color": tint, "marker": marker, "label": group}
            points = x[places][columns], own[rows, columns, 0]
            axes.scatter(*points, s=42, edgecolors="white", linewidths=0.6, zorder=3, **style)
    axes.set(xlim=(left, right), ylim=(bottom, top))


def _heights(line: Any, x: Floats) -> Floats:
    known, heights = line.get_path().vertices.T
    return np.interp(x, known, heights, left=np.nan, right=np.nan)


def draw_line(
    axes: "Axes", comparison: Comparison, group: str, x: Any, y: Any, **style: Any
) -> None:
    style = line_style(comparison, group) | {"marker": "o" if len(x) == 1 else ""} | style
    axes.plot(x, y, label=group, **style)


def draw_bands(
    axes: "Axes",
    comparison: Comparison,
    bands: Mapping[str, Band],
    xlabel: str,
    ylabel: str,
    *,
    stairs: bool = False,
) -> None:
    for group, (x, value, low, high) in bands.items():
        tint, step = colour(comparison, group), "post" if stairs else None
        shade: dict[str, Any] = {"color": tint, "step": step, "alpha": 0.16, "linewidth": 0}
        axes.fill_between(x, low, high, **shade)
        draw_line(axes, comparison, group, x, value, drawstyle="steps-post" if stairs else None)
    axes.set_xlabel(xlabel, **TEXT)
    axes.set_ylabel(ylabel, **TEXT)
    axes.margins(x=0.01)
    if not axes.lines and axes.axison:
        say_empty(axes)


def draw_bars(
    axes: "Axes", comparison: Comparison, groups: Sequence[str], estimates: Mapping[str, Estimate]
) -> None:
    for group, (value, low, high) in estimates.items():
        row, tint = groups.index(group), colour(comparison, group)
        if low is not None and high is not None:
            axes.hlines(row, low, high, color=tint, linewidth=8, alpha=0.35)
        axes.plot([value], [row], "o", color=tint, markersize=6)
    # Long names on every panel would leave the bars no room.
    spec = axes.get_subplotspec()
    named = spec is None or spec.is_first_col()
    axes.set_yticks(range(len(groups)), groups if named else [""] * len(groups), **TEXT)
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def draw_limit(
    axes: "Axes", comparison: Comparison, key: str, env: str | None = None, upright: bool = False
) -> None:
    """Any limits on that key, on one env or on all."""
    limits = {x.limit for x in comparison.compliance if x.key == key and env in (None, x.env)}
    style: dict[str, Any] = TEXT | {"color": _LIMIT}
    for limit in limits:
        draw = axes.axvline if upright else axes.axhline
        draw(limit, color=_LIMIT, linestyle=":", linewidth=1.2)
        if upright:
            axes.text(limit, 1, " limit", va="top", transform=axes.get_xaxis_transform(), **style)
        else:
            place = axes.get_yaxis_transform()
            axes.text(0.99, limit, "limit", ha="right", va="bottom", transform=place, **style)


def add_legend(figure: "Figure", comparison: Comparison, grow: bool) -> None:
    lines = [line for axes in figure.axes for line in axes.lines]
    if not (groups := [g for g in comparison.groups if any(x.get_label() == g for x in lines)]):
        return
    line = require("matplotlib.lines", "report").Line2D
    handles = [line([], [], **line_style(comparison, group)) for group in groups]
    marked = {
        x.get_label() for axes in figure.axes for x in axes.collections if x.get_zorder() == 3
    }
    for handle, group in zip(handles, groups, strict=True):
        if group in marked:
            handle.set(marker=_marker(comparison, group), markeredgecolor="white", markersize=7)
    fitting = int(figure.get_figwidth() / (0.7 + 0.08 * max(map(len, groups))))
    columns = max(1, min(len(groups), fitting))
    if grow:
        figure.set_figheight(figure.get_figheight() + 0.2 * (math.ceil(len(groups) / columns) - 1))
    entries = dict(zip(groups, handles, strict=True))
    name_entries(figure, entries, loc="outside upper left", ncols=columns)


def name_entries(owner: Any, handles: Mapping[str, Any], **where: Any) -> None:
    """The legend of a figure or a panel."""
    # The names go in afterwards: some versions of matplotlib drop one with a leading underscore.
    blanks = ["group"] * len(handles)
    legend = owner.legend([*handles.values()], blanks, frameon=False, fontsize="small", **where)
    for text, name in zip(legend.get_texts(), handles, strict=True):
        text.set(text=name, **TEXT)
