"""The numbers and flags in a CSV file's cells, however a spreadsheet spelled them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.datasets.formats.array_cells import Where, has_arrays, stacked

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
        if has_arrays(text):  # Python prints them with points, whatever the other cells have
            return stacked(cells, where)
        marks = [mark for mark in ".," if mark in text]
        if "_" not in text and (self._decimal is None or marks in ([], [self._decimal])):
            pointed = [cell.replace(",", ".") for cell in cells] if "," in marks else cells
            try:
                values = np.array(pointed, np.float64)
            except ValueError:
                pass
            else:
                for mark in marks:
                    self._note(mark, cells, where)
                return values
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
