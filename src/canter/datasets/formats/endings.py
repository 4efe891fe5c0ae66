"""Whether an episode that a log only calls done terminated, or met a time limit. Legend: D rows.

Every function here takes a dataset whose rows are in order.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.datasets.transitions import Transitions

_PILE_UP = 3
"""A time limit shows as this many times more episodes of the greatest length than of any near."""


def ages(dataset: Transitions) -> NDArray[np.intp]:
    """[D] Each row's number in its episode, from 1, by the flags alone."""
    rows = np.arange(len(dataset))
    firsts = np.r_[True, (dataset.finished | dataset.flag("cut"))[:-1]]
    return rows - np.maximum.accumulate(np.where(firsts, rows, 0)) + 1


def truncated_at(dataset: Transitions, ends: Any) -> Transitions:
    """Those rows end their episodes, and were truncated unless they already say how."""
    return replace(dataset, truncated=dataset.flag("truncated") | (ends & ~dataset.finished))


def decided(dataset: Transitions, timed_out: Any) -> Transitions:
    """The rows that are only done were truncated where ``timed_out``, and else terminated."""
    done = dataset.flag("done")
    return replace(
        dataset,
        terminated=dataset.flag("terminated") | (done & np.logical_not(timed_out)),
        truncated=dataset.flag("truncated") | (done & timed_out),
        done=None,
    ).sure_of("done")


def with_time_limit(dataset: Transitions, limit: int, age: Any) -> Transitions:
    """Every episode that lasts ``limit`` steps is truncated there, marked or not."""
    at_limit = age % limit == 0
    if dataset.done is not None:
        dataset = decided(dataset, at_limit)
    return truncated_at(dataset, at_limit)


def evident_timeouts(dataset: Transitions, age: Any) -> Any:
    """[D] Which of the rows that are done met a time limit, or None if the log does not show."""
    done, finished = dataset.done, dataset.finished
    if done.all() or not done.any():  # one step is all there is to a bandit
        return np.zeros(len(dataset), bool)
    limit, counts = age.max(), np.bincount(age[finished], minlength=age.max() + 1)
    near = counts[max(limit - max(limit // 5, 2), 0) : limit].max()
    if counts[limit] < _PILE_UP * (near + 1) or _pays_at_the_end(dataset, done & (age == limit)):
        return None
    if counts[1] >= counts.sum() / 3:  # rather envs that end together, in rows side by side
        return None
    # An env's first and last episodes may be short only because the log starts or stops there.
    rows, firsts = np.arange(len(dataset)), dataset.flag("first")
    edges = (age > rows) | firsts[np.maximum(rows - age + 1, 0)] | np.r_[firsts[1:], True]
    short = done & (age < limit)
    if not (short & ~edges).any() and counts[limit] >= _PILE_UP * (finished & edges).sum():
        return done
    return age == limit


def _pays_at_the_end(dataset: Transitions, lasts: Any) -> bool:
    """A task may always take as long. It then shows in a reward that only its last step has."""
    if dataset.reward is None or not lasts.any():
        return False
    usual = dataset.reward[~dataset.finished]
    return bool((usual == usual[0]).all() and (dataset.reward[lasts] != usual[0]).mean() > 0.5)
