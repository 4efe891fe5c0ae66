"""Where each env's episode in progress began, and from where it would be replayed.

Legend: N envs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(slots=True)
class Origin:
    """The point from which one env is replayed."""

    episode: int
    seed: int | None
    began: int
    """The step after which the episode began."""
    step: int
    """The step after which replay begins: ``began``, or that of a snapshot."""
    calls: int
    """How many calls had been made by then."""
    state: Any = None
    """What the env remembered just before its reset, or the snapshot."""
    snapshot: bool = False


class Origins:
    """A column [N] for each field, so that thousands of envs can begin their episodes at once."""

    def __init__(self, origins: Sequence[Origin]) -> None:
        size = len(origins)
        self.episode, self.began, self.step, self.calls = np.zeros((4, size), np.int64)
        self.seed, self.state = np.full((2, size), None)
        self.snapshot = np.zeros(size, bool)
        self._columns = [getattr(self, name) for name in Origin.__slots__]
        for env, origin in enumerate(origins):
            self[env] = origin

    def __getitem__(self, env: int) -> Origin:
        return Origin(*[column.item(env) for column in self._columns])

    def __setitem__(self, env: Any, origin: Origin) -> None:
        """With several envs, a field may have a value for each."""
        for column, name in zip(self._columns, Origin.__slots__, strict=True):
            column[env] = getattr(origin, name)

    def rows(self) -> list[list[Any]]:
        columns = (column.tolist() for column in self._columns)
        return [list(row) for row in zip(*columns, strict=True)]
