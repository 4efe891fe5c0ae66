"""Conversion between Gymnasium's spaces and Canter's."""

from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core.errors import UsageError
from canter.core.names import package_of
from canter.core.ragged import EDGE_PRESENT, EDGES, LINKS, NODES, PRESENT, ROWS
from canter.core.spaces import Form, Space

ROOM_FOR_ROWS, ROOM_FOR_EDGES = 64, 256
"""What a ``Sequence`` or a ``Graph`` is padded to, unless ``Entities`` says otherwise."""
MAX_TEXT_BYTES = 4096
_BABYAI_BYTES = 384
_REMEDIES = {
    "Text": "Encode the text as a fixed-length MultiDiscrete or Box",
    "Graph": "Pad the nodes and edges to a fixed size in a Dict of Box spaces",
    "Sequence": "Pad it to a fixed length in a Box, with flags for the rows in use",
    "OneOf": "Use a Dict that holds a Discrete selector and every alternative",
}


def to_space(space: Any, where: str = "the space", frames: int = 1, pads: bool = False) -> Space:
    """Canter's form of a Gymnasium space. ``frames`` marks each Box as a stack of frames.

    Only one that ``pads``, as an observation does, may hold text, a ``Sequence`` or a ``Graph``.
    """
    if pads and (padded := _padded(space, where)):
        return padded
    if isinstance(space, spaces.Box):
        return Space("box", space.shape, str(space.dtype), space.low, space.high, frames=frames)
    if isinstance(space, spaces.Discrete):
        start = int(space.start)
        return Space("discrete", (), str(space.dtype), start, start + int(space.n) - 1)
    if isinstance(space, spaces.MultiDiscrete):
        low = space.start.astype(np.int64)
        return Space("multi_discrete", space.shape, str(space.dtype), low, low + space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return Space("multi_binary", space.shape, str(space.dtype), 0, 1)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keyed = isinstance(space, spaces.Dict)
        parts: dict[Any, Any] = dict(space.spaces if keyed else enumerate(space.spaces))  # type: ignore[arg-type]
        if not parts:
            raise UsageError(f"{where} is an empty {type(space).__name__}. Remove or fill it.")
        for key in parts:
            if not isinstance(key, str | int):
                raise UsageError(f"{where} has the key {key!r}. Use strings as keys.")
        children = {key: to_space(x, f"{where}[{key!r}]", frames, pads) for key, x in parts.items()}
        return Space("dict" if keyed else "tuple", children=children)
    kind = type(space).__name__
    if package_of(space) == "mjlab" and kind == "Box":
        return Space("box", tuple(space.shape), space.dtype, space.low, space.high)
    if package_of(space) == "mjlab" and kind == "Dict":
        children = {key: to_space(part, f"{where}[{key!r}]") for key, part in space.spaces.items()}
        return Space("dict", children=children)
    if package_of(space) == "gym":
        raise UsageError(f"{where} is a {kind} of the old gym package. Use gymnasium.spaces.")
    remedy = _REMEDIES.get(
        kind, "Use Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them"
    )
    raise UsageError(
        f"{where} is a {kind}, which is not supported there. {remedy}, in the env or a wrapper."
    )


def _padded(space: Any, where: str) -> Space | None:
    def table(row: Any, count: int) -> Space:
        one = to_space(row, f"each row of {where}")
        return one.with_leaves([leaf.repeated(count) for leaf in one.leaves]) or one

    def flags(count: int) -> Space:
        return Space("multi_binary", (count,), "bool", 0, 1)

    if isinstance(space, spaces.Sequence):
        parts = {ROWS: table(space.feature_space, ROOM_FOR_ROWS), PRESENT: flags(ROOM_FOR_ROWS)}
        return Space("dict", children=parts, form="stacked" if space.stack else "sequence")
    if isinstance(space, spaces.Graph):
        parts = {NODES: table(space.node_space, ROOM_FOR_ROWS), PRESENT: flags(ROOM_FOR_ROWS)}
        if space.edge_space is not None:
            parts[EDGES] = table(space.edge_space, ROOM_FOR_EDGES)
        parts[LINKS] = Space("box", (ROOM_FOR_EDGES, 2), "int32", 0, ROOM_FOR_ROWS - 1)
        return Space("dict", children={**parts, EDGE_PRESENT: flags(ROOM_FOR_EDGES)}, form="graph")
    if isinstance(space, spaces.Text):
        characters = space.character_set
        # Gymnasium's default has no space, but those who leave it so write sentences all the same.
        has_words = characters == spaces.Text(1).character_set or " " in characters
        size = space.max_length * max((len(each.encode()) for each in characters), default=1)
        return _text(size, "words" if has_words else "characters", where)
    if any(kind.__name__ == "MissionSpace" for kind in type(space).__mro__):
        return _text(_mission_bytes(space), "words", where)
    return None


def _mission_bytes(space: Any) -> int:
    """MiniGrid's space has a template. BabyAI's missions come from a grammar, and it knows none."""
    if type(space).__name__ == "BabyAIMissionSpace":
        return _BABYAI_BYTES
    longest = [max(map(str, words), key=len) for words in space.ordered_placeholders or ()]
    return len(space.mission_func(*longest).encode()) + 16  # some envs add to their template


def _text(size: int, form: Form, where: str) -> Space:
    if not 0 < size <= MAX_TEXT_BYTES:
        raise UsageError(
            f"{where} is a text of up to {size:,} bytes. Give it a max_length that takes from 1 to "
            f"{MAX_TEXT_BYTES:,}, or observe its embedding as a Box."
        )
    return Space("box", (size,), "uint8", 0, 255, form=form)


def to_gymnasium(space: Space) -> spaces.Space[Any]:
    """The Gymnasium space that ``to_space`` turns into this one."""
    if space.kind == "dict":
        # Pairs keep their order, where a plain dict's keys would be sorted.
        return spaces.Dict([(key, to_gymnasium(child)) for key, child in space.children.items()])
    if space.kind == "tuple":
        return spaces.Tuple([to_gymnasium(child) for child in space.children.values()])
    dtype: Any = np.dtype(space.dtype).type
    low, high = bounds(space)
    if space.kind == "box":
        return spaces.Box(low, high, space.shape, dtype)
    if space.kind == "multi_binary":
        return spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    counts = (space.high - space.low + 1).astype(np.int64)
    if space.kind == "multi_discrete":
        return spaces.MultiDiscrete(counts, dtype, start=low)
    # Older versions of Gymnasium take no dtype here.
    extra: dict[str, Any] = {} if dtype is np.int64 else {"dtype": dtype}
    return spaces.Discrete(int(counts), start=int(low), **extra)


def bounds(leaf: Space) -> tuple[Any, Any]:
    """A leaf's inclusive bounds in its own dtype."""
    dtype = np.dtype(leaf.dtype)
    if dtype.kind not in "iu":
        return leaf.low.astype(dtype), leaf.high.astype(dtype)
    # The largest 64-bit integers round up as floats, and would wrap round on the way back.
    limits = np.iinfo(dtype)

    def narrow(bound: Any) -> Any:
        top = bound >= float(limits.max)
        return np.where(top, limits.max, np.where(top, 0, bound).clip(limits.min).astype(dtype))

    return narrow(leaf.low), narrow(leaf.high)
