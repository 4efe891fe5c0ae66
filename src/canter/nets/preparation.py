"""What each leaf of an observation is taken for, and how it is scaled for the networks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from canter.core.batches import InWindow
from canter.core.entity_tables import EntityTable, row_of
from canter.core.spaces import LARGE_GRID, MASK_KEY, Leaves, Space
from canter.nets.embeddings import Tokens
from canter.nets.features import Cast, Image, OneHot, Rows, converter, exact_dtype
from canter.nets.feedback import Feedback
from canter.nets.memory import history_at, history_in
from canter.nets.prepared import Prepared
from canter.nets.statistics import PixelRange, Scaler, Standardizer

Preprocessing = Literal["auto", "basic"]
"""``basic`` goes by shapes and declared bounds alone, in float32, with all codes one-hot."""
_CHUNK_SCALARS = 2**23
_UNSCALED: dict[str, Callable[[Space], nn.Module]] = {
    "codes": partial(Image, divide=False),
    "text": Tokens,
    "table": Cast,  # its flags and links
    "mask": Cast,
}


Kind = Literal["vector", "picture", "field", "codes", "text", "table", "mask"]
"""A field is a large grid of measurements, such as depths. A ``mask`` is one that goes unseen."""
IMAGES = ("picture", "field", "codes")
"""The kinds that get a CNN."""


class Preparation(nn.Module):
    """The env's leaves [B, ...] to the leaves that encoders receive.

    With ``whole_codes``, as for an encoder of the user's, no code is split into digits or left to
    an embedding. ``feedback`` is what a memory sees beside them.
    """

    def __init__(
        self,
        space: Space,
        normalize: bool,
        preprocessing: Preprocessing = "auto",
        whole_codes: bool = False,
        feedback: Feedback | None = None,
        tables: Sequence[EntityTable] = (),
    ) -> None:
        super().__init__()
        self.feedback, self.tables = feedback, tuple(tables)
        basic = preprocessing == "basic"
        self.kinds = _kinds(space, preprocessing, whole_codes, tables)
        """For each leaf, what the default encoder takes it for."""
        self._flags = {index: x.present for x in tables for index in x.columns}
        self._flags |= {index: x.edge_present for x in tables for index in x.edge_columns}
        self.leaves, digits = nn.ModuleList(), not (basic or whole_codes)
        for index, (leaf, kind) in enumerate(zip(space.leaves, self.kinds, strict=True)):
            if index in self._flags:
                self.leaves.append(_by_row(leaf, normalize, digits))
            elif kind in _UNSCALED:
                self.leaves.append(_UNSCALED[kind](leaf))
            else:
                self.leaves.append((normalize and _scaled(leaf, basic)) or converter(leaf, digits))
        self.normalized = [i for i, x in enumerate(self.leaves) if isinstance(x, nn.Sequential)]
        converters: Any = [x[0] if isinstance(x, nn.Sequential) else x for x in self.leaves]
        output = space.with_leaves([each.output for each in converters])
        assert output is not None
        self.raw, self.output = space, output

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
        """Take them into the statistics, each as ``weight`` of one. All rows of a table are one."""
        for index in self.normalized:
            steps: Any = self.leaves[index]
            convert = steps[0].arrange if isinstance(steps[1], PixelRange) else steps[0]
            seen = obs[index]
            if index in self._flags:
                seen, flags = seen.flatten(0, 1), self._flags[index]
                seen = seen if flags is None else seen[obs[flags].flatten() != 0]
                convert = nn.Sequential(steps[0].one, nn.Flatten())
            for rows in seen.split(max(_CHUNK_SCALARS // self.raw.leaves[index].size, 1)):
                if len(rows):
                    steps[1].observe(convert(rows), weight)


def kind_of(leaf: Space, preprocessing: Preprocessing, whole_codes: bool = False) -> Kind:
    """Of a leaf that is no part of a table."""
    if leaf.is_text:
        return "text"
    if leaf.is_grid_of_codes and preprocessing == "auto" and not whole_codes:
        return "codes"
    if leaf.is_grid and (preprocessing == "basic" or leaf.has_pixels):
        return "picture"
    return "field" if leaf.is_image else "vector"


def _kinds(
    space: Space, preprocessing: Preprocessing, whole_codes: bool, tables: Sequence[EntityTable]
) -> tuple[Kind, ...]:
    kinds = [kind_of(leaf, preprocessing, whole_codes) for leaf in space.leaves]
    if any(table.choice is not None for table in tables):  # it has an entry for each row, in order
        pairs = zip(space.named_leaves, kinds, strict=True)
        kinds = ["mask" if MASK_KEY in path.split(".") else kind for (path, _), kind in pairs]
    in_tables = {index for table in tables for index in table.leaves}
    return tuple("table" if index in in_tables else kind for index, kind in enumerate(kinds))


def _by_row(leaf: Space, normalize: bool, digits: bool) -> nn.Module:
    row, count = row_of(leaf), leaf.shape[0]
    if row.kind in ("discrete", "multi_discrete"):
        return Rows(OneHot(row, digits), count)
    if not normalize or row.kind != "box" or row.dtype == "bool":
        return Rows(Cast(row), count)
    dtype = exact_dtype(row)
    scaler = Standardizer((row.size,), dtype, _resolution(row, dtype))
    return nn.Sequential(Rows(Cast(row, dtype), count), scaler)


def _resolution(leaf: Space, dtype: torch.dtype) -> float:
    return torch.finfo(torch.float16 if leaf.dtype == "float16" else dtype).eps


def _scaled(leaf: Space, basic: bool) -> nn.Sequential | None:
    """A converter and the statistics after it, for a leaf that has units."""
    if leaf.kind != "box" or leaf.dtype == "bool" or (basic and leaf.is_grid):
        return None
    dtype = torch.float32 if basic else exact_dtype(leaf)
    resolution = _resolution(leaf, dtype)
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
