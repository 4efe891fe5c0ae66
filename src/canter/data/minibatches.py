"""Shuffled minibatches of one fixed size, so that one graph serves every round."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.batches import Draw, Source
from canter.engine.ranks import Ranks


class Minibatches:
    """Holds a round's columns in tensors that stay in place from round to round.

    An update receives a dict of the columns' rows, and ``weight`` [B], which sums to 1. A short
    last batch is padded with rows of weight 0, so the mean of ``x`` is ``(weight * x).sum()``.
    """

    def __init__(self, batch_size: int | None, rng: np.random.Generator) -> None:
        self._batch_size = batch_size
        self._rng, self._ranks = rng, Ranks.current()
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

    def epoch(self, alive: Tensor, length: int = 1) -> Iterator[Draw]:
        """Each row where ``alive`` [T, N] is true, once, in a new order.

        With a ``length``, a batch is whole sequences of that many steps: all of their first rows,
        then all of their second, and so on.
        """
        flags = alive.cpu().numpy().astype(bool, copy=False)
        rows, counts = _sequences(flags.tobytes(), len(flags), length, self._count)
        size = max(min(self._batch_size or self._capacity, self._capacity) // length, 1)
        order = self._rng.permutation(rows.shape[1])
        found, batches = len(order), max(self._ranks.gather(-(-len(order) // size)))
        padding = batches * size - found
        if padding:
            order = np.resize(order, batches * size)
        rows, weights = rows.take(order, 1), counts.take(order, 1)
        # Idle rows leave some ranks fewer batches. They go round again, to keep in step.
        if 0 < padding < size:
            weights[:, found:] = 0
        rows, weights = (
            x.reshape(length, -1, size).swapaxes(0, 1).reshape(-1, length * size)
            for x in (rows, weights)
        )
        for batch in zip(rows, weights / weights.sum(1, keepdims=True), strict=True):
            yield Draw(self._source, batch)

    def whole(self, alive: Tensor) -> Draw:
        """All the rows as one batch, in their order."""
        weight = np.zeros(self._capacity, np.float32)
        weight[: self._count] = alive.flatten().cpu().numpy()
        return Draw(self._source, (np.arange(self._capacity) % self._count, weight / weight.sum()))

    def _allocate(self, like: Tensor) -> Tensor:
        return torch.zeros((self._capacity, *like.shape[1:]), dtype=like.dtype, device=like.device)


@lru_cache(maxsize=1)  # a round's epochs all ask the same
def _sequences(alive: bytes, steps: int, length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows [length, S] of the sequences with a live step, and 1 for each row that is live."""
    flags = np.frombuffer(alive, bool).reshape(steps, -1)
    n_envs = flags.shape[1]
    counts = np.zeros((-(-steps // length), length, n_envs), np.float32)
    counts.reshape(-1, n_envs)[:steps] = flags
    block, env = np.nonzero(counts.any(1))
    rows = block * length * n_envs + env + n_envs * np.arange(length)[:, None]
    return np.where(rows < count, rows, rows[0]), np.ascontiguousarray(counts[block, :, env].T)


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
