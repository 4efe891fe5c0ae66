"""Pooling, as reductions over windows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from canter.engine.trace.recording import aten


def _windows(rank: int, x: Tensor, outside: float, counts: Sequence[int], *settings: Any) -> Tensor:
    """So many along each of the last ``rank`` axes, with as many new axes for their elements."""
    kernel, stride, padding, dilation = (
        [*each] * (rank // len(each)) for each in (x or settings[0] for x in settings)
    )
    spans = [step * (size - 1) + 1 for size, step in zip(kernel, dilation, strict=True)]
    widths: list[int] = []
    for axis in range(-1, -rank - 1, -1):
        reach = (counts[axis] - 1) * stride[axis] + spans[axis]
        widths += [padding[axis], max(reach - padding[axis] - x.shape[axis], 0)]
    x = functional.pad(x, widths, value=outside) if any(widths) else x
    for span, step, apart in zip(spans, stride, dilation, strict=True):
        x = x.unfold(-rank, span, step)[..., ::apart]
    return x


def _largest(windows: Tensor, places: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Over their last ``rank`` axes. The work for its place is dropped, unless that is used."""
    first = windows.flatten(-rank).argmax(-1, keepdim=True)
    found = places.flatten(-rank).expand(*first.shape[:-1], -1).gather(-1, first)
    return windows.amax([*range(-rank, 0)]), found[..., 0]


def _max_pool(
    operator: Any,
    rank: int,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    settings = kernel, stride, padding, dilation
    shape, cells = operator(torch.zeros(x.shape), *settings, ceil_mode)[0].shape, x.shape[-rank:]
    places = _windows(rank, torch.arange(cells.numel()).view(cells), 0, shape, *settings)
    return _largest(_windows(rank, x, -math.inf, shape, *settings), places, rank)


def _average_pool(
    operator: Any,
    rank: int,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    *rest: Any,
) -> Tensor:
    """The operator itself tells, from ones, what each window's sum is divided by."""
    ones = torch.ones(1, *x.shape[-rank:])
    means = operator(ones, kernel, stride, padding, *rest)[0]
    sums, counts = (
        _windows(rank, each, 0, means.shape, kernel, stride, padding, (1,)).sum([*range(-rank, 0)])
        for each in (x, ones[0])
    )
    return sums * (means / counts)


def _spans(size: int, count: int) -> list[range]:
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def _adaptive_average_pool(x: Tensor, counts: Sequence[int]) -> Tensor:
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if x.shape[axis] % count:
            spans = _spans(x.shape[axis], count)
            x = torch.stack(
                [x.narrow(axis, each.start, len(each)).mean(axis) for each in spans], axis
            )
        else:
            x = x.unflatten(axis, (count, -1)).mean(axis + 1)
    return x


def _adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    def cells(size: int, count: int) -> Tensor:
        """Of each window, where the shorter ones repeat their last."""
        most = max(map(len, spans := _spans(size, count)))
        return torch.tensor([[*each, *[each[-1]] * (most - len(each))] for each in spans])

    rows, columns = map(cells, x.shape[-2:], counts)
    places = rows[:, None, :, None] * x.shape[-1] + columns[None, :, None, :]
    return _largest(x.flatten(-2)[..., places], places, 2)


POOLS: dict[Any, Callable[..., Any]] = {
    aten.max_pool2d_with_indices: partial(_max_pool, aten.max_pool2d_with_indices, 2),
    aten.max_pool3d_with_indices: partial(_max_pool, aten.max_pool3d_with_indices, 3),
    aten.avg_pool2d: partial(_average_pool, aten.avg_pool2d, 2),
    aten.avg_pool3d: partial(_average_pool, aten.avg_pool3d, 3),
    aten._adaptive_avg_pool2d: _adaptive_average_pool,
    aten._adaptive_avg_pool3d: _adaptive_average_pool,
    aten.adaptive_max_pool2d: _adaptive_max_pool,
}
