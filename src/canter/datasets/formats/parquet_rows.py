"""The columns of a Parquet file, in blocks. A column of lists counts as several."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError, require
from canter.datasets.formats.array_cells import misshapen, stacked
from canter.datasets.formats.headers import Columns
from canter.datasets.formats.names import LABELS
from canter.datasets.validation import unreadable

_BLOCK_ROWS = 16_384


class ParquetTable:
    unit = "row"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrow = require("pyarrow", "offline")
        self._parquet = require("pyarrow.parquet", "offline")
        try:
            self.names: list[str] = self._parquet.read_schema(path).names
        except self._arrow.ArrowException as error:
            raise unreadable(self._path, "Parquet", error) from error

    def blocks(self, columns: Columns) -> Iterator[tuple[Any, dict[int, Any]]]:
        """Row numbers, and the values at each position that is in use."""
        used = {i: field for field, positions in columns.items() for i in positions}
        start = 0
        try:
            with self._parquet.ParquetFile(self._path) as file:
                for block in file.iter_batches(_BLOCK_ROWS, columns=[self.names[i] for i in used]):
                    values = {
                        i: self._read(block[self.names[i]], self.names[i], start, field in LABELS)
                        for i, field in used.items()
                    }
                    yield np.arange(start, start + len(block)), values
                    start += len(block)
        except self._arrow.ArrowException as error:
            raise unreadable(self._path, "Parquet", error) from error

    def _read(self, column: Any, name: str, start: int, is_label: bool) -> Any:
        if is_label:
            return np.fromiter(column.to_pylist(), object)
        rows, types = len(column), self._arrow.types
        if column.null_count:
            row = start + column.is_null().to_pylist().index(True)
            raise UsageError(
                f"{name} in row {row} of {self._path} is empty or NaN. Repair or drop that row."
            )

        def where(i: int) -> str:
            return f"{name} in row {start + i} of {self._path}"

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
                f"the column {name} of {self._path} holds {column.type}. Store numbers, booleans "
                "or lists of them."
            )
        if not types.is_uint8(column.type):
            column = column.cast("float64", safe=False)
        return column.to_numpy(zero_copy_only=False).reshape(rows, *shape)
