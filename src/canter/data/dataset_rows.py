"""Some of a dataset's rows as a dataset of their own, with no copy of its large columns."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from canter.core.errors import UsageError, notice
from canter.data.dataset_columns import ARRAYS, TREES, Picked

if TYPE_CHECKING:
    from canter.data.datasets import Dataset


def paired_with_next(dataset: Dataset) -> Dataset:
    terminated, ends = dataset.flag("terminated"), dataset.ends
    rows = np.flatnonzero(terminated | ~ends)
    where = dataset.origin.file or "the dataset"
    if not len(rows):
        raise UsageError(
            f"no row of {where} is followed by its next step, so no transition is complete. "
            "Log the next observations, or check the columns that end an episode."
        )
    if dropped := len(dataset) - len(rows):
        notice(
            f"dropped {dropped:,} of the {len(dataset):,} rows of {where}, whose next observation "
            "is unknown: each is the last of an episode that did not terminate."
        )
    following = rows + ~terminated[rows]
    now_last = (ends & ~terminated)[following]
    timed_out = dataset.flag("truncated")
    truncated = timed_out[rows] | (now_last & timed_out[following])
    return replace(
        _pick(dataset, rows) if dropped else dataset,
        next_obs=tuple(Picked(leaf, following) for leaf in dataset.obs),
        next_mask=None if dataset.mask is None else Picked(dataset.mask, following),
        truncated=truncated,
        cut=now_last & ~truncated,
    )


def split(dataset: Dataset, share: float, rng: np.random.Generator) -> tuple[Dataset, Dataset]:
    if not (isinstance(share, Real) and 0 < share < 1) or len(dataset) < 2:
        raise UsageError(
            f"cannot hold out a share of {share!s:.40} from {len(dataset):,} rows. Give a share "
            "between 0 and 1, and at least 2 rows."
        )
    wanted = min(max(round(share * len(dataset)), 1), len(dataset) - 1)
    lengths = np.diff(np.flatnonzero(dataset.ends), prepend=-1)
    order = rng.permutation(len(lengths))
    count = np.abs(lengths[order].cumsum() - wanted).argmin() + 1
    held = np.repeat(order.argsort() < count, lengths)
    rest = len(dataset) - wanted
    if not (wanted / 2 <= held.sum() <= wanted * 2 and (~held).sum() >= rest / 2):
        start = rng.integers(rest + 1)
        held[:] = False
        held[start : start + wanted] = True
    return _pick(dataset, np.flatnonzero(~held)), _pick(dataset, np.flatnonzero(held))


def _pick(dataset: Dataset, rows: NDArray[np.intp]) -> Dataset:
    """These rows, in rising order. Columns of one scalar a row are small enough to copy."""
    changes: dict[str, Any] = {}
    for name in (*TREES, *ARRAYS):
        if isinstance(column := getattr(dataset, name), tuple):
            changes[name] = tuple(Picked(leaf, rows) for leaf in column)
        elif column is not None:
            changes[name] = Picked(column, rows) if column.ndim > 1 else column[rows]
    finished = (dataset.flag("terminated") | dataset.flag("truncated"))[rows]
    changes["cut"] = dataset.flag("cut")[rows] | (np.r_[np.diff(rows) > 1, False] & ~finished)
    return replace(dataset, **changes, origin=dataset.origin.pick(rows), source=None)
