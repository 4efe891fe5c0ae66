"""Matrix products, and convolutions as products over an image's patches.

Legend: B batch, C channels, F filters, Y and X places in the output, H and W places in a kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from canter.engine.native.expressions import Expr, UnsupportedError, constant, element
from canter.engine.native.fusion import SHORT
from canter.engine.native.lowering import UNROLLED, Lowering
from canter.engine.native.memory import View
from canter.engine.native.rules.indexing import pad
from canter.engine.native.work import Product

LARGEST = 2**31
"""Bytes of an operand, whose offsets are 32-bit."""
FEW_TERMS = 4
"""A product of so few terms is a loop, which merges with the activation after it."""
AS_A_LOOP = 256
"""Multiply-adds, up to which a product is quicker inside the loops around it."""
_CHANNELS_LAST = 0, 2, 3, 1


def _require(*views: View | None, dtypes: Sequence[torch.dtype] = (torch.float32,)) -> None:
    for view in filter(None, views):
        if view.dtype not in dtypes or not view.count or view.access().stop >= LARGEST:
            raise UnsupportedError


def _by_loop(lowering: Lowering, a: View, b: View) -> Expr:
    """[..., M, N, 1], for few terms or small matrices."""
    rank = len(a.shape)
    left, right = a.unsqueeze(rank - 1), b.permute([*range(rank - 2), rank - 1, rank - 2])
    loop = View.scratch(a.dtype, (*a.shape[:-1], b.shape[-1], a.shape[-1]))
    return lowering.reduced("sum", element(left) * element(right.unsqueeze(rank - 2)), loop, [rank])


def _in_pairs(lowering: Lowering, x: View, axis: int) -> View:
    """Neighbours along that axis of a bfloat16 matrix, two to each float."""
    half, odd = divmod(x.shape[axis], 2)
    shape = [half + odd if each == axis else size for each, size in enumerate(x.shape)]
    if not (odd or x.offset % 2 or x.strides[1 - axis] % 2) and x.strides[axis] == 1:
        strides = tuple(1 if each == axis else x.strides[each] // 2 for each in range(2))
        return View(x.buffer, torch.float32, tuple(shape), strides, x.offset // 2)
    pairs = View.scratch(torch.int32, shape, x.order)
    first, second = (element(x.narrow(axis, start, half, 2)) for start in (0, 1))
    both = Expr("bits({}) | (int)narrow({})", torch.int32, (second, first))
    lowering.store(pairs.narrow(axis, 0, half), both)
    last = Expr("(int)narrow({})", torch.int32, (element(x.narrow(axis, 2 * half, odd)),))
    lowering.store(pairs.narrow(axis, half, odd), last)
    return replace(pairs, dtype=torch.float32)


def _addmm(
    lowering: Lowering,
    out: View,
    bias: View | None,
    a: View,
    b: View,
    beta: float = 1,
    alpha: float = 1,
) -> None:
    bias = bias if beta else None
    is_thin = 0 < a.shape[1] <= FEW_TERMS and b.shape[1] >= SHORT
    if is_thin and out.dtype == torch.float32:
        if b.strides[1] != 1:
            b = lowering.computed(View.scratch(b.dtype, b.shape), element(b))
        terms = [
            (element(a.narrow(1, i, 1)), element(b.narrow(0, i, 1))) for i in range(a.shape[1])
        ]
        value = terms[0][0] * terms[0][1]
        for left, right in terms[1:]:
            value = Expr("FMA({}, {}, {})", out.dtype, (left, right, value))
    elif a.count * b.shape[1] <= AS_A_LOOP and a.shape[1] <= UNROLLED:
        total = View.scratch(torch.float32 if out.dtype == torch.bfloat16 else out.dtype, out.shape)
        lowering.store(total.unsqueeze(2), _by_loop(lowering, a, b))
        value = element(total)
    else:
        _require(a, b, out, dtypes=(torch.float32, torch.bfloat16))
        by_column = not bias or (
            bias.is_contiguous and bias.shape[-1:] == (bias.count,) == b.shape[1:]
        )
        is_fresh = out.buffer not in (a.buffer, b.buffer, bias and bias.buffer)
        if out.dtype == torch.float32 and alpha == beta == 1 and by_column and is_fresh:
            return lowering.multiply(Product(a, b, out, bias=bias))
        total = View.scratch(torch.float32, out.shape)
        if in_pairs := out.dtype == torch.bfloat16:
            a, b = _in_pairs(lowering, a, 1), _in_pairs(lowering, b, 0)
        lowering.multiply(Product(a, b, total, in_pairs=in_pairs))
        value = element(total)
    value = value if alpha == 1 else value * alpha
    lowering.store(out, value + element(bias) * beta if bias else value)


def _mm(lowering: Lowering, out: View, a: View, b: View) -> None:
    _addmm(lowering, out, None, a, b)


def _mv(lowering: Lowering, out: View, a: View, b: View) -> None:
    _mm(lowering, out.unsqueeze(1), a, b.unsqueeze(1))


def _bmm(lowering: Lowering, out: View, a: View, b: View) -> None:
    """An ensemble's few large products, or the many small ones of a simulator."""
    if len(out.shape) and out.shape[0] <= 16 and a.count * b.shape[2] > AS_A_LOOP * out.shape[0]:
        for index in range(out.shape[0]):
            parts = (x.with_axes(x.axes[1:], index * x.strides[0]) for x in (out, a, b))
            _mm(lowering, *parts)
    elif a.shape[2] <= UNROLLED or 1 in out.shape[1:]:
        lowering.store(out.unsqueeze(3), _by_loop(lowering, a, b))
    else:
        raise UnsupportedError


class _Geometry:
    def __init__(
        self,
        weight: View,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        _: Any,
        groups: int,
    ) -> None:
        if transposed or groups != 1 or len(weight.shape) != 4:
            raise UnsupportedError
        self.kernel = weight.shape[2:]
        self.stride, self.padding, self.dilation = (
            [*each, *each][:2] for each in (stride, padding, dilation)
        )

    def larger(self, x: View) -> View:
        """Memory for an image with its padding, channels last."""
        sizes = [size + 2 * width for size, width in zip(x.shape[2:], self.padding, strict=True)]
        return View.scratch(x.dtype, (*x.shape[:2], *sizes), _CHANNELS_LAST)

    def padded(self, lowering: Lowering, x: View) -> View:
        if not any(self.padding):
            return x
        rows, columns = self.padding
        pad(lowering, larger := self.larger(x), x, (columns, columns, rows, rows))
        return larger

    def patches(self, x: View, output: View) -> View:
        """[B, Y, X, H, W, C] of a padded image."""
        places = zip(output.shape[2:], self.stride, x.strides[2:], strict=True)
        taps = zip(self.kernel, self.dilation, x.strides[2:], strict=True)
        inner = [(size, step * stride) for size, step, stride in (*places, *taps)]
        return x.with_axes([x.axes[0], *inner, x.axes[1]])


def _convolution(
    lowering: Lowering, out: View, x: View, weight: View, bias: View | None, *settings: Any
) -> None:
    geometry = _Geometry(weight, *settings)
    _require(out, x, weight, bias)
    if bias and not bias.is_contiguous:
        raise UnsupportedError
    patches = geometry.patches(geometry.padded(lowering, x), out)
    filters = View.scratch(weight.dtype, weight.shape, (2, 3, 1, 0))
    if out.count > 512 * weight.shape[0]:  # enough rows to pay for laying the filters out anew
        lowering.store(filters, element(weight))
        a, b = patches, filters.permute((2, 3, 1, 0))
    else:
        taps = [axis for axis in weight.order if axis]
        a = patches.permute([0, 1, 2, *[(5, 3, 4)[axis - 1] for axis in taps]])
        b = weight.permute([*taps, 0])
    total = out if _has_channels_last(out) else View.scratch(out.dtype, out.shape, _CHANNELS_LAST)
    lowering.multiply(Product(a, b, total.permute(_CHANNELS_LAST), 3, bias))
    if total is not out:
        lowering.store(out, element(total))


def _has_channels_last(x: View) -> bool:
    """Tiles read and write whole vectors of channels, so another layout is worth a copy."""
    return x.strides[1] == 1 or x.shape[1] == 1


def _convolution_backward(
    lowering: Lowering, outs: list[View | None], grad: View, x: View, weight: View, *rest: Any
) -> None:
    geometry, (of_x, of_weight, of_bias) = _Geometry(weight, *rest[1:-1]), outs
    _require(grad, x, weight)
    if not _has_channels_last(grad):
        grad = lowering.computed(
            View.scratch(grad.dtype, grad.shape, _CHANNELS_LAST), element(grad)
        )
    rows = grad.permute(_CHANNELS_LAST)  # [B, Y, X, F]
    if of_x:
        filters = View.scratch(weight.dtype, weight.shape, _CHANNELS_LAST)
        lowering.store(filters, element(weight))
        is_direct = not any(geometry.padding) and of_x.strides[1] == 1
        total = of_x if is_direct else geometry.larger(x)
        lowering.store(total, constant(0, total.dtype))
        patches = geometry.patches(total, grad)
        lowering.multiply(
            Product(rows, filters.permute(_CHANNELS_LAST), patches, 3, accumulates=True)
        )
        if not is_direct:
            for axis, width in enumerate(geometry.padding, 2):
                total = total.narrow(axis, width, x.shape[axis])
            lowering.store(of_x, element(total))
    if of_weight:
        patches = geometry.patches(geometry.padded(lowering, x), grad).permute((3, 4, 5, 0, 1, 2))
        total = View.scratch(weight.dtype, weight.shape, (2, 3, 1, 0))
        lowering.multiply(Product(patches, rows, total.permute((2, 3, 1, 0)), 3))
        lowering.store(of_weight, element(total))
    if of_bias:
        target = of_bias.with_axes([(1, 0), *of_bias.axes, (1, 0), (1, 0)])
        lowering.store(target, lowering.reduced("sum", element(grad), grad, (0, 2, 3)))


RULES: dict[str, Callable[..., None]] = {
    "mm.default": _mm,
    "addmm.default": _addmm,
    "mv": _mv,
    "bmm.default": _bmm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
