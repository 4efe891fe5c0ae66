"""What each leaf of an observation is taken for, and how it is scaled for the networks."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.batches import InWindow
from canter.core.spaces import LARGE_GRID, Leaves, Space
from canter.nets.features import Cast, Image, converter, exact_dtype
from canter.nets.feedback import Feedback
from canter.nets.memory import history_at, history_in
from canter.nets.prepared import Prepared
from canter.nets.statistics import PixelRange, Scaler, Standardizer

Preprocessing = Literal["auto", "basic"]
"""``basic`` goes by shapes and declared bounds alone, in float32, with all codes one-hot."""
_CHUNK_SCALARS = 2**23


class Preparation(nn.Module):
    """The env's leaves [B, ...] to the leaves that encoders receive.

    With ``whole_codes``, as for an encoder of the user's, no code is split into digits.
    ``feedback`` is what a memory sees beside them.
    """

    def __init__(
        self,
        space: Space,
        normalize: bool,
        preprocessing: Preprocessing = "auto",
        whole_codes: bool = False,
        feedback: Feedback | None = None,
    ) -> None:
        super().__init__()
        self.feedback = feedback
        basic = preprocessing == "basic"
        self.leaves = nn.ModuleList(
            (normalize and _scaled(leaf, basic)) or converter(leaf, not (basic or whole_codes))
            for leaf in space.leaves
        )
        self.normalized = [i for i, x in enumerate(self.leaves) if isinstance(x, nn.Sequential)]
        converters: Any = [x[0] if isinstance(x, nn.Sequential) else x for x in self.leaves]
        output = space.with_leaves([each.output for each in converters])
        assert output is not None
        self.raw, self.output = space, output
        self.kinds = tuple(kind_of(leaf, preprocessing) for leaf in space.leaves)
        """For each leaf, what the default encoder takes it for."""

    def forward(self, obs: Leaves, state: Tensor | None = None) -> Leaves:
        """What a memory needs goes along: the policy's ``state`` [B, S], or a batch's window."""
        leaves = self._converted(obs)
        if isinstance(obs, InWindow):
            is_whole = not obs.is_next and len(obs[0]) == len(obs.window.obs[0])
            seen = leaves if is_whole else self._converted(obs.window.obs)
            return Prepared.of(leaves, history_in(self.feedback, obs, seen))
        if state is None and self.feedback is None:
            return leaves
        return Prepared.of(leaves, history_at(self.feedback, state, leaves[0]))

    def _converted(self, obs: Leaves) -> Leaves:
        return tuple(prepare(x) for prepare, x in zip(self.leaves, obs, strict=True))

    def scalers(self) -> list[Scaler]:
        return [part for part in self.modules() if isinstance(part, Scaler)]

    def observe(self, obs: Leaves, weight: float = 1.0) -> None:
        """Take them into the statistics, each as ``weight`` of one."""
        for index in self.normalized:
            steps: Any = self.leaves[index]
            convert = steps[0].arrange if isinstance(steps[1], PixelRange) else steps[0]
            for rows in obs[index].split(max(_CHUNK_SCALARS // self.raw.leaves[index].size, 1)):
                steps[1].observe(convert(rows), weight)


def kind_of(leaf: Space, preprocessing: Preprocessing) -> Literal["vector", "picture", "field"]:
    """A field is a large grid of measurements, such as depths. Both it and a picture get a CNN."""
    if leaf.is_grid and (preprocessing == "basic" or leaf.has_pixels):
        return "picture"
    return "field" if leaf.is_image else "vector"


def _scaled(leaf: Space, basic: bool) -> nn.Sequential | None:
    """A converter and the statistics after it, for a leaf that has units."""
    if leaf.kind != "box" or leaf.dtype == "bool" or (basic and leaf.is_grid):
        return None
    dtype = torch.float32 if basic else exact_dtype(leaf)
    resolution = torch.finfo(dtype).eps
    if leaf.dtype == "float16":
        resolution = float(np.finfo(np.float16).eps)
    if leaf.is_grid and leaf.has_pixels:
        image, bound = Image(leaf, divide=False), max(float(leaf.high.max()), 1)
        resolution = max(resolution, torch.finfo(torch.float32).eps)
        channels, *cells = image.output.shape
        # Bounds cannot tell a small board from a table of counts or shares, each of its own size.
        by_cell = leaf.dtype != "uint8" and min(cells) < LARGE_GRID
        shape = (channels, *cells) if by_cell else (channels, 1, 1)
        return nn.Sequential(image, PixelRange(shape, bound, resolution))
    first = Image(leaf, dtype, divide=False) if leaf.is_grid else Cast(leaf, dtype)
    return nn.Sequential(first, Standardizer(first.output.shape, dtype, resolution))
