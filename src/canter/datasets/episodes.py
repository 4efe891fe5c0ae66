"""Which rows make up an episode, also where several envs wrote into one log. Legend: D rows."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from canter.core.errors import UsageError
from canter.core.spaces import Leaves
from canter.datasets.columns import spans

if TYPE_CHECKING:
    from canter.datasets.dataset import Dataset

_MOST_ENVS = 4096
_COMPARED = 512
"""Rows whose next observation is looked for among the rows after them."""


def ends(dataset: Dataset) -> NDArray[np.bool_]:
    found = dataset.finished | dataset.flag("cut")
    found[-1] = True
    # Shuffled rows carry no flag, but they do not join up.
    for now, after in zip(dataset.obs, dataset.next_obs or (), strict=False):
        for span in spans(now):
            begins = now[span.start + 1 : span.stop + 1]
            rows = slice(span.start, span.start + len(begins))
            found[rows] |= (after[rows] != begins).any(tuple(range(1, now.ndim)))
    return found


def returns(dataset: Dataset) -> NDArray[np.float64]:
    if dataset.reward is None:
        raise UsageError("the dataset has no rewards, so it has no returns. Add reward.")
    reward = np.asarray(dataset.reward, np.float64)
    if dataset.final_reward is not None:
        reward = reward + dataset.final_reward
    lasts = np.flatnonzero(dataset.ends)
    finished = dataset.finished[lasts]
    # Among shuffled rows, the one after an episode's end need not begin another.
    if (~finished[:-1]).sum() > max((~dataset.ends).sum(), 1):
        return np.zeros(0)
    firsts = np.r_[0, lasts[:-1] + 1]
    begun = np.r_[True, finished[:-1]] | dataset.flag("first")[firsts]
    return np.add.reduceat(reward, firsts)[finished & begun]


def ordered_rows(dataset: Dataset) -> NDArray[np.int64]:
    """The numbers of its rows [D], episode by episode."""
    return np.arange(len(dataset)) if dataset.order is None else dataset.order


def with_order(dataset: Dataset) -> Dataset:
    """With ``order``, if the next observations show that envs took turns to write a row."""
    if dataset.order is not None or (count := _count_envs(dataset)) == 1:
        return dataset
    return by_env(dataset, np.arange(len(dataset)) % count)


def by_env(dataset: Dataset, env: Any) -> Dataset:
    """With the rows of each env [D] one after another in ``order``."""
    order = np.argsort(env, kind="stable")
    changes = env[order][1:] != env[order][:-1]
    if not changes.any():
        return dataset
    cut, first = dataset.flag("cut").copy(), dataset.flag("first").copy()
    cut[order[:-1][changes]] = first[order[1:][changes]] = True
    return replace(dataset, order=order, cut=cut & ~dataset.finished, first=first)


def _count_envs(dataset: Dataset) -> int:
    """How many rows further on a row's next observation is found again."""
    rows = np.flatnonzero(~(dataset.finished | dataset.flag("cut"))[:_COMPARED])
    rows = rows[rows < len(dataset) - 1]
    if dataset.next_obs is None or not len(rows):
        return 1
    after = _digests(dataset.next_obs, dataset.obs, rows[-1] + 1)[rows]
    adjacent = (after == _digests(dataset.obs, dataset.obs, rows[-1] + 2)[rows + 1]).mean()
    if adjacent > 0.9:
        return 1
    now = _digests(dataset.obs, dataset.obs, _COMPARED + _MOST_ENVS)
    shares = [0.0]
    for count in range(1, min(_MOST_ENVS, len(dataset) // 2) + 1):
        inside = rows + count < len(now)
        shares.append((after[inside] == now[rows[inside] + count]).sum() / max(inside.sum(), 2))
    best = int(np.argmax(np.array(shares) >= max(shares) - 0.05))
    return best if shares[best] > max(adjacent + 0.1, 0.6) else 1


def _digests(leaves: Leaves, like: Leaves, count: int) -> NDArray[np.int64]:
    """A number for each of the first rows, the same where they are equal."""
    pairs = list(zip(leaves, like, strict=True))
    return np.array(
        [
            hash(tuple(np.asarray(x[row], y.dtype).tobytes() for x, y in pairs))
            for row in range(min(count, len(leaves[0])))
        ]
    )
