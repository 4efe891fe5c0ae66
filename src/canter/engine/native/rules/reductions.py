"""Operators that combine elements along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from canter.engine.native.expressions import (
    Expr,
    UnsupportedError,
    computed_as,
    element,
    position,
    where,
)
from canter.engine.native.lowering import Lowering
from canter.engine.native.memory import View
from canter.engine.native.work import Combine

Axes = int | Sequence[int] | None
FEW_TO_SUM, FEW_TO_SORT = 16, 256
"""Up to these lengths, comparing all pairs of places beats PyTorch's running sum and its sort."""


def _axes(x: View, dim: Axes) -> list[int]:
    """None, or none, stands for all."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted(each % len(x.shape) for each in dims) if x.shape else []


def _kept(out: View, x: View, axes: Sequence[int]) -> View:
    """With the reduced axes, of size 1."""
    for axis in axes if len(out.shape) < len(x.shape) else ():
        out = out.unsqueeze(axis)
    return out


def _terms(x: View, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _held(lowering: Lowering, value: Expr, x: View, axes: Sequence[int]) -> Expr:
    """Something of each row, in memory, so that it is not worked out for each element."""
    rows = x.with_axes((1, 0) if axis in axes else each for axis, each in enumerate(x.axes))
    return element(lowering.computed(rows, value))


def _plain(
    combine: Combine, lowering: Lowering, out: View, x: View, dim: Axes = None, *_: Any, **__: Any
) -> None:
    axes, value = _axes(x, dim), element(x).to(out.dtype)
    lowering.store(_kept(out, x, axes), lowering.reduced(combine, value, x, axes))


def _logical(
    combine: Combine, lowering: Lowering, out: View, x: View, dim: Axes = None, *_: Any
) -> None:
    axes, value = [] if dim == [] else _axes(x, dim), element(x).to(torch.bool)
    lowering.store(_kept(out, x, axes), lowering.reduced(combine, value, x, axes))


def _average(lowering: Lowering, value: Expr, x: View, axes: Sequence[int]) -> Expr:
    return lowering.reduced("sum", value, x, axes) / _terms(x, axes)


def _mean(lowering: Lowering, out: View, x: View, dim: Axes = None, *_: Any, **__: Any) -> None:
    axes = _axes(x, dim)
    lowering.store(_kept(out, x, axes), _average(lowering, element(x).to(out.dtype), x, axes))


def _norm(
    lowering: Lowering, out: View, x: View, ord: float = 2, dim: Axes = None, *_: Any, **__: Any
) -> None:
    if ord not in (1, 2):
        raise UnsupportedError
    axes, value = _axes(x, dim), element(x).to(out.dtype)
    total = lowering.reduced("sum", value * value if ord == 2 else value.call("fabs"), x, axes)
    lowering.store(_kept(out, x, axes), total.call("sqrt") if ord == 2 else total)


def _variance(
    is_root: bool,
    lowering: Lowering,
    out: View,
    x: View,
    dim: Axes = None,
    correction: float | None = None,
    **_: Any,
) -> None:
    axes, value = _axes(x, dim), element(x).to(torch.float64)
    centred = value - _held(lowering, _average(lowering, value, x, axes), x, axes)
    freedom = max(_terms(x, axes) - (1 if correction is None else correction), 0)
    variance = lowering.reduced("sum", centred * centred, x, axes) / freedom
    lowering.store(_kept(out, x, axes), variance.call("sqrt") if is_root else variance)


def _dot(lowering: Lowering, out: View, a: View, b: View) -> None:
    total = lowering.reduced("sum", element(a) * element(b), a, [0])
    lowering.store(out.unsqueeze(0), total)


def _extreme(
    combine: Combine, lowering: Lowering, out: Any, x: View, dim: int | None = None, *_: Any
) -> None:
    """The first place of the largest or least, where NaN counts as both. With it, the value."""
    axes, value = _axes(x, dim), element(x)
    best = _held(lowering, lowering.reduced(combine, value, x, axes), x, axes)
    places = View.scratch(
        torch.int64, [x.shape[axis] if axis in axes else 1 for axis in _axes(x, None)]
    )
    place = element(View(None, torch.int64, places.shape, places.strides))
    candidates = where(value.equals(best) | value.differs(value), place, places.count)
    if isinstance(out, list):
        lowering.store(_kept(out[0], x, axes), best)
        out = out[1]
    lowering.store(_kept(out, x, axes), lowering.reduced("min", candidates, x, axes))


def _exponentials(lowering: Lowering, x: View, axes: Sequence[int]) -> tuple[Expr, Expr, Expr]:
    """``x`` less its largest, the exponential of that, and the sum of those."""
    largest = _held(lowering, lowering.reduced("largest", element(x), x, axes), x, axes)
    shifted = element(lowering.computed(x, element(x) - largest))
    raised = element(lowering.computed(x, shifted.call("exp")))
    return shifted, raised, _held(lowering, lowering.reduced("sum", raised, x, axes), x, axes)


def _softmax(lowering: Lowering, out: View, x: View, dim: int, _: bool) -> None:
    _shifted, raised, total = _exponentials(lowering, x, _axes(x, dim))
    lowering.store(out, raised / total)


def _log_softmax(lowering: Lowering, out: View, x: View, dim: int, _: bool) -> None:
    shifted, _raised, total = _exponentials(lowering, x, axes := _axes(x, dim))
    lowering.store(out, shifted - _held(lowering, total.call("log"), x, axes))


def _logsumexp(lowering: Lowering, out: View, x: View, dim: Axes, *_: Any) -> None:
    axes, value = _axes(x, dim), element(x).to(out.dtype)
    largest = lowering.reduced("largest", value, x, axes)
    largest = _held(lowering, where(largest.call("fabs") < math.inf, largest, 0), x, axes)
    raised = element(lowering.computed(x, (value - largest).call("exp")))
    total = lowering.reduced("sum", raised, x, axes)
    lowering.store(_kept(out, x, axes), total.call("log") + largest)


def _softmax_backward(lowering: Lowering, out: View, grad: View, y: View, dim: int, _: Any) -> None:
    total = lowering.reduced("sum", element(grad) * element(y), y, axes := _axes(y, dim))
    lowering.store(out, element(y) * (element(grad) - _held(lowering, total, y, axes)))


def _log_softmax_backward(
    lowering: Lowering, out: View, grad: View, y: View, dim: int, _: Any
) -> None:
    total = lowering.reduced("sum", element(grad), y, axes := _axes(y, dim))
    raised = element(lowering.computed(y, element(y).call("exp")))
    lowering.store(out, element(grad) - raised * _held(lowering, total, y, axes))


def _layer_norm(
    lowering: Lowering,
    outs: list[View],
    x: View,
    shape: list[int],
    weight: View | None,
    bias: View | None,
    eps: float,
) -> None:
    axes = _axes(x, range(-len(shape), 0))
    mean = _held(lowering, _average(lowering, element(x), x, axes), x, axes)
    centred = element(x) - mean
    variance = _average(lowering, centred * centred, x, axes)
    inverse = _held(lowering, 1 / (variance + eps).call("sqrt"), x, axes)
    y = centred * inverse * (element(weight) if weight else 1)
    for out, value in zip(outs, (y + element(bias) if bias else y, mean, inverse), strict=True):
        lowering.store(out, value)


def _layer_norm_backward(
    lowering: Lowering,
    outs: list[View | None],
    grad: View,
    x: View,
    shape: list[int],
    mean: View,
    inverse: View,
    weight: View | None,
    *_: Any,
) -> None:
    axes, rows = _axes(x, range(-len(shape), 0)), range(len(x.shape) - len(shape))
    normal = (element(x) - element(mean)) * element(inverse)
    if outs[0]:
        inner = element(grad) * (element(weight) if weight else 1)
        shift, slope = (
            _held(lowering, _average(lowering, each, x, axes), x, axes)
            for each in (inner, inner * normal)
        )
        lowering.store(outs[0], (inner - shift - normal * slope) * element(inverse))
    for out, value in zip(outs[1:], (element(grad) * normal, element(grad)), strict=True):
        if out:
            lowering.store(_kept(out, x, rows), lowering.reduced("sum", value, x, rows))


def _with_others(x: View, dim: int, most: int) -> tuple[int, View, View]:
    """The axis, and two views over one more, outermost: of ``x``, and of each other in its row."""
    if not x.shape or x.shape[axis := dim % len(x.shape)] > most:
        raise UnsupportedError
    others = x.with_axes([x.axes[axis], *x.narrow(axis, 0, x.shape[axis], 0).axes])
    # In the loop, each row meets the others before the next row begins.
    order = [each + 1 for each in x.order]
    order.insert(order.index(axis + 1), 0)
    return axis, others, View.scratch(x.dtype, others.shape, order)


def _cumsum(lowering: Lowering, out: View, x: View, dim: int, **_: Any) -> None:
    axis, others, loop = _with_others(x, dim, FEW_TO_SUM)
    size, rank = x.shape[axis], len(x.shape)
    is_before = position(size, rank) <= position(size, rank - 1 - axis)
    terms = where(is_before, element(others).to(computed_as(out.dtype)), 0)
    total = lowering.reduced("sum", terms, loop, [0])
    lowering.store(out, element(_first(lowering.computed(out.unsqueeze(0), total))))


def _first(view: View) -> View:
    return view.with_axes(view.axes[1:])


def _sort(
    lowering: Lowering,
    outs: list[View],
    x: View,
    dim: int = -1,
    descending: bool = False,
    **_: Any,
) -> None:
    """Each element goes to the place that counts those before it. NaN is largest, and ties stay."""
    axis, others, loop = _with_others(x, dim, FEW_TO_SORT)
    size, rank = x.shape[axis], len(x.shape)
    low, high = (element(x), element(others))[:: 1 if descending else -1]
    below = (low < high) | (high.differs(high) & low.equals(low))
    tied = low.equals(high) | (high.differs(high) & low.differs(low))
    own = position(size, rank - 1 - axis)
    before = below | (tied & (position(size, rank).to(torch.int32) < own))
    count = lowering.reduced("sum", before.to(torch.int32), loop, [0])
    place = element(_first(lowering.computed(x.unsqueeze(0), count))).to(torch.int64)
    for out, value in zip(outs, (element(x), own), strict=True):
        stride = out.strides[axis]
        lowering.scatter(out.narrow(axis, 0, size, 0), place * stride, (size - 1) * stride, value)


RULES: dict[str, Callable[..., None]] = {
    "sum": partial(_plain, "sum"),
    **dict.fromkeys(("amax", "max.default"), partial(_plain, "max")),
    **dict.fromkeys(("amin", "min.default"), partial(_plain, "min")),
    "any": partial(_logical, "max"),
    "all": partial(_logical, "min"),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "dot": _dot,
    "var.correction": partial(_variance, False),
    "std.correction": partial(_variance, True),
    "logsumexp": _logsumexp,
    **dict.fromkeys(("argmax", "max.dim"), partial(_extreme, "max")),
    **dict.fromkeys(("argmin", "min.dim"), partial(_extreme, "min")),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "cumsum": _cumsum,
    "sort": _sort,
}
