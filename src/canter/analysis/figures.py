"""A comparison's figures. They are built without pyplot, so they need no display."""

import functools
import io
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.analysis.comparison import ALL_ENVS, Comparison
from canter.analysis.curves import env_curves, logged_curves, overall_curves
from canter.analysis.drawing import (
    FAINT,
    TEXT,
    WIDTH,
    add_legend,
    colour,
    draw_bands,
    draw_bars,
    draw_limit,
    draw_line,
    make_panels,
    mark_hidden,
)
from canter.analysis.reading import DIAGNOSTICS, TRAINING
from canter.analysis.variation import variations
from canter.analysis.variation_figure import draw_variations
from canter.core.errors import require, unknown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_OF_LINES = ("curves", "seeds", "training", "time", "profiles", "diagnostics")
_MOST_POINTS = 300
_VARYING = {"svg": ("Date", "Creator", "Format", "Type"), "pdf": ("CreationDate",)}


def draw(
    comparison: Comparison, kind: str, size: tuple[float, float] | None = None, wide: bool = False
) -> "Figure":
    """A ``wide`` one fills the page, even with a single panel."""
    is_logged = any(kind in run.diagnostics for run in comparison.runs) and kind not in _KINDS
    by_name = _diagnostics if is_logged else _varied
    figure: Any = _KINDS[kind](comparison) if kind in _KINDS else by_name(comparison, kind)
    if wide:
        figure.set_figwidth(WIDTH)
    if size is not None:
        figure.set_size_inches(size)
    if kind in _OF_LINES or is_logged:
        for axes in figure.axes:
            mark_hidden(axes, comparison)
        add_legend(figure, comparison, grow=size is None)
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
    figure, panels = make_panels([*comparison.by_env, *[ALL_ENVS] * overall], 2.9)
    for axes, (env, on_env) in zip(panels, comparison.by_env.items(), strict=False):
        bands = env_curves(comparison, env)
        draw_bands(axes, comparison, bands, "steps", _curve_label(comparison, env))
        _by_step(axes)
        _levels(axes, comparison, env)
        draw_limit(axes, comparison, comparison.metric, env)
        if any(band.x[-1] > 1.05 * on_env.step for band in bands.values()):
            axes.axvline(on_env.step, color=FAINT, linestyle=":", linewidth=1)
    if overall:
        label = f"normalised {comparison.metric}"
        draw_bands(panels[-1], comparison, overall_curves(comparison), "share of the budget", label)
        _levels(panels[-1], comparison, ALL_ENVS)
    return figure


def _seeds(comparison: Comparison) -> "Figure":
    figure, panels = make_panels(list(comparison.by_env), 2.9)
    for axes, (env, on_env) in zip(panels, comparison.by_env.items(), strict=False):
        for group, scored in on_env.groups.items():
            for steps, values in (s.run.curve for s in scored if len(s.run.curve.steps)):
                kept = np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS).round().astype(int))
                draw_line(axes, comparison, group, steps[kept], values[kept], linewidth=0.9)
        draw_bands(axes, comparison, {}, "steps", _curve_label(comparison, env))
        _by_step(axes)
        _levels(axes, comparison, env)
    return figure


def _training(comparison: Comparison) -> "Figure":
    figure, panels = make_panels(list(comparison.by_env), 2.9)
    for axes, env in zip(panels, comparison.by_env, strict=False):
        label = f"{comparison.metric} ({TRAINING})"
        draw_bands(axes, comparison, logged_curves(comparison, env), "steps", label)
        _by_step(axes)
    return figure


def _diagnostics(comparison: Comparison, only: str | None = None) -> "Figure":
    shown = []
    for env, on_env in comparison.by_env.items():
        logged = sorted({name for s in on_env.scored for name in s.run.diagnostics})
        usual = [name for kind in DIAGNOSTICS for name in logged if name.startswith(kind)]
        shown += [(env, name) for name in dict.fromkeys(usual + logged) if only in (None, name)]
    several = len(comparison.by_env) > 1
    figure, panels = make_panels([f"{env}\n" * several + name for env, name in shown], 2.2)
    for axes, (env, name) in zip(panels, shown, strict=False):
        draw_bands(axes, comparison, logged_curves(comparison, env, name), "steps", "")
        draw_limit(axes, comparison, name.removeprefix("eval/"), env)
        _by_step(axes)
    return figure


def _by_step(axes: "Axes") -> None:
    axes.xaxis.set_major_formatter(require("matplotlib.ticker", "report").EngFormatter(sep=""))


def _levels(axes: "Axes", comparison: Comparison, env: str) -> None:
    """A level line for each baseline, beside the curves."""
    if x := [end for line in axes.lines for end in np.asarray(line.get_xdata())[[0, -1]]]:
        for r in (r for r in comparison.results if r.env == env and r.group in comparison.stored):
            draw_line(axes, comparison, r.group, [min(x), max(x)], [r.score.value] * 2)


def _time(comparison: Comparison) -> "Figure":
    figure, panels = make_panels(list(comparison.by_env), 2.9)
    for axes, env in zip(panels, comparison.by_env, strict=False):
        bands = env_curves(comparison, env, by_time=True)
        end = max((band.x[-1] for band in bands.values()), default=0)
        unit, size = ("hours", 3600) if end > 7200 else ("minutes", 60)
        if end <= 300:
            unit, size = "seconds", 1
        bands = {group: band._replace(x=band.x / size) for group, band in bands.items()}
        draw_bands(axes, comparison, bands, f"wall-clock {unit}", _curve_label(comparison, env))
        _levels(axes, comparison, env)
    return figure


def _intervals(comparison: Comparison) -> "Figure":
    envs = [*comparison.by_env, *[ALL_ENVS] * comparison.aggregated]
    figure, panels = make_panels(envs, 0.95 + 0.3 * len(comparison.groups))
    for axes, env in zip(panels, envs, strict=False):
        results = [result for result in comparison.results if result.env == env]
        draw_bars(axes, comparison, comparison.groups, {r.group: r.score for r in results})
        on_env = comparison.by_env.get(env)
        label = comparison.scored_as if on_env else f"normalised {comparison.metric}"
        axes.set_xlabel(f"IQM of {label}", **TEXT)
        draw_limit(axes, comparison, comparison.metric, env, upright=True)
        for group in (g for g in on_env.groups if g not in comparison.stored) if on_env else ():
            scores = comparison.by_env[env].scores(group)
            row = np.full(len(scores), comparison.groups.index(group) + 0.3)
            axes.plot(scores, row, "|", color=colour(comparison, group), markersize=5, alpha=0.7)
    return figure


def _baselines(comparison: Comparison) -> "Figure":
    shown = list(dict.fromkeys((x.env, x.baseline) for x in comparison.pairings))
    groups = [g for g in comparison.groups if any(x.group == g for x in comparison.pairings)]
    titles = [f"{env}, against {baseline}" for env, baseline in shown]
    figure, panels = make_panels(titles, 0.95 + 0.3 * max(len(groups), 1))
    for axes, pair in zip(panels, shown, strict=False):
        own = [x for x in comparison.pairings if (x.env, x.baseline) == pair]
        draw_bars(axes, comparison, groups, {x.group: x.difference for x in own})
        axes.axvline(0, color=FAINT, linestyle=":", linewidth=1)
        axes.set_xlabel(f"difference in {comparison.scored_as}", **TEXT)
    return figure


def _varied(comparison: Comparison, option: str | None = None) -> "Figure":
    found = variations(comparison)
    options = [each.option for each in found]
    if option not in (None, *options):
        logged = [name for run in comparison.runs for name in run.diagnostics]
        raise unknown("figure", option, dict.fromkeys([*_KINDS, *options, *logged]))
    return draw_variations(comparison, [each for each in found if option in (None, each.option)])


def _improvement(comparison: Comparison) -> "Figure":
    results = [result for result in comparison.results if result.improvement]
    envs, rivals = list(dict.fromkeys(r.env for r in results)), comparison.groups[1:]
    figure, panels = make_panels(envs, 0.95 + 0.3 * max(len(rivals), 1))
    for axes, env in zip(panels, envs, strict=False):
        chances = {r.group: r.improvement for r in results if r.env == env and r.improvement}
        draw_bars(axes, comparison, rivals, chances)
        axes.axvline(0.5, color=FAINT, linestyle=":", linewidth=1)
        axes.set_xlim(-0.04, 1.04)
        over = {r.rival for r in results if r.env == env}
        rival = over.pop() if len(over) == 1 else "the first with its env_kwargs"
        axes.set_xlabel(f"P(better than {rival})", **TEXT)
    return figure


def _profiles(comparison: Comparison) -> "Figure":
    figure, (axes,) = make_panels([ALL_ENVS] if comparison.aggregated else comparison.shared, 3.2)
    labels = (f"normalised {comparison.metric}", "share of runs above it")
    draw_bands(axes, comparison, comparison.profiles(), *labels, stairs=True)
    axes.set_ylim(-0.03, 1.03)
    return figure


_KINDS: dict[str, Callable[[Comparison], "Figure"]] = {
    "curves": _curves,
    "seeds": _seeds,
    "training": _training,
    "time": _time,
    "diagnostics": _diagnostics,
    "varied": _varied,
    "baselines": _baselines,
    "intervals": _intervals,
    "improvement": _improvement,
    "profiles": _profiles,
}


def _curve_label(comparison: Comparison, env: str) -> str:
    sources = {s.run.source for s in comparison.by_env[env].scored if not s.run.is_baseline}
    return f"{comparison.metric} ({' + '.join(sorted(sources))})"
