"""Between the env's actions and the policy's.

A policy's action is one float32 vector: first the continuous scalars, with bounded ones scaled to
[-1, 1], then the index of each discrete choice, counted from 0.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from canter.core.masks import combinations_in, unravelled
from canter.core.spaces import Leaves, Space

Bound = Literal["clip", "tanh"]
UNBOUNDED = 1e9
"""A bound this large, such as the largest float32, is taken to mean that there is none."""


class Legal(tuple[Any, ...]):
    """Arrays that nothing will change, known to lie in the envs' action space with no check."""

    __slots__ = ()


class ActionLayout:
    def __init__(self, space: Space, bound: Bound = "clip") -> None:
        self.space = space
        self.size = space.size
        self.choices = space.choices
        self.continuous = self.size - len(self.choices)
        self._tanh = bound == "tanh"
        self._columns: list[slice] = []
        low, high = np.zeros(self.size), np.zeros(self.size)
        starts = {True: 0, False: self.continuous}
        for leaf in space.leaves:
            start = starts[leaf.kind == "box"]
            starts[leaf.kind == "box"] = stop = start + math.prod(leaf.shape)
            self._columns.append(slice(start, stop))
            low[start:stop], high[start:stop] = leaf.low.ravel(), leaf.high.ravel()
        is_continuous = np.arange(self.size) < self.continuous
        self.scaled = is_continuous & (low > -UNBOUNDED) & (high < UNBOUNDED)
        """[A] Which scalars are continuous and bounded on both sides."""
        ends = np.where(self.scaled, low, -1.0), np.where(self.scaled, high, 1.0)
        self._scale = (ends[1] - ends[0]) / 2
        self._shift = np.where(is_continuous, (ends[1] + ends[0]) / 2, low)
        self._low, self._high = low, high
        self._plain_index = space.kind == "discrete" and not low.any()
        self._rounded = [leaf.kind == "box" and "float" not in leaf.dtype for leaf in space.leaves]

    def decode(self, action: Any) -> Leaves:
        """[B, A], as an array or a tensor, to the env's leaves, within its bounds."""
        if isinstance(action, np.ndarray):
            if self._plain_index:
                return (action[:, 0].astype(self.space.dtype),)
            return self._decode(np, self._constants, action)
        return self.tensor_decoder(action.device)(action)

    @property
    def _constants(self) -> tuple[Any, ...]:
        return self.scaled, self._scale, self._shift, self._low, self._high

    def tensor_decoder(self, device: Any) -> Callable[[Any], Leaves]:
        """``decode`` for tensors on that device, with its constants put there beforehand."""
        torch = sys.modules["torch"]
        constants = tuple(torch.tensor(array, device=device) for array in self._constants)
        return partial(self._decode, torch, constants)

    def _decode(self, xp: Any, constants: tuple[Any, ...], action: Any) -> Leaves:
        scaled, scale, shift, low, high = constants
        if self._tanh:
            action = xp.where(scaled, xp.tanh(action), action)
        values = xp.minimum(xp.maximum(action * scale + shift, low), high)
        leaves = []
        for leaf, columns, rounded in zip(
            self.space.leaves, self._columns, self._rounded, strict=True
        ):
            part = values[:, columns].reshape(-1, *leaf.shape)
            part = part.round() if rounded else part
            leaves.append(part.astype(leaf.dtype) if xp is np else part.to(getattr(xp, leaf.dtype)))
        return tuple(leaves)

    def decoder(self, count: int, space: Space) -> Callable[[Any], Leaves]:
        """``decode`` for a policy's finite choices in ``count`` envs whose actions are ``space``.

        For the usual spaces its results are ``Legal``, so that the envs need not check them.
        """
        if space != self.space:
            return self.decode
        dtype = np.dtype(space.dtype)
        if self._plain_index and count == 1 and self.choices[0] <= 1024:
            indices = np.arange(self.choices[0], dtype=dtype)[:, None]
            indices.flags.writeable = False
            ready = {float(index): Legal((row,)) for index, row in enumerate(indices)}
            return lambda action: ready[action.item()]
        if self._plain_index:
            return lambda action: Legal((action.astype(dtype).ravel(),))
        if self.is_centred_box:
            return lambda action: Legal(self.decode(action))
        return self.decode

    @property
    def is_centred_box(self) -> bool:
        """Whether decoding rounds one product, so that any back end gives NumPy's bits."""
        form = self.space.kind, self.space.dtype, len(self.space.shape)
        return form == ("box", "float32", 1) and not self._tanh and not self._shift.any()

    def bounded(self, continuous: Any) -> Any:
        """A tensor [B, C] as ``decode`` squashes it, but still in the policy's units."""
        if not self._tanh:
            return continuous
        scaled = self.scaled[: self.continuous]
        if scaled.all():
            return continuous.tanh()
        return continuous.tanh().where(continuous.new_tensor(scaled.tolist()) > 0, continuous)

    def encode(self, leaves: Leaves) -> NDArray[np.float32]:
        """The env's NumPy leaves, [B, ...], to [B, A]."""
        values = np.empty((len(leaves[0]), self.size))
        for leaf, columns in zip(leaves, self._columns, strict=True):
            values[:, columns] = np.reshape(leaf, (len(leaf), -1))
        return self._unbound((values - self._shift) / np.where(self._scale > 0, self._scale, 1))

    def random(self, rng: np.random.Generator, count: int, mask: Any = None) -> NDArray[np.float32]:
        """Uniform over the legal actions. An unbounded scalar is standard normal."""
        action = rng.uniform(-1, 1, (count, self.size))
        if not self.scaled[: self.continuous].all():
            action = np.where(self.scaled, action, rng.standard_normal(action.shape))
        if (legal := combinations_in(mask, self.choices)) is not None:
            drawn = np.where(legal, rng.random(legal.shape), -1).argmax(1)
            action[:, self.continuous :] = unravelled(drawn, self.choices)
            return self._unbound(action)
        start = 0
        for column, choices in enumerate(self.choices, self.continuous):
            if mask is None:
                action[:, column] = rng.integers(choices, size=count)
            else:
                legal = mask[:, start : start + choices]
                action[:, column] = np.where(legal, rng.random(legal.shape), -1).argmax(1)
            start += choices
        return self._unbound(action)

    def _unbound(self, action: NDArray[np.float64]) -> NDArray[np.float32]:
        if self._tanh:
            action = np.where(self.scaled, np.arctanh(action.clip(-0.999999, 0.999999)), action)
        return action.astype(np.float32)
