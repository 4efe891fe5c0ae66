"""Sequences of a dataset's rows, for a memory. Legend: W steps of a window, Q sequences."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.actions import ActionLayout
from canter.core.errors import UsageError
from canter.datasets.dataset import Dataset


def require_order(data: Dataset, what: str = "a memory") -> None:
    if data.is_shuffled:
        raise UsageError(
            f"{what} learns from steps in their order, and in {data.origin.name} most rows do "
            "not lead to the next. Sort them by episode and step, or leave that out."
        )


def window_rows(data: Dataset, starts: NDArray[np.int64], length: int, burn_in: int) -> Any:
    """[W, Q]. Sequences go round from the last row to the first, so that all rows count alike."""
    return (starts + np.arange(-burn_in, length)[:, None]) % len(data)


def chunk_rows(data: Dataset, starts: NDArray[np.int64], length: int) -> Any:
    """[Q, length]. Past its episode's end, a chunk stays at the last row."""
    rows = np.minimum(starts[:, None] + np.arange(length), len(data) - 1)
    ends = data.ends[rows]
    return starts[:, None] + (ends.cumsum(1) - ends == 0).cumsum(1) - 1


def window_columns(data: Dataset, rows: Any, layout: ActionLayout) -> tuple[Any, ...]:
    """A ``Window``'s obs, action, reward and first."""
    batch = data.batch(rows.ravel(), layout)
    reward = None if data.reward is None else np.asarray(data.reward[rows.ravel()], np.float32)
    return batch.obs, batch.action, reward, data.ends[rows - 1]
