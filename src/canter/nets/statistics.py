"""Running statistics, and the layers that take an observation's units away with them.

No constant here has units: any shift and positive scale of the input gives the same output.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from canter.engine.distributed.ranks import Ranks

CLIP = 10.0


class Moments(nn.Module):
    """The mean and variance of all that was seen, merged in float64 (Chan et al., 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def observe(self, batch: Tensor, weight: float = 1.0) -> None:
        variance, mean = torch.var_mean(batch.double(), 0, correction=0)
        self.merge(weight * len(batch), mean, variance)

    def merge(self, count: Any, mean: Tensor, variance: Tensor) -> None:
        self.count += count
        share, shift = count / self.count.clamp(min=1e-300), mean - self.mean
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())
        self.mean.add_(share * shift)

    def root_mean_square(self) -> float:
        """Of single numbers, and 0 of none."""
        return (float(self.variance) + float(self.mean) ** 2) ** 0.5 if self.count else 0.0

    def spread(self) -> float:
        """The same for their deviation. Where all are alike, that says nothing about their size."""
        return max(float(self.variance) ** 0.5, 0.1 * abs(float(self.mean))) if self.count else 0.0

    @contextmanager
    def shared_by(self, ranks: Ranks) -> Iterator[None]:
        """What any rank observes inside reaches them all, merged in the order of the ranks."""
        parts = (self.count, self.mean, self.variance)
        before = [part.clone() for part in parts]
        for part in parts:
            part.zero_()
        yield
        seen = ranks.stack(torch.stack([part.expand_as(self.mean) for part in parts]))
        for part, saved in zip(parts, before, strict=True):
            part.copy_(saved)
        for count, mean, variance in seen:
            self.merge(count.max(), mean, variance)


class Scaler(nn.Module):
    """``(x - shift) * scale``, clipped. ``resolution`` is the epsilon of the input's float."""

    shift: Tensor
    scale: Tensor

    def __init__(self, shift: Tensor, scale: Tensor, resolution: float) -> None:
        super().__init__()
        self.resolution = resolution
        self.register_buffer("shift", shift)
        self.register_buffer("scale", scale)

    def fit(self, shift: Tensor, spread: Tensor) -> None:
        """What has never moved, but for rounding, is ignored: a network knows nothing of it."""
        least = (self.resolution / 2 * shift.abs()).clamp(min=torch.finfo(self.scale.dtype).tiny)
        self.shift.copy_(shift)
        self.scale.copy_(spread.reciprocal().where(spread > least, 0))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.shift) * self.scale).clamp(-CLIP, CLIP).float()


class Standardizer(Scaler):
    """Each number to mean 0 and deviation 1. Until it has seen any, it only clips."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, resolution: float) -> None:
        zeros = torch.zeros(shape, dtype=dtype)
        super().__init__(zeros, torch.ones_like(zeros), resolution)
        self.moments = Moments(shape)

    def observe(self, batch: Tensor, weight: float = 1.0) -> None:
        self.moments.observe(batch, weight)
        self._refresh()

    @contextmanager
    def shared_by(self, ranks: Ranks) -> Iterator[None]:
        with self.moments.shared_by(ranks):
            yield
        if self.moments.count:
            self._refresh()

    def _refresh(self) -> None:
        self.fit(self.moments.mean, self.moments.variance.sqrt())


@contextmanager
def blind_until_measured(standardizers: Sequence[Standardizer]) -> Iterator[None]:
    """Inside, those with no statistics yet give 0, so that no first action depends on units."""
    waiting = [each for each in standardizers if not each.moments.count]
    for each in waiting:
        each.scale.zero_()
    try:
        yield
    finally:
        for each in waiting:
            if not each.moments.count:
                each.scale.fill_(1)


class PixelRange(Scaler):
    """[B, C, H, W] to [0, 1], from the range seen. Until then, over ``bound``.

    ``shape`` is (C, 1, 1) for a range in each channel, or (C, H, W) for one in each cell, where
    those that have not moved yet take their channel's.
    """

    low: Tensor
    high: Tensor

    def __init__(self, shape: tuple[int, ...], bound: float, resolution: float) -> None:
        super().__init__(torch.zeros(shape), torch.full(shape, 1 / bound), resolution)
        self.register_buffer("low", torch.full(shape, torch.inf))
        self.register_buffer("high", torch.full(shape, -torch.inf))

    def observe(self, batch: Tensor, weight: float = 1.0) -> None:
        # Over the batch first, which is quick for any order of the other axes in memory.
        low, high = batch.amin(0), batch.amax(0)
        if low.shape != self.low.shape:
            low, high = low.amin((1, 2), True), high.amax((1, 2), True)
        self._widen(low, high)

    @contextmanager
    def shared_by(self, ranks: Ranks) -> Iterator[None]:
        yield
        low, high = ranks.stack(torch.stack([self.low, self.high])).unbind(1)
        self._widen(low.amin(0), high.amax(0))

    def _widen(self, low: Tensor, high: Tensor) -> None:
        self.low.clamp_(max=low.float())
        self.high.clamp_(min=high.float())
        if self.low.isfinite().all():
            moved = self.high > self.low
            low = self.low.where(moved, self.low.amin((1, 2), True))
            self.fit(low, self.high.where(moved, self.high.amax((1, 2), True)) - low)
