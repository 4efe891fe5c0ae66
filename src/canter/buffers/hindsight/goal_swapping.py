"""Hindsight replay (Andrychowicz et al., 2017): a goal is swapped for one reached later on.

Legend: N envs, B batch, K rows of an n-step return.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.buffers.gathering import Tables
from canter.buffers.hindsight.goal_methods import REWARD, goal_method
from canter.buffers.hindsight.goal_outcomes import GoalSteps, Outcomes
from canter.buffers.replay import Positions, ReplayBuffer
from canter.core.batches import Batch, Draw
from canter.core.errors import UsageError
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
CHECK_EVERY = 128
"""How many steps gather before they are compared with what the env's own functions give."""
_CHUNK = 4096


def check_goal_spaces(spec: EnvSpec) -> None:
    if spec.action_repeat > 1:
        raise UsageError(
            "hindsight cannot reward the steps between two decisions, which are not stored. Leave "
            "action_repeat out, or repeat inside the env and pay by compute_reward."
        )
    parts = spec.obs.children
    shapes = [[x.shape for x in parts[key].leaves] for key in (ACHIEVED, DESIRED) if key in parts]
    if len(shapes) < 2 or shapes[0] != shapes[1]:
        raise UsageError(
            f"hindsight needs a Dict observation with {ACHIEVED!r} and {DESIRED!r} of one shape, "
            f"but the env's is {spec.obs}. Add them, or turn hindsight off."
        )


def check_goal_env(env: Any) -> None:
    if goal_method(env, REWARD) is None:
        raise UsageError(
            "hindsight needs an env with compute_reward(achieved_goal, desired_goal, info). Give "
            "it one. By hand, make the replay with algorithm.make_buffer(spec, env=...)."
        )


class Hindsight:
    """Relabels one buffer's transitions. It has no state that the buffer does not give again."""

    def __init__(self, replay: ReplayBuffer) -> None:
        check_goal_env(replay.goals)
        self.replay, space = replay, replay.spec.obs
        self._goal = space[DESIRED]
        numbered = space.unflatten(range(len(space.leaves)))
        self._achieved, self._desired = (space[k].flatten(numbered[k]) for k in (ACHIEVED, DESIRED))
        self._outcomes = Outcomes(replay.goals, self._goal, replay.spec.clip_reward, replay.notes)
        self._last = np.zeros(replay.rows, np.int64)  # where each row's episode ended, or -1
        self._began = np.arange(replay.spec.n_envs)  # where each env's open episode did
        self._seen = 0
        self._is_stacked = self._goal.leaves[0].frames > 1

    def draw(
        self,
        positions: Positions,
        rng: np.random.Generator,
        share: float,
        gamma: float,
        n_step: int,
    ) -> Draw:
        """Those transitions. About ``share`` get a goal that was reached then or later."""
        replay, n_envs = self.replay, self.replay.spec.n_envs
        self._check(positions)
        self._follow()
        last = self._last[positions % replay.rows]
        last = np.where(last < 0, replay.added - n_envs + positions % n_envs, last)
        future = positions + n_envs * rng.integers((last - positions) // n_envs + 1)
        future = np.where(replay.is_idle(future), positions, future)
        swapped = rng.random(len(positions)) < share
        chain = positions[:, None] + n_envs * np.arange(replay.reader.reach(n_step))  # [B, K]
        reward, terminated = replay.column("reward", chain), replay.column("terminated", chain)
        if swapped.any():
            wanted = self._goals(self._achieved, future[swapped].repeat(chain.shape[1]))
            outcomes = self._outcomes.under(self._steps(chain[swapped].ravel()), wanted)
            reward[swapped], terminated[swapped] = (x.reshape(-1, chain.shape[1]) for x in outcomes)
        arguments = (positions, replay.added, (reward, terminated), future % replay.rows, swapped)
        return Draw(replay.source(self._read, gamma, n_step), arguments)

    def _read(
        self,
        gamma: float,
        n_step: int,
        tables: Tables,
        positions: Tensor,
        stop: Tensor,
        outcomes: tuple[Tensor, Tensor],
        future: Tensor,
        swapped: Tensor,
    ) -> Batch:
        reader = self.replay.reader
        batch = reader.returns(gamma, n_step, tables, positions, stop, outcomes)
        obs, next_obs = list(batch.obs), list(batch.next_obs)
        for achieved, desired in zip(self._achieved, self._desired, strict=True):
            goal = reader.leaf(tables, "next_obs", achieved, future).to(obs[desired].dtype)
            if self._is_stacked:  # every frame shows the new goal
                goal = goal[:, -1:]
            rows = swapped.view(-1, *[1] * (goal.ndim - 1))
            obs[desired], next_obs[desired] = (
                goal.where(rows, x[desired]) for x in (obs, next_obs)
            )
        return batch.replace(obs=tuple(obs), next_obs=tuple(next_obs))

    def _check(self, positions: Positions) -> None:
        """Every step is looked at once, since a rare penalty is as much a part of the task."""
        replay = self.replay
        if not self._seen:  # what the env reads from info is not kept with the buffer
            self._outcomes.check_info(self._steps(positions))
        checked = int(replay.notes.get("checked", 0))
        if checked and replay.added - checked < CHECK_EVERY:
            return
        for start in range(max(checked, replay.span[0]), replay.added, _CHUNK):
            new = np.arange(start, min(start + _CHUNK, replay.added))
            if len(new := new[~replay.is_idle(new)]):
                self._outcomes.take_in(self._steps(new))
        replay.notes["checked"] = replay.added

    def _steps(self, positions: Positions) -> GoalSteps:
        return GoalSteps(
            self._goals(self._achieved, positions),
            self._goals(self._desired, positions, "obs"),
            self._goals(self._desired, positions),
            self.replay.column("reward", positions),
            self.replay.column("terminated", positions),
        )

    def _follow(self) -> None:
        replay, n_envs = self.replay, self.replay.spec.n_envs
        start, stop = replay.span
        new = np.arange(max(self._seen, start), stop)
        self._last[new % replay.rows] = -1
        for position in new[replay.column("first", new)].tolist():
            env = position % n_envs
            ended = np.arange(max(self._began[env], start + env), position, n_envs)
            self._last[ended % replay.rows], self._began[env] = position - n_envs, position
        self._seen = stop

    def _goals(self, leaves: Leaves, positions: Positions, name: str = "next_obs") -> Leaves:
        replay = self.replay
        slots, tables = torch.from_numpy(positions % replay.rows).to(replay.device), replay.tables()
        goals = (replay.reader.leaf(tables, name, index, slots).cpu().numpy() for index in leaves)
        return tuple(
            (goal[:, -1] if self._is_stacked else goal).astype(leaf.dtype)
            for goal, leaf in zip(goals, self._goal.leaves, strict=True)
        )
