"""Operators that move elements: joining, padding, gathering and scattering."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch

from canter.engine.native.expressions import (
    Expr,
    UnsupportedError,
    checked,
    constant,
    element,
    position,
    where,
)
from canter.engine.native.lowering import Lowering
from canter.engine.native.memory import View


def _place(lowering: Lowering, slot: View, part: View) -> None:
    """Where nothing changes either afterwards, the part is made in its slot and not copied."""
    ours, theirs = part.buffer, slot.buffer
    assert ours is not None and theirs is not None
    is_free = ours.tensor is None and ours.inside is None and ours.constant is None
    is_alike = part.dtype == slot.dtype and part.is_contiguous and slot.is_contiguous
    if is_free and is_alike and part.is_whole and not (ours.is_mutated or theirs.is_mutated):
        ours.inside = theirs, slot.offset * slot.dtype.itemsize
    else:
        lowering.store(slot, element(part))


def _cat(lowering: Lowering, out: View, parts: list[View], dim: int = 0) -> None:
    start = 0
    for part in (part for part in parts if part.count):
        _place(lowering, out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


def _stack(lowering: Lowering, out: View, parts: list[View], dim: int = 0) -> None:
    axis = dim % len(out.shape)
    _cat(lowering, out, [part.unsqueeze(axis) for part in parts], axis)


def _embed(
    lowering: Lowering, out: View, x: View, starts: dict[int, int], number: float = 0, step: int = 1
) -> None:
    """``x`` from those places on, amid that number."""
    slot = out
    for axis, start in starts.items():
        slot = slot.narrow(axis, start, x.shape[axis], step)
    if slot.count < out.count:
        lowering.store(out, constant(number, out.dtype))
    lowering.store(slot, element(x))


def _select_backward(lowering: Lowering, out: View, grad: View, _: Any, dim: int, at: int) -> None:
    axis = dim % len(out.shape)
    _embed(lowering, out, grad.unsqueeze(axis), {axis: at % out.shape[axis]})


def _slice_backward(
    lowering: Lowering, out: View, grad: View, _: Any, dim: int, start: int, end: int, step: int
) -> None:
    first = slice(start, end, step).indices(out.shape[dim])[0]
    _embed(lowering, out, grad, {dim: first}, step=step)


def pad(lowering: Lowering, out: View, x: View, widths: Sequence[int], value: float = 0) -> None:
    starts = {}
    for axis, before, after in zip(count(-1, -1), widths[::2], widths[1::2], strict=False):
        kept = x.shape[axis] + min(before, 0) + min(after, 0)  # a negative width crops
        x, starts[axis] = x.narrow(axis, max(-before, 0), max(kept, 0)), max(before, 0)
    _embed(lowering, out, x, starts, value)


def _flip(lowering: Lowering, out: View, x: View, dims: list[int]) -> None:
    at, reach, rank = constant(0, torch.int64), 0, len(x.shape)
    for axis in [dim % rank for dim in dims if rank]:
        size, stride = x.axes[axis]
        at += (size - 1 - position(size, rank - 1 - axis)) * stride
        x, reach = x.narrow(axis, 0, size, 0), reach + (size - 1) * stride
    lowering.store(out, element(x, at, max(reach, 1)))


def _roll(
    lowering: Lowering, out: View, x: View, shifts: list[int], dims: Sequence[int] = ()
) -> None:
    if len(dims) != 1 or not x.count or not x.shape:
        raise UnsupportedError
    size = x.shape[axis := dims[0]]
    shift = shifts[0] % size
    lowering.store(out.narrow(axis, shift, size - shift), element(x.narrow(axis, 0, size - shift)))
    lowering.store(out.narrow(axis, 0, shift), element(x.narrow(axis, size - shift, shift)))


def _repeat(lowering: Lowering, out: View, x: View, repeats: list[int]) -> None:
    if out.count:
        x = x.expand([*[1] * (len(repeats) - len(x.shape)), *x.shape])
        for axis, times in reversed([*enumerate(repeats)]):
            out, x = out.split(axis, times), x.unsqueeze(axis)
        lowering.store(out, element(x))


def _cross(lowering: Lowering, out: View, a: View, b: View, dim: int = -1) -> None:
    left, right = ([element(x.narrow(dim, i % 3, 1)) for i in range(5)] for x in (a, b))
    for i in range(3):
        value = left[i + 1] * right[i + 2] - left[i + 2] * right[i + 1]
        lowering.store(out.narrow(dim, i, 1), value)


def _along(x: View, dim: int, index: View, shape: Sequence[int]) -> tuple[View, Expr, int]:
    """``x`` over a loop of that shape, but for one axis, and the offset and reach along that."""
    if not x.shape or not x.count or len(shape) != len(x.shape):
        raise UnsupportedError
    size, stride = x.axes[dim]
    rest = x.with_axes(zip(shape, x.narrow(dim, 0, 1, 0).strides, strict=True))
    return rest, checked(element(index), size) * stride, max((size - 1) * stride, 1)


def _on_axis(index: View, x: View, dim: int) -> View:
    """A vector of indices, to be broadcast along that axis."""
    trailing = len(x.shape) - 1 - dim % max(len(x.shape), 1)
    return index.with_axes([*(index.axes or [(1, 0)]), *[(1, 0)] * trailing])


def _gather(lowering: Lowering, out: View, x: View, dim: int, index: View, **_: Any) -> None:
    lowering.store(out, element(*_along(x, dim, index, out.shape)))


def _index_select(lowering: Lowering, out: View, x: View, dim: int, index: View) -> None:
    _gather(lowering, out, x, dim, _on_axis(index, x, dim))


def _begin_with(lowering: Lowering, out: View, x: View, *others: Any) -> None:
    shares = any(isinstance(each, View) and each.buffer is out.buffer for each in others)
    if shares or out.dtype == torch.bfloat16:
        raise UnsupportedError
    if out is not x:
        lowering.store(out, element(x))


def _scatter(
    adds: bool, lowering: Lowering, out: View, x: View, dim: int, index: View, source: Any
) -> None:
    place = _along(out, dim, index, index.shape)
    _begin_with(lowering, out, x, index, source)
    if isinstance(source, View):
        if len(source.shape) != len(index.shape):
            raise UnsupportedError
        value = element(source.with_axes(zip(index.shape, source.strides, strict=True)))
    else:
        value = constant(source, out.dtype)
    lowering.scatter(*place, value, adds)


def _index_write(
    adds: bool,
    lowering: Lowering,
    out: View,
    x: View,
    dim: int,
    index: View,
    source: View,
    alpha: float = 1,
) -> None:
    place = _along(out, dim, _on_axis(index, out, dim), source.shape)
    _begin_with(lowering, out, x, index, source)
    lowering.scatter(*place, element(source) if alpha == 1 else element(source) * alpha, adds)


def _indexed(x: View, indices: list[View | None]) -> tuple[View, Expr, int]:
    """As ``_along``, for ``x[indices]``."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    if not x.count or any(each.dtype in (torch.bool, torch.uint8) for each in given.values()):
        raise UnsupportedError
    rank = max(len(index.shape) for index in given.values())
    shapes = [(1,) * (rank - len(index.shape)) + index.shape for index in given.values()]
    shape = [min(sizes) and max(sizes) for sizes in zip(*shapes, strict=True)]
    first = min(given) if max(given) - min(given) < len(given) else 0  # apart, they come first
    others = [each for axis, each in enumerate(x.axes) if axis not in given]
    at, reach = constant(0, torch.int64), 0
    for axis, index in given.items():
        size, stride = x.axes[axis]
        value = element(index.with_axes([*index.axes, *[(1, 0)] * (len(others) - first)]))
        value = value.to(torch.int64)
        at += checked(where(value < 0, value + size, value), size) * stride
        reach += (size - 1) * stride
    rest = x.with_axes([*others[:first], *[(size, 0) for size in shape], *others[first:]])
    return rest, at, max(reach, 1)


def _index(lowering: Lowering, out: View, x: View, indices: list[View | None]) -> None:
    lowering.store(out, element(*_indexed(x, indices)))


def _index_put(
    lowering: Lowering,
    out: View,
    x: View,
    indices: list[View | None],
    values: View,
    accumulate: bool = False,
) -> None:
    place = _indexed(out, indices)
    if len(values.shape) > len(place[0].shape):
        raise UnsupportedError
    _begin_with(lowering, out, x, values, *indices)
    lowering.scatter(*place, element(values), accumulate)


def _embedding(lowering: Lowering, out: View, table: View, index: View, *_: Any) -> None:
    (size, stride), row = table.axes[0], table.with_axes(table.axes[1:])
    at = checked(element(index.unsqueeze(len(index.shape))), size) * stride
    lowering.store(out, element(row, at, max((size - 1) * stride, 1)))


RULES: dict[str, Callable[..., None]] = {
    "cat": _cat,
    "stack": _stack,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "constant_pad_nd": pad,
    "flip": _flip,
    "roll": _roll,
    "repeat": _repeat,
    "linalg_cross": _cross,
    "gather": _gather,
    "index_select": _index_select,
    **dict.fromkeys(("scatter.src", "scatter.value"), partial(_scatter, False)),
    "scatter_add": partial(_scatter, True),
    "index_copy": partial(_index_write, False),
    "index_add": partial(_index_write, True),
    "index.Tensor": _index,
    "index_put": _index_put,
    "embedding": _embedding,
}
