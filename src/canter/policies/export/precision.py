"""The two places where a policy computes in float64, redone without it for an export.

Legend: B batch, A action scalars.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.actions import ActionLayout, Bound
from canter.core.spaces import Leaves, Space
from canter.nets.preparation import Preparation
from canter.nets.statistics import CLIP, Scaler, Standardizer

_LARGEST = torch.finfo(torch.float32).max
COARSE = 1e-3
"""From this share of its deviation on, the rounding of an input to float32 is worth a notice."""


class SplitScaler(nn.Module):
    """A float64 ``Scaler`` whose shift is in two parts, so that a large one loses no digits."""

    coarse: Tensor
    fine: Tensor
    scale: Tensor

    def __init__(self, scaler: Scaler, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("coarse", scaler.shift.to(dtype))
        self.register_buffer("fine", (scaler.shift - self.coarse).float())
        self.register_buffer("scale", scaler.scale.clamp(max=_LARGEST).float())

    def forward(self, x: Tensor) -> Tensor:
        return (((x - self.coarse).float() - self.fine) * self.scale).clamp(-CLIP, CLIP)


def _wide_scalers(prepare: Preparation) -> Iterator[tuple[str, Space, Any]]:
    """Each leaf that is normalised in float64, with its converter and its scaler."""
    for index in prepare.normalized:
        steps: Any = prepare.leaves[index]
        if steps[1].shift.dtype == torch.float64:
            yield *prepare.raw.named_leaves[index], steps


def narrow_inputs(prepare: Preparation, keeps_float64: bool) -> None:
    """Change a copy's. It ``keeps_float64`` only for leaves that the env itself gives so."""
    for _, leaf, steps in _wide_scalers(prepare):
        if leaf.dtype != "float64" or not keeps_float64:
            dtype = torch.float32 if leaf.dtype == "float64" else torch.int64
            getattr(steps[0], "one", steps[0]).dtype = dtype
            steps[1] = SplitScaler(steps[1], dtype)
    for scaler in [each for each in prepare.modules() if isinstance(each, Standardizer)]:
        del scaler.moments  # only training reads them


def too_fine_for_float32(prepare: Preparation) -> Iterator[tuple[str, float]]:
    """Leaves that C takes as floats, with the gap between two near their mean, in deviations."""
    for path, leaf, (_, scaler) in _wide_scalers(prepare):
        gaps = scaler.shift.abs() * torch.finfo(torch.float32).eps
        if leaf.dtype != "float64":  # whole numbers are floats only in a flat Box
            gaps *= (gaps > 2) & (leaf is prepare.raw and len(leaf.shape) < 2)
        if (gap := float((gaps * scaler.scale).max())) > COARSE:
            yield path, gap


class NarrowLayout(ActionLayout):
    """It decodes choices as integers, and the rest in float32 unless the leaf ``keeps_float64``."""

    def __init__(self, space: Space, bound: Bound, keeps_float64: bool) -> None:
        super().__init__(space, bound)
        self._keeps_float64 = keeps_float64

    def decode(self, action: Tensor) -> Leaves:
        """From [B, A]."""
        leaves = []
        for leaf, columns, rounded in zip(
            self.space.leaves, self._columns, self._rounded, strict=True
        ):
            part, start = action[:, columns], self._shift[columns]
            if rounded:  # from an even number, so that halves are rounded the same way
                start = start.clip(self._low[columns], self._high[columns]) // 2 * 2
                part = self._in_range(part, columns, np.float32, start).round()
            if rounded or leaf.kind != "box":
                part = part.long() + torch.tensor(start.astype(np.int64))
            else:
                is_wide = leaf.dtype == "float64" and self._keeps_float64
                part = self._in_range(part, columns, np.float64 if is_wide else np.float32)
            leaves.append(part.reshape(-1, *leaf.shape).to(getattr(torch, leaf.dtype)))
        return tuple(leaves)

    def _in_range(self, part: Tensor, columns: slice, dtype: Any, start: Any = 0) -> Tensor:
        """In the env's units, counted from ``start``."""
        scaled, scale, *places = (x[columns] for x in self._constants)
        shift, low, high = (x - start for x in places)
        if self._tanh:
            part = torch.where(torch.tensor(scaled), part.tanh(), part)
        part = part * torch.tensor(scale.astype(dtype)) + torch.tensor(shift.astype(dtype))
        part = part.maximum(torch.tensor(_rounded_up(low, dtype)))
        return part.minimum(torch.tensor(-_rounded_up(-high, dtype)))


def _rounded_up(bound: Any, dtype: Any) -> Any:
    """The nearest float32 to a lower bound may lie below it."""
    with np.errstate(over="ignore"):
        near = bound.astype(dtype)
    return np.where(near < bound, np.nextafter(near, dtype(np.inf)), near)
