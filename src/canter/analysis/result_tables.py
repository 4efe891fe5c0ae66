"""The cells of a run's CSV file, as Canter wrote it or as a spreadsheet saved it again."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from canter.analysis.statistics import Floats
from canter.core.errors import StorageError
from canter.storage.files import read_text

_DELIMITERS = ",;\t"
_DECIMAL_COMMA = re.compile(r'"-?\d+,(\d{1,2}|\d{4,})"')
"""In a quoted cell, where it cannot be one that marks thousands."""


class Damaged(StorageError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} is damaged: {problem}. Restore it or remove it.")


@dataclass(frozen=True)
class ResultTable:
    path: Path
    header: Sequence[str]
    lines: Any
    """[rows]: the line on which each row ends."""
    cells: Any
    """[rows, columns] of text."""
    decimal: str = "."
    open_line: int | None = None
    """A line with no line break, whose last cell may have lost its end."""

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: Any) -> "ResultTable":
        return replace(self, lines=self.lines[rows], cells=self.cells[rows])

    def text(self, column: str) -> Any:
        return self.cells[:, self.header.index(column)]

    def numbers(self, column: str, blank: str = "nan") -> Floats:
        """Raises if a cell is no number."""
        numbers = []
        for line, cell in zip(self.lines, self.text(column), strict=True):
            try:
                numbers.append(float(cell.replace(self.decimal, ".") or blank))
            except ValueError:
                problem = f"line {line} has the {column} {cell!r:.40}, which is no number"
                raise Damaged(self.path, problem) from None
        return np.array(numbers, np.float64)

    def finite(self, column: str) -> Floats:
        numbers = self.numbers(column)
        if len(lines := self.lines[~np.isfinite(numbers)]):
            raise Damaged(self.path, f"the {column} in line {lines[0]} is not finite")
        return numbers

    def by_step(self, column: str) -> tuple[Floats, Floats]:
        steps, values = self.finite("step"), self.numbers(column)
        order = np.argsort(steps, kind="stable")
        return steps[order], values[order]

    def check_ends(self, column: str) -> None:
        """Raise if the file may end inside a cell of that column."""
        if column == self.header[-1] and self.open_line in self.lines:
            raise Damaged(self.path, f"line {self.open_line} has no end, so it may be cut short")

    def check_distinct(self, *columns: str) -> None:
        first: dict[tuple[str, ...], int] = {}
        keys = zip(*map(self.text, columns), strict=True)
        for line, key in zip(self.lines, keys, strict=True):
            if first.setdefault(key, line) != line:
                raise Damaged(self.path, f"line {line} repeats line {first[key]}")


def empty_table(path: Path, columns: Sequence[str]) -> ResultTable:
    return ResultTable(path, columns, np.empty(0, int), np.empty((0, len(columns)), object))


def read_table(path: Path, columns: Sequence[str], *, growing: bool) -> ResultTable:
    """A file that has these ``columns``. One that may be ``growing`` loses its torn last line."""
    text = read_text(path)
    if growing:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
        if not text:
            return empty_table(path, columns)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Damaged(path, f"line {line} holds NUL bytes")
    delimiter = min(_DELIMITERS, key=(text[:1000] + _DELIMITERS).index)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    try:
        header = [name.strip() for name in next(reader, [])]
        stripped = ([*map(str.strip, row)] for row in reader)
        rows = [(reader.line_num, row) for row in stripped if any(row)]
    except csv.Error as error:
        raise Damaged(path, f"line {reader.line_num} is not CSV ({error})") from error
    if missing := [column for column in columns if column not in header]:
        raise Damaged(path, f"it has no column {missing[0]!r}" if text else "it is empty")
    open_line = None if text.endswith(("\n", "\r")) else reader.line_num
    width, needed = len(header), max(map(header.index, columns)) + 1
    for line, row in rows:
        if len(row) != width:
            # A spreadsheet may leave out blank cells at the end of a line.
            if len(row) < (width if line == open_line else needed) or any(row[width:]):
                raise Damaged(path, f"line {line} has {len(row)} cells, not {width}")
            row[:] = (row + [""] * width)[:width]
    cells = np.array([row for _, row in rows], object).reshape(-1, width)
    # What a spreadsheet has saved may lack the last line break, and is whole all the same.
    resaved = "\r" in text or delimiter != ","
    decimal = "," if delimiter != "," or _DECIMAL_COMMA.search(text) else "."
    lines = np.array([line for line, _ in rows], int)
    return ResultTable(path, header, lines, cells, decimal, None if resaved else open_line)
