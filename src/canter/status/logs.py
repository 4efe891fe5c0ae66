"""A run's step, speed and returns, from a bounded part of its logs, however long they are."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from canter.tracking import RunFolder

Points = list[tuple[int, float]]

PARTS = 12
"""A curve has a value for each such part of the steps so far."""
WHOLE_BYTES = 2**18
"""A file up to this size is read whole. Of a longer one, its end and a window for each part are."""
_END_BYTES, _WINDOW_BYTES = 2**16, 2**13
_RECENT_ROWS = 5
_START = (0, 0.0)
_EPISODE = re.compile(rb"(\d{1,18}),\d*,([^,]+),")


@dataclass(frozen=True)
class Logged:
    step: int = 0
    mean_speed: float | None = None
    speed: float | None = None
    """Steps a second, over the last few rows."""
    pace: float | None = None
    """The most seconds between two of those rows."""
    curve: list[float] = field(default_factory=list)
    """The mean return in each part."""
    latest: float | None = None
    """The return over those last rows."""


def read_logs(folder: RunFolder) -> Logged:
    """Rows that are garbled or half written are left out."""
    text = _sample(folder.metrics)
    times = _points(text, b"time/elapsed", _RECENT_ROWS + 1)
    returns = _points(text, b"train/return")
    if len(returns) < PARTS:  # the rows may be far apart, or the windows have missed them
        returns = _episodes(_sample(folder.episodes)) or returns
    recent = [value for _, value in returns[-_RECENT_ROWS:]]
    if not returns:  # as offline
        returns = _points(text, b"eval/return") or _episodes(_sample(folder.evaluations))
        recent = [value for step, value in returns if step == returns[-1][0]]
    times = times if len(times) > 1 else [_START, *times]
    return Logged(
        step=max(step for step, _ in (times[-1], *returns[-1:])),
        mean_speed=_speed(_START, times[-1]),
        speed=_speed(times[0], times[-1]),
        pace=max((after - before for (_, before), (_, after) in pairwise(times)), default=None),
        curve=_curve(returns),
        latest=_mean(recent) if recent else None,
    )


def _speed(before: tuple[int, float], after: tuple[int, float]) -> float | None:
    steps, seconds = after[0] - before[0], after[1] - before[1]
    return steps / seconds if steps > 0 and 1e-9 < seconds < 1e12 else None


def _sample(path: Path) -> bytes:
    """Whole lines, in the file's order. A file that cannot be read has none."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        if (size := os.fstat(file.fileno()).st_size) <= WHOLE_BYTES:
            return _whole_lines(file.read(size))
        end, pieces = size - _END_BYTES, []
        for part in range(PARTS + 1):
            file.seek(end * part // PARTS)
            pieces.append(_whole_lines(file.read(_WINDOW_BYTES if part < PARTS else _END_BYTES)))
        return b"".join(pieces)
    return b""


def _whole_lines(data: bytes) -> bytes:
    """But for the first, which is a header or has lost its start."""
    return data[data.find(b"\n") + 1 : data.rfind(b"\n") + 1]


def _points(text: bytes, name: bytes, most: float = math.inf) -> Points:
    """The last of a metric's finite values."""
    points: Points = []
    key, at = b"," + name + b",", len(text)
    while len(points) < most and (at := text.rfind(key, 0, at)) > 0:
        try:
            step = int(text[text.rfind(b"\n", 0, at) + 1 : at])
            value = float(text[at + len(key) : text.find(b"\n", at)])
        except ValueError:
            continue
        if math.isfinite(value) and 0 <= step < 2**63:
            points.append((step, value))
    return points[::-1]


def _episodes(text: bytes) -> Points:
    """Of a few hundred, spread over the file."""
    points: Points = []
    lines = text.splitlines()
    for line in lines[:: -max(1, len(lines) // 240)][::-1]:
        with suppress(ValueError):
            if (match := _EPISODE.match(line)) and math.isfinite(value := float(match[2])):
                points.append((int(match[1]), value))
    return points


def _curve(points: Points) -> list[float]:
    """A part with no value of its own has that of the one before."""
    if not points:
        return []
    steps = {step for step, _ in points}
    first, count = min(steps), min(PARTS, len(steps))
    span = max(steps) - first + 1
    parts: list[list[float]] = [[] for _ in range(count)]
    for step, value in points:
        parts[(step - first) * count // span].append(value)
    curve: list[float] = []
    for values in parts:
        curve.append(_mean(values) if values else curve[-1])
    return curve


def _mean(values: list[float]) -> float:
    return sum(value / len(values) for value in values)
