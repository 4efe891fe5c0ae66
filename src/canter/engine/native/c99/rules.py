"""The engine's rules, but for products, which here spend no memory on another layout.

Legend: B batch, G groups, C channels, F filters, P places in the output, K places in a kernel.
"""

from collections.abc import Callable, Sequence

import torch

from canter.engine.native.expressions import UnsupportedError, element
from canter.engine.native.lowering import Lowering
from canter.engine.native.memory import View
from canter.engine.native.rules import RULES as ENGINE_RULES
from canter.engine.native.rules.indexing import pad
from canter.engine.native.work import Product


def _contract(lowering: Lowering, out: View, a: View, b: View, bias: View | None = None) -> None:
    """``a * b``, summed over the axes that they have after those of ``out``."""
    shape = [min(sizes) and max(sizes) for sizes in zip(a.shape, b.shape, strict=True)]
    axes = range(len(out.shape), len(shape))
    total = lowering.reduced("sum", element(a) * element(b), View.scratch(a.dtype, shape), axes)
    for axis in axes:
        out, bias = out.unsqueeze(axis), bias and bias.expand(out.shape).unsqueeze(axis)
    lowering.store(out, total + element(bias) if bias else total)


def _is_product(out: View, a: View, b: View, bias: View | None) -> bool:
    is_fresh = out.buffer not in (a.buffer, b.buffer, bias and bias.buffer)
    return out.dtype == torch.float32 and is_fresh and bool(a.count and b.count)


def _bmm(lowering: Lowering, out: View, a: View, b: View, bias: View | None = None) -> None:
    rank = len(a.shape)
    columns = b.permute([*range(rank - 2), rank - 1, rank - 2])
    _contract(lowering, out, a.unsqueeze(rank - 1), columns.unsqueeze(rank - 2), bias)


def _addmm(
    lowering: Lowering,
    out: View,
    bias: View | None,
    a: View,
    b: View,
    beta: float = 1,
    alpha: float = 1,
) -> None:
    if alpha != 1 or beta != 1:
        _addmm(lowering, total := View.scratch(out.dtype, out.shape), None, a, b)
        value = element(total) * alpha
        lowering.store(out, value + element(bias) * beta if bias and beta else value)
    elif _is_product(out, a, b, bias):
        lowering.multiply(Product(a, b, out, bias=bias))
    else:
        _bmm(lowering, out, a, b, bias)


def _mm(lowering: Lowering, out: View, a: View, b: View) -> None:
    _addmm(lowering, out, None, a, b)


def _mv(lowering: Lowering, out: View, a: View, b: View) -> None:
    _mm(lowering, out.unsqueeze(1), a, b.unsqueeze(1))


def _convolution(
    lowering: Lowering,
    out: View,
    x: View,
    weight: View,
    bias: View | None,
    *settings: Sequence[int],
) -> None:
    """Over any number of axes."""
    *steps, transposed, _, groups = settings
    assert isinstance(groups, int)
    if transposed:
        raise UnsupportedError
    places, rank = range(2, len(x.shape)), len(x.shape) - 2
    stride, padding, dilation = ([*each] * (rank // len(each)) for each in steps)
    if any(padding):
        sizes = [size + 2 * width for size, width in zip(x.shape[2:], padding, strict=True)]
        larger = View.scratch(x.dtype, (*x.shape[:2], *sizes), x.order)
        pad(lowering, larger, x, [width for width in padding[::-1] for _ in range(2)])
        x = larger
    outer, taps = (
        [(view.shape[axis], step[axis - 2] * x.strides[axis]) for axis in places]
        for view, step in ((out, stride), (weight, dilation))
    )
    if groups == 1 and _is_product(out, x, weight, bias):
        patches = x.with_axes([x.axes[0], *outer, x.axes[1], *taps])  # [B, *P, C, *K]
        filters, rows = weight.permute([1, *places, 0]), out.permute([0, *places, 1])
        return lowering.multiply(Product(patches, filters, rows, 1 + rank, bias))
    batch, group, channel = x.split(1, groups).axes[:3]
    filters, spread = weight.split(0, groups), [(1, 0)] * rank
    patches = x.with_axes([batch, group, (1, 0), *outer, channel, *taps])  # [B, G, F, *P, C, *K]
    filters = filters.with_axes([(1, 0), *filters.axes[:2], *spread, *filters.axes[2:]])
    bias = bias and bias.with_axes([*bias.split(0, groups).axes, *spread])
    _contract(lowering, out.split(1, groups), patches, filters, bias)


RULES: dict[str, Callable[..., None]] = {
    **ENGINE_RULES,
    "mm.default": _mm,
    "addmm.default": _addmm,
    "mv": _mv,
    "bmm.default": _bmm,
    "convolution": _convolution,
}
