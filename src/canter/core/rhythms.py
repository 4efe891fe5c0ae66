"""When a learner updates, and how many times, as a run's steps go by."""

import math
from dataclasses import dataclass
from typing import Protocol

from canter.core.numbers import parse_count

LEAST_DEPTH = 24
"""Steps of each env in an on-policy round, as legged robots are trained (Rudin et al., 2022)."""


class Scalable(int):
    """The size of a round or a batch, which a run with many envs may raise. As text, ``2048+``."""

    @classmethod
    def parse(cls, value: object) -> "Scalable":
        if isinstance(value, str) and value.strip().endswith("+"):
            return cls(parse_count(value.strip()[:-1]))
        if not isinstance(value, cls):
            raise ValueError(f"{value!r} is a fixed size")
        return value


class Rhythm(Protocol):
    """``held`` is the number of vector steps in an on-policy learner's buffer, and otherwise 0."""

    random_steps: int
    """Until this step, the learner's agents act uniformly at random."""
    on_policy: bool
    """Whether an update uses its buffer up, and needs to know which policy filled it."""
    taken: int
    """The updates that it has counted so far, which is all that a checkpoint holds of it."""

    def round_end(self, step: int, held: int) -> int:
        """The step at which the learner is next due."""

    def take_due(self, step: int, held: int, is_last: bool) -> int:
        """How many updates are due now. They then count as taken."""


@dataclass
class EachRollout:
    """One update for each rollout of ``rollout_steps`` on each rank."""

    rollout_steps: int
    n_envs: int
    ranks: int
    random_steps: int = 0
    on_policy: bool = True
    taken: int = 0

    def round_end(self, step: int, held: int) -> int:
        length = math.ceil(self.rollout_steps / self.n_envs)
        # A full rollout is about to be used up.
        return step + (length - held if held < length else length) * self.n_envs * self.ranks

    def take_due(self, step: int, held: int, is_last: bool) -> int:
        return int(held * self.n_envs >= (1 if is_last else self.rollout_steps))


@dataclass
class ReplayRatio:
    """After each ``update_every`` steps, the updates that they have earned."""

    update_every: int
    updates_per_step: float
    learning_starts: int
    random_steps: int
    n_envs: int
    ranks: int
    on_policy: bool = False
    taken: int = 0

    def __post_init__(self) -> None:
        self._stride = self.n_envs * self.ranks
        self._period = math.ceil(self.update_every / self.n_envs) * self._stride

    def round_end(self, step: int, held: int) -> int:
        return step - step % self._period + self._period

    def take_due(self, step: int, held: int, is_last: bool) -> int:
        if step % self._period >= self._stride and not is_last:
            return 0
        since = step - self.learning_starts
        earned = since * self.updates_per_step / self.ranks if since > 0 else 0.0
        before, self.taken = self.taken, int(earned + 1e-6)
        return self.taken - before


@dataclass
class EachStep:
    """Offline, a step is an update."""

    random_steps: int = 0
    on_policy: bool = False
    taken: int = 0

    def round_end(self, step: int, held: int) -> int:
        return step + 1

    def take_due(self, step: int, held: int, is_last: bool) -> int:
        return int(not is_last)
