"""Proportional prioritised replay (Schaul et al., 2016). Legend: B batch."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from canter.buffers.replay import Positions
from canter.core.protocols import State

FAN = 32
"""Children of a node. A wide tree is shallow, and each level costs a few NumPy calls."""
TOP = 1024
FLOOR = 1e-6
"""Added to each error, so that every transition can be drawn again."""


class Rows(Protocol):
    """What priorities are kept for. The position ``i`` lies in the slot ``i % rows``."""

    rows: int

    @property
    def span(self) -> tuple[int, int]: ...

    def is_idle(self, positions: Positions) -> NDArray[np.bool_]: ...


class FixedRows:
    """Those of a dataset."""

    def __init__(self, count: int) -> None:
        self.rows, self.span = count, (0, count)

    def is_idle(self, positions: Positions) -> NDArray[np.bool_]:
        return np.zeros(len(positions), bool)


class SumTree:
    """Every sum is taken anew from its children, so the tree is a function of its leaves."""

    def __init__(self, size: int) -> None:
        depth = 0
        while size > TOP * FAN**depth:
            depth += 1
        top = math.ceil(size / FAN**depth)
        self._levels = [np.zeros(top * FAN**level) for level in range(depth + 1)]
        self.leaves = self._levels[-1]

    def set(self, index: Positions, values: Any) -> None:
        self.leaves[index] = values
        for above, below in zip(self._levels[-2::-1], self._levels[:0:-1], strict=True):
            index = np.unique(index // FAN) if len(index) > TOP else index // FAN
            above[index] = below.reshape(-1, FAN)[index].sum(1)

    def find(self, shares: NDArray[np.float64]) -> Positions:
        """The leaves at those shares of the total, each in [0, 1). Never one that is zero."""
        short = 1 - 1e-12  # rounding must not carry a search past the last leaf that counts
        sums = self._levels[0].cumsum()
        rest = shares * (sums[-1] * short)
        index = sums.searchsorted(rest, "right")
        rest -= sums[index] - self._levels[0][index]
        rows = np.arange(len(index))
        for level in self._levels[1:]:
            children = level.reshape(-1, FAN)[index]
            sums = children.cumsum(1)
            rest = np.minimum(np.maximum(rest, 0), sums[:, -1] * short)
            child = (sums > rest[:, None]).argmax(1)
            rest -= sums[rows, child] - children[rows, child]
            index = index * FAN + child
        return index


class Priorities:
    """A priority for each row of one buffer. New rows get the highest so far."""

    def __init__(self, exponent: float) -> None:
        self._exponent = exponent
        self._begin(0)

    def _begin(self, rows: int) -> None:
        self._rows, self._tree = rows, SumTree(rows)
        self._span, self._highest = (0, 0), 1.0

    def draw(
        self, replay: Rows, count: int, rng: np.random.Generator, correction: float
    ) -> tuple[Positions, NDArray[np.float32]]:
        """One position from each of B equal parts of the total, and its importance weight.

        A weight is ``probability ** -correction``, over the largest in the batch.
        """
        self._follow(replay)
        slots = self._tree.find((np.arange(count) + rng.random(count)) / count)
        priority, start = self._tree.leaves[slots], self._span[0]
        weight = (priority.min() / priority) ** correction
        return start + (slots - start) % self._rows, weight.astype(np.float32)

    def update(self, positions: Positions, errors: Any) -> None:
        priority = (errors + np.float32(FLOOR)) ** np.float32(self._exponent)
        self._highest = max(self._highest, float(priority.max()))
        self._tree.set(positions % self._rows, priority)

    def state_dict(self) -> State:
        leaves = self._tree.leaves[: min(self._span[1], self._rows)].astype(np.float32)
        sizes = {"rows": self._rows, "span": list(self._span)}
        return {**sizes, "highest": self._highest, "leaves": leaves}

    def load_state_dict(self, state: State) -> None:
        self._begin(state["rows"])
        self._span, self._highest = tuple(state["span"]), state["highest"]
        self._tree.set(np.arange(len(state["leaves"])), state["leaves"])

    def _follow(self, replay: Rows) -> None:
        if replay.rows != self._rows or replay.span[1] < self._span[1]:  # another buffer
            self._begin(replay.rows)
        (start, stop), (was_start, was_stop) = replay.span, self._span
        if (overwritten := max(was_start, stop - self._rows)) < min(start, was_stop):
            # A compact buffer forgets rows before it reuses their slots.
            self._tree.set(np.arange(overwritten, min(start, was_stop)) % self._rows, 0)
        if stop > was_stop:
            new = np.arange(max(was_stop, stop - self._rows), stop)
            usable = (new >= start) & ~replay.is_idle(new)
            self._tree.set(new % self._rows, self._highest * usable)
        self._span = start, stop
