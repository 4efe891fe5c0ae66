"""Digests of the user's code and files, by which one run is told from another."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from canter.core.errors import UsageError
from canter.tracking.origins import versions

MAX_BYTES = 2**28
"""Of a larger file, that much counts, and its size."""
MAX_ENTRIES = 1000
_METHOD = "reach"


def code_digest(code: list[Any]) -> str:
    """Of a ``Reach``'s code. It is compared only with those of the same Python and Canter."""
    # Bytecode goes with Python's version, and a subclass's generated methods with Canter's.
    made_by = "/".join([*versions(["canter"]).values(), _METHOD])
    return f"{made_by}:{hashlib.sha256(repr(code).encode()).hexdigest()[:16]}"


def differing_parts(codes: Iterable[Mapping[str, str]]) -> list[str]:
    """Of digests by part, the parts that are known to differ."""
    found = defaultdict(set)
    for code in codes:
        for part, digest in code.items():
            found[part, digest.rpartition(":")[0]].add(digest)
    return sorted({part for (part, _), digests in found.items() if len(digests) > 1})


def another_experiment(folder: Path | None, change: str) -> UsageError:
    return UsageError(
        f"{folder} holds another experiment: {change}. Choose another folder, or to go on with "
        "that run all the same, set accept_changes."
    )


def content_digest(path: Path) -> str | None:
    """Of a file, or of the files directly in a folder. ``None`` if it is missing or empty."""
    try:
        # By their text, since Windows would compare paths without regard to case.
        entries = sorted(path.iterdir(), key=str)[:MAX_ENTRIES] if path.is_dir() else [path]
        parts = [
            (entry.name * (entry != path), _of_file(entry) if entry.is_file() else "")
            for entry in entries
            if entry.exists() and entry.stat().st_size and entry.name != "__pycache__"
        ]
    except (OSError, ValueError):  # or it is no name of a file at all
        return None
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16] if parts else None


def _of_file(path: Path) -> str:
    status = path.stat()
    return _hashed(path, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(4 * MAX_ENTRIES)
def _hashed(path: Path, size: int, *stamp: int) -> str:
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        while file.tell() < MAX_BYTES and (block := file.read(2**22)):
            hashed.update(block)
    return hashed.hexdigest()
