"""Observations as encoders receive them: float32, with images channels first and codes one-hot."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.specs import Space


def is_continuous(leaf: Space) -> bool:
    """Whether running normalisation applies to this leaf."""
    return leaf.kind == "box" and leaf.dtype != "bool" and not leaf.is_image


class Cast(nn.Module):
    """A vector or any other plain array. Bytes are scaled to [0, 1]."""

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        self.divisors = (max(float(leaf.high.max()), 1.0),) if leaf.dtype == "uint8" else ()
        self.output = Space("box", leaf.shape or (1,))

    def forward(self, x: Tensor) -> Tensor:
        x = x.float() if x.ndim > 1 else x.float()[:, None]
        return x / self.divisors[0] if self.divisors else x


class OneHot(nn.Module):
    owner: Tensor
    codes: Tensor

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        starts = leaf.low.ravel().astype(np.int64)
        codes = np.concatenate(
            [s + np.arange(n) for s, n in zip(starts, leaf.choices, strict=True)]
        )
        owner = np.repeat(np.arange(len(starts)), leaf.choices)
        self.register_buffer("owner", torch.tensor(owner), persistent=False)
        self.register_buffer("codes", torch.tensor(codes), persistent=False)
        self.output = Space("box", (len(codes),), low=0, high=1)

    def forward(self, x: Tensor) -> Tensor:
        scalars = x.long().flatten(1) if x.ndim > 1 else x.long()[:, None]
        return (scalars[:, self.owner] == self.codes).float()


class Image(nn.Module):
    """To [B, C, H, W], divided by the upper bound where there is one. Frames become channels."""

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        axes = _channel_first_axes(leaf)
        *channels, height, width = (leaf.shape[axis] for axis in axes)
        self.axes = (0, *(axis + 1 for axis in axes))
        high = float(leaf.high.max())
        self.divisors = (high,) if 1 < high < 2**16 else ()
        self.output = Space("box", (math.prod(channels), height, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(self.axes).reshape(-1, *self.output.shape)
        # In memory the channels come last, where convolutions learn nearly twice as fast.
        x = x.permute(0, 2, 3, 1).contiguous().float()
        return (x / self.divisors[0] if self.divisors else x).permute(0, 3, 1, 2)


def _channel_first_axes(leaf: Space) -> tuple[int, ...]:
    if len(leaf.shape) != 3:
        return (0, 1) if len(leaf.shape) == 2 else (0, 3, 1, 2)
    first, middle, last = leaf.shape
    # Two equal axes side by side are the picture. Otherwise the shorter end is the channels.
    channels_last = first == middle or (middle != last and last <= first)
    return (2, 0, 1) if channels_last and leaf.frames == 1 else (0, 1, 2)


def converter(leaf: Space) -> Cast | OneHot | Image:
    if leaf.is_image:
        return Image(leaf)
    return OneHot(leaf) if leaf.kind in ("discrete", "multi_discrete") else Cast(leaf)
