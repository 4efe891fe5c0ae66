"""Shuffled minibatches of one fixed size, so that one graph serves every round."""

from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.batches import Batch, Draw, Draws, Source, Window, each_array
from canter.engine.arguments import tensors_in
from canter.engine.distributed.ranks import Ranks

_dtype = attrgetter("dtype")


class Minibatches:
    """Holds a round's columns in tensors that stay in place from round to round.

    An update receives a ``Batch`` of the columns' rows, with a ``weight`` that sums to 1. A short
    last batch is padded with rows of weight 0, which ``batch.mean`` leaves out.
    """

    def __init__(self, batch_size: int | None, rng: np.random.Generator) -> None:
        self._batch_size = batch_size
        self._rng, self._ranks = rng, Ranks.current()
        self._count = self._capacity = 0
        self._tables: dict[str, Any] = {}
        self._sources: dict[int, Source] = {}  # by the length of sequences

    def load(self, **columns: Any) -> None:
        """Set columns of equal length: tensors, or tuples or dicts of them. Others keep theirs."""
        self._count = len(next(tensors_in(columns)))
        if self._count > self._capacity:
            self._capacity, self._tables = max(self._count, 2 * self._capacity), {}
        for name, column in columns.items():
            if name not in self._tables or each_array(_dtype, column) != each_array(
                _dtype, self._tables[name]
            ):
                self._tables = {**self._tables, name: each_array(self._allocate, column)}
                self._sources = {}
            each_array(
                lambda new, table: table[: self._count].copy_(new), column, self._tables[name]
            )

    def epoch(self, alive: Tensor, length: int = 1) -> Draws:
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
        if length == 1 and found == flags.size and not padding:  # the usual case, in half the time
            weights = np.full((batches, size), np.float32(1) / size)
            return Draws(self._source(1), (order.reshape(batches, size), weights))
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
        return Draws(self._source(length), (rows, weights / weights.sum(1, keepdims=True)))

    def whole(self, alive: Tensor, length: int = 1) -> Draw:
        """All the rows as one batch: in their order, or with a ``length`` as sequences."""
        n_envs = alive.shape[1] if length > 1 else 1
        length = min(length, self._capacity // n_envs)
        size = -(-self._capacity // (length * n_envs)) * length * n_envs
        weight = np.zeros(size, np.float32)
        weight[: self._count] = alive.flatten().cpu().numpy()
        rows = np.arange(size).reshape(-1, length, n_envs).swapaxes(0, 1).ravel()
        return Draw(self._source(length), (rows % self._count, weight[rows] / weight.sum()))

    def _source(self, length: int) -> Source:
        if length not in self._sources:
            self._sources[length] = Source(self._tables, partial(_read, length))
        return self._sources[length]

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


def _read(length: int, tables: dict[str, Any], rows: Tensor, weight: Tensor) -> Batch:
    batch = Batch(each_array(lambda x: x.index_select(0, rows), tables), weight=weight)
    if "state" not in batch:
        return batch
    first, live, rows = (x.view(length, -1) for x in (batch["first"], weight > 0, rows))
    state = tables["state"].index_select(0, rows.gather(0, live.float().argmax(0, True))[0])
    return batch.within(Window(batch.obs, batch.action, batch["env_reward"], first, live, state))
