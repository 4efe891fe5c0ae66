"""The spaces that logged arrays imply, and the rows that a space or a learner cannot take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.errors import UsageError, first_line
from canter.core.spaces import Leaves, Space
from canter.core.specs import EnvSpec
from canter.datasets.columns import Picked, chunks, piled, spans

_LARGEST = np.finfo(np.float32).max


@dataclass(frozen=True, eq=False)
class Origin:
    """Where each row came from, so that a message can point at it."""

    file: str | None = None
    unit: str = "row"
    numbers: Any = None  # [D]; None where they are 0, 1, 2...
    headings: tuple[str, ...] = ()  # a table's observation and action columns, in the order read

    @property
    def name(self) -> str:
        return self.file or "the dataset"

    def of_cell(self, name: str, row: int) -> str:
        place = f"{name} in {self.unit} {row if self.numbers is None else self.numbers[row]}"
        return f"{place} of {self.file}" if self.file else place

    def pick(self, rows: NDArray[np.intp]) -> "Origin":
        return replace(self, numbers=rows if self.numbers is None else self.numbers[rows])

    def refuse(self, name: str, column: Any, is_bad: Callable[[Any], Any], complaint: str) -> None:
        """Raise at the first value of ``column`` for which ``is_bad`` holds."""
        for span in spans(column):
            chunk = column[span]
            if (bad := is_bad(chunk)).any():
                place = np.unravel_index(bad.argmax(), bad.shape)
                where = self.of_cell(name, span.start + int(place[0]))
                raise UsageError(f"{where} ({chunk[place]!s}) {complaint}.")


def as_count(value: Any, name: str) -> int | None:
    if value is not None and not (isinstance(value, Integral) and int(value) > 0):
        raise UsageError(f"{name} is {value!r}. Give a whole number of at least 1.")
    return None if value is None else int(value)


def as_column(value: Any, name: str) -> Any:
    try:
        array = value if isinstance(value, np.memmap | Picked) else np.asarray(value)
        if array.dtype == object and array.ndim:  # a DataFrame's column, with an array in each cell
            array = np.array(np.asarray(array).tolist())
    except ValueError as error:
        raise UsageError(
            f"{name} is not an array with rows of one shape: {first_line(error)}"
        ) from None
    if array.dtype.kind not in "biuf" or not array.ndim or not math.prod(array.shape):
        raise UsageError(f"{name} must be an array of numbers with a row for each transition.")
    return array


def as_scalars(value: Any, name: str) -> Any:
    array = as_column(value, name)
    if math.prod(array.shape[1:]) != 1:
        raise UsageError(f"{name} has rows of shape {array.shape[1:]}. Give one number a row.")
    return array.reshape((len(array),))


def as_flags(column: Any, name: str, origin: Origin) -> Any:
    if column.dtype == bool:
        return column
    complaint = "is neither true nor false. Give 1 or 0"
    origin.refuse(name, column, lambda x: (x != 0) & (x != 1), complaint)
    return np.asarray(column) != 0


def as_leaves(space: Space, value: Any, name: str) -> Leaves:
    try:
        parts = space.flatten(value)
    except (KeyError, IndexError, TypeError) as error:
        raise UsageError(
            f"the dataset's {name} does not fit {space}: {first_line(error)}"
        ) from None
    return tuple(as_column(part, name) for part in parts)


def check_length(column: Any, name: str, rows: int, origin: Origin) -> None:
    if len(column) != rows:
        where = f" in {origin.file}" if origin.file else ""
        raise UsageError(
            f"{name} has {len(column):,} rows{where}, but obs has {rows:,}. Give one row for each "
            "transition."
        )


def check_finite(column: Any, name: str, origin: Origin) -> None:
    """Finite as float32, which is what a network gets."""
    if column.dtype.kind == "f":
        complaint = "is not finite. Drop or repair that row"
        origin.refuse(name, column, lambda x: ~(np.abs(x) <= _LARGEST), complaint)


def infer(value: Any, name: str) -> Space:
    if isinstance(value, Mapping | tuple) and not value:
        raise UsageError(f"{name} is an empty {type(value).__name__}. Put arrays in it.")
    if isinstance(value, Mapping):
        return Space("dict", children={key: infer(value[key], name) for key in sorted(value)})
    if isinstance(value, tuple):
        return Space("tuple", children={i: infer(part, name) for i, part in enumerate(value)})
    array = as_column(value, name)
    shape, dtype, whole = array.shape[1:], array.dtype.name, array.dtype.kind in "iu"
    if array.dtype.kind == "b":
        return Space("multi_binary", shape, dtype, 0, 1)
    if name != "action" and (shape or not whole):
        return Space("box", shape, dtype, *((0, 255) if dtype == "uint8" else (None, None)))
    low = np.min([array[span].min(0) for span in spans(array)], 0)
    high = np.max([array[span].max(0) for span in spans(array)], 0)
    if whole:
        kind: Any = "multi_discrete" if shape else "discrete"
        return Space(kind, shape, dtype, np.minimum(low, 0), high)
    return Space("box", shape, dtype, low, high)


def fit(space: Space, ours: Space, leaves: Leaves, name: str, origin: Origin) -> Leaves:
    """Leaves laid out by ``ours``, in the order and shapes of ``space``."""
    wanted = [path for path, _ in space.named_leaves]
    found = {path: x for (path, _), x in zip(ours.named_leaves, leaves, strict=True)}
    if space.is_leaf and name != "action":  # the env may show one part of what was logged
        alike = [path for path, leaf in ours.named_leaves if leaf.shape == space.shape]
        if len(alike) == 1:
            found[""] = found[alike[0]]
    if not set(wanted) <= set(found) or (name == "action" and len(wanted) != len(found)):
        lacks_text = any(x.is_text and path not in found for path, x in space.named_leaves)
        raise UsageError(
            f"the dataset's {name} is {ours}, which does not fit {space}. Use the env that the "
            f"data came from{', and load a Minari dataset with text=True' * lacks_text}."
        )
    return tuple(
        _fit_leaf(leaf, found[path], f"{name}.{path}" if path else name, name == "action", origin)
        for path, leaf in space.named_leaves
    )


def _fit_leaf(leaf: Space, array: Any, name: str, is_action: bool, origin: Origin) -> Any:
    if leaf.is_text and array.ndim == 2 and array.shape[1] != leaf.size:
        array = _with_room(array, leaf.size, name, origin)
    shape = array.shape[1:]
    axes, wanted = ([size for size in x if size > 1] for x in (shape, leaf.shape))
    if math.prod(shape) != leaf.size or (len(axes) > 1 and axes != wanted):
        raise UsageError(
            f"the dataset's {name} has rows of shape {shape}, but the env's space is {leaf}. Use "
            "the env that the data came from."
        )
    array = array.reshape((len(array), *leaf.shape))
    whole = leaf.kind != "box" or np.dtype(leaf.dtype).kind != "f"
    if whole and array.dtype.kind == "f":
        origin.refuse(name, array, lambda x: x % 1 != 0, f"is not a whole number, as {leaf} needs")
    # Envs often stray outside a Box of observations, which only matters if a cast would wrap.
    if leaf.kind != "box" or (whole and array.dtype != leaf.dtype and not is_action):
        complaint = f"is outside {leaf}. Give it in the env's own units"
        origin.refuse(name, array, lambda x: (x < leaf.low) | (x > leaf.high), complaint)
    return array


def _with_room(texts: Any, room: int, name: str, origin: Origin) -> Any:
    def is_cut(rows: Any) -> Any:
        return (rows != 0) & (np.arange(rows.shape[1]) >= room)

    origin.refuse(name, texts, is_cut, f"is past the {room} bytes that the env's text has room for")
    more = max(room - texts.shape[1], 0)
    return piled(np.pad(chunk[:, :room], ((0, 0), (0, more))) for chunk in chunks(texts))


def check_mask(spec: EnvSpec, action: Leaves, mask: Any, origin: Origin) -> None:
    """The mask has an entry for every choice, and allows the action that was taken."""
    space = spec.action
    if mask.shape[1:] != (spec.mask_size,):
        raise UsageError(
            f"the mask has rows of shape {mask.shape[1:]}, but {space} has {sum(space.choices)} "
            "choices. Give one entry for each, or pass spec= if some were never taken."
        )
    discrete = [pair for pair in zip(space.leaves, action, strict=True) if pair[0].kind != "box"]
    for span in spans(mask):
        legal = mask[span]
        chosen = np.hstack([(x[span] - leaf.low).reshape(len(legal), -1) for leaf, x in discrete])
        allowed = spec.mask_layout.allows(legal, chosen)
        if not allowed.all():
            where = origin.of_cell("the action", span.start + int(allowed.argmin()))
            raise UsageError(
                f"{where} is one that its mask forbids. A mask is true for the legal actions at "
                "that row's obs."
            )
