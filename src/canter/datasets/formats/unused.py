"""Whether a column that is not read could say what would otherwise be inferred.

Every function here takes the first rows of such columns by name, as they are in the file.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.datasets.formats import motion
from canter.datasets.formats.names import LATER, fold
from canter.datasets.formats.sequences import codes
from canter.datasets.transitions import Transitions, ordered_rows

Unused = Mapping[str, Any]


def possible_next_obs(dataset: Transitions, unused: Unused) -> str | None:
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


def possible_ending(dataset: Transitions, unused: Unused) -> str | None:
    """A flag or a label that could tell the rows that are done apart, or name what they are."""
    for name, column in unused.items():
        if _is_label(column):
            done, labels = dataset.done[: len(column)], codes(column)
            elsewhere = np.unique(labels[~done])
            if len(elsewhere) == 1 and (labels[done] != elsewhere[0]).any():
                return name
    return None


def possible_break(dataset: Transitions, unused: Unused, marked: bool) -> str | None:
    """One that could tell of an env or an episode, or of time limits unless they are ``marked``."""
    order = ordered_rows(dataset)
    for name, column in unused.items():
        if not _is_label(column):
            continue
        held = np.flatnonzero(order < len(column))
        inside = ~dataset.in_order.ends[held[:-1]] & (np.diff(held) == 1)
        values = column.ravel()[order[held]]
        labels = codes(values)
        changes = (labels[1:] != labels[:-1]) & inside
        if changes.any() and (
            (dataset.order is None and _counts_out_of_step(values, inside))
            or _takes_turns(labels, inside)
            or (not marked and _marks_ends(labels, inside))
            or motion.jumps_after(dataset.in_order, held[:-1][changes])
        ):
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


def _counts_out_of_step(values: Any, inside: Any) -> bool:
    """A counter that skips or starts over, or the row numbers from before a shuffle.

    ``inside`` is true for the rows that are taken to lead to the next.
    """
    if values.dtype.kind not in "iuf":
        return False
    by_one = np.diff(values.astype(np.float64)) == 1
    numbers_rows = len(np.unique(values)) == len(values) == np.ptp(values) + 1
    return bool((numbers_rows or by_one[inside].mean() > 0.5) and not by_one[inside].all())


def _takes_turns(labels: Any, inside: Any) -> bool:
    """It goes round and round, and not just once in each episode, as a count of steps does."""
    count = labels.max() + 1
    if count > len(labels) / 2 or len(np.unique(labels[:count])) < count:
        return False
    goes_round = (labels[count:] == labels[:-count]).mean() > 0.9
    return bool(goes_round and inside[labels[:-1] == count - 1].any())


def _marks_ends(labels: Any, inside: Any) -> bool:
    """Names that never come back, or a flag that is up at more than known ends or known starts."""
    if (count := labels.max() + 1) == 2:
        rare = labels == np.bincount(labels).argmin()
        return bool((rare[:-1] & inside).any() and (rare[1:] & inside).any())
    return bool((np.diff(labels) != 0).sum() == count - 1 and count <= len(labels) / 2)
