"""Learning curves: runs that were measured at different steps, put on one grid."""

from collections.abc import Sequence

import numpy as np

from canter.analysis.comparison import BAND_RESAMPLES, Comparison
from canter.analysis.reading import StoredRun
from canter.analysis.result_files import NO_SERIES, Series
from canter.analysis.statistics import Band, Floats, estimate_curve

_POINTS = 100


def env_curves(comparison: Comparison, env: str, *, by_time: bool = False) -> dict[str, Band]:
    """Each group's curve on one env, by step or by second, from the runs in the table."""
    bands = {}
    for group in comparison.by_env[env].groups:
        runs = [r for r in _runs(comparison, env, group) if not by_time or len(r.clock.steps)]
        curves = [_by_time(run) if by_time else run.curve for run in runs]
        if curves and len(x := _grid(curves, [run.met_target for run in runs])):
            bands[group] = _band(comparison, [_sample(curves, x)], x)
    return bands


def logged_curves(comparison: Comparison, env: str, name: str | None = None) -> dict[str, Band]:
    """The same for one of the runs' diagnostics, or with no name, for their training episodes."""
    bands = {}
    for group, scored in comparison.by_env[env].groups.items():
        every = [s.run.diagnostics.get(name, NO_SERIES) if name else s.run.training for s in scored]
        curves = [curve for curve in every if len(curve.steps)]
        if curves and len(x := _grid(curves, [False] * len(curves))):
            bands[group] = _band(comparison, [_sample(curves, x)], x)
    return bands


def overall_curves(comparison: Comparison) -> dict[str, Band]:
    """Each group's normalised curve over the shared envs, by share of each env's budget."""
    bands = {}
    for group in comparison.overall:
        strata: list[list[Series]] = []
        for env in comparison.shared:
            budget, scale = max(comparison.by_env[env].step, 1), comparison.scales[env]
            curves = [run.curve for run in _runs(comparison, env, group)]
            strata.append([Series(steps / budget, scale(values)) for steps, values in curves])
        if all(strata):
            start = max(curve.steps[0] for curves in strata for curve in curves)
            x = np.linspace(min(start, 1.0), 1.0, _POINTS + 1)
            bands[group] = _band(comparison, [_sample(curves, x) for curves in strata], x)
    return bands


def _runs(comparison: Comparison, env: str, group: str) -> list[StoredRun]:
    return [s.run for s in comparison.by_env[env].groups[group] if len(s.run.curve.steps)]


def _by_time(run: StoredRun) -> Series:
    steps, seconds = run.clock
    if steps[0] > 0:
        steps, seconds = np.append(0.0, steps), np.append(0.0, seconds)
    times = np.interp(run.curve.steps, steps, np.maximum.accumulate(seconds))
    return Series(times, run.curve.values)


def _grid(curves: Sequence[Series], met_target: Sequence[bool]) -> Floats:
    """Where every run has a value, since a curve that changed its seeds midway would jump.

    A run that met its target keeps its last value from there on.
    """
    ends = [curve.steps[-1] for curve in curves]
    open_ends = [end for end, met in zip(ends, met_target, strict=True) if not met]
    start, end = max(curve.steps[0] for curve in curves), min(open_ends, default=max(ends))
    x = np.unique(np.concatenate([curve.steps for curve in curves]))
    x = x[(x >= start) & (x <= end)]
    return x if len(x) <= _POINTS else np.linspace(start, end, _POINTS)


def _sample(curves: Sequence[Series], x: Floats) -> Floats:
    return np.stack([np.interp(x, *curve) for curve in curves], axis=-1)


def _band(comparison: Comparison, strata: Sequence[Floats], x: Floats) -> Band:
    return estimate_curve(strata, x, min(comparison.resamples, BAND_RESAMPLES), comparison.seed)
