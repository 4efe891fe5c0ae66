"""The runs that a sweep means to train, in a file, so that others see those that have not begun."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from canter.core.errors import StorageError
from canter.storage import load_json, save_json
from canter.storage.files import remove
from canter.tracking.owners import this_process

PLAN_NAME = re.compile(r"\.canter-sweep-\w+\.json")
_VERSION = 1


@dataclass(frozen=True)
class Planned:
    path: str
    """From the sweep's folder, with forward slashes."""
    label: str
    env: str
    seed: int
    steps: int
    is_queued: bool = True
    """Whether the sweep has yet to see it end."""
    error: str | None = None


@dataclass(frozen=True)
class Plan:
    runs: Sequence[Planned]
    owner: dict[str, Any] = field(default_factory=this_process)

    def write(self, folder: Path) -> None:
        save_json(self._file(folder), asdict(self), kind="plan", version=_VERSION)

    def remove(self, folder: Path) -> None:
        remove(self._file(folder))

    @classmethod
    def read(cls, file: Path) -> "Plan | None":
        """``None`` for one that is damaged or gone."""
        with suppress(StorageError, KeyError, TypeError, ValueError):
            stored = load_json(file, kind="plan", version=_VERSION)
            return cls([Planned(**run) for run in stored["runs"]], dict(stored["owner"]))
        return None

    def _file(self, folder: Path) -> Path:
        """Sweeps that share a folder have one each, and one that is run again has its own back."""
        paths = ascii(sorted(run.path for run in self.runs))
        return folder / f".canter-sweep-{hashlib.sha256(paths.encode()).hexdigest()[:12]}.json"
