"""CSV files that only grow, and can be cut back to an earlier length."""

import csv
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from canter.core.errors import StorageError, notice
from canter.storage import as_cell, from_cell, write_bytes
from canter.storage.files import open_to_append, writing

_BLOCK = 65_536


class Table:
    """One CSV file. Whole lines are put on ``pending``, and reach the file at ``flush``."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.pending: list[str] = []
        self._header = _header(columns)
        self._size: int | None = None
        self._synced = False

    def replace(self, lines: Sequence[str] = (), columns: Sequence[str] = ()) -> None:
        """Make these the only rows, atomically, and any ``columns`` the new header."""
        self._header = _header(columns) if columns else self._header
        data = self._header + _encode("".join(lines))
        write_bytes(self.path, data)
        self.pending.clear()
        self._size, self._synced = len(data), True

    def read(self) -> str:
        """The rows in the file, as they were written."""
        with suppress(OSError):
            return self.path.read_bytes().partition(b"\n")[2].decode(errors="replace")
        return ""

    def resize(self, columns: Sequence[str]) -> None:
        """Drop columns from the end of a table of numbers, or add ones of zeros there."""
        self._header = _header(columns)
        with suppress(OSError), open(self.path, "rb") as file:
            if file.readline() == self._header:
                return
        self.flush()
        rows = (line.split(",") + ["0.0"] * len(columns) for line in self.read().splitlines())
        self.replace([",".join(row[: len(columns)]) + "\n" for row in rows])

    def cut(self, position: int) -> None:
        """Go back to the length that ``sync`` once returned."""
        self.pending.clear()
        if self._keep(position) < position:
            notice(
                f"{self.path} is missing or shorter than it was at the checkpoint, so it will "
                "lack some rows. Training is not affected."
            )

    def flush(self) -> int:
        """Write what is pending, all of it or none. Returns the file's length."""
        size = self._keep(None) if self._size is None else self._size
        if self.pending:
            if not os.path.exists(self.path):
                size = self._keep(None)
            data = _encode("".join(self.pending))
            with writing(self.path):
                size = append(self.path, data)
            self.pending.clear()
            self._size, self._synced = size, False
        return size

    def sync(self) -> int:
        """Flush, and wait for the disk. Returns the file's length."""
        size = self.flush()
        if not self._synced:
            with writing(self.path), open_to_append(self.path) as file:
                os.fsync(file.fileno())
            self._synced = True
        return size

    def _keep(self, limit: int | None) -> int:
        """Keep the whole lines within ``limit`` bytes, or else begin with the header."""
        size = 0
        with writing(self.path), suppress(FileNotFoundError), open(self.path, "r+b") as file:
            end = file.seek(0, os.SEEK_END)
            size = _line_end(file, end if limit is None else min(end, limit))
            if size < end:
                file.truncate(size)
        if size == 0:
            write_bytes(self.path, self._header)
            size = len(self._header)
        self._size, self._synced = size, False
        return size


def append(path: Path, data: bytes) -> int:
    """Add all of ``data`` to a file or, if that fails, none of it. Returns the new length."""
    with open_to_append(path) as file:
        size, rest = file.tell(), memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except BaseException:
            with suppress(OSError):
                file.truncate(size)
            raise
    return size + len(data)


@lru_cache(maxsize=1024)
def text_field(text: str) -> str:
    """A user's text as one CSV field."""
    cell = as_cell(text)
    return '"' + cell.replace('"', '""') + '"' if any(c in cell for c in ',"\r\n') else cell


def read_metrics(path: Path) -> Iterator[tuple[int, str, float]]:
    """The rows of a ``metrics.csv`` in the order written, leaving out any that are garbled."""
    try:
        with open(path, newline="", encoding="utf-8", errors="replace") as file:
            for row in csv.reader(file):
                with suppress(ValueError):
                    step, name, value = row
                    yield int(step), from_cell(name), float(value)
    except FileNotFoundError:
        return
    except (OSError, csv.Error) as error:
        raise StorageError(f"cannot read {path}: {error}. Restore it or remove it.") from error


def _header(columns: Sequence[str]) -> bytes:
    return _encode(",".join(map(text_field, columns)) + "\n")


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _line_end(file: BinaryIO, limit: int) -> int:
    """The position after the last line break before ``limit``, or 0."""
    while limit > 0:
        start = file.seek(max(0, limit - _BLOCK))
        index = file.read(limit - start).rfind(b"\n")
        if index >= 0:
            return start + index + 1
        limit = start
    return 0
