"""Collect the statements and products that stand for a graph's calls."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import product

import torch

from canter.engine.native.expressions import (
    Expr,
    computed_as,
    constant,
    element,
    maximum,
    minimum,
)
from canter.engine.native.memory import Buffer, View
from canter.engine.native.work import Combine, Foreign, Product, Statement

UNROLLED = 8
"""A reduction over at most this many terms is written out."""
IN_TWO_STAGES = 4096
"""A sum of more terms is taken in blocks, which keeps it accurate."""
SHARED_FROM = 16_384
"""Elements, from which a loop is worth sharing out among threads."""
_PAIRWISE: dict[Combine, Callable[[Expr, Expr], Expr]] = {
    "sum": Expr.__add__,
    "max": maximum,
    "min": minimum,
    "largest": maximum,
}


def identity(combine: Combine, dtype: torch.dtype) -> Expr:
    if combine == "sum" or dtype == torch.bool:
        return constant(combine == "min", dtype)
    if dtype.is_floating_point:
        return constant(math.inf if combine == "min" else -math.inf, dtype)
    return constant(getattr(torch.iinfo(dtype), "max" if combine == "min" else "min"), dtype)


class Lowering:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.work: list[Statement | Product | Foreign] = []
        self.products: dict[Buffer | None, tuple[Product, int]] = {}
        """By the buffer that each one fills, with its place in ``work``."""
        self.made_by: dict[Buffer | None, int] = {}
        """How much of ``work`` there was once each buffer had been made."""

    def store(self, target: View, value: Expr) -> None:
        if not target.count:
            return
        statement = _in_order(Statement(target, value.to(target.dtype)), target.order)
        (written,) = statement.writes
        if any(read != written and read.overlaps(written) for read in statement.reads):
            self.store(target, element(self.computed(target, value)))
        else:
            self.work.append(statement)

    def fill(self, target: View, number: bool | int | float) -> None:
        self.store(target, constant(number, target.dtype))
        if target.buffer and not target.buffer.is_mutated and target.is_whole:
            target.buffer.constant = number

    def computed(self, like: View, value: Expr) -> View:
        """``value`` in new memory, of the shape and the layout of another view."""
        self.store(scratch := View.scratch(value.dtype, like.shape, like.order), value)
        return scratch

    def scatter(self, target: View, at: Expr, reach: int, value: Expr, adds: bool = False) -> None:
        """``at`` is a further offset into the target. Elements are written in the axes' order."""
        if target.count:
            value, combine = value.to(target.dtype), "sum" if adds else None
            statement = Statement(target, value, combine, adds, at, max(reach, 1))  # type: ignore[arg-type]
            self.work.append(_in_order(statement, range(len(target.shape))))

    def reduced(self, combine: Combine, value: Expr, like: View, axes: Collection[int]) -> Expr:
        """Over those axes of a loop that runs as ``like`` lies in memory. They stay, of size 1."""
        shape, dtype = like.shape, computed_as(value.dtype)
        axes = [axis for axis in like.order if axis in axes and shape[axis] != 1]
        terms = math.prod(shape[axis] for axis in axes)
        if not like.count:
            return identity(combine, dtype)
        value = value.with_views(lambda view: view.expand(shape))
        if terms <= UNROLLED:
            places = product(*[range(shape[axis]) for axis in axes])
            return reduce(_PAIRWISE[combine], [_at(value, axes, place) for place in places])
        outermost = next(axis for axis in like.order if shape[axis] != 1)
        is_shared = self.threads > 1 and like.count >= SHARED_FROM and axes[0] == outermost
        if terms > IN_TWO_STAGES or is_shared:
            return self._in_blocks(combine, value, like, axes, terms // IN_TWO_STAGES)
        return element(self._accumulated(combine, value, like, axes))

    def _in_blocks(
        self, combine: Combine, value: Expr, like: View, axes: Sequence[int], wanted: int
    ) -> Expr:
        """Along the outermost of the axes: about so many equal blocks, and then what is left."""
        axis, size = axes[0], like.shape[axes[0]]
        parts = min(self.threads * 2 ** (min(wanted, 256) // self.threads).bit_length(), size)
        whole = size - size % parts

        def in_blocks(view: View) -> View:
            return view.narrow(axis, 0, whole).split(axis, parts)

        def left(view: View) -> View:
            return view.narrow(axis, whole, size - whole)

        later = [each + (each >= axis) for each in axes]
        blocks = self._accumulated(combine, value.with_views(in_blocks), in_blocks(like), later)
        blocks = blocks.with_axes(blocks.axes[: axis + 1] + blocks.axes[axis + 2 :])
        if parts <= UNROLLED:
            total = self.reduced(combine, element(blocks), blocks, [axis])
        else:
            total = element(self._accumulated(combine, element(blocks), blocks, [axis]))
        if whole == size:
            return total
        return _PAIRWISE[combine](
            total, self.reduced(combine, value.with_views(left), left(like), axes)
        )

    def _accumulated(self, combine: Combine, value: Expr, like: View, axes: Sequence[int]) -> View:
        kept = [1 if axis in axes else size for axis, size in enumerate(like.shape)]
        is_long = combine == "sum" and like.count > 16 * IN_TWO_STAGES * math.prod(kept)
        if is_long and value.dtype == torch.float32:
            value = value.to(torch.float64)
        total = View.scratch(value.dtype, kept, like.order)
        target = total.expand(like.shape)
        # Along the innermost axes the total is in a register. Along others it starts in memory.
        accumulates = any(not stride for _, stride in target.permute(like.order).pattern[:-1])
        if accumulates:
            self.store(total, identity(combine, value.dtype))
        self.work.append(_in_order(Statement(target, value, combine, accumulates), like.order))
        return total

    def multiply(self, work: Product) -> None:
        if work.c.is_whole and not work.accumulates:
            self.products[work.c.buffer] = work, len(self.work)
        self.work.append(work)


def _at(value: Expr, axes: Sequence[int], place: Sequence[int]) -> Expr:
    def narrowed(view: View) -> View:
        for axis, index in zip(axes, place, strict=True):
            view = view.narrow(axis, index, 1)
        return view

    return value.with_views(narrowed)


def _in_order(statement: Statement, order: Sequence[int]) -> Statement:
    shape = statement.target.shape

    def arranged(view: View) -> View:
        return view.expand(shape).permute(order)

    statement.target = arranged(statement.target)
    statement.value = statement.value.with_views(arranged)
    statement.at = statement.at and statement.at.with_views(arranged)
    return statement
