"""Hindsight replay (Andrychowicz et al., 2017): a goal is swapped for one reached later on.

Legend: N envs, B batch, K rows of an n-step return.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.batches import Batch, Draw
from canter.core.errors import UsageError, first_line
from canter.core.specs import EnvSpec, Leaves
from canter.data.reading import Tables
from canter.data.replay import Positions, ReplayBuffer

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
CHECK_EVERY = 1000
"""Steps between comparisons of compute_reward with the rewards that were paid."""


def check_goal_spaces(spec: EnvSpec) -> None:
    parts = spec.obs.children
    shapes = [[x.shape for x in parts[key].leaves] for key in (ACHIEVED, DESIRED) if key in parts]
    if len(shapes) < 2 or shapes[0] != shapes[1]:
        raise UsageError(
            f"hindsight needs a Dict observation with {ACHIEVED!r} and {DESIRED!r} of one shape, "
            f"but the env's is {spec.obs}. Add them, or turn hindsight off."
        )
    if any(leaf.frames > 1 for leaf in parts[DESIRED].leaves):
        raise UsageError(
            "frame_stack stacks the goals too, so hindsight cannot swap them. Use one."
        )


def goal_method(env: Any, name: str) -> Callable[..., Any] | None:
    if isinstance(env, type):
        return None
    if not hasattr(env, name):  # a vector env may have it only in the envs that it holds
        env = getattr(getattr(env, "unwrapped", None), "envs", [env])[0]
    try:
        return (
            env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
        )
    except AttributeError:
        return None


def check_goal_env(env: Any) -> None:
    if goal_method(env, "compute_reward") is None:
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
        self._in_batches: dict[str, bool] = {}
        self._last = np.zeros(replay.rows, np.int64)  # where each row's episode ended, or -1
        self._began = np.arange(replay.spec.n_envs)  # where each env's open episode did
        self._seen = 0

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
        if not self._seen or replay.added // CHECK_EVERY > self._seen // CHECK_EVERY:
            newest = np.arange(max(replay.span[0], replay.added - 64 * n_envs), replay.added)
            self._check_rewards(newest[~replay.is_idle(newest)])
        self._follow()
        last = self._last[positions % replay.rows]
        last = np.where(last < 0, replay.added - n_envs + positions % n_envs, last)
        future = positions + n_envs * rng.integers((last - positions) // n_envs + 1)
        future = np.where(replay.is_idle(future), positions, future)
        swapped = rng.random(len(positions)) < share
        chain = positions[:, None] + n_envs * np.arange(replay.reader.reach(n_step))  # [B, K]
        reward, terminated = replay.column("reward", chain), replay.column("terminated", chain)
        if swapped.any():
            reached = self._goals(self._achieved, chain[swapped].ravel())
            wanted = self._goals(self._achieved, future[swapped].repeat(chain.shape[1]))
            reward[swapped] = self._reward(reached, wanted).reshape(-1, chain.shape[1])
            if (ended := self._ask("compute_terminated", reached, wanted)) is not None:
                terminated[swapped] = ended.reshape(-1, chain.shape[1])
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
            rows = swapped.view(-1, *[1] * (goal.ndim - 1))
            obs[desired], next_obs[desired] = (
                goal.where(rows, x[desired]) for x in (obs, next_obs)
            )
        return batch._replace(obs=tuple(obs), next_obs=tuple(next_obs))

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
        return tuple(
            replay.reader.leaf(tables, name, index, slots).cpu().numpy().astype(leaf.dtype)
            for index, leaf in zip(leaves, self._goal.leaves, strict=True)
        )

    def _reward(self, reached: Leaves, wanted: Leaves) -> Any:
        reward = self._ask("compute_reward", reached, wanted)
        return np.sign(reward) if self.replay.spec.clip_reward else reward

    def _ask(self, name: str, reached: Leaves, wanted: Leaves) -> Any:
        """The env's answer for each row, in one call if that is seen to give the same."""
        method, count, layout = goal_method(self.replay.goals, name), len(reached[0]), self._goal
        if method is None:
            return None

        def ask(rows: Any, info: Any) -> Any:
            goals = (layout.unflatten([x[rows] for x in side]) for side in (reached, wanted))
            return np.asarray(method(*goals, info), np.float32)

        try:
            if self._in_batches.get(name):
                return ask(slice(None), np.full(count, {})).reshape(count)
            answers = np.array([ask(row, {}) for row in range(count)]).reshape(count)
        except Exception as error:
            raise UsageError(
                f"the env's {name} failed on stored goals ({first_line(error)}). For hindsight it "
                "must return one number from the two goals alone, since info is empty."
            ) from error
        # Answers that are all alike would not tell a right batch from a wrong one.
        if name not in self._in_batches and np.ptp(answers):
            try:
                together = ask(slice(None), np.full(count, {})).reshape(count)
                self._in_batches[name] = np.allclose(together, answers, atol=1e-7 * np.ptp(answers))
            except Exception:
                self._in_batches[name] = False
        return answers

    def _check_rewards(self, positions: Positions) -> None:
        goals = self._goals(self._achieved, positions), self._goals(self._desired, positions, "obs")
        paid, computed = self.replay.column("reward", positions), self._reward(*goals)
        size = np.abs([paid, computed]).max(initial=0)
        wrong = ~np.isclose(paid, computed, rtol=1e-3, atol=1e-4 * size)
        if wrong.mean() > 0.25:  # a few may lie on a threshold, or be where the goal moved on
            raise UsageError(
                f"the env paid {paid[wrong][0]:g} for a step, but its compute_reward gives "
                f"{computed[wrong][0]:g}. For hindsight they must agree: move any shaping or "
                "scaling of rewards into compute_reward, and do not change it during the run."
            )
