"""Shuffled minibatches of one fixed size, so that one graph serves every round."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.batches import Draw, Source


class Minibatches:
    """Holds a round's columns in tensors that stay in place from round to round.

    An update receives a dict of the columns' rows, and ``weight`` [B], which sums to 1. A short
    last batch is padded with rows of weight 0, so the mean of ``x`` is ``(weight * x).sum()``.
    """

    def __init__(self, batch_size: int | None, rng: np.random.Generator) -> None:
        self._batch_size = batch_size
        self._rng = rng
        self._count = self._capacity = 0
        self._source = Source({}, _read)

    def load(self, **columns: Tensor | tuple[Tensor, ...] | None) -> None:
        """Set columns of equal length. Those not named keep their rows."""
        lengths = [len(_parts(column)[0]) for column in columns.values() if column is not None]
        self._count = lengths[0]
        tables = self._source.tables
        if self._count > self._capacity:
            self._capacity, tables = max(self._count, 2 * self._capacity), {}
        if new := {name: column for name, column in columns.items() if name not in tables}:
            tables = {**tables, **{name: _each(self._allocate, c) for name, c in new.items()}}
            self._source = Source(tables, _read)
        for name, column in columns.items():
            for table, part in zip(_parts(tables[name]), _parts(column), strict=True):
                table[: self._count] = part

    def epoch(self, alive: Tensor) -> Iterator[Draw]:
        """Each row where ``alive`` is true, once, in a new order."""
        size = min(self._batch_size or self._capacity, self._capacity)
        order = self._rng.permutation(np.flatnonzero(alive.cpu().numpy()))
        even = np.full(size, 1 / size, np.float32)
        for start in range(0, len(order), size):
            rows, weight = order[start : start + size], even
            if len(rows) < size:
                weight = ((np.arange(size) < len(rows)) / len(rows)).astype(np.float32)
                rows = np.concatenate([rows, np.resize(order, size - len(rows))])
            yield Draw(self._source, (rows, weight))

    def _allocate(self, like: Tensor) -> Tensor:
        return torch.zeros((self._capacity, *like.shape[1:]), dtype=like.dtype, device=like.device)


def _parts(column: Any) -> tuple[Tensor, ...]:
    return () if column is None else column if isinstance(column, tuple) else (column,)


def _each(function: Any, column: Any) -> Any:
    parts = tuple(map(function, _parts(column)))
    return parts if isinstance(column, tuple) else parts[0] if parts else None


def _read(tables: dict[str, Any], rows: Tensor, weight: Tensor) -> dict[str, Any]:
    batch = {
        name: _each(lambda x: x.index_select(0, rows), table) for name, table in tables.items()
    }
    return {**batch, "weight": weight}
