"""Steps that one process took, for another to learn from. Legend: T time, N envs, E episodes."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from canter.buffers.replay import ReplayBuffer
from canter.buffers.rollout import RolloutBuffer
from canter.core.batches import Episode, Transition
from canter.core.errors import UsageError
from canter.core.protocols import State
from canter.core.scores import Score
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec

_TREES = ("obs", "action", "next_obs", "state")
_ARRAYS = ("reward", "terminated", "truncated", "alive", "mask", "next_mask", "log_prob", "chosen")


@dataclass(repr=False)
class Steps:
    """Arrays of [T, N, ...] in the env's layout and units, or for whole episodes [T, E, ...]."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    alive: Any
    """False where nothing acted, and so in the padding after an episode's end."""
    mask: Any
    next_mask: Any
    score: Score
    """The episodes that ended."""
    spec: EnvSpec
    chosen: Any
    """The actions in the policy's units."""
    state: Leaves
    log_prob: Any = None
    """Of each action under the policy that took it, where that has a distribution."""
    endings: Sequence[Sequence[Episode]] | None = field(default=None)
    """The episodes that ended in each row. ``None`` for whole episodes."""
    follows_on: bool = True
    """Whether the episodes in progress are those that the last steps left off at."""

    def add_to(self, buffer: RolloutBuffer | ReplayBuffer) -> None:
        """Store them, as a ``Collector`` would have."""
        if self.endings is None or buffer.spec != self.spec:
            raise UsageError("a buffer takes steps=, not episodes=, and must be for the same spec.")
        buffer.reserve_state(self.state[0].shape[2] if self.state else 0)
        if not self.follows_on:
            buffer.cut()
        flatten, gaps = self.spec.obs.flatten, not self.alive.all()
        obs, next_obs = (zip(*flatten(x), strict=True) for x in (self.obs, self.next_obs))
        for t, (seen, after, ended) in enumerate(zip(obs, next_obs, self.endings, strict=True)):
            step = Transition(
                seen, (), self.reward[t], after, self.terminated[t], self.truncated[t]
            )
            step.episodes, step.state = ended, tuple(part[t] for part in self.state)
            if self.spec.mask:
                step.mask, step.next_mask = self.mask[t], self.next_mask[t]
            if gaps and not self.alive[t].all():
                step.alive = self.alive[t]
            buffer.add(step, self.chosen[t])
        if self.log_prob is not None and isinstance(buffer, RolloutBuffer):
            buffer.log_probs.extend(self.log_prob)

    def whole_episodes(self) -> "Steps":
        """The episodes of ``score``, side by side and padded with zeros. Each env began anew."""
        live = [iter(np.flatnonzero(column).tolist()) for column in self.alive.T]
        episodes = self.score.episodes
        rows = np.zeros((max(episode.length for episode in episodes), len(episodes)), np.int64)
        for column, episode in enumerate(episodes):
            rows[: episode.length, column] = [
                next(live[episode.env]) for _ in range(episode.length)
            ]
        padding = np.arange(len(rows))[:, None] >= self.score.lengths

        def arranged(array: Any) -> Any:
            if array is not None:
                array = array[rows, [episode.env for episode in episodes]]
                array[padding] = 0
            return array

        changes = {name: arranged(getattr(self, name)) for name in _ARRAYS}
        for name, space in (
            ("obs", self.spec.obs),
            ("next_obs", self.spec.obs),
            ("action", self.spec.action),
        ):
            changes[name] = space.unflatten([*map(arranged, space.flatten(getattr(self, name)))])
        return dataclasses.replace(
            self, **changes, state=tuple(map(arranged, self.state)), endings=None
        )

    def __repr__(self) -> str:
        return f"Steps(shape={self.reward.shape}, score={self.score!r})"


class Tape:
    """Takes a buffer's place in a collector, and keeps what it is given until that is taken."""

    def __init__(self, spec: EnvSpec, on_step: Callable[[], None]) -> None:
        self.spec, self._on_step = spec, on_step
        self._rows: list[dict[str, Any]] = []
        self._endings: list[Sequence[Episode]] = []
        self._follows_on = True
        self._everyone = np.ones(spec.n_envs, bool)

    def reserve_state(self, size: int) -> None:
        """There is nothing to allocate."""

    def add(self, transition: Transition, action: Any) -> None:
        row: dict[str, Any] = {
            name: [x.copy() for x in getattr(transition, name)] for name in _TREES
        }
        for name in ("reward", "terminated", "truncated", "mask", "next_mask", "alive"):
            value = getattr(transition, name)
            row[name] = None if value is None else value.copy()
        row["alive"] = self._everyone if row["alive"] is None else row["alive"]
        self._rows.append({**row, "chosen": action.copy()})
        self._endings.append(tuple(transition.episodes))
        self._on_step()

    def cut(self) -> None:
        self._follows_on = False

    def take(self, score: Score) -> Steps:
        rows, spec = self._rows, self.spec
        columns: dict[str, Any] = {}
        for name, first in rows[0].items():
            values = [row[name] for row in rows]
            if name in _TREES:
                columns[name] = tuple(np.array(leaf) for leaf in zip(*values, strict=True))
            else:
                columns[name] = None if first is None else np.array(values)
        for name, space in (("obs", spec.obs), ("next_obs", spec.obs), ("action", spec.action)):
            columns[name] = space.unflatten(columns[name])
        steps = Steps(
            **columns, score=score, spec=spec, endings=self._endings, follows_on=self._follows_on
        )
        self._rows, self._endings, self._follows_on = [], [], True
        return steps

    def checkpoint_state(self) -> State:
        return {"follows_on": self._follows_on}

    def load_checkpoint_state(self, state: State) -> None:
        self._follows_on = state["follows_on"]
