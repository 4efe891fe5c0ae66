"""The table that a graph writes its steps into, a row at each call.

Legend: K rows, N envs, M mask entries, S step keys.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.batches import Block, Episode, Transition, each_array, host_copy
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.envs.tensor.dynamics import Dynamics
from canter.envs.tensor.methods import dtype_of

MIN_ROWS = 4
"""The engine tries a graph out on as many steps in a row."""


def row_bytes(spec: EnvSpec, dynamics: Dynamics) -> int:
    leaves = [*spec.obs.zeros(1), *spec.obs.zeros(1), *spec.action.zeros(1)]
    numbers = 8 * (5 + 2 * len(dynamics.names))
    return spec.n_envs * (sum(x.nbytes for x in leaves) + 2 * spec.mask_size + numbers)


class StepTable:
    """Its columns are [K, N, ...]. On the CPU, what it hands out are NumPy views of them."""

    def __init__(self, dynamics: Dynamics, n_envs: int, rows: int = MIN_ROWS) -> None:
        self._dynamics, self._shape, self.rows = dynamics, (rows, n_envs), rows
        spec, names = dynamics.spec(n_envs), dynamics.names
        self._counts = torch.zeros(2, dtype=torch.int64, device=dynamics.device)
        self.cursor, self._ended = self._counts[:1], self._counts[1:]
        self._counted = self._counts.numpy().data if self._counts.is_cpu else None

        def leaves(space: Any) -> Leaves:
            return tuple(self.column(leaf.shape, dtype_of(leaf)) for leaf in space.leaves)

        def masks() -> Tensor | None:
            return self.column((spec.mask_size,), torch.bool) if spec.mask else None

        def numbers() -> Tensor | None:
            return self.column((len(names),), torch.float64) if names else None

        flags = [self.column((), torch.bool) for _ in range(2)]
        steps = leaves(spec.obs), leaves(spec.action), self.column((), torch.float64)
        self._steps = (*steps, leaves(spec.obs), *flags, masks(), masks(), numbers())
        whole = [self.column((), torch.int64) for _ in range(2)]
        self._totals = (self.column((), torch.float64), *whole, numbers())
        *columns, given = self.shown(self._steps)
        extras = {name: given[..., i] for i, name in enumerate(dynamics.step_keys)}
        self.block = Block(0, *columns, {}, extras)  # type: ignore[call-arg]
        first = Block(1, *columns, {}, extras).steps(())  # type: ignore[call-arg]
        self.first_step: Transition = next(first)[0]
        """The block's first row."""
        self._shown_totals = self.shown(self._totals)

    def column(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros((*self._shape, *shape), dtype=dtype, device=self._counts.device)

    def shown(self, columns: Any) -> Any:
        return each_array(Tensor.numpy, columns) if self._counts.is_cpu else columns

    def put(self, columns: Any, values: Any, row: Tensor | None = None) -> None:
        """In a graph: write [N, ...] to that row or the cursor's, for each column of a tree."""
        at = self.cursor if row is None else row
        each_array(lambda column, x: column.index_copy_(0, at, x[None]), columns, values)

    def write(
        self, step: tuple[Any, ...], totals: tuple[Any, ...], done: Tensor, ok: Tensor
    ) -> None:
        """In a graph. Unless all is ``ok``, the cursor stays at this row.

        ``step`` has a block's columns and then [N, S]. ``totals`` has each episode's return, length
        and seed, and the [N, S] of its info.
        """
        self.put((self._steps, self._totals), (step, totals))
        self._ended.add_(done.sum())
        self.cursor.add_(ok.long())

    def rewind(self) -> None:
        if self._counted is None:
            self._counts.zero_()
        else:
            self._counted[0] = self._counted[1] = 0

    def read(self) -> Block:
        """The steps since ``rewind``. On a GPU, this waits for them."""
        block = self.block
        block.count, ended = self._counted or self._counts.tolist()
        block.episodes = self._episodes(block.count) if ended else {}
        return block

    def _episodes(self, count: int) -> dict[int, list[Episode]]:
        block, dynamics = self.block, self._dynamics
        done = block.terminated[:count] | block.truncated[:count]
        rows, envs = np.nonzero(host_copy(done))
        *totals, infos = each_array(lambda x: x[rows, envs].tolist(), self._shown_totals)
        summed = dynamics.summed
        episodes: dict[int, list[Episode]] = {}
        ends = zip(rows.tolist(), envs.tolist(), *totals, infos or [()] * len(rows), strict=True)
        for row, env, total, length, seed, numbers in ends:
            info = dynamics.info(numbers) if numbers else {}
            episode = Episode(env, total, length, seed, info, False, None, summed)
            episodes.setdefault(row, []).append(episode)
        return episodes
