"""The header and rows of a CSV file, in blocks."""

import csv
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from canter.core.errors import UsageError
from canter.datasets.formats.cells import Numbers, Where
from canter.datasets.formats.headers import is_header
from canter.storage.files import encoding_of
from canter.storage.formats import identify

_DELIMITERS = ",;\t|"
_TITLE_LINES = 100
_BLOCK_CELLS = 2**15
_BLOCK_BYTES = 2**16
_TELLING_BLOCKS = 256


class CsvTable:
    unit = "line"

    def __init__(self, path: Path, given: Mapping[str, Any], decimal: str | None) -> None:
        self._path = path
        with open(path, "rb") as file:
            start = file.read(_BLOCK_BYTES)
            if what := identify(start):
                raise UsageError(f"{path} is not a text table: it is {what}. Save it as CSV.")
            # The file may not fit in memory, and lines in ASCII say nothing of its encoding.
            start += file.readline(_BLOCK_BYTES)
            blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
            telling = itertools.islice(
                itertools.filterfalse(bytes.isascii, blocks), _TELLING_BLOCKS
            )
            self._encoding = encoding_of(b"".join([start, *telling]))
        self._line, self._delimiter, self.names = self._find_header(given)
        self._numbers = Numbers(decimal, self._delimiter)

    def blocks(self, positions: Sequence[int]) -> Iterator[tuple[Any, Sequence[Any]]]:
        rows, size = self._rows(), max(_BLOCK_CELLS // len(self.names), 256)
        while block := list(itertools.islice(rows, size)):
            lines, cells = zip(*block, strict=True)
            by_column = list(zip(*cells, strict=False))
            yield np.array(lines), [by_column[i] for i in positions]
        self._numbers.finish()

    def labels(self, cells: Sequence[str]) -> Any:
        return np.array([cell.strip() or None for cell in cells], object)

    def values(self, cells: Sequence[str], where: Where) -> Any:
        return self._numbers.read(cells, where)

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        try:
            with open(self._path, encoding=self._encoding, newline="") as file:
                yield file
        except UnicodeError as error:
            raise UsageError(
                f"{self._path} is not text in one encoding. Save it as UTF-8."
            ) from error

    def _find_header(self, given: Mapping[str, Any]) -> tuple[int, str, list[str]]:
        """The first row that names obs and action. Else the first of the widest, to complain of."""
        with self._open() as file:
            lines = [
                line[: csv.field_size_limit()] for line in itertools.islice(file, _TITLE_LINES)
            ]
        if not any(line.strip() for line in lines):
            raise UsageError(f"{self._path} is empty. Give a header, then a row for each step.")
        candidates = []
        for number, line in enumerate(lines, 1):
            ways = {
                mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
                for mark in _DELIMITERS
            }
            mark = max(ways, key=lambda mark: (is_header(ways[mark], given), len(ways[mark])))
            names = [name.strip() for name in ways[mark]]
            while names and not names[-1]:
                names.pop()
            if is_header(names, given):
                return number, mark, names
            candidates.append((number, mark, names))
        return max(candidates, key=lambda found: sum(map(bool, found[2])))

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width = len(self.names)
        with self._open() as file:
            body = itertools.islice(file, self._line, None)
            reader = csv.reader(body, delimiter=self._delimiter, skipinitialspace=True, strict=True)
            line = self._line + 1
            try:
                for row in reader:
                    comment = len(row) < width and row and row[0].startswith("#")
                    if not comment and any(map(str.strip, row)):
                        if len(row) != width or row[-1].strip() == self.names[-1]:
                            self._check(row, line)
                        yield line, row
                    line = self._line + reader.line_num + 1
            except csv.Error as error:
                remedy = "Save it as Parquet" if "limit" in str(error) else "Check its quotes"
                raise UsageError(
                    f"line {line} of {self._path} is not valid CSV ({error}). {remedy}."
                ) from None

    def _check(self, row: list[str], line: int) -> None:
        width, where = len(self.names), f"line {line} of {self._path}"
        if [cell.strip() for cell in row[:width]] == self.names:
            raise UsageError(
                f"{where} repeats the header. Remove it, or load each log by itself and join "
                "them with Dataset.concatenate."
            )
        if len(row) < width or any(map(str.strip, row[width:])):
            commas = len(row) > width and self._delimiter == ","
            remedy = "Put decimal commas in quotes" if commas else "Repair or remove that line"
            raise UsageError(
                f"{where} has {len(row)} cell{'s' * (len(row) > 1)}, but the header in line "
                f"{self._line} has {width}. {remedy}."
            )
