"""Convolutions restated as matrix products, for float32 on a GPU.

Legend: B batch, C channels, F filters, H and W an image's size, Y and X the output's.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_PATCHES = 2**28
"""The most numbers that a convolution is spread into. A larger one is left to cuDNN."""


def gpu_rewrites() -> dict[Any, Callable[..., Any]]:
    """Convolutions as matrix products, unless TF32 is on. cuDNN is only fast on tensor cores."""
    backends: Any = torch.backends
    if backends.cudnn.conv.fp32_precision != "ieee":
        return {}
    return CONVOLUTIONS_AS_PRODUCTS


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    if not _suits(x, weight, *geometry):
        return NotImplemented
    patches = _patches(x, weight, *geometry[:2])
    output = patches.flatten(3) @ weight.permute(0, 2, 3, 1).flatten(1).T
    return _laid_out(output if bias is None else output + bias, x, weight)


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> Any:
    *geometry, wanted = rest
    if not _suits(x, weight, *geometry):
        return NotImplemented
    gradient, patches = gradient.permute(0, 2, 3, 1), _patches(x, weight, *geometry[:2])
    of_x = of_weight = None
    if wanted[0]:
        of_patches = (gradient @ weight.permute(0, 2, 3, 1).flatten(1)).view(patches.shape)
        of_x = _laid_out(_overlaid(of_patches, x, *geometry[:2]), x, weight)
    if wanted[1]:
        # One product would be a few very long sums, which leave most of a GPU idle.
        shares = math.gcd(len(x), 64)
        left = gradient.reshape(shares, -1, len(weight))
        sums = (left.mT @ patches.reshape(shares, left.shape[1], -1)).sum(0)
        of_weight = _laid_out(sums.view(-1, *patches.shape[3:]), x, weight)
    return of_x, of_weight, gradient.sum((0, 1, 2)) if wanted[2] else None


def _suits(x: Tensor, weight: Tensor, stride: Sequence[int], *rest: Any) -> bool:
    padding, dilation, transposed, _, groups = rest
    plain = x.ndim == 4 and len(stride) == len(padding) == 2 and set(dilation) == {1}
    if not plain or transposed or groups != 1 or x.dtype != torch.float32:
        return False
    return x.numel() * math.prod(weight.shape[2:]) / math.prod(stride) <= MAX_PATCHES


def _patches(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """[B, C, H, W] to [B, Y, X, the kernel's height, its width, C]."""
    x = pad(x, (padding[1], padding[1], padding[0], padding[0])).permute(0, 2, 3, 1)
    x = x.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])
    return x.permute(0, 1, 2, 4, 5, 3).contiguous()


def _overlaid(patches: Tensor, x: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """The patches added up where they lay in ``x``, as [B, H, W, C], in a fixed order.

    Cut into tiles of one stride, the same tile of each patch overlaps no other.
    """
    (down, across), (height, width) = stride, patches.shape[3:5]
    tiles = pad(patches, (0, 0, 0, -width % across, 0, -height % down))
    tiles = (
        tiles.unflatten(4, (-1, across)).unflatten(3, (-1, down)).permute(3, 5, 0, 1, 4, 2, 6, 7)
    )
    rows, columns = tiles.shape[:2]
    total: Any = sum(
        pad(tiles[i, j], (0, 0, 0, 0, j, columns - 1 - j, 0, 0, i, rows - 1 - i))
        for i, j in itertools.product(range(rows), range(columns))
    )
    total = total.flatten(3, 4).flatten(1, 2)
    below, right = (x.shape[2 + i] + padding[i] - total.shape[1 + i] for i in (0, 1))
    return pad(total, (0, 0, -padding[1], right, -padding[0], below))


def _laid_out(result: Tensor, *inputs: Tensor) -> Tensor:
    """Channels to the second axis, with the strides that cuDNN gives and later views rely on."""
    last = any(x.stride(1) < x.stride(3) for x in inputs)
    layout = torch.channels_last if last else torch.contiguous_format
    return result.permute(0, 3, 1, 2).contiguous(memory_format=layout)


CONVOLUTIONS_AS_PRODUCTS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.convolution.default: _convolution,
    torch.ops.aten.convolution_backward.default: _convolution_backward,
}
