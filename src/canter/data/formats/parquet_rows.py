"""The columns of a Parquet file, in blocks. A column of lists counts as several."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import StorageError, UsageError, first_line, require
from canter.data.formats.headers import Columns

_BLOCK_ROWS = 16_384


class ParquetTable:
    unit = "row"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrow = require("pyarrow", "offline")
        self._parquet = require("pyarrow.parquet", "offline")
        self._widths: dict[str, int] = {}
        try:
            self.names: list[str] = self._parquet.read_schema(path).names
        except self._arrow.ArrowException as error:
            raise self._unreadable(error) from error

    def blocks(self, columns: Columns) -> Iterator[tuple[Any, dict[int, Any]]]:
        """Row numbers, and the values at each position that is in use."""
        used = {i: field for field, positions in columns.items() for i in positions}
        start = 0
        try:
            with self._parquet.ParquetFile(self._path) as file:
                for block in file.iter_batches(_BLOCK_ROWS, columns=[self.names[i] for i in used]):
                    values = {
                        i: self._read(
                            block[self.names[i]], self.names[i], start, field == "episode"
                        )
                        for i, field in used.items()
                    }
                    yield np.arange(start, start + len(block)), values
                    start += len(block)
        except self._arrow.ArrowException as error:
            raise self._unreadable(error) from error

    def _read(self, column: Any, name: str, start: int, is_label: bool) -> Any:
        if is_label:
            return np.array(column.to_pylist(), object)
        rows, types = len(column), self._arrow.types
        if column.null_count:
            row = start + column.is_null().to_pylist().index(True)
            raise UsageError(
                f"{name} in row {row} of {self._path} is empty or NaN. Repair or drop that row."
            )
        if hasattr(column, "flatten") and hasattr(column, "value_lengths"):
            lengths = column.value_lengths().to_numpy()
            width = self._widths.setdefault(name, lengths[0])
            if (odd := lengths != width).any():
                raise UsageError(
                    f"{name} in row {start + odd.argmax()} of {self._path} has "
                    f"{lengths[odd.argmax()]} entries, but row 0 has {width}. Pad them."
                )
            column = column.flatten()
        kinds = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal
        if not any(is_kind(column.type) for is_kind in kinds):
            raise UsageError(
                f"the column {name} of {self._path} holds {column.type}. Store numbers, booleans "
                "or flat lists of them."
            )
        return column.cast("float64", safe=False).to_numpy(zero_copy_only=False).reshape(rows, -1)

    def _unreadable(self, error: Exception) -> StorageError:
        return StorageError(
            f"cannot read {self._path} as Parquet ({first_line(error)}). Check that it is whole "
            "and of that format."
        )
