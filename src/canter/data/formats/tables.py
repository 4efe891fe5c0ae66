"""A table with named columns and a row for each step, from CSV or Parquet."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError, notice
from canter.core.options import check_names
from canter.data.dataset_checks import Origin, as_flags, check_finite
from canter.data.dataset_columns import Pile, chunks, piled
from canter.data.datasets import Dataset
from canter.data.formats.csv_rows import CsvTable
from canter.data.formats.headers import FIELDS, SCALARS, Columns, assign
from canter.data.formats.logs import from_log
from canter.data.formats.parquet_rows import ParquetTable

_FLAGS = ("terminated", "truncated", "done", "mask", "next_mask")
_OBSERVED = ("obs", "next_obs")
_NEGLIGIBLE = 1e-4
"""A rounding error, as a share of its column's range."""
_EXACT = 2**24
"""float32 holds every whole number up to here."""


def read_table(path: Path, options: Mapping[str, Any]) -> Dataset:
    check_names("option of from_table:", options, (*FIELDS, "discrete", "decimal", "spec"))
    given = {field: options[field] for field in FIELDS if options.get(field) is not None}
    endless = given.get("terminated") is False
    given = {field: [] if wanted is False else wanted for field, wanted in given.items()}
    table: CsvTable | ParquetTable
    if path.suffix.lower() in (".parquet", ".pq"):
        table = ParquetTable(path)
    else:
        table = CsvTable(path, given, options.get("decimal"))
    columns = assign(table.names, given, str(path))
    arrays, origin = _read(table, columns, str(path))
    used = {i for positions in columns.values() for i in positions}
    if unused := [name for i, name in enumerate(table.names) if name and i not in used]:
        notice(f"these columns of {path} are not used: {', '.join(unused):.200}.")
    if endless:
        arrays["terminated"] = np.zeros(len(arrays["obs"]), bool)
    if options.get("spec") is None:
        arrays["action"] = _typed(arrays["action"], options.get("discrete"), origin)
    return from_log(arrays, origin, options.get("spec"))


def _read(
    table: CsvTable | ParquetTable, columns: Columns, file: str
) -> tuple[dict[str, Any], Origin]:
    piles: dict[str, Pile] = defaultdict(Pile)
    episodes: dict[Any, int] = {}
    for numbers, values in table.blocks(columns):
        origin = Origin(file, table.unit, numbers)
        piles["numbers"].add(numbers)
        for field, positions in columns.items():
            parts = []
            for i in positions:
                name, part = table.names[i], values[i]
                if field == "episode":
                    missing = "is empty. Name the episode in every row"
                    origin.refuse(name, part, lambda x: np.equal(x, None) | (x != x), missing)  # type: ignore[call-overload]
                    part = np.array([episodes.setdefault(label, len(episodes)) for label in part])
                elif field in _FLAGS:
                    part = as_flags(part, name, origin)
                else:
                    check_finite(part, name, origin)
                    if field != "step":
                        part = part.astype(np.float64 if field in _OBSERVED else np.float32)
                parts.append(part)
            block = np.column_stack(parts)
            piles[field].add(block[:, 0] if field in SCALARS and block.shape[1] == 1 else block)
    if not piles:
        raise UsageError(f"{file} has a header and no rows. Give a row for each step.")
    arrays = {field: pile.finish() for field, pile in piles.items()}
    if _fits_float32(arrays["obs"]):
        observed = [field for field in _OBSERVED if field in arrays]
        arrays |= {k: piled(x.astype(np.float32) for x in chunks(arrays[k])) for k in observed}
    headings = tuple(table.names[i].lower() for field in ("obs", "action") for i in columns[field])
    return arrays, Origin(file, table.unit, arrays.pop("numbers"), headings)


def _fits_float32(columns: Any) -> bool:
    """Whether float32 keeps what varies. It loses small changes beside a large offset."""
    low = np.min([chunk.min(0) for chunk in chunks(columns)], 0)
    high = np.max([chunk.max(0) for chunk in chunks(columns)], 0)
    error = np.max([abs(x - x.astype(np.float32)).max(0) for x in chunks(columns)], 0)
    return bool(np.all((error <= _NEGLIGIBLE * (high - low)) | (high == low)))


def _typed(action: Any, discrete: bool | None, origin: Origin) -> Any:
    """Decided by value, since a spreadsheet rewrites 1.0 as 1 and back."""

    def is_fraction(x: Any) -> Any:
        return (x % 1 != 0) | (np.abs(x) > _EXACT)

    if discrete:
        origin.refuse(
            "action", action, is_fraction, "is not a whole number, as discrete=True needs"
        )
    elif discrete is not None or any(is_fraction(chunk).any() for chunk in chunks(action)):
        return action
    whole = piled(chunk.astype(np.int64) for chunk in chunks(action))
    if discrete is None and (whole.min() < 0 or len(np.unique(whole)) <= whole.max()):
        notice(
            f"the actions in {origin.file} are whole numbers from {whole.min()} to {whole.max()}, "
            "so without an env they count as discrete choices. Pass discrete=False to "
            "Dataset.from_table if they are amounts."
        )
    return whole[:, 0] if whole.shape[1] == 1 else whole
