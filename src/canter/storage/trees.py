"""Splitting a tree of values into its JSON and its arrays, and joining them again."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.errors import StorageError, first_line

Place = tuple[str | int, ...]
"""The keys and indices that lead from the root of a tree to one value."""

_PLAIN = frozenset({type(None), bool, int, float, str})
_MAX_DEPTH = 100


def split(tree: Any) -> tuple[Any, dict[Place, NDArray[Any]]]:
    """The tree as JSON values, with ``None`` where each array was, and those arrays by place."""
    arrays: dict[Place, NDArray[Any]] = {}
    return _split(tree, (), arrays), arrays


def join(skeleton: Any, arrays: Mapping[Place, Any]) -> Any:
    """The inverse of ``split``. It fills ``skeleton`` in place."""
    for place, array in arrays.items():
        if not place:
            return array
        owner = skeleton
        for key in place[:-1]:
            owner = owner[key]
        owner[place[-1]] = array
    return skeleton


def check_storable(tree: Any) -> None:
    """Raise the ``StorageError`` that saving ``tree`` would, without writing anything."""
    split(tree)


def place_name(place: Place) -> str:
    return "/".join(map(str, place)).encode(errors="backslashreplace").decode()


def _split(value: Any, place: Place, arrays: dict[Place, NDArray[Any]]) -> Any:
    if type(value) in _PLAIN:
        return value
    if len(place) > _MAX_DEPTH:
        raise _unstorable(place[:5], "a value that contains itself or is nested too deeply")
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise _unstorable(place, f"a dict whose key {key!r} is not a string")
        return {key: _split(item, (*place, key), arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [
            item if type(item) in _PLAIN else _split(item, (*place, index), arrays)
            for index, item in enumerate(value)
        ]
    if isinstance(value, np.generic) and (_is_numeric(value.dtype) or value.dtype.kind == "U"):
        return value.item()
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, np.ndarray) or (hasattr(value, "detach") and hasattr(value, "numpy")):
        arrays[place] = _as_array(value, place)
        return None
    raise _unstorable(place, f"a value of type {type(value).__name__}")


def _as_array(value: Any, place: Place) -> NDArray[Any]:
    if isinstance(value, np.ma.MaskedArray):
        raise _unstorable(place, "a masked array")
    if not isinstance(value, np.ndarray):
        try:
            # NumPy has no bfloat16, and float32 holds every such value exactly.
            widened = value.float() if str(value.dtype).endswith("bfloat16") else value
            value = widened.numpy(force=True)
        except (TypeError, RuntimeError) as error:
            raise _unstorable(place, f"a tensor with no NumPy form ({first_line(error)})") from None
    if not _is_numeric(value.dtype):
        raise _unstorable(place, f"an array of dtype {value.dtype}")
    return np.asarray(value, value.dtype.newbyteorder("<"), order="C")


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _unstorable(place: Place, what: str) -> StorageError:
    where = repr(place_name(place)) if place else "the top level"
    return StorageError(
        f"cannot store {what}, found at {where}. Use numbers, strings, None, real-valued arrays "
        "and tensors, lists, and dicts with string keys."
    )
