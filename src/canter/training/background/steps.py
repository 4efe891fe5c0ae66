"""Steps that one process took, for another to learn from. Legend: T time, N envs, E episodes."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.core.batches import Decision, Episode, Transition, each_array, host_copy
from canter.core.errors import UsageError
from canter.core.scores import Score
from canter.core.specs import EnvSpec
from canter.policies.protocols import Buffer

_COLUMNS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "mask", "next_mask")


@dataclass(repr=False)
class Steps:
    """Arrays of [T, N, ...] in the env's layout and units, or for whole episodes [T, E, ...]."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    mask: Any
    next_mask: Any
    alive: Any
    """False where nothing acted, and so in the padding after an episode's end."""
    decisions: list[Decision]
    extras: dict[str, Any]
    score: Score
    """The episodes that ended."""
    spec: EnvSpec
    endings: Sequence[Sequence[Episode]] | None
    """The episodes that ended in each row. ``None`` for whole episodes."""
    follows_on: bool
    """Whether the episodes in progress are those that the last steps left off at."""

    @property
    def log_prob(self) -> Any:
        """Of each action under the policy that took it, where that has a distribution."""
        return self.decisions[0].log_prob

    def add_to(self, buffer: Buffer) -> None:
        """Store them, as a ``Collector`` would have."""
        if self.endings is None or buffer.spec != self.spec:
            raise UsageError("a buffer takes steps=, not episodes=, and must be for the same spec.")
        state = self.decisions[0].state
        buffer.reserve_state(state[0].shape[2] if state else 0)
        if not self.follows_on:
            buffer.cut()
        for step, (decision,) in self.rows():
            buffer.add(step, decision)

    def rows(self) -> Iterator[tuple[Transition, Sequence[Decision]]]:
        obs, action, count = self.spec.obs.flatten, self.spec.action.flatten, len(self.reward)

        def by_time(column: Any) -> Any:
            if isinstance(column, tuple):
                return zip(*column, strict=True) if column else [()] * count
            return [None] * count if column is None else column

        columns = obs(self.obs), action(self.action), self.reward, obs(self.next_obs)
        others = self.terminated, self.truncated, self.mask, self.next_mask, self.endings
        steps = map(Transition, *map(by_time, (*columns, *others)))
        decisions = zip(*(map(Decision, *map(by_time, x)) for x in self.decisions), strict=True)
        gaps = (~self.alive.all(1)).tolist()
        for t, (step, decided) in enumerate(zip(steps, decisions, strict=True)):
            step.alive = self.alive[t] if gaps[t] else None
            step.extras = {name: x[t] for name, x in self.extras.items()}
            yield step, decided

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
            array = array[rows, [episode.env for episode in episodes]]
            array[padding] = 0
            return array

        columns = {name: vars(self)[name] for name in (*_COLUMNS, "alive", "decisions", "extras")}
        return dataclasses.replace(self, **each_array(arranged, columns), endings=None)

    def __repr__(self) -> str:
        return f"Steps(shape={self.reward.shape}, score={self.score!r})"


def copied(step: Transition, decisions: Sequence[Decision]) -> Any:
    """A row for ``stacked``, on the host, which the envs' next step does not change."""
    alive = np.ones(len(step.reward), bool) if step.alive is None else step.alive
    row = [*(getattr(step, name) for name in _COLUMNS), alive, list(decisions), dict(step.extras)]
    return each_array(host_copy, row)


def stacked(
    rows: Sequence[Any], spec: EnvSpec, score: Score, endings: Any, follows_on: bool
) -> Steps:
    for *_, extras in rows:  # a step key that a pattern matches may come late
        extras.update({k: np.zeros_like(x) for k, x in rows[-1][-1].items() if k not in extras})
    obs, action, reward, next_obs, *rest = each_array(lambda *x: np.array(x), *rows)
    trees = spec.obs.unflatten(obs), spec.action.unflatten(action)
    columns = (*trees, reward, spec.obs.unflatten(next_obs), *rest)
    return Steps(*columns, score, spec, endings, follows_on)  # type: ignore[call-arg]
