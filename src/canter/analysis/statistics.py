"""Estimates over training seeds, with stratified bootstrap intervals.

The definitions are those of the rliable package. A *stratum* holds one env's scores, one row for
each training seed. Strata may differ in size, and every env still counts equally.

Shapes: ``S`` seeds, ``E`` episodes, ``R`` resamples, ``P`` points of a curve or thresholds of a
profile.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

RESAMPLES = 10_000
_PERCENTILES = (2.5, 97.5)
_T_DRAWS = 200_000
"""They give a quantile of Student's t to within about 1%, with no need of SciPy."""
_UNANIMOUS = 6
"""The fewest episodes that all fall one way by chance less than 5% of the time."""


class Estimate(NamedTuple):
    """A value and its 95% interval, which is ``None`` where a stratum has a single seed."""

    value: float
    low: float | None
    high: float | None


class Band(NamedTuple):
    """An estimate at each ``x``, all ``[P]``. The ends are NaN where there is no interval."""

    x: Floats
    value: Floats
    low: Floats
    high: Floats


def iqm(strata: Sequence[Floats]) -> Floats:
    """The mean of the middle half of the pooled scores: each ``[..., S]`` -> ``[...]``.

    A quarter, rounded down, is cut from each end, so up to three scores give their plain mean.
    """
    pooled = np.concatenate(strata, axis=-1)
    sizes = [stratum.shape[-1] for stratum in strata]
    count = sum(sizes)
    cut = count // 4
    if len(set(sizes)) == 1:
        return np.sort(pooled, axis=-1)[..., cut : count - cut].mean(axis=-1)
    order = np.argsort(pooled, axis=-1)
    weights = np.repeat([count / len(sizes) / size for size in sizes], sizes)[order]
    edges = np.clip(weights.cumsum(axis=-1), cut, count - cut)
    kept = np.diff(edges, axis=-1, prepend=cut)
    return (np.take_along_axis(pooled, order, axis=-1) * kept).sum(axis=-1) / (count - 2 * cut)


def estimate_iqm(strata: Sequence[Floats], resamples: int = RESAMPLES, seed: int = 0) -> Estimate:
    """The interquartile mean of strata of shape ``[S]``."""
    value = float(iqm(strata))
    if not _can_resample(strata):
        return Estimate(value, None, None)
    rng = np.random.default_rng(seed)
    draws = iqm([stratum[_draw(rng, len(stratum), resamples)] for stratum in strata])
    return Estimate(value, *np.percentile(draws, _PERCENTILES).tolist())


def estimate_improvement(
    ours: Sequence[Floats], theirs: Sequence[Floats], resamples: int = RESAMPLES, seed: int = 0
) -> Estimate:
    """The chance that one of our runs beats one of theirs on a random env. A tie counts half."""
    rng = np.random.default_rng(seed)
    value, draws = 0.0, np.zeros(resamples)
    for x, y in zip(ours, theirs, strict=True):
        wins = (x[:, None] > y) + 0.5 * (x[:, None] == y)
        value += float(wins.mean())
        # Counting how often each seed is drawn avoids an [R, S, S] array.
        pairs = (_counts(rng, len(x), resamples) @ wins) * _counts(rng, len(y), resamples)
        draws += pairs.sum(axis=-1) / wins.size
    if not _can_resample([*ours, *theirs]):
        return Estimate(value / len(ours), None, None)
    return Estimate(value / len(ours), *np.percentile(draws / len(ours), _PERCENTILES).tolist())


def estimate_difference(ours: Floats, unpaired: Floats | None = None) -> Estimate:
    """The mean of ``ours``, ``[S, E]``, less that of any ``unpaired`` episodes.

    All seeds play the same episodes, so more seeds do not average away the luck of those. Each
    source of luck has its own standard error and Student's t, and the interval is that of their
    sum (Behrens and Fisher). For one seed, it is the paired t interval.
    """
    others = [] if unpaired is None else [unpaired]
    value = float(ours.mean() - sum(each.mean() for each in others))
    return _with_interval(value, [ours.mean(axis=0), *others], [ours])


def estimate_contrast(ours: Floats, theirs: Floats) -> Estimate:
    """The same between two groups, ``[S, E]`` and ``[S', E]``, that played the same episodes."""
    by_episode = ours.mean(axis=0) - theirs.mean(axis=0)
    return _with_interval(float(by_episode.mean()), [by_episode], [ours, theirs])


def _with_interval(
    value: float, by_episode: Sequence[Floats], groups: Sequence[Floats]
) -> Estimate:
    """The ``groups`` have played the first of ``by_episode``."""
    if (fewest := min(map(len, by_episode))) < 2:
        return Estimate(value, None, None)
    parts = [(x.var(ddof=1) / len(x), len(x) - 1) for x in by_episode]
    for group in (group for group in groups if len(group) > 1):
        (seeds, episodes), by_seed = group.shape, group.mean(axis=1)
        # What is left to neither is in the spread of the seeds too, and counts once.
        left = group - by_seed[:, None] - group.mean(axis=0) + group.mean()
        twice = (left**2).sum() / ((seeds - 1) * (episodes - 1) * group.size)
        parts[0] = (max(parts[0][0] - twice, 0.0), episodes - 1)
        parts.append((by_seed.var(ddof=1) / seeds, seeds - 1))
    draws = sum(np.sqrt(variance) * _t_draws(n, k) for k, (variance, n) in enumerate(parts))
    half = float(np.percentile(np.abs(draws), 95))
    if half <= 1e-9 * abs(value) and fewest < _UNANIMOUS:
        return Estimate(value, None, None)
    return Estimate(value, value - half, value + half)


def estimate_paired_improvement(
    strata: Sequence[Floats], resamples: int = RESAMPLES, seed: int = 0
) -> Estimate:
    """The chance that a run's mean difference is above 0, from strata of shape ``[S, E]``."""
    rng = np.random.default_rng(seed)
    value, draws = 0.0, np.zeros(resamples)
    for stratum in strata:
        seeds, episodes = stratum.shape
        value += float(np.heaviside(stratum.sum(axis=1), 0.5).mean())
        # In parts, since an evaluation may have very many episodes.
        for part in np.array_split(draws, min(1 + resamples * episodes // 10**6, resamples)):
            wins = np.heaviside(_counts(rng, episodes, len(part)) @ stratum.T, 0.5)
            part += (wins * _counts(rng, seeds, len(part))).mean(axis=1)
    if min(min(stratum.shape) for stratum in strata) < 2:
        return Estimate(value / len(strata), None, None)
    ends = np.percentile(draws / len(strata), _PERCENTILES).tolist()
    return Estimate(value / len(strata), *ends)


def estimate_profile(
    strata: Sequence[Floats], thresholds: Floats, resamples: int = RESAMPLES, seed: int = 0
) -> Band:
    """The share of runs that score above each threshold, from strata of shape ``[S]``."""
    rng = np.random.default_rng(seed)
    value, draws = np.zeros(len(thresholds)), np.zeros((resamples, len(thresholds)))
    for stratum in strata:
        above = (stratum[:, None] > thresholds).astype(np.float64)
        value += above.mean(axis=0)
        draws += _counts(rng, len(stratum), resamples) @ above / len(stratum)
    if not _can_resample(strata):
        draws[:] = np.nan
    low, high = np.percentile(draws / len(strata), _PERCENTILES, axis=0)
    return Band(thresholds, value / len(strata), low, high)


def estimate_curve(
    strata: Sequence[Floats], x: Floats, resamples: int = RESAMPLES, seed: int = 0
) -> Band:
    """The interquartile mean at each point, from strata of shape ``[P, S]``."""
    low, high = np.full((2, len(x)), np.nan)
    if _can_resample([stratum[0] for stratum in strata]):
        rng = np.random.default_rng(seed)
        # Whole runs are resampled, so that the band is as smooth as the curves are.
        drawn = [_draw(rng, stratum.shape[1], resamples) for stratum in strata]
        for point in range(len(x)):
            draws = iqm([s[point][rows] for s, rows in zip(strata, drawn, strict=True)])
            low[point], high[point] = np.percentile(draws, _PERCENTILES)
    return Band(x, iqm(strata), low, high)


@functools.lru_cache(16)
def _t_draws(degrees: int, stream: int) -> Floats:
    return np.random.default_rng(stream).standard_t(degrees, _T_DRAWS)


def _can_resample(strata: Sequence[Floats]) -> bool:
    return all(len(stratum) > 1 for stratum in strata)


def _draw(rng: np.random.Generator, size: int, resamples: int) -> NDArray[np.int64]:
    return rng.integers(size, size=(resamples, size))


def _counts(rng: np.random.Generator, size: int, resamples: int) -> Floats:
    """How often each seed occurs in each resample: ``[R, S]``."""
    cells = _draw(rng, size, resamples) + size * np.arange(resamples)[:, None]
    counts = np.bincount(cells.ravel(), minlength=resamples * size)
    return counts.reshape(resamples, size).astype(np.float64)
