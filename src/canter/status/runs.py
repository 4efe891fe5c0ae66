"""How one run stands: from its record, its logs, whoever holds its lock, and a sweep's plan."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from canter.core.errors import StorageError
from canter.core.findings import Finding
from canter.status.logs import Logged, read_logs
from canter.tracking import RunFolder
from canter.tracking.lock import LOCK_NAME, FolderLock
from canter.tracking.owners import Life, life_of
from canter.tracking.plans import Planned
from canter.tracking.progress import duration

ENDED = ("finished", "untrained", "stopped", "interrupted", "failed")
QUIET_SECONDS, QUIET_ROWS = 300.0, 5
"""A run is overdue once it has written nothing for so long, and for the time of so many rows."""


@dataclass(frozen=True)
class RunStatus:
    path: Path
    name: str
    state: str
    """One of ``ENDED``, or waiting, running, suspended, silent, dead or damaged."""
    note: str | None = None
    """Why it is in that state, where that needs saying."""
    label: str | None = None
    env: str | None = None
    seed: int | None = None
    step: int = 0
    steps: int | None = None
    steps_per_second: float | None = None
    seconds_left: float | None = None
    recent_return: float | None = None
    returns: list[float] = field(default_factory=list)
    findings: list[Finding] | None = None
    """``None`` where it has not been diagnosed."""


@dataclass(frozen=True)
class Stored:
    """What a run's files said when they were last read."""

    record: Mapping[str, Any]
    logged: Logged
    damage: str | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> "Stored":
        logged = read_logs(folder)
        try:
            record = folder.read_record()
        except StorageError as error:
            said = str(error).replace(str(folder.record), folder.record.name)
            return cls({}, logged, said if folder.record.exists() else None)
        if record.get("status") not in ("running", *ENDED):
            return cls({}, logged, f"{folder.record.name} has no status. Use another copy of it.")
        return cls(record, logged)


@dataclass(frozen=True)
class Place:
    """A run's place in a sweep."""

    run: Planned
    sweep: Life


def status_of(folder: RunFolder, name: str, stored: Stored, place: Place | None) -> RunStatus:
    record, logged = stored.record, stored.logged
    known = {**(vars(place.run) if place else {}), **(_typed(record, "config", dict) or {})}
    label = None if known.get("label") == "none" else _typed(known, "label", str)
    env = _typed(record, "env", str) or _typed(known, "env", str)
    if label and env and (match := re.fullmatch(r"(.*/)?[^/]+/[^/]+(/seed-\d+)", name)):
        name = f"{match[1] or ''}{label}/{env}{match[2]}"  # which the folders only abbreviate
    step, steps = max(_typed(record, "step", int) or 0, logged.step), _typed(known, "steps", int)
    quiet = _seconds_since(folder.record, folder.metrics, folder.path / LOCK_NAME)
    state, note = _state(folder, stored, place, quiet)
    status = RunStatus(
        *(folder.path, name, state, note),
        label=label or _typed(record, "algorithm", str),
        env=env,
        seed=_typed(known, "seed", int),
        step=step,
        steps=steps,
        recent_return=logged.latest,
        returns=logged.curve,
    )
    if state in ENDED:
        return replace(status, steps_per_second=logged.mean_speed)
    if state != "running" or not logged.speed or _is_overdue(logged, quiet):
        return status
    # It has gone on since its last row, but by no more than one row.
    since = min(_seconds_since(folder.metrics), logged.pace or 0)
    left = max(0.0, (steps - step) / logged.speed - since) if steps else None
    return replace(status, steps_per_second=logged.speed, seconds_left=left)


def _state(
    folder: RunFolder, stored: Stored, place: Place | None, quiet: float
) -> tuple[str, str | None]:
    recorded = stored.record.get("status")
    if stored.damage:
        return "damaged", stored.damage
    owner = FolderLock(folder.path).signature()
    life = "gone" if owner is None else life_of(owner)
    is_overdue = _is_overdue(stored.logged, quiet)
    if life == "suspended":
        return "suspended", f"process {(owner or {})['pid']} has been stopped, as by Ctrl-Z"
    if life == "alive" and recorded in ("running", None):
        note = f"alive, but nothing written for {duration(quiet)}"
        return "running", note if is_overdue else None
    if life == "unknown" and recorded in ("running", None):
        host = (owner or {}).get("host")
        where = f"on {host}" if host else "on an unknown host"
        if is_overdue:
            return "silent", f"nothing written for {duration(quiet)} {where}; it may be dead"
        return "running", where if host else None
    if place and place.run.is_queued and place.sweep != "gone" and _is_to_come(stored, place):
        return "waiting", None
    if place and place.run.error and recorded in ("running", None):
        return "failed", place.run.error
    if recorded in ENDED:
        return recorded, _typed(stored.record, "error", str) if recorded == "failed" else None
    if recorded is None and place and owner is None:
        return "waiting", "sweep has ended"
    return "dead", f"last wrote {duration(quiet)} ago"


def _is_to_come(stored: Stored, place: Place) -> bool:
    """A plan may be a moment behind a run that has just ended."""
    status, step = stored.record.get("status"), _typed(stored.record, "step", int) or 0
    return status != "stopped" and (status not in ENDED[:2] or step < place.run.steps)


def _is_overdue(logged: Logged, quiet: float) -> bool:
    return quiet > max(QUIET_SECONDS, QUIET_ROWS * (logged.pace or 0))


def _seconds_since(*files: Path) -> float:
    """Since any of them was written."""
    ages = []
    for file in files:
        with suppress(OSError):
            ages.append(max(0.0, time.time() - file.stat().st_mtime))
    return min(ages, default=0.0)


def _typed(table: Mapping[str, Any], key: str, kind: type) -> Any:
    """A record may have been edited."""
    value = table.get(key)
    is_sound = type(value) is kind and (kind is not int or 0 <= value < 2**63)  # type: ignore[operator]
    return value if is_sound else None
