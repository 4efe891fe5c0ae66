"""Write a loop or a product as plain nested loops of C99."""

from collections.abc import Sequence

import torch

from canter.engine.native.c99 import dialect
from canter.engine.native.c99.arrays import Arrays
from canter.engine.native.expressions import Expr
from canter.engine.native.fusion import Loop, Value
from canter.engine.native.memory import Access, View
from canter.engine.native.nests import Nest
from canter.engine.native.work import Product

Axis = tuple[int, list[int]]
"""A size, and the stride of each of several views."""


def statements_of(work: Loop | Product, arrays: Arrays) -> list[str]:
    lines = _Loop(work, arrays).lines() if isinstance(work, Loop) else _product(work, arrays)
    return lines if lines[0].startswith("for ") and lines[-1] == "}" else _block("", lines)


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def _for(axis: int, size: int, lines: Sequence[str]) -> list[str]:
    return _block(f"for (int32_t i{axis} = 0; i{axis} < {size}; ++i{axis})", lines)


class _Loop(Nest):
    types = dialect.TYPES
    combined = Nest.combined | {  # type: ignore[operator]
        "max": "{0} < {1} || {1} != {1} ? {1} : {0}",
        "min": "{0} > {1} || {1} != {1} ? {1} : {0}",
    }

    def __init__(self, loop: Loop, arrays: Arrays) -> None:
        super().__init__(loop)
        self._arrays = arrays
        self._dtypes = {number: value.dtype for value, number in loop.values.items()}

    def _nest(self, axis: int) -> list[str]:
        inner = _for(axis, self._sizes[axis], self._nest(axis + 1)) if axis < self._rank else []
        return self._before[axis] + inner + self._after[axis]

    def _formula(self, value: Value, depth: int) -> str:
        given = [self._dtypes[x] for x in value.args]
        return dialect.formula(value.text, value.dtype, given, len({*value.args}) < len(given))

    def _constant(self, constant: Expr) -> str:
        return dialect.constant(constant.text, constant.dtype)

    def _element(self, access: Access, offset: str) -> str:
        return self._arrays.element(access, offset)

    def _load(self, access: Access, *more: str) -> str:
        if not more and (literal := self._arrays.literal(access)):
            return literal
        text, kind = super()._load(access, *more), self.types[access.dtype]
        is_alike = not access.buffer or self._arrays.type(access) == kind
        return text if is_alike or access.dtype == torch.bool else f"({kind}){text}"

    def _stored(self, access: Access, value: str) -> str:
        kind = self._arrays.type(access)
        return value if kind == self.types[access.dtype] else f"({kind}){value}"


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """With no axis of size 1, and no two that could be one."""
    merged: list[Axis] = []
    for size, strides in (axis for axis in axes if axis[0] != 1):
        joins = merged and merged[-1][1] == [size * stride for stride in strides]
        merged.append((size * merged.pop()[0] if joins else size, strides))
    return merged


def _product(work: Product, arrays: Arrays) -> list[str]:
    """Each element of the result is a dot product along the longest axis that is summed over."""
    a, b, c, rows = work.a, work.b, work.c, work.row_axes
    views = [a, b, c, *([work.bias.expand(c.shape)] if work.bias else [])]
    count = len(a.shape) - rows
    of_a, of_b = a.strides[:rows] + (0,) * (len(c.shape) - rows), (0,) * rows + b.strides[count:]
    strides = zip(of_a, of_b, *(view.strides for view in views[2:]), strict=True)
    outer = _merged([(size, [*each]) for size, each in zip(c.shape, strides, strict=True)])
    summed = zip(a.shape[rows:], a.strides[rows:], b.strides, strict=False)
    sums = _merged(sorted(((n, [x, y, 0, 0]) for n, x, y in summed), key=lambda x: -x[1][0]))
    *sums, (terms, (a_step, b_step, *_)) = sorted(sums or [(1, [1, 1])], key=lambda x: x[0])
    axes = outer + sums

    def place(number: int, view: View) -> str:
        offsets = [f"{x[number]} * i{axis}" for axis, (_, x) in enumerate(axes) if x[number]]
        return arrays.element(view.access(), " + ".join(offsets) or "0")

    left, right, result, *bias = (place(*each) for each in enumerate(views))
    lines = [f"sum += $dot(&{left}, {a_step}, &{right}, {b_step}, {terms});"]
    for axis in reversed(range(len(outer), len(axes))):
        lines = _for(axis, axes[axis][0], lines)
    value = "sum < 0.0f ? 0.0f : sum" if work.relu else "sum"
    lines = [f"float sum = {bias[0] if bias else '0.0f'};", *lines, f"{result} = {value};"]
    for axis in reversed(range(len(outer))):
        lines = _for(axis, axes[axis][0], lines)
    return lines
