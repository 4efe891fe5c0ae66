"""Large observations, with each frame stored once."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from canter.buffers.table import Layout, Ring
from canter.core.spaces import Space

SPARE = 0.05
"""Room for the extra frame that each episode begins with, as a share of the transitions."""


class Frames:
    """A pool of one leaf's frames. A transition holds the numbers of its K frames."""

    def __init__(self, leaf: Space, n_envs: int, transitions: int) -> None:
        self.leaf = leaf
        self.stack = leaf.frames
        self._frame = leaf.shape[1:] if leaf.frames > 1 else leaf.shape
        self.layout: Layout = {"frame": (self._frame, leaf.stored_dtype)}
        self.rows = math.ceil(transitions * (1 + SPARE)) + 4 * n_envs * self.stack
        self.latest = np.zeros((n_envs, self.stack), np.int64)
        """The frames of each env's last ``next_obs``."""

    def allocate(self, device: torch.device) -> None:
        self.pool = Ring(self.layout, self.rows, device)

    def add(self, obs: Any, next_obs: Any, first: NDArray[np.bool_]) -> tuple[Any, Any]:
        """The frame numbers [N, K] of both. Equality is checked, so nothing is ever lost."""
        shape = (len(first), self.stack, *self._frame)
        obs, next_obs = obs.reshape(shape), next_obs.reshape(shape)
        before = self.latest.copy()
        for env in range(len(first)):
            if first[env]:
                before[env] = self._add_stack(obs[env])
            if self.stack == 1 or (obs[env, 1:] == next_obs[env, :-1]).all():
                self.latest[env] = [*before[env, 1:], self._add_frame(next_obs[env, -1:])]
            else:
                self.latest[env] = self._add_stack(next_obs[env])
        return before, self.latest

    def gather(self, frames: Tensor, numbers: Tensor) -> Tensor:
        return frames.index_select(0, numbers.flatten() % self.rows).view(-1, *self.leaf.shape)

    def _add_stack(self, stack: Any) -> list[int]:
        numbers = [self._add_frame(stack[:1])]
        for k in range(1, self.stack):
            repeated = (stack[k] == stack[k - 1]).all()
            numbers.append(numbers[-1] if repeated else self._add_frame(stack[k : k + 1]))
        return numbers

    def _add_frame(self, frame: Any) -> int:
        self.pool.append(1, [frame])
        return self.pool.stop - 1
