"""A table's column with an array in each cell, as an object or as Python printed it."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canter.core.errors import UsageError

Where = Callable[[int], str]
"""Words for the place of a column's i-th cell."""

_OPENING = re.compile(r"^\s*(?:[\[(]|(?:np\.\w+|array|tensor)\()", re.MULTILINE)
_CALL = re.compile(r"(?:np\.\w+|array|tensor)\(([^()]*?)(?:,\s*\w+=[^()]*)?\)")
_ENTRY = re.compile(r"[^\s,\[\]]+")
_FLAGS = {"true": "1", "false": "0"}


def has_arrays(text: str) -> bool:
    """Whether some line of ``text`` begins as a printed array does."""
    return ("[" in text or "(" in text) and bool(_OPENING.search(text))


def stacked(cells: Sequence[Any], where: Where) -> Any:
    """[rows, ...] from numbers, arrays, lists and their printed forms."""
    arrays = [_array(cell, i, where) for i, cell in enumerate(cells)]
    shape = arrays[0].shape
    for i, array in enumerate(arrays):
        if array.shape != shape and not array.size == arrays[0].size == 1:
            raise misshapen(where(i), array.shape, shape)
    return np.stack([array.reshape(shape) for array in arrays])


def misshapen(place: str, shape: tuple[int, ...], first: tuple[int, ...]) -> UsageError:
    found, usual = (" by ".join(map(str, x)) or "1" for x in (shape, first))
    return UsageError(f"{place} has {found} entries, but earlier rows have {usual}. Pad them.")


def _array(cell: Any, i: int, where: Where) -> Any:
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        raise UsageError(f"{where(i)} is empty. Fill it in, or drop that row.")
    if isinstance(cell, str) and "..." in cell:
        raise UsageError(
            f"{where(i)} was shortened to '...' when it was written, so its values are lost. Pass "
            "the DataFrame itself, or save it with to_parquet."
        )
    try:
        array = np.asarray(_parsed(cell) if isinstance(cell, str) else cell)
        if array.dtype == object:  # Arrow's nested lists are arrays of arrays
            array = np.array(_listed(array), np.float64)
        if array.dtype.kind in "biuf" and array.size:
            return array
    except (ValueError, TypeError, RecursionError):
        pass
    raise UsageError(
        f"{where(i)} ({cell!r:.40}) is neither a number nor an array of them. Give each part of "
        "it a column, or repair that row."
    )


def _listed(value: Any) -> Any:
    nested = isinstance(value, np.ndarray) and value.ndim
    return [_listed(part) for part in value] if nested else value


def _parsed(text: str) -> Any:
    """JSON's parser finds the shape, from the brackets with a 0 for each entry."""
    count = 1
    while count:
        text, count = _CALL.subn(r"\1", text)
    text = text.replace("(", "[").replace(")", "]")
    values = np.array([_FLAGS.get(x.lower(), x) for x in _ENTRY.findall(text)], np.float64)
    outline = re.sub(r"[\s,]+", "", _ENTRY.sub("0", text))
    return values.reshape(np.shape(json.loads(re.sub(r"(?<=[0\]])(?=[0\[])", ",", outline))))
