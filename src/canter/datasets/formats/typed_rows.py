"""The rows of a pandas DataFrame or a Parquet file, in blocks. pandas itself is never imported."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError, require
from canter.datasets.formats.cells import Where, misshapen, stacked
from canter.storage.formats import read_as

_BLOCK_ROWS = 16_384


def is_frame(thing: Any) -> bool:
    return hasattr(thing, "iloc") and hasattr(thing, "columns")


class FrameTable:
    unit = "row"

    def __init__(self, frame: Any) -> None:
        # As in its CSV file, the index comes first, and may have no name.
        index = frame.index
        levels = [i for i, name in enumerate(index.names) if name not in frame.columns]
        self._columns = [index.get_level_values(i).to_numpy() for i in levels]
        self._columns += [column.to_numpy() for _, column in frame.items()]
        self.names = [str(name) for name in (*(index.names[i] or "" for i in levels), *frame)]

    def blocks(self, positions: Sequence[int]) -> Iterator[tuple[Any, Sequence[Any]]]:
        for start in range(0, len(self._columns[0]), _BLOCK_ROWS):
            cells = [self._columns[i][start : start + _BLOCK_ROWS] for i in positions]
            yield np.arange(start, start + len(cells[0])), cells

    def labels(self, cells: Any) -> Any:
        return cells.astype(object)

    def values(self, cells: Any, where: Where) -> Any:
        return cells if cells.dtype.kind in "biuf" else stacked(cells, where)


class ParquetTable:
    unit = "row"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrow = require("pyarrow", "offline")
        self._parquet = require("pyarrow.parquet", "offline")
        self._reading = functools.partial(read_as, path, "Parquet", self._arrow.ArrowException)
        with self._reading():
            self.names: list[str] = self._parquet.read_schema(path).names

    def blocks(self, positions: Sequence[int]) -> Iterator[tuple[Any, Sequence[Any]]]:
        start, names = 0, [self.names[i] for i in positions]
        with self._reading(), self._parquet.ParquetFile(self._path) as file:
            for block in file.iter_batches(_BLOCK_ROWS, columns=names):
                yield np.arange(start, start + len(block)), [block[name] for name in names]
                start += len(block)

    def labels(self, column: Any) -> Any:
        with self._reading():
            return np.fromiter(column.to_pylist(), object)

    def values(self, column: Any, where: Where) -> Any:
        rows, types = len(column), self._arrow.types
        if column.null_count:
            row = column.is_null().to_pylist().index(True)
            raise UsageError(f"{where(row)} is empty or NaN. Repair or drop that row.")
        if types.is_string(column.type) or types.is_large_string(column.type):
            return stacked(column.to_pylist(), where)
        shape: list[int] = []
        while hasattr(column, "flatten") and hasattr(column, "value_lengths"):
            lengths = column.value_lengths().fill_null(0).to_numpy()
            if (odd := lengths != lengths[0]).any():
                i = int(odd.argmax())
                raise misshapen(where(i // math.prod(shape)), (lengths[i],), (lengths[0],))
            column, shape = column.flatten(), [*shape, int(lengths[0])]
            if not len(column):
                raise UsageError(f"{where(0)} is an empty list. Fill it in, or drop that row.")
        kinds = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal
        if not any(is_kind(column.type) for is_kind in kinds):
            raise UsageError(
                f"{where(0)} holds {column.type}. Store numbers, booleans or lists of them."
            )
        if not types.is_uint8(column.type):
            column = column.cast("float64", safe=False)
        return column.to_numpy(zero_copy_only=False).reshape(rows, *shape)
