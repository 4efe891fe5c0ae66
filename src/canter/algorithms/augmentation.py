"""Random shifts of the images in a replayed batch (Yarats et al., 2022). Legend: B batch."""

from typing import Any

import numpy as np
from torch import Tensor

from canter.core.batches import Batch, Source
from canter.core.errors import UsageError
from canter.core.spaces import Leaves
from canter.nets.features import channel_first_axes
from canter.nets.preparation import IMAGES, Preparation
from canter.ops.images import shifted


class RandomShift:
    """All the images of an observation move together, and so do those of a sequence."""

    def __init__(self, prepare: Preparation, pixels: int) -> None:
        self._pixels = pixels
        self._axes: dict[int, Any] = {}
        for index, (leaf, kind) in enumerate(zip(prepare.raw.leaves, prepare.kinds, strict=True)):
            if kind in IMAGES:
                axes = channel_first_axes(leaf)[-2:]
                if pixels >= (side := min(leaf.shape[axis] for axis in axes)):
                    raise UsageError(f"random_shift must be below an image's side, {side} pixels.")
                self._axes[index] = tuple(axis + 1 for axis in axes)
        if not self._axes:
            raise UsageError(
                f"random_shift moves images, and the observation is {prepare.raw}. Leave it out."
            )

    def draw(self, rng: np.random.Generator, count: int) -> Any:
        """Offsets [2, count, 2], for obs and for next_obs."""
        return rng.integers(-self._pixels, self._pixels + 1, (2, count, 2))

    def read(self, source: Source, tables: Any, offsets: Tensor, *arguments: Any) -> Batch:
        batch = source.read(tables, *arguments)
        now, later = offsets[0], offsets[0 if batch.window else 1]
        moved = {"obs": self._moved(batch.obs, now), "next_obs": self._moved(batch.next_obs, later)}
        batch, window = batch.replace(**moved), batch.window
        return batch.within(window._replace(obs=self._moved(window.obs, now))) if window else batch

    def _moved(self, obs: Leaves, offsets: Tensor) -> Leaves:
        offsets = offsets.repeat(len(obs[0]) // len(offsets), 1)
        return tuple(
            shifted(x, offsets, self._axes[i]) if i in self._axes else x for i, x in enumerate(obs)
        )
