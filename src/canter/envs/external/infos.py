"""Reading one env's part of a vector env's info."""

from collections.abc import Mapping
from typing import Any

import numpy as np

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


def finals(info: Mapping[str, Any]) -> Any:
    """The last observations of episodes whose envs have already begun the next, or ``None``."""
    return next((info[key] for key in _FINAL_KEYS if info.get(key) is not None), None)
