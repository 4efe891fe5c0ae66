"""Where a compiled step's numbers lie, and in which order a loop meets them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

Pattern = tuple[tuple[int, int], ...]
"""Sizes and strides, outermost first. No axis has size 1, and no two could be one."""


@dataclass(eq=False)
class Buffer:
    """A storage: one of the step's inputs, or scratch memory."""

    size: int
    """In bytes."""
    tensor: Tensor | None = None
    inside: "tuple[Buffer, int] | None" = None
    """A larger buffer that it has become a part of, and at which byte."""
    readers: int = 0
    is_mutated: bool = False
    """Whether anything writes to it but the operator that made it."""
    constant: bool | int | float | None = None

    def home(self) -> "tuple[Buffer, int]":
        if self.inside is None:
            return self, 0
        outer, start = self.inside[0].home()
        return outer, start + self.inside[1]


@dataclass(frozen=True)
class View:
    """A tensor. Without a buffer, each element is its own offset, as in ``arange``."""

    buffer: Buffer | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def scratch(
        cls, dtype: torch.dtype, shape: Sequence[int], order: Sequence[int] | None = None
    ) -> "View":
        """New memory, with the axes in that ``order`` from the outermost."""
        strides, count = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], count = count, count * shape[axis]
        return cls(Buffer(count * dtype.itemsize), dtype, tuple(shape), tuple(strides))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """Its axes, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def pattern(self) -> Pattern:
        return pattern_of(zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        return self.pattern in ((), ((self.count, 1),))

    @property
    def is_whole(self) -> bool:
        """Whether it has each element of its buffer once."""
        fills = self.buffer is not None and self.count * self.dtype.itemsize == self.buffer.size
        return fills and self.permute(self.order).is_contiguous

    def with_axes(self, axes: Iterable[tuple[int, int]], shift: int = 0) -> "View":
        pairs = list(axes)
        shape, strides = tuple(size for size, _ in pairs), tuple(step for _, step in pairs)
        return replace(self, shape=shape, strides=strides, offset=self.offset + shift)

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def expand(self, shape: Sequence[int]) -> "View":
        if tuple(shape) == self.shape:
            return self
        strides = [0] * (len(shape) - len(self.shape))
        strides += [0 if size == 1 else stride for size, stride in self.axes]
        return self.with_axes(zip(shape, strides, strict=True))

    def permute(self, order: Iterable[int]) -> "View":
        return self.with_axes((self.shape[axis], self.strides[axis]) for axis in order)

    def narrow(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        axes = self.axes
        axes[axis] = size, step * self.strides[axis]
        return self.with_axes(axes, start * self.strides[axis])

    def unsqueeze(self, axis: int) -> "View":
        return self.with_axes([*self.axes[:axis], (1, 0), *self.axes[axis:]])

    def split(self, axis: int, parts: int) -> "View":
        """That axis as two, of which the first has that many ``parts``."""
        (size, stride), axes = self.axes[axis], self.axes
        axes[axis : axis + 1] = (parts, stride * (size // parts)), (size // parts, stride)
        return self.with_axes(axes)

    def access(self, reach: int = 0) -> "Access":
        """In the order of its axes. An index may add up to ``reach`` to each offset."""
        if self.buffer is None:
            return Access(None, self.dtype, self.offset, self.pattern, 0)
        buffer, start = self.buffer.home()
        start += self.offset * self.dtype.itemsize
        return Access(buffer, self.dtype, start, self.pattern, reach)


class Access(NamedTuple):
    """Equal ones meet the same element at the same turn of a loop, however that is nested."""

    buffer: Buffer | None
    dtype: torch.dtype
    start: int
    """In bytes."""
    pattern: Pattern
    reach: int

    @property
    def stop(self) -> int:
        last = self.reach + sum((size - 1) * stride for size, stride in self.pattern)
        return self.start + (last + 1) * self.dtype.itemsize

    def overlaps(self, other: "Access") -> bool:
        """False only if they surely have no byte in common."""
        if self.buffer is not other.buffer or self.start >= other.stop or other.start >= self.stop:
            return False
        if self.reach or other.reach or self.dtype != other.dtype:
            return True
        period = math.gcd(*[stride for _, stride in self.pattern + other.pattern])
        return not period or (self.start - other.start) % (period * self.dtype.itemsize) == 0

    def strides(self, sizes: Sequence[int]) -> list[int]:
        """Along the axes of a loop, which are its own or parts of them."""
        found: list[int] = []
        left = list(sizes)
        for size, stride in reversed(self.pattern):
            inner = 1
            while inner < size:
                found.append(stride * inner)
                inner *= left.pop()
        return [0] * len(left) + found[::-1]


def pattern_of(axes: Iterable[tuple[int, int]]) -> Pattern:
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if size != 1:
            joins = merged and merged[-1][1] == size * stride
            merged.append((size * merged.pop()[0] if joins else size, stride))
    return tuple(merged)
