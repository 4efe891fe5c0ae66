"""What an environment observes and accepts, in a form that can be stored as JSON.

Observations and actions are trees of arrays. Inside Canter a tree travels as the tuple of its
leaves, in the order of ``Space.leaves``; ``flatten`` and ``unflatten`` convert at the edges.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from canter.core import ragged

Leaves = tuple[Any, ...]
"""NumPy arrays or tensors, one for each leaf of a space, with the same leading axes."""

Kind = Literal["box", "discrete", "multi_discrete", "multi_binary", "dict", "tuple"]
Form = Literal["", "codes", "words", "characters", "sequence", "stacked", "graph"]
MASK_KEY, SKILL, AGENT_ID = "action_mask", "skill", "agent_id"
LARGE_GRID = 16
MAX_CODES = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Space:
    """One array (a leaf), or a dict or tuple of spaces."""

    kind: Kind
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    low: Any = None
    """Inclusive bounds, as float64 arrays of ``shape``. A discrete leaf starts at ``low``."""
    high: Any = None
    children: Mapping[Any, Space] = field(default_factory=dict)
    """By key for a dict, by position for a tuple."""
    frames: int = 1
    """Above 1, the first axis is a sliding stack of that many frames, oldest first."""
    form: Form = ""
    """What a Box of ``codes`` or of text holds, or what the env gives in a padded dict's place."""

    def __post_init__(self) -> None:
        if self.is_leaf:
            object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))
            for name, default in (("low", -np.inf), ("high", np.inf)):
                bound = default if getattr(self, name) is None else getattr(self, name)
                full = np.broadcast_to(np.asarray(bound, np.float64), self.shape)
                object.__setattr__(self, name, full)

    @property
    def is_leaf(self) -> bool:
        return self.kind not in ("dict", "tuple")

    @property
    def is_text(self) -> bool:
        return self.form in ("words", "characters")

    @property
    def is_ragged(self) -> bool:
        """Whether it stands for a ``Sequence``, which may be ``stacked``, or for a ``Graph``."""
        return self.form in ("sequence", "stacked", "graph")

    @cached_property
    def named_leaves(self) -> tuple[tuple[str, Space], ...]:
        """Each leaf with its dotted path, such as ``arm.joints.0``; a lone leaf's is empty."""
        if self.is_leaf:
            return (("", self),)
        return tuple(
            (f"{key}.{path}" if path else str(key), leaf)
            for key, child in self.children.items()
            for path, leaf in child.named_leaves
        )

    @cached_property
    def leaves(self) -> tuple[Space, ...]:
        return tuple(leaf for _, leaf in self.named_leaves)

    @cached_property
    def size(self) -> int:
        """The number of scalars in one value."""
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """How many values each discrete scalar takes. A mask has ``sum(choices)`` entries."""
        return tuple(
            int(count)
            for leaf in self.leaves
            if leaf.kind != "box"
            for count in np.ravel(leaf.high - leaf.low + 1)
        )

    @property
    def stored_dtype(self) -> str:
        """A leaf's own dtype, unless PyTorch cannot index it."""
        return {"uint16": "int32", "uint32": "int64", "uint64": "int64"}.get(self.dtype, self.dtype)

    @property
    def is_image(self) -> bool:
        """Whether this leaf suits a CNN: a grid of pixels or codes, or a large one of anything.

        A small grid of measurements is a table, whose places each mean something of their own.
        """
        return self.is_grid and (self.has_pixels or sorted(self.shape)[-2] >= LARGE_GRID)

    @property
    def has_pixels(self) -> bool:
        """Whether it holds bytes, small codes, or floats in a usual range of colours."""
        if self.dtype in ("uint8", "int8", "bool") or self.kind == "multi_binary":
            return True
        if np.dtype(self.dtype).kind != "f":
            return bool(self.low.min() >= -128 and self.high.max() <= 255)
        ranges = ((0, 1), (-1, 1), (0, 255))
        return any((self.low == low).all() and (self.high == high).all() for low, high in ranges)

    @property
    def is_grid_of_codes(self) -> bool:
        """Whether each cell of a board names what lies there, in one channel or in several."""
        cells = self.shape[self.frames > 1 :]
        if self.kind != "multi_discrete" or len(cells) not in (2, 3) or sorted(cells)[-2] < 5:
            return self.form == "codes"
        channels = min(cells) if len(cells) == 3 else 1
        return len(set(self.choices)) <= channels and self.high.max() - self.low.min() < MAX_CODES

    @property
    def is_grid(self) -> bool:
        """Whether this leaf has the shape of an image, in either channel order."""
        if self.kind not in ("box", "multi_binary"):
            return False
        if self.frames > 1:
            frame = self.shape[1:]
            return len(frame) in (2, 3) and sorted(frame)[-2] >= 5
        if len(self.shape) == 2:
            return self.dtype == "uint8" and min(self.shape) >= LARGE_GRID
        if len(self.shape) == 3:
            return sorted(self.shape)[1] >= 5
        return len(self.shape) == 4 and self.shape[3] <= 4 and min(self.shape[1:3]) >= 5

    def __getitem__(self, key: Any) -> Space:
        return self.children[key]

    def flatten(self, value: Any, batched: bool = False) -> Leaves:
        """The leaves of a value laid out as the env lays it out, or as ``unflatten`` does.

        Where it is ``batched``, whatever changes in size comes as a list with one for each env.
        """
        if self.form and self.form != "codes" and not ragged.is_padded(self, value):
            if batched:
                return tuple(map(np.stack, zip(*map(self.flatten, value), strict=True)))
            return ragged.padded(self, value)
        if self.is_leaf:
            return (value,)
        parts = self.children.items()
        return tuple(leaf for key, child in parts for leaf in child.flatten(value[key], batched))

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """The env's layout of these leaves, with whatever changes in size left padded."""
        return leaves[0] if self.is_leaf else self._assemble(iter(leaves))

    def as_given(self, leaves: Sequence[Any]) -> Any:
        """One value as the env gave it."""
        return ragged.unpadded(self, self.unflatten(leaves))

    def _assemble(self, leaves: Iterator[Any]) -> Any:
        if self.is_leaf:
            return next(leaves)
        parts = {key: child._assemble(leaves) for key, child in self.children.items()}
        return parts if self.kind == "dict" else tuple(parts.values())

    def with_leaves(self, leaves: Sequence[Space | None]) -> Space | None:
        """The same tree with other leaves. A ``None`` drops a leaf, and any branch left empty."""
        return self._rebuild(iter(leaves))

    def _rebuild(self, leaves: Iterator[Space | None]) -> Space | None:
        if self.is_leaf:
            return next(leaves)
        rebuilt = {key: child._rebuild(leaves) for key, child in self.children.items()}
        kept = {key: child for key, child in rebuilt.items() if child is not None}
        if self.kind == "tuple":
            kept = dict(enumerate(kept.values()))
        return replace(self, children=kept) if kept else None

    def repeated(self, count: int) -> Space:
        """This leaf with a new first axis of ``count`` values."""
        kind = "multi_discrete" if self.kind == "discrete" else self.kind
        return Space(kind, (count, *self.shape), self.dtype, self.low, self.high)

    def zeros(self, *leading: int) -> Leaves:
        """Zeroed NumPy leaves with the given leading axes."""
        return tuple(np.zeros((*leading, *leaf.shape), leaf.dtype) for leaf in self.leaves)

    def to_json(self) -> dict[str, Any]:
        form = {"form": self.form} if self.form else {}
        if not self.is_leaf:
            children = [[key, child.to_json()] for key, child in self.children.items()]
            return {"kind": self.kind, "children": children, **form}
        return {
            "kind": self.kind,
            "shape": list(self.shape),
            "dtype": self.dtype,
            "low": _compact(self.low),
            "high": _compact(self.high),
            "frames": self.frames,
            **form,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Space:
        if "children" in stored:
            children = {key: cls.from_json(child) for key, child in stored["children"]}
            return cls(**{**stored, "children": children})
        return cls(**stored)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash((self.kind, self.size))

    def __repr__(self) -> str:
        if self.is_text:
            return f"Text({self.shape[0]} bytes)"
        if self.is_ragged:
            parts = [f"{key}: {x!r}" for key, x in self.children.items() if "present" not in key]
            return f"{'Graph' if self.form == 'graph' else 'Sequence'}({', '.join(parts)})"
        if self.kind == "dict":
            return f"Dict({', '.join(f'{k}: {v!r}' for k, v in self.children.items())})"
        if self.kind == "tuple":
            return f"Tuple({', '.join(map(repr, self.children.values()))})"
        if self.kind == "box":
            low, high = _shown(self.low, min), _shown(self.high, max)
            return f"Box({low}, {high}, {self.shape}, {self.dtype})"
        if self.kind == "multi_binary":
            return f"MultiBinary({self.shape})"
        start = f", start={self.low.astype(int).tolist()}" if self.low.any() else ""
        if self.kind == "discrete":
            return f"Discrete({self.choices[0]}{start})"
        return f"MultiDiscrete({list(self.choices)}{start})"


def _shown(bound: Any, widest: Any) -> str:
    """A few bounds that differ are listed. Of many, the widest stands for all."""
    values = bound.ravel().tolist()
    if len(values) <= 8 and len(set(values)) > 1:
        return f"[{', '.join(f'{x:g}' for x in values)}]"
    return f"{widest(values):g}"


def _compact(bound: Any) -> Any:
    """One number where all are equal, so that an image's bounds stay short."""
    first = float(bound.flat[0]) if bound.size else 0.0
    return first if (bound == first).all() else bound.tolist()
