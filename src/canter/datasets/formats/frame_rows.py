"""The columns of a pandas DataFrame, in blocks. pandas itself is never imported."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from canter.datasets.formats.array_cells import stacked
from canter.datasets.formats.headers import Columns
from canter.datasets.formats.names import LABELS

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

    def blocks(self, columns: Columns) -> Iterator[tuple[Any, dict[int, Any]]]:
        """Row numbers, and the values at each position that is in use."""
        count = len(self._columns[0])
        for start in range(0, count, _BLOCK_ROWS):
            values = {
                i: self._read(i, start, field in LABELS)
                for field, positions in columns.items()
                for i in positions
            }
            yield np.arange(start, min(start + _BLOCK_ROWS, count)), values

    def _read(self, position: int, start: int, is_label: bool) -> Any:
        cells = self._columns[position][start : start + _BLOCK_ROWS]
        if is_label:
            return cells.astype(object)
        if cells.dtype.kind in "biuf":
            return cells
        name = self.names[position]
        return stacked(cells, lambda i: f"{name} in row {start + i} of the DataFrame")
