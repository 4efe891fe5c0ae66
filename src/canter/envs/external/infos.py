"""Reading one env's part of a vector env's info."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.envs import values

_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


def by_key(info: Any, size: int) -> Mapping[str, Any]:
    """Gymnasium's dict of batches, also from a list with a dict for each env.

    A list of another length, as PufferLib's may be, says nothing about any one env.
    """
    if not isinstance(info, tuple | list | np.ndarray):
        return info or {}
    each = [entries or {} for entries in info] if len(info) == size else []
    keys = dict.fromkeys(key for entries in each for key in entries)
    return {key: [entries.get(key) for entries in each] for key in keys}


def entry(info: Any, key: str, row: int) -> Any:
    """One env's entry, or ``None``."""
    if info is not None and not isinstance(info, Mapping):
        return (info[row] or {}).get(key)
    if not info or info.get(key) is None or (f"_{key}" in info and not info[f"_{key}"][row]):
        return None
    return _row(info[key], row)


def _row(batch: Any, row: int) -> Any:
    """One env's part of a batch, or of a dict of batches."""
    if isinstance(batch, Mapping):
        return {key: _row(part, row) for key, part in batch.items() if key[:1] != "_"}
    has_rows = isinstance(batch, tuple | list) or getattr(batch, "ndim", 0) > 0
    return batch[row] if has_rows else batch


def columns(info: Any, keys: Sequence[str], rows: Any, size: int) -> dict[str, Any]:
    """What is recorded of the envs at ``rows``, by name. Those that lack an entry are masked."""
    info, found = by_key(info, size), {}
    for key in dict.fromkeys(("is_success", *keys)):
        if info.get(key) is None:
            continue
        array = values.as_array(info[key])
        if array is not None and array.size in (1, size):
            numbers = np.broadcast_to(array.reshape(-1), size)[rows]
            given = values.as_array(info[f"_{key}"])[rows] if f"_{key}" in info else True
        else:
            named = [key] * (key in keys)
            each = [values.numbers(k, {key: entry(info, key, k)}, named) for k in rows.tolist()]
            numbers, given = [x.get(key, 0.0) for x in each], [key in x for x in each]
        found[key] = np.ma.masked_array(numbers, np.logical_not(given), np.float64)
    return found


def finals(info: Mapping[str, Any]) -> Any:
    """The last observations of episodes whose envs have already begun the next, or ``None``."""
    return next((info[key] for key in _FINAL_KEYS if info.get(key) is not None), None)
