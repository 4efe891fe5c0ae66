"""A table with named columns and a row for each step, from CSV, Parquet or a DataFrame."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError, notice
from canter.core.options import check_names
from canter.datasets.columns import CHUNK_SCALARS, Pile, chunks, piled
from canter.datasets.formats import logs
from canter.datasets.formats.cells import misshapen, stacked
from canter.datasets.formats.csv_rows import CsvTable
from canter.datasets.formats.headers import Columns, assign
from canter.datasets.formats.names import LABELS, SCALARS, step_columns
from canter.datasets.formats.typed_rows import FrameTable, ParquetTable
from canter.datasets.transitions import Transitions
from canter.datasets.validation import Origin, as_flags, check_finite

Table = CsvTable | ParquetTable | FrameTable
"""``blocks`` gives row numbers and cells by column, which ``labels`` or ``values`` then reads."""

_FLAGS = ("terminated", "truncated", "done", "episode_start", "mask", "next_mask")
_OBSERVED = ("obs", "next_obs")
_NEGLIGIBLE = 1e-4
"""A rounding error, as a share of its column's range."""
_EXACT = 2**24
"""float32 holds every whole number up to here."""


def read_table(source: Any, options: Mapping[str, Any]) -> Transitions:
    """``source`` is a path or a DataFrame."""
    check_names("option of from_table:", options, (*logs.OPTIONS, "discrete", "decimal"))
    given, file = logs.chosen_names(options), str(source) if isinstance(source, Path) else None
    table: Table
    if file is None:
        table, file = FrameTable(source), "the DataFrame"
    elif source.suffix.lower() in (".parquet", ".pq"):
        table = ParquetTable(source)
    else:
        table = CsvTable(source, given, options.get("decimal"))
    extras = step_columns(options.get("step_keys"), table.names, file)
    columns = assign(table.names, given, extras.values(), file)
    for name, heading in extras.items():
        if table.names.count(heading) > 1:
            raise UsageError(f"{file} has two columns named {heading!r}. Rename or remove one.")
        columns[f"extras/{name}"] = [table.names.index(heading)]
    arrays, origin = _read(table, columns, file)
    arrays["extras"] = {name: arrays.pop(f"extras/{name}") for name in extras}
    used = {i for positions in columns.values() for i in positions}
    others = [i for i in range(len(table.names)) if i not in used]
    if listed := [table.names[i] for i in others if table.names[i]]:
        notice(f"these columns of {file} are not used: {', '.join(listed):.200}.")
    if options.get("spec") is None:
        arrays["action"] = _typed(arrays["action"], options.get("discrete"), origin)
    unused = functools.cache(lambda: _first_rows(table, others))
    return logs.from_log(logs.Log(arrays, origin, unused), options)


def _first_rows(table: Table, positions: list[int]) -> dict[str, Any]:
    """Each of those columns as numbers where it can be, and else as text."""
    cells: dict[int, list[Any]] = {i: [] for i in positions}
    most = min(logs.INSPECTED_ROWS, CHUNK_SCALARS // len(table.names))
    for _, block in table.blocks(positions) if positions else ():
        for i, column in zip(positions, block, strict=True):
            cells[i].extend(table.labels(column))
        if len(cells[positions[0]]) >= most:
            break
    found = {}
    for i, column in cells.items():
        try:
            found[table.names[i]] = np.array(column, np.float64)
        except (ValueError, TypeError):
            try:
                found[table.names[i]] = stacked(column[:2048], str)
            except UsageError:
                found[table.names[i]] = np.array([f"{cell!s:.100}" for cell in column])
    return found


def _read(table: Table, columns: Columns, file: str) -> tuple[dict[str, Any], Origin]:
    piles: dict[str, Pile] = defaultdict(Pile)
    labels: dict[Any, int] = {}
    shapes: dict[int, tuple[int, ...]] = {}
    used = list(dict.fromkeys(i for positions in columns.values() for i in positions))
    for numbers, block in table.blocks(used):
        origin, cells = Origin(file, table.unit, numbers), dict(zip(used, block, strict=True))
        piles["numbers"].add(numbers)
        for field, positions in columns.items():
            parts = []
            for i in positions:
                name = table.names[i]
                if field in LABELS:
                    part = table.labels(cells[i])
                    missing = f"is empty. Name the {field} in every row"
                    origin.refuse(name, part, _is_missing, missing)
                    parts.append(np.array([labels.setdefault(x, len(labels)) for x in part]))
                    continue
                where = functools.partial(origin.of_cell, name)
                part = table.values(cells[i], where)
                if part[0:1].size == 1:
                    part = part.ravel()
                if shapes.setdefault(i, part.shape[1:]) != part.shape[1:]:
                    raise misshapen(where(0), part.shape[1:], shapes[i])
                if field in _FLAGS:
                    part = as_flags(part, name, origin)
                elif not (field in _OBSERVED and part.dtype == np.uint8 and part.ndim > 2):
                    check_finite(part, name, origin)
                    part = part.astype(np.float64 if field in (*_OBSERVED, "step") else np.float32)
                parts.append(part)
            piles[field].add(_side_by_side(parts, field))
    if not piles:
        raise UsageError(f"{file} has a header and no rows. Give a row for each step.")
    arrays = {field: pile.finish() for field, pile in piles.items()}
    if arrays["obs"].dtype == np.float64 and _fits_float32(arrays["obs"]):
        observed = [field for field in _OBSERVED if field in arrays]
        arrays |= {k: piled(x.astype(np.float32) for x in chunks(arrays[k])) for k in observed}
    headings = tuple(table.names[i].lower() for field in ("obs", "action") for i in columns[field])
    return arrays, Origin(file, table.unit, arrays.pop("numbers"), headings)


def _is_missing(labels: Any) -> Any:
    return np.array([str(label) in ("None", "nan", "<NA>", "NaT") for label in labels])


def _side_by_side(parts: list[Any], field: str) -> Any:
    """A lone column of arrays keeps their shape, as a picture must."""
    if len(parts) == 1 and (parts[0].ndim > 1 or field in SCALARS):
        return parts[0]
    return np.hstack([part.reshape(len(part), -1) for part in parts])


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
    return whole[:, 0] if whole.shape[1:] == (1,) else whole
