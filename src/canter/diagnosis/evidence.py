"""What a run has recorded, from its folder or from memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from canter.core.errors import StorageError, UsageError
from canter.core.schedules import Linear
from canter.tracking import RunFolder
from canter.tracking.tables import text_field

Points = Sequence[tuple[int, float]]
Opening = tuple[int, int, float]
"""One of a run's first training episodes: the step at which it ended, its env and its return."""
OPENING_ENVS = 32
OPENING_EPISODES = 200
"""A run keeps that many episodes of its first envs, of which some show what chance scores."""
_UPDATES = "train/updates"


@dataclass(frozen=True)
class Evidence:
    """With several learners, ``of`` gives each one's own."""

    record: Mapping[str, Any]
    """As in ``run.json``."""
    read: Callable[[str], Points | None]
    opening: Sequence[Opening]
    path: Path | None
    learners: Sequence[str] = ("",)
    learner: str = ""
    _series: dict[str, Points] = field(default_factory=dict)

    def of(self, learner: str) -> "Evidence":
        return replace(self, learner=learner)

    def points(self, name: str) -> Points:
        if self.learner and not name.startswith(("eval/", "train/return", "train/length")):
            name = f"{name}/{self.learner}"
        if name not in self._series:
            self._series[name] = [x for x in self.read(name) or () if math.isfinite(x[1])]
        return self._series[name]

    def values(self, name: str, start: float = 0, end: float = 1) -> list[float]:
        """Those of a part of the run so far: ``0.75`` is its last quarter."""
        low, high = start * self.step, end * self.step
        return [value for step, value in self.points(name) if low <= step <= high]

    @cached_property
    def step(self) -> int:
        """A run's record is only as new as its last checkpoint."""
        updates = self.points(_UPDATES)
        return max(int(self.record.get("step", 0)), updates[-1][0] if updates else 0)

    @property
    def updates(self) -> float:
        return max(self.values(_UPDATES), default=0)

    @property
    def share_done(self) -> float:
        """Of its budget. A run that has ended for good has done all that it will."""
        if self.record.get("status") in ("finished", "stopped"):
            return 1.0
        return self.step / (self.setting("steps") or math.inf)

    @property
    def is_game(self) -> bool:
        return "game" in self.record or len(self.learners) > 1 or "game" in self.facts

    @property
    def facts(self) -> Mapping[str, Any]:
        """What ``training/vitals.py`` has noted about the env, if it has."""
        return self.record.get("task", {})

    @property
    def options(self) -> Mapping[str, Any]:
        """The algorithm's. Where a game names its players, those may have others."""
        is_own = not isinstance(self.setting("policies"), dict)
        return (self.setting("algorithm") or {}) if is_own else {}

    @property
    def has_own_code(self) -> bool:
        """Whether the user wrote the algorithm or a network."""
        named = [self.options.get(x) for x in ("name", "encoder", "actor", "critic", "memory")]
        return any(":" in str(name) for name in named)

    def setting(self, name: str) -> Any:
        value = self.record.get("config", {}).get(name)
        return None if value == "none" else value

    def option(self, name: str) -> float | None:
        """One that is a number, or where its schedule starts."""
        value = self.options.get(name)
        with suppress(ValueError, UsageError):
            value = Linear.parse(value).start if isinstance(value, str) else value
        return value if isinstance(value, int | float) else None

    @property
    def kl_option(self) -> str | None:
        """The option that sets the size of the policy's updates, where ``lr`` does not."""
        name = "target_kl" if "line_search" in self.options else "desired_kl"
        return name if self.option(name) else None

    @cached_property
    def chance(self) -> list[float]:
        """The returns of the episodes that began before the first update, on random actions."""
        first_update = self.option("learning_starts") or self.option("rollout_steps") or 0
        if self.setting("init") or self.setting("teacher"):
            return []
        began: dict[int, int] = {}
        returns = []
        # Going by when they began favours neither short episodes nor long ones.
        for step, env, total in self.opening:
            if began.get(env, 0) < max(first_update, 1) and step <= max(
                self.step / 2, first_update
            ):
                returns.append(total)
            began[env] = step
        return returns


def in_memory(
    record: Mapping[str, Any],
    metrics: Mapping[str, Points],
    opening: Sequence[Opening],
    path: Path | None,
) -> Evidence:
    learners = [x.removeprefix(f"{_UPDATES}/") for x in metrics if x.startswith(f"{_UPDATES}/")]
    return Evidence(record, metrics.get, opening, path, learners or [""])


def stored(folder: RunFolder) -> Evidence:
    record, text = folder.read_record(), _read(folder.metrics, lambda file: file.read())
    opening = _read(folder.episodes, _opening) or []
    text = (text or "").rpartition("\n")[0]  # its last line may be half written
    named = (part.partition(",")[0] for part in text.split(f",{_UPDATES}/")[1:])
    learners = list(dict.fromkeys(named)) or [""]
    return Evidence(record, lambda name: _points(text, name), opening, folder.path, learners)


def _read(path: Path, parse: Callable[[Any], Any]) -> Any:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return parse(file)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}.") from error


def _points(text: str, name: str) -> Points:
    """Few of the names are ever asked for, so they are searched for and the rest is not parsed."""
    parts, points = text.split(f",{text_field(name)},"), []
    for before, after in pairwise(parts):
        with suppress(ValueError):
            points.append((int(before.rpartition("\n")[2]), float(after.partition("\n")[0])))
    return points


def _opening(lines: Iterable[str]) -> list[Opening]:
    episodes: list[Opening] = []
    for line in islice(lines, 1, 100_000):
        with suppress(ValueError):
            step, env, total, _ = line.split(",", 3)
            if int(env) < OPENING_ENVS:
                episodes.append((int(step), int(env), float(total)))
        if len(episodes) == OPENING_EPISODES:
            break
    return episodes
