"""Observations as encoders receive them: floats, with images channels first and codes one-hot."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.spaces import Space

MAX_ONE_HOT = 1024
"""Beyond this many choices, a code is split into digits."""
DIGIT = 512
_FINER_THAN_FLOAT32 = ("float64", "int32", "int64", "uint32", "uint64")


def exact_dtype(leaf: Space) -> torch.dtype:
    """The float in which a leaf's small changes survive beside a large offset."""
    return torch.float64 if leaf.dtype in _FINER_THAN_FLOAT32 else torch.float32


class Cast(nn.Module):
    """A vector or any other plain array. Bytes are scaled to [0, 1]."""

    def __init__(self, leaf: Space, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype
        self.divisors = (max(float(leaf.high.max()), 1.0),) if leaf.dtype == "uint8" else ()
        self.output = Space("box", leaf.shape or (1,))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype) if x.ndim > 1 else x.to(self.dtype)[:, None]
        return x / self.divisors[0] if self.divisors else x


class OneHot(nn.Module):
    """With ``digits``, a code of very many choices is one-hot in each digit of base ``DIGIT``.

    A linear layer over those is a quotient-remainder embedding (Shi et al., 2020). Each code has
    an input of its own, with no table that every step of the optimiser would have to pass over.
    """

    owner: Tensor
    codes: Tensor
    starts: Tensor
    places: Tensor
    bases: Tensor
    scalars: Tensor

    def __init__(self, leaf: Space, digits: bool = False) -> None:
        super().__init__()
        self.has_digits = digits and max(leaf.choices) > MAX_ONE_HOT
        columns = [
            (scalar, int(start), place, base, code)
            for scalar, (start, count) in enumerate(
                zip(leaf.low.ravel(), leaf.choices, strict=True)
            )
            for place, base in (_digits(count) if digits else [(1, count)])
            for code in range(base)
        ]
        owner, starts, places, bases, codes = np.array(columns, np.int64).T
        tables = {"owner": owner, "codes": codes if self.has_digits else starts + codes}
        if self.has_digits:
            # One entry for each digit, which its columns then read.
            begins = codes == 0
            tables |= {"starts": starts[begins], "places": places[begins], "bases": bases[begins]}
            tables |= {"scalars": owner[begins], "owner": begins.cumsum() - 1}
        for name, values in tables.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.output = Space("box", (len(codes),), low=0, high=1)

    def forward(self, x: Tensor) -> Tensor:
        scalars = x.long().flatten(1) if x.ndim > 1 else x.long()[:, None]
        if self.has_digits:
            scalars = (scalars[:, self.scalars] - self.starts) // self.places % self.bases
        return (scalars[:, self.owner] == self.codes).float()


def _digits(count: int) -> list[tuple[int, int]]:
    """Each digit's place value, and how many values it takes."""
    digits, place = [], 1
    while count > MAX_ONE_HOT:
        digits.append((place, DIGIT))
        count, place = -(-count // DIGIT), place * DIGIT
    return [*digits, (place, count)]


def one_hot_width(count: int) -> int:
    return sum(base for _, base in _digits(count))


class Image(nn.Module):
    """To [B, C, H, W], and with ``divide`` over any upper bound. Frames become channels."""

    def __init__(
        self, leaf: Space, dtype: torch.dtype = torch.float32, divide: bool = True
    ) -> None:
        super().__init__()
        axes = channel_first_axes(leaf)
        *channels, height, width = (leaf.shape[axis] for axis in axes)
        self.axes, self.dtype = (0, *(axis + 1 for axis in axes)), dtype
        high = float(leaf.high.max())
        self.divisors = (high,) if divide and 1 < high < 2**16 else ()
        self.output = Space("box", (math.prod(channels), height, width))

    def arrange(self, x: Tensor) -> Tensor:
        return x.permute(self.axes).reshape(-1, *self.output.shape)

    def forward(self, x: Tensor) -> Tensor:
        # In memory the channels come last, where convolutions learn nearly twice as fast.
        x = self.arrange(x).permute(0, 2, 3, 1).contiguous().to(self.dtype)
        return (x / self.divisors[0] if self.divisors else x).permute(0, 3, 1, 2)


def channel_first_axes(leaf: Space) -> tuple[int, ...]:
    if len(leaf.shape) != 3:
        return (0, 1) if len(leaf.shape) == 2 else (0, 3, 1, 2)
    first, middle, last = leaf.shape
    # Two equal axes side by side are the picture. Otherwise the shorter end is the channels.
    channels_last = first == middle or (middle != last and last <= first)
    return (2, 0, 1) if channels_last and leaf.frames == 1 else (0, 1, 2)


class Rows(nn.Module):
    """A table [B, R, ...] to [B, R, F], where every row is converted as ``one`` converts it."""

    def __init__(self, one: Cast | OneHot, rows: int) -> None:
        super().__init__()
        self.one, self.divisors = one, getattr(one, "divisors", ())
        self.output = Space("box", (rows, one.output.size))

    def forward(self, x: Tensor) -> Tensor:
        return self.one(x.flatten(0, 1)).reshape(-1, *self.output.shape)


def converter(leaf: Space, digits: bool = False) -> Cast | OneHot | Image:
    """For a leaf that no statistics scale."""
    if leaf.is_grid:
        return Image(leaf)
    return OneHot(leaf, digits) if leaf.kind in ("discrete", "multi_discrete") else Cast(leaf)
