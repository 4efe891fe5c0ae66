"""Two files in a run's folder, through which a sweep and a job on any machine keep in touch."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from canter.core.errors import StorageError
from canter.storage import load_json, save_json


@dataclass
class Orders:
    """Written by the sweep."""

    ticket: int = 0
    """Counts the run's submissions. A job gives way to one with a later ticket."""
    halt: bool = False
    heard: int = -1
    """The step of the last evaluation that was judged."""
    pruned: bool = False


@dataclass
class News:
    """Written by the job."""

    step: int = 0
    scores: list[list[Any]] = field(default_factory=list)
    """The step and value of each evaluation so far, where the sweep judges them."""


class Mailbox:
    """A file that cannot be read counts as empty, since a shared disk may show it late."""

    def __init__(self, run: Path) -> None:
        self.path = run / ".job"

    def orders(self) -> Orders:
        return Orders(**self._read("orders"))

    def news(self) -> News:
        return News(**self._read("news"))

    def post(self, letter: Orders | News) -> None:
        kind = type(letter).__name__.lower()
        save_json(self.path / f"{kind}.json", asdict(letter), kind=kind, version=1)

    def _read(self, kind: str) -> dict[str, Any]:
        with suppress(StorageError):
            return load_json(self.path / f"{kind}.json", kind=kind, version=1)
        return {}
