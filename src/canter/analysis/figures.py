"""A comparison's figures. They are built without pyplot, so they need no display."""

import functools
import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.analysis.comparison import ALL_ENVS, Comparison
from canter.analysis.curves import env_curves, overall_curves
from canter.analysis.statistics import Band, Estimate
from canter.core.errors import require, unknown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
_DASHES = ("-", "--", ":", "-.")
_INK, _FAINT, _GRID = "#1f2933", "#66717e", "#e6e9ed"
# A user's text is neither mathtext nor TeX.
_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False, "color": _INK, "fontsize": "small"}
_WIDTH = 10.0
_VARYING = {"svg": ("Date", "Creator", "Format", "Type"), "pdf": ("CreationDate",)}


def colour(comparison: Comparison, group: str) -> str:
    return _COLOURS[comparison.palette.index(group) % len(_COLOURS)]


def draw(comparison: Comparison, kind: str, size: tuple[float, float] | None = None) -> "Figure":
    if kind not in _KINDS:
        raise unknown("figure", kind, _KINDS)
    figure: Any = _KINDS[kind](comparison)
    if size is not None:
        figure.set_size_inches(size)
    if kind in ("curves", "time", "profiles"):
        _add_legend(figure, comparison, grow=size is None)
    # A notebook knows how to show a figure only once pyplot has been used.
    figure._repr_png_ = functools.partial(render, figure, "png", 100)
    return figure


def render(figure: "Figure", extension: str, dpi: int = 150) -> bytes:
    """With no date or random id, so that the same runs give the same bytes."""
    file, svg = io.BytesIO(), extension == "svg"
    metadata = dict.fromkeys(_VARYING.get(extension, ()))
    # Journals refuse matplotlib's default, Type 3 fonts.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "canter", "pdf.fonttype": 42}
    with require("matplotlib", "report").rc_context(settings), warnings.catch_warnings():
        if svg:
            # The text stays text, and the viewer finds a font for it.
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=extension, dpi=dpi, metadata=metadata)
    return file.getvalue()


def _curves(comparison: Comparison) -> "Figure":
    overall = comparison.aggregated
    figure, panels = _panels([*comparison.by_env, *[ALL_ENVS] * overall], 2.9)
    for axes, (env, on_env) in zip(panels, comparison.by_env.items(), strict=False):
        bands = env_curves(comparison, env)
        _bands(axes, comparison, bands, "steps", _curve_label(comparison, env))
        axes.xaxis.set_major_formatter(require("matplotlib.ticker", "report").EngFormatter(sep=""))
        if any(band.x[-1] > 1.05 * on_env.step for band in bands.values()):
            axes.axvline(on_env.step, color=_FAINT, linestyle=":", linewidth=1)
    if overall:
        label = f"normalised {comparison.metric}"
        _bands(panels[-1], comparison, overall_curves(comparison), "share of the budget", label)
    return figure


def _time(comparison: Comparison) -> "Figure":
    figure, panels = _panels(list(comparison.by_env), 2.9)
    for axes, env in zip(panels, comparison.by_env, strict=False):
        bands = env_curves(comparison, env, by_time=True)
        end = max((band.x[-1] for band in bands.values()), default=0)
        unit, size = ("hours", 3600) if end > 7200 else ("minutes", 60)
        if end <= 300:
            unit, size = "seconds", 1
        bands = {group: band._replace(x=band.x / size) for group, band in bands.items()}
        _bands(axes, comparison, bands, f"wall-clock {unit}", _curve_label(comparison, env))
    return figure


def _intervals(comparison: Comparison) -> "Figure":
    envs = [*comparison.by_env, *[ALL_ENVS] * comparison.aggregated]
    figure, panels = _panels(envs, 0.95 + 0.3 * len(comparison.groups))
    for axes, env in zip(panels, envs, strict=False):
        results = [result for result in comparison.results if result.env == env]
        _bars(axes, comparison, comparison.groups, {r.group: r.score for r in results})
        on_env = comparison.by_env.get(env)
        axes.set_xlabel(f"IQM of {'' if on_env else 'normalised '}{comparison.metric}", **_TEXT)
        for group in on_env.groups if on_env else ():
            scores = comparison.by_env[env].scores(group)
            row = np.full(len(scores), comparison.groups.index(group) + 0.3)
            axes.plot(scores, row, "|", color=colour(comparison, group), markersize=5, alpha=0.7)
    return figure


def _improvement(comparison: Comparison) -> "Figure":
    results = [result for result in comparison.results if result.improvement]
    envs, rivals = list(dict.fromkeys(r.env for r in results)), comparison.groups[1:]
    figure, panels = _panels(envs, 0.95 + 0.3 * max(len(rivals), 1))
    for axes, env in zip(panels, envs, strict=False):
        chances = {r.group: r.improvement for r in results if r.env == env and r.improvement}
        _bars(axes, comparison, rivals, chances)
        axes.axvline(0.5, color=_FAINT, linestyle=":", linewidth=1)
        axes.set_xlim(-0.04, 1.04)
        axes.set_xlabel(f"P(better than {comparison.groups[0]})", **_TEXT)
    return figure


def _profiles(comparison: Comparison) -> "Figure":
    figure, (axes,) = _panels([ALL_ENVS] if comparison.aggregated else comparison.shared, 3.2)
    labels = (f"normalised {comparison.metric}", "share of runs above it")
    _bands(axes, comparison, comparison.profiles(), *labels, stairs=True)
    axes.set_ylim(-0.03, 1.03)
    return figure


_KINDS: dict[str, Callable[[Comparison], "Figure"]] = {
    "curves": _curves,
    "time": _time,
    "intervals": _intervals,
    "improvement": _improvement,
    "profiles": _profiles,
}


def _curve_label(comparison: Comparison, env: str) -> str:
    sources = {s.run.source for s in comparison.by_env[env].scored}
    return f"{comparison.metric} ({' + '.join(sorted(sources))})"


def _panels(titles: Sequence[str], height: float) -> tuple["Figure", list["Axes"]]:
    """A panel for each title, or one that says there is nothing to draw."""
    count = max(len(titles), 1)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = (6.4 if count == 1 else _WIDTH, rows * height + 0.3)
    figure = require("matplotlib.figure", "report").Figure(size, layout="constrained")
    figure.get_layout_engine().set(wspace=0.04, hspace=0.06)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes, title in zip(panels, titles, strict=False):
        axes.set_title(title, loc="left", fontweight="bold", **(_TEXT | {"fontsize": "medium"}))
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#b8c0c9")
        axes.tick_params(color="#b8c0c9", labelcolor=_FAINT, labelsize="small")
        axes.locator_params(nbins=5)
        axes.grid(color=_GRID, linewidth=0.8)
        axes.set_axisbelow(True)
    if not titles:
        _say_empty(panels[0])
    return figure, panels


def _say_empty(axes: "Axes") -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, "nothing to draw", ha="center", transform=axes.transAxes, **_TEXT)


def _line_style(comparison: Comparison, group: str) -> dict[str, Any]:
    dashes = _DASHES[comparison.palette.index(group) // len(_COLOURS) % len(_DASHES)]
    return {"color": colour(comparison, group), "linestyle": dashes, "linewidth": 1.8}


def _bands(
    axes: "Axes",
    comparison: Comparison,
    bands: Mapping[str, Band],
    xlabel: str,
    ylabel: str,
    *,
    stairs: bool = False,
) -> None:
    for group, (x, value, low, high) in bands.items():
        style = _line_style(comparison, group)
        shade: dict[str, Any] = {"color": style["color"], "step": "post" if stairs else None}
        axes.fill_between(x, low, high, alpha=0.16, linewidth=0, **shade)
        drawstyle, marker = "steps-post" if stairs else "default", "o" if len(x) == 1 else ""
        axes.plot(x, value, drawstyle=drawstyle, marker=marker, label=group, **style)
    axes.set_xlabel(xlabel, **_TEXT)
    axes.set_ylabel(ylabel, **_TEXT)
    axes.margins(x=0.01)
    if not bands and axes.axison:
        _say_empty(axes)


def _bars(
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
    axes.set_yticks(range(len(groups)), groups if named else [""] * len(groups), **_TEXT)
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def _add_legend(figure: "Figure", comparison: Comparison, grow: bool) -> None:
    if not (groups := comparison.groups):
        return
    line = require("matplotlib.lines", "report").Line2D
    handles = [line([], [], **_line_style(comparison, group)) for group in groups]
    fitting = int(figure.get_figwidth() / (0.7 + 0.08 * max(map(len, groups))))
    columns = max(1, min(len(groups), fitting))
    if grow:
        figure.set_figheight(figure.get_figheight() + 0.2 * (math.ceil(len(groups) / columns) - 1))
    # The names go in afterwards: some versions of matplotlib drop one with a leading underscore.
    blanks = ["group"] * len(groups)
    legend = figure.legend(
        handles, blanks, loc="outside upper left", ncols=columns, frameon=False, fontsize="small"
    )
    for text, group in zip(legend.get_texts(), groups, strict=True):
        text.set(text=group, **_TEXT)
