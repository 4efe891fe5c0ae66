"""A search's ``study.log``: Optuna's journal, kept usable when a writer was killed."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from canter.core.errors import StorageError
from canter.storage.files import read_bytes, write_bytes

_ENTRY = b'{"op_code"'


class _NoLock:
    """The folder's own lock covers the study. Optuna's lock file would outlive a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        """There is nothing to give back."""


def open_study(optuna: Any, path: Path, pruner: Any) -> Any:
    """The caller must hold the folder's lock."""
    if path.exists() and path.stat().st_size:
        _mend(path)
    journal = optuna.storages.journal
    storage = journal.JournalStorage(journal.JournalFileBackend(str(path), _NoLock()))
    settings = {"study_name": "canter", "direction": "maximize", "load_if_exists": True}
    return optuna.create_study(storage=storage, pruner=pruner, **settings)


def _mend(path: Path) -> None:
    """Optuna would append to a torn line, and then never read past it."""
    data = read_bytes(path)
    lines, entries = data.rstrip().splitlines(), []
    for number, line in enumerate(lines, 1):
        # Where it has appended already, a whole entry follows the torn one in its line.
        if entry := _whole(line) or _whole(line[line.rfind(_ENTRY) :]):
            entries.append(entry + b"\n")
        elif number < len(lines):  # trials go by their place, so no earlier line can be dropped
            raise StorageError(
                f"{path} is damaged in line {number}. Restore it, or search in another folder."
            )
    if (mended := b"".join(entries)) != data:
        write_bytes(path, mended)


def _whole(line: bytes) -> bytes | None:
    with suppress(ValueError):
        return line if isinstance(json.loads(line), dict) else None
    return None
