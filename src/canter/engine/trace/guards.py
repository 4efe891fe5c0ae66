"""Checks that the Python state which a graph has frozen is still what it was."""

from collections.abc import Callable, Iterable
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np

PLAIN = (bool, int, float, complex, str, bytes, np.generic)
MISSING: Any = object()
REMEDY = "keep it in a tensor, such as a buffer, and change that in place"


class Contents(tuple[Any, ...]):
    """A shallow copy of what a container holds."""


class Guard(NamedTuple):
    label: str
    read: Callable[[], Any]
    seen: Any
    write: Callable[[Any], Any] | None

    @property
    def holds(self) -> bool:
        return _same(self.read(), self.seen)

    @property
    def was_filled(self) -> bool:
        """Whether it was empty or has only grown, as a cache does."""
        if isinstance(self.seen, Contents):
            return _same(Contents(self.read()[: len(self.seen)]), self.seen)
        return self.seen is None or self.seen is MISSING


class Guards:
    """They are checked before every call, so the loop over most of them is left to ``map``."""

    def __init__(self, guards: Iterable[Guard] = ()) -> None:
        self._all = list(guards)
        self._copied: list[Guard] = []
        self._reads: list[Callable[[], Any]] = []
        self._seen: list[Any] = []
        for guard in self._all:
            if guard.read() is guard.seen:
                self._reads.append(guard.read)
                self._seen.append(guard.seen)
            else:
                self._copied.append(guard)

    def broken(self) -> str | None:
        """The first thing that is no longer what the graph saw."""
        identical = all(map(is_, map(call, self._reads), self._seen))
        for label, read, seen, _ in self._copied if identical else self._all:
            if not _same(read(), seen):
                return label
        return None


def _same(now: Any, seen: Any) -> bool:
    if now is seen:
        return True
    if type(now) is not type(seen):
        return False
    if isinstance(seen, tuple):
        return len(now) == len(seen) and (all(map(is_, now, seen)) or all(map(_same, now, seen)))
    return isinstance(seen, PLAIN) and bool(now == seen)
