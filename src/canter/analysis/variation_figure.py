"""The figure of a score against the value that was varied."""

from typing import TYPE_CHECKING, Any

import numpy as np

from canter.analysis.comparison import Comparison
from canter.analysis.drawing import (
    COLOURS,
    MARKERS,
    TEXT,
    draw_limit,
    line_style,
    make_panels,
    name_entries,
)
from canter.analysis.options import UNSET
from canter.analysis.variation import Variation, numbers
from canter.core.errors import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_CROWDED = 0.15
"""The share of the mean gap between values below which their labels would touch."""


def draw_variations(comparison: Comparison, found: list[Variation]) -> "Figure":
    entries = max((len(x.lines) + len({p.group for p in x.baselines}) for x in found), default=0)
    figure, panels = make_panels([each.env for each in found], 2.9 + 0.17 * entries)
    for axes, variation in zip(panels, found, strict=False):
        places, scale = _axis(axes, variation)
        handles = _lines(axes, variation, places) | _baselines(axes, comparison, variation, places)
        axes.set_xlabel(variation.option + scale, **TEXT)
        axes.set_ylabel(f"IQM of {comparison.scored_as}", **TEXT)
        axes.margins(x=0.1)
        draw_limit(axes, comparison, comparison.metric)
        # Under the label of the axis, however high the panel is.
        below = axes.transAxes + _shifted(axes, 0, -0.5)
        where: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, 0)}
        name_entries(axes, handles, bbox_transform=below, borderaxespad=0, **where)
    return figure


def _axis(axes: "Axes", variation: Variation) -> tuple[dict[str, float], str]:
    """Each value's place, and a remark on the scale.

    Numbers keep their distances, on a log scale if that spaces them more evenly.
    """
    values, scale = variation.values, ""
    x = numbers(values) or list(map(float, range(len(values))))
    if len(x) > 2 and x[0] > 0 and _unevenness(np.log(x)) < _unevenness(x):
        axes.set_xscale("log")
        axes.minorticks_off()
        scale = " (log scale)"
    elif len(x) > 2 and np.diff(x).min() < _CROWDED * (x[-1] - x[0]) / (len(x) - 1):
        x, scale = list(map(float, range(len(x)))), " (not to scale)"
    is_crowded = max(map(len, values)) * len(values) > 40
    slant: dict[str, Any] = {"rotation": 15, "ha": "right"} if is_crowded else {}
    is_argument = variation.option.startswith("env_kwargs.")  # which is unset where it is not given
    names = ["default" if is_argument and value == UNSET else value for value in values]
    axes.set_xticks(x, names, **TEXT, **slant)
    return dict(zip(values, x, strict=True)), scale


def _unevenness(x: Any) -> float:
    return float(np.diff(x).max() / (x[-1] - x[0] or 1))


def _lines(axes: "Axes", variation: Variation, places: dict[str, float]) -> dict[str, Any]:
    handles = {}
    for index, (name, line) in enumerate(variation.lines.items()):
        values = [value for value in places if value in line]
        x = [places[value] for value in values]
        y, low, high = np.array([line[value].score for value in values], np.float64).T
        style: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)]}
        joined = "-" if numbers({*places} - {UNSET}) else ""  # nothing lies between two words
        marker = MARKERS[index % len(MARKERS)]
        # Each is smaller than the one before, so that it hides none that lies at the same place.
        size = 1 + 1.2 * (1 - (index + 1) / len(variation.lines))
        shape: dict[str, Any] = {"marker": marker, "markersize": 5 * size, "linewidth": 1.3 * size}
        drawn = _unjoined(x, y, places)
        (handles[name],) = axes.plot(*drawn, linestyle=joined, label=name, **shape, **style)
        axes.vlines(x, low, high, linewidth=3.5 * size, alpha=0.35, **style)
    return handles


def _unjoined(x: Any, y: Any, places: dict[str, float]) -> tuple[Any, Any]:
    """With a gap before a value that is not known, which might lie anywhere among the others."""
    if len(x) < 2 or x[-1] != places.get(UNSET):
        return x, y
    return np.insert(np.float64(x), -1, np.nan), np.insert(np.float64(y), -1, np.nan)


def _baselines(
    axes: "Axes", comparison: Comparison, variation: Variation, places: dict[str, float]
) -> dict[str, Any]:
    """A level line, unless the env changes along the axis."""
    handles: dict[str, Any] = {}
    envs = {point.env for line in variation.lines.values() for point in line.values()}
    for name in dict.fromkeys(point.group for point in variation.baselines):
        own = [point for point in variation.baselines if point.group == name and point.env in envs]
        style = line_style(comparison, name)
        if variation.changes_the_env:
            at = {point.settings.get(variation.option, UNSET): point.score.value for point in own}
            known = [(x, at[value]) for value, x in places.items() if value in at]
            if len(at) == len(own) and known:
                drawn = _unjoined([x for x, _ in known], [y for _, y in known], places)
                (handles[name],) = axes.plot(*drawn, marker="x", **style)
        elif len(own) == len(envs) == 1:
            handles[name] = axes.axhline(own[0].score.value, **style)
    return handles


def _shifted(axes: Any, right: float, up: float) -> Any:
    transforms = require("matplotlib.transforms", "report")
    return transforms.ScaledTranslation(right, up, axes.figure.dpi_scale_trans)
