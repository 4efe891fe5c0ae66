"""The values in a table's cells, as a spreadsheet spells numbers or as Python prints arrays."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from canter.core.errors import UsageError

Where = Callable[[int], str]
"""Words for the place of a column's i-th cell."""

_OPENING = re.compile(r"^\s*(?:[\[(]|(?:np\.\w+|array|tensor)\()", re.MULTILINE)
_CALL = re.compile(r"(?:np\.\w+|array|tensor)\(([^()]*?)(?:,\s*\w+=[^()]*)?\)")
_ENTRY = re.compile(r"[^\s,\[\]]+")
_FLAGS = {"true": "1", "false": "0"}
_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "waar"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"), 0.0),
}
_SPACED = re.compile(r"[+-]?\d{1,3}(?:[ \u00a0\u202f\u2009'’]\d{3})+(?:[.,]\d*)?")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""1,234 is a thousand in one country and a little over one in the next."""


class Numbers:
    """Reads either decimal mark, and ``finish`` refuses a file that left it in doubt."""

    def __init__(self, decimal: str | None, delimiter: str) -> None:
        if decimal not in (None, ".", ","):
            raise UsageError(f"decimal is {decimal!r}. Give '.' or ','.")
        self._decimal, self._delimiter = decimal, delimiter
        self._first: dict[str, str] = {}  # for each mark, where it was first used
        self._certain: set[str] = set()  # marks that were used where only a decimal one can be

    def read(self, cells: Sequence[str], where: Where) -> Any:
        text = "\n".join(cells)
        if ("[" in text or "(" in text) and _OPENING.search(text):
            return stacked(cells, where)  # printed with points, whatever the other cells have
        marks = [mark for mark in ".," if mark in text]
        values = None
        if "_" not in text and (self._decimal is None or marks in ([], [self._decimal])):
            pointed = [cell.replace(",", ".") for cell in cells] if "," in marks else cells
            with suppress(ValueError):
                values = np.array(pointed, np.float64)
        if values is None:
            values = np.array([self._one(cell, i, where) for i, cell in enumerate(cells)])
        for mark in marks:
            self._note(mark, cells, where)
        return values

    def finish(self) -> None:
        if self._decimal is not None:
            return
        remedy = "Pass decimal='.' or decimal=',' to Dataset.from_table"
        if len(self._first) == 2:
            raise UsageError(
                f"{self._first['.']} has a point and {self._first[',']} has a comma. {remedy} if "
                "the other one separates thousands, or use one decimal mark throughout."
            )
        for mark, place in self._first.items():
            if mark not in self._certain and (mark == "," or self._delimiter == ";"):
                raise UsageError(f"{place} could hold decimals or thousands. {remedy}.")

    def _note(self, mark: str, cells: Sequence[str], where: Where) -> None:
        for i, cell in enumerate(() if mark in self._certain else cells):
            if mark in cell:
                if mark not in self._first:
                    self._first[mark] = f"{where(i)} ({cell.strip()})"
                if not _EITHER.fullmatch(cell.strip()):
                    self._certain.add(mark)
                    return

    def _one(self, cell: str, i: int, where: Where) -> float:
        text = cell.strip().replace("\u2212", "-")
        if (word := _WORDS.get(text.casefold())) is not None:
            return word
        if not text:
            raise UsageError(f"{where(i)} is empty. Fill it in, or drop that row.")
        if _SPACED.fullmatch(text):
            text = re.sub(r"[^-+\d.,]", "", text)
        other = {".": ",", ",": ".", None: None}[self._decimal]
        if other and re.fullmatch(
            rf"[+-]?[1-9]\d{{0,2}}([{other}]\d{{3}})+([{self._decimal}]\d*)?", text
        ):
            text = text.replace(other, "")
        try:
            # Python reads 1_0 as ten, which no spreadsheet means.
            if "_" not in text and not (other and other in text):
                return float(text.replace(",", "."))
        except ValueError:
            pass
        remedy = "Repair or drop that row"
        if other:
            remedy = (
                f"The decimal mark was given as {self._decimal!r}: check it, or repair that row"
            )
        elif re.fullmatch(r"[+-]?\d+([.,]\d+){2,}", text):
            remedy = "If it separates thousands, pass decimal='.' or ',' to Dataset.from_table"
        raise UsageError(f"{where(i)} ({cell.strip()!r:.40}) is not a number. {remedy}.")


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
