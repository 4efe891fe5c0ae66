"""Finding the runs under a folder, and looking at them again without reading what is unchanged."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from canter.analysis.groups import natural
from canter.core.errors import UsageError, first_line
from canter.core.findings import Finding
from canter.diagnosis import stored_findings
from canter.status.runs import Place, RunStatus, Stored, status_of
from canter.storage.files import FilePath
from canter.tracking import RunFolder
from canter.tracking.lock import LOCK_NAME
from canter.tracking.owners import life_of
from canter.tracking.plans import PLAN_NAME, Plan

DIAGNOSED_BYTES = 32 * 2**20
"""A diagnosis reads a run's whole ``metrics.csv``. One look reads so much of those, in all."""
REDIAGNOSE_SECONDS = 10.0
_SWEEP_DEPTH = 3
_OF_A_RUN = {"checkpoints", "tensorboard", "wandb"}

Stamp = tuple[tuple[int, int], ...]
"""The size and the time of each file that is read, beginning with the metrics."""


@dataclass
class _Seen:
    stamp: Stamp
    stored: Stored
    findings: list[Finding] | None = None
    diagnosed: tuple[Stamp, float] = ((), 0.0)


class Survey:
    """It only reads: it takes no lock, signals no process, and runs none of the user's code."""

    def __init__(
        self, root: FilePath, diagnose_all: bool = False, may_be_absent: bool = False
    ) -> None:
        self.root = Path(os.path.abspath(os.path.expanduser(root)))
        self._diagnose_all, self._may_be_absent = diagnose_all, may_be_absent
        self._seen: dict[Path, _Seen] = {}

    def look(self) -> list[RunStatus]:
        """At every run, by name."""
        if self._may_be_absent and not self.root.exists():
            return []
        if not self.root.is_dir():
            what = "is a file" if self.root.exists() else "does not exist"
            raise UsageError(f"{self.root} {what}. Give a run's folder, or one with runs under it.")
        runs, plans = _walk(self.root)
        for above in self.root.parents[:_SWEEP_DEPTH]:
            with suppress(OSError):
                plans += [above / name for name in os.listdir(above) if PLAN_NAME.fullmatch(name)]
        places: dict[Path, Place | None] = dict.fromkeys(runs)
        for file in sorted(plans, key=lambda file: _stamp(file)[1]):  # the latest has the last word
            if plan := Plan.read(file):
                places |= self._places(file.parent, plan)
        return sorted(self._statuses(places), key=lambda run: natural(run.name))

    def look_at(self, plan: Plan) -> list[RunStatus]:
        """At the runs of a sweep in this folder, in its order."""
        return self._statuses(self._places(self.root, plan))

    def _places(self, folder: Path, plan: Plan) -> dict[Path, Place]:
        life = life_of(plan.owner)
        paths = {Path(os.path.normpath(folder / run.path)): run for run in plan.runs}
        return {x: Place(run, life) for x, run in paths.items() if x.is_relative_to(self.root)}

    def _statuses(self, places: Mapping[Path, Place | None]) -> list[RunStatus]:
        self._seen = {path: seen for path, seen in self._seen.items() if path in places}
        runs = [self._status(RunFolder(path), place) for path, place in places.items()]
        self._diagnose()
        return [replace(run, findings=self._seen[run.path].findings) for run in runs]

    def _status(self, folder: RunFolder, place: Place | None) -> RunStatus:
        name = "/".join(folder.path.parts[len(self.root.parts) :]) or self.root.name
        for _ in range(2):  # one that seems dead may have ended well since its record was read
            stamp = tuple(map(_stamp, (folder.metrics, folder.record, folder.episodes)))
            if (seen := self._seen.get(folder.path)) is None:
                seen = self._seen[folder.path] = _Seen(stamp, Stored.read(folder))
            elif seen.stamp != stamp:
                seen.stamp, seen.stored = stamp, Stored.read(folder)
            if (status := status_of(folder, name, seen.stored, place)).state != "dead":
                break
        return status

    def _diagnose(self) -> None:
        """Those that have waited longest come first, and of those the shortest."""
        left, now = DIAGNOSED_BYTES, monotonic()
        due = sorted(self._seen.items(), key=lambda x: (x[1].diagnosed[1], x[1].stamp[0]))
        for path, seen in due:
            (stamp, then), size = seen.diagnosed, seen.stamp[0][0]
            is_running = seen.stored.record.get("status") == "running"
            is_recent = bool(stamp) and is_running and now - then < REDIAGNOSE_SECONDS
            if not seen.stored.record:
                seen.findings = []
            elif stamp != seen.stamp and not is_recent and (size <= left or self._diagnose_all):
                left -= size
                seen.findings, seen.diagnosed = _findings(path), (seen.stamp, now)


def _findings(path: Path) -> list[Finding]:
    try:
        return stored_findings(path)
    except Exception as error:  # one odd folder must not hide the others, or end a sweep
        return [Finding("warning", "unreadable", f"it cannot be diagnosed ({first_line(error)}).")]


def _stamp(file: Path) -> tuple[int, int]:
    with suppress(OSError, ValueError):
        found = file.stat()
        return found.st_size, found.st_mtime_ns
    return 0, 0


def _walk(root: Path) -> tuple[list[Path], list[Path]]:
    """The runs and the plans. Links are followed, each folder once, and hidden ones left out."""
    runs, plans = [], []
    for path, names in _folders(root):
        plans += [path / name for name in names if PLAN_NAME.fullmatch(name)]
        if _is_run(names):
            runs.append(path)
    return runs, plans


def _is_run(names: set[str]) -> bool:
    """Other programs write a ``run.json`` too, but not with these beside it."""
    if "run.json" in names:
        return bool(names & {"config.toml", "metrics.csv", LOCK_NAME})
    return {"config.toml", LOCK_NAME} <= names


def _folders(root: Path) -> Iterator[tuple[Path, set[str]]]:
    visited: set[str] = set()
    for path, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(path)) in visited:
            folders.clear()
            continue
        visited.add(real)
        own = _OF_A_RUN if "run.json" in files else ()
        folders[:] = sorted(x for x in folders if not x.startswith(".") and x not in own)
        yield Path(path), set(files)
