"""A project may be moved with its runs, so no absolute path is a part of what a run is."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _with_paths(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_paths(part, change) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_paths(part, change) for part in value)
    return change(value) if isinstance(value, str) and os.path.isabs(value) else value


def without_paths(table: Any, keep_names: bool) -> Any:
    """For comparing two configs. Where a record has digests of the files, not even names count."""
    return _with_paths(table, lambda path: f"…/{Path(path).name}" if keep_names else "a path")


def place_of(folder: Path) -> str:
    """By which a run's record tells whether its folder has been moved."""
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]


def found_again(settings: Any, folder: Path) -> Any:
    """Each path that is gone becomes the one around the run's folder that ends most alike."""

    def find(path: str) -> str:
        parts, places = Path(path).parts, (folder, *folder.parents[:-1])
        moved = (above.joinpath(*parts[n:]) for n in range(1, len(parts)) for above in places)
        is_kept = len(parts) < 3 or os.path.exists(path)  # "/odom" is a name, more than a path
        return path if is_kept else str(next(filter(os.path.exists, moved), path))

    return _with_paths(settings, find)
