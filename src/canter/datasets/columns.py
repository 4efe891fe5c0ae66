"""Columns that may be larger than memory: read in chunks, picked from lazily, spilled to disk."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from canter.storage.files import writing

CHUNK_SCALARS = 2**21
IN_MEMORY_BYTES = 2**27
"""A column above this size is memory-mapped, from its own file or from a temporary one."""


class Picked:
    """Some rows of an array. They are read when indexed, so the array is never copied whole.

    ``rows`` may have a second axis, for the agents of a game.
    """

    def __init__(self, array: Any, rows: NDArray[np.intp]) -> None:
        if isinstance(array, Picked):
            array, rows = array.array, array.rows[rows]
        self.array: Any = array
        self.rows: NDArray[np.intp] = rows
        self.shape = (*rows.shape, *array.shape[1:])
        self.dtype, self.ndim = array.dtype, len(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple):
            return self.array[self.rows[index]]
        if index and isinstance(index[0], slice):
            return self[index[0]][:, *index[1:]]
        if index and index[0] is not ... and index[0] is not None:
            rows = np.asarray(index[0])
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows
            return self[rows.ravel()][np.arange(rows.size).reshape(rows.shape), *index[1:]]
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.array[self.rows], dtype)

    def reshape(self, shape: tuple[int, ...]) -> "Picked":
        """The same rows, each in the shape ``shape[1:]``."""
        return Picked(self.array.reshape((len(self.array), *shape[self.rows.ndim :])), self.rows)


def by_agent(column: Any) -> Any:
    """A game's column [D, G, ...] as [D * G, ...], with no copy."""
    if not isinstance(column, Picked):
        return column.reshape(-1, *column.shape[2:])
    if column.rows.ndim > 1:
        return Picked(column.array, column.rows.ravel())
    count = column.shape[1]
    return Picked(by_agent(column.array), (column.rows[:, None] * count + np.arange(count)).ravel())


def spans(*columns: Any, most: int = CHUNK_SCALARS) -> Iterator[slice]:
    """Slices of at most ``most`` rows that cover columns of one length, a few megabytes each."""
    width = sum(math.prod(column.shape[1:]) for column in columns)
    step, rows = min(max(CHUNK_SCALARS // max(width, 1), 1), most), len(columns[0])
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def chunks(column: Any) -> Iterator[NDArray[Any]]:
    return (column[span] for span in spans(column))


class Pile:
    """A column that grows by chunks of one dtype, and moves to a temporary file once large."""

    def __init__(self) -> None:
        self._chunks: list[NDArray[Any]] = []
        self._file: IO[bytes] | None = None
        self._rows = self._bytes = 0

    def add(self, chunk: Any) -> None:
        chunk = np.ascontiguousarray(chunk, self._dtype if self._rows else None)
        self._dtype: np.dtype[Any] = chunk.dtype
        self._shape = chunk.shape[1:]
        self._chunks.append(chunk)
        self._rows += len(chunk)
        self._bytes += chunk.nbytes
        if self._bytes > IN_MEMORY_BYTES:
            with writing(f"to {tempfile.gettempdir()} (TMPDIR)"):
                # It has no name, so it goes with the last array that maps it, even after a kill.
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.writelines(part.data for part in self._chunks)
                self._file.flush()
            self._chunks.clear()

    def finish(self) -> NDArray[Any]:
        if self._file is None:
            return np.concatenate(self._chunks)
        with self._file:
            return np.memmap(self._file, self._dtype, "r", shape=(self._rows, *self._shape))


def piled(parts: Iterable[Any]) -> NDArray[Any]:
    """The parts end to end."""
    pile = Pile()
    for part in parts:
        pile.add(part)
    return pile.finish()
