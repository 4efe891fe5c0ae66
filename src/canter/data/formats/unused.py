"""Whether a column that is not read could say what would otherwise be inferred.

Every function here takes the first rows of such columns by name, as they are in the file.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.data.datasets import Dataset
from canter.data.formats.names import LATER, fold
from canter.data.formats.sequences import codes

Unused = Mapping[str, Any]


def possible_next_obs(dataset: Dataset, unused: Unused) -> str | None:
    """One that is named or shaped like a next observation, or that holds observed values."""
    for name, column in unused.items():
        words = set(fold(name).split("_"))
        if column.dtype.kind not in "biuf" or words & {"action", "actions", "reward", "rewards"}:
            continue
        if words & {*LATER, "after", "final", "successor"}:
            return name
        for leaf in dataset.obs:
            observed = np.asarray(leaf[: len(column)])
            if column[0].size > 1:
                if column[0].size == observed[0].size and not np.array_equal(column, observed):
                    return name
            elif _is_among(column.ravel(), observed.reshape(len(column), -1)):
                return name
    return None


def possible_ending(dataset: Dataset, unused: Unused) -> str | None:
    """A flag or a label that could tell the rows that are done apart, or name what they are."""
    for name, column in unused.items():
        if _is_label(column):
            done, labels = dataset.done[: len(column)], codes(column)
            elsewhere = np.unique(labels[~done])
            if len(elsewhere) == 1 and (labels[done] != elsewhere[0]).any():
                return name
    return None


def possible_break(dataset: Dataset, unused: Unused) -> str | None:
    """One that could mark an episode's end, an episode or an env, where nothing else does."""
    order = np.arange(len(dataset)) if dataset.order is None else dataset.order
    for name, column in unused.items():
        held = order < len(column)
        inside = ~dataset.in_order.ends[held][:-1] & (np.diff(np.flatnonzero(held)) == 1)
        if _is_label(column) and _could_break(column.ravel()[order[held]], inside):
            return name
    return None


def _is_label(column: Any) -> bool:
    return column[0].size == 1 and not (column.dtype.kind == "f" and (column % 1 != 0).any())


def _is_among(column: Any, observed: Any) -> bool:
    if len(np.unique(column)) < 3 or (observed == column[:, None]).all(0).any():
        return False
    if not _is_label(column):
        return any(np.isin(column, feature).mean() > 0.6 for feature in observed.T[:256])
    # Whole numbers recur by chance, so they must be the ones observed a few rows on.
    column, observed = column[:2048, None], observed[:2048, :256]
    lags = range(1, min(len(column) // 2, 64) + 1)
    shares = [(column[:-lag] == observed[lag:]).mean(0) for lag in lags]
    return bool((np.max(shares, 0) > np.maximum((column == observed).mean(0), 0.6)).any())


def _could_break(column: Any, inside: Any) -> bool:
    """``inside`` is true for the rows that are taken to lead to the next."""
    labels = codes(column)
    changes, count = labels[1:] != labels[:-1], labels.max() + 1
    if not (changes & inside).any():
        return False
    if count == 2:  # a flag, unless the rarer value marks only known ends, or only known starts
        rare = labels == np.bincount(labels).argmin()
        return bool((rare[:-1] & inside).any() and (rare[1:] & inside).any())
    if column.dtype.kind in "iuf" and (np.diff(column)[inside] == 1).mean() > 0.5:
        return bool((np.diff(column)[inside] != 1).any())  # a counter that skips or starts over
    in_turn = count <= len(labels) / 2 and (labels[count:] == labels[:-count]).mean() > 0.9
    return bool(in_turn or (changes.sum() == count - 1 and count <= len(labels) / 2))
