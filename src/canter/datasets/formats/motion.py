"""Resets and changes of env that no column marks, but that show as jumps in the observations.

Every function here takes a dataset whose rows are in order. Legend: R the first rows, F features.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.spaces import Leaves
from canter.datasets.columns import CHUNK_SCALARS
from canter.datasets.formats.endings import ages
from canter.datasets.transitions import Transitions

_JUMP = 3
"""A move is a jump at this many times the usual one."""
_MOST_ENVS = 64
_MOST_ROWS = 30_000
_LONGEST_LIMIT = 10_001


def jumps_after(dataset: Transitions, rows: Any) -> bool:
    """Whether the observations move much further after those rows than after others."""
    moves = _lengths(np.diff(_features(dataset, dataset.obs), axis=0))
    chosen = np.isin(np.arange(len(moves)), rows)
    others = ~chosen & ~dataset.ends[: len(moves)]
    if not (chosen.any() and others.any()):
        return False
    return bool(np.median(moves[chosen]) > _JUMP * np.median(moves[others]))


def envs_in_turn(dataset: Transitions) -> int | None:
    """A number of rows after which observations are much more alike than any nearer ones."""
    features, age = _features(dataset, dataset.obs)[:2048, :256], ages(dataset)[:2048]
    moves = []
    for lag in range(1, _MOST_ENVS + 1):
        inside = np.flatnonzero(age[: len(features)] > lag)
        if len(inside) < 8:
            break
        moves.append(np.median(_lengths(features[inside] - features[inside - lag])))
        if lag > 1 and moves[1] > 1.5 * moves[0]:  # one path, which may well come round again
            break
        if lag > 1 and 0 < 1.6 * moves[-1] < min(moves[:-1]):
            return lag
    return None


def unmarked_time_limit(dataset: Transitions) -> int | None:
    """A number of steps after which the observations jump, time and again."""
    moves = _lengths(np.diff(_features(dataset, dataset.obs), axis=0))
    inside, age = ~dataset.ends[: len(moves)], ages(dataset)[: len(moves)]
    if not inside.any() or not (usual := np.median(moves[inside])):
        return None
    moves, age = moves[inside], age[inside]
    jumps = moves > _JUMP * usual
    for limit in np.unique(age[jumps & (age > 2)][:64]).tolist():
        due = age % limit == 0
        if due.sum() >= 3 and (due & jumps).sum() >= 0.7 * max(due.sum(), jumps.sum()):
            return limit
    return _beyond_chance(moves, age)


def _beyond_chance(moves: Any, age: Any) -> int | None:
    """Where steps are large, a reset is no outlier, but moves at its multiples still rank high."""
    # Each is exponential with mean 1 if moves do not depend on age.
    rarity = -np.log1p(-np.searchsorted(np.sort(moves), moves) / len(moves))
    totals, counts = np.bincount(age, rarity), np.bincount(age)
    found, best = None, 0.0
    for limit in range(3, min(len(counts), _LONGEST_LIMIT)):
        total, count = totals[limit::limit].sum(), counts[limit::limit].sum()
        if (margin := total - 2 * count - 14) > best and count >= 3:
            found, best = limit, margin
    return found


def without_resets(dataset: Transitions) -> Transitions:
    """A vector env resets by itself, and a plain log of it holds each reset as if it were a step.

    It is the last step, where that shows the next episode's first observation, or an extra one.
    """
    now, after = _features(dataset, dataset.obs), _features(dataset, dataset.next_obs or ())
    finished, moves = dataset.finished, _lengths(after - now)
    lasts = np.flatnonzero(finished[: len(now) - 1] & ~dataset.flag("first")[1 : len(now)])
    if len(lasts) < 3 or (after[lasts] != now[lasts + 1]).any():
        return dataset
    jump = _JUMP * np.median(moves)
    extra = np.r_[False, finished[:-1]] & ~dataset.flag("first")
    if np.median(moves[lasts + 1]) > jump > 0 and not dataset.reward[extra].any():
        return replace(dataset, incomplete=dataset.flag("incomplete") | extra)
    if np.median(moves[lasts]) > jump > 0 and (finished & ~dataset.flag("terminated")).any():
        return replace(dataset, incomplete=dataset.flag("incomplete") | finished)
    return dataset


def _features(dataset: Transitions, leaves: Leaves) -> Any:
    """[R, F] in units of each feature's deviation. Codes are left out, as they have no distance."""
    rows = slice(min(max(CHUNK_SCALARS // dataset.spec.obs.size, 2), _MOST_ROWS))

    def flat(tree: Leaves) -> Any:
        pairs = zip(dataset.spec.obs.leaves, tree, strict=True)
        parts = [np.asarray(x[rows], np.float64) * (leaf.kind == "box") for leaf, x in pairs]
        return np.hstack([x.reshape(len(x), -1) for x in parts])

    deviation = flat(dataset.obs).std(0)
    return flat(leaves) / np.where(deviation > 0, deviation, 1)


def _lengths(moves: Any) -> Any:
    return np.linalg.norm(moves, axis=1)
