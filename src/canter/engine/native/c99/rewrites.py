"""Operators that no rule lowers, as other operators: those here, and else PyTorch's own.

One that returns ``NotImplemented`` leaves that call as it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from canter.engine.native.c99.pooling import POOLS
from canter.engine.trace.recording import aten


def _by_channel(x: Tensor, numbers: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (x.ndim - 2))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * _by_channel(x, weight)
    return x if bias is None else x + _by_channel(x, bias)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    _: float,
    eps: float,
) -> Any:
    if training:  # as an instance norm is
        if mean is not None:
            return NotImplemented
        axes = [0, *range(2, x.ndim)]
        mean, variance = x.mean(axes), x.var(axes, correction=0)
    inverse = (variance + eps).rsqrt()
    scale = inverse if weight is None else inverse * weight
    return _affine(x - _by_channel(x, mean), scale, bias), mean, inverse


def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    *_, groups, eps = settings
    grouped = x.unflatten(1, (groups, -1))
    y, mean, inverse = torch.native_layer_norm(grouped, grouped.shape[2:], None, None, eps)
    return _affine(y.flatten(1, 2), weight, bias), mean.flatten(1), inverse.flatten(1)


def _transposed_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """A plain one with the kernel flipped, over an input that is spread out with zeros."""
    stride, padding, dilation, transposed, extra, groups = settings
    if not transposed:
        return NotImplemented
    spread = x.new_zeros(*x.shape[:2], *(n * k for n, k in zip(x.shape[2:], stride, strict=True)))
    spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
    widths: list[int] = []
    for axis in range(-1, -len(stride) - 1, -1):
        edge = dilation[axis] * (weight.shape[axis] - 1) - padding[axis]
        widths += [edge, edge + extra[axis] - stride[axis] + 1]
    flipped = weight.flip([*range(2, x.ndim)]).unflatten(0, (groups, -1)).transpose(1, 2)
    plain = [1], [0], dilation, False, [0], groups
    return torch.convolution(functional.pad(spread, widths), flipped.flatten(0, 1), bias, *plain)


def _trilinear(*args: Any) -> Tensor:
    """Three factors, the axes that each lacks, and those to sum over. ``nn.Bilinear`` calls it."""
    a, b, c = (
        functools.reduce(torch.unsqueeze, sorted(axes), x)
        for x, axes in zip(args[:3], args[3:6], strict=True)
    )
    return (a * b * c).sum(args[6])


def _bucketize(x: Tensor, bounds: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    is_below = x[..., None] < bounds if right else x[..., None] <= bounds
    return (~is_below).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _with_mean(spread: Callable[..., Tensor], x: Tensor, dim: Any = None, **settings: Any) -> Any:
    return spread(x, dim, **settings), x.mean(dim, settings.get("keepdim", False))


def _running(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int, dtype: Any = None
) -> Tensor:
    """Over twice as many terms at each pass (Hillis and Steele, 1986)."""
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64), copy=True)
    size, done = x.shape[dim], 1
    while done < size:
        joined = combine(x.narrow(dim, done, size - done), x.narrow(dim, 0, size - done))
        x, done = torch.cat([x.narrow(dim, 0, done), joined], dim), 2 * done
    return x


def _product(x: Tensor, dim: int, keepdim: bool = False, dtype: Any = None) -> Tensor:
    last = _running(torch.mul, x, dim, dtype).narrow(dim, -1, 1)
    return last if keepdim else last.squeeze(dim)


def _top(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    return tuple(each.narrow(dim, 0, k) for each in x.sort(dim, descending=largest))


def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    if ord == 0:
        return (x != 0).float().sum(dim, keepdim)
    return x.abs().pow(ord).sum(dim, keepdim).pow(1 / ord)


def _distances(a: Tensor, b: Tensor, p: float, *_: Any) -> Tensor:
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1)


def _put_where(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Any:
    """``x[mask] = number``, where the mask may follow some whole axes."""
    *whole, mask = indices
    is_one_mask = mask.dtype == torch.bool and all(each is None for each in whole)
    if accumulate or value.numel() != 1 or not is_one_mask:
        return NotImplemented
    trailing = [1] * (x.ndim - len(whole) - mask.ndim)
    return x.masked_fill_(mask.reshape(*mask.shape, *trailing), value.reshape(()))


def _picked(operator: Any, x: Tensor, *settings: Any) -> Tensor:
    """For one that only moves elements: where it takes each from is worked out beforehand."""
    places = operator(torch.arange(x.numel(), dtype=torch.float64).view(x.shape), *settings)
    return x.flatten()[places.long()]


_MOVING = [
    getattr(aten, f"{kind}_pad{n}d") for kind in ("reflection", "replication") for n in "123"
]
_OWN: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm: _batch_norm,
    aten.native_group_norm: _group_norm,
    **POOLS,
    aten.convolution: _transposed_convolution,
    aten._trilinear: _trilinear,
    aten.bucketize.Tensor: _bucketize,
    aten.var_mean: partial(_with_mean, torch.var),
    aten.std_mean: partial(_with_mean, torch.std),
    aten.cumsum: partial(_running, torch.add),
    aten.cumprod: partial(_running, torch.mul),
    aten.prod.dim_int: _product,
    aten.prod.default: lambda x, dtype=None: _product(x.flatten(), 0, False, dtype),
    aten.index_put_: _put_where,
    aten.topk: _top,
    aten.linalg_vector_norm: _norm,
    aten._cdist_forward: _distances,
    **{each: partial(_picked, each) for each in (*_MOVING, aten.upsample_nearest2d)},
}


def rewrite_of(operator: Any) -> Callable[..., Any] | None:
    own = _OWN.get(operator) or _OWN.get(operator.overloadpacket)
    return own or _decompositions().get(operator)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()
