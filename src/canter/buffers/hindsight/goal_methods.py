"""An env's compute_reward and compute_terminated, asked about goals that it never set.

No step's info is stored, so they get a blank one, and how they use it is found out by trial.
Legend: B rows.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from canter.core.errors import UsageError, first_line
from canter.core.spaces import Leaves, Space
from canter.envs.layers import layers
from canter.envs.wrappers.frame_stack import FrameStack
from canter.envs.wrappers.joint import JointEnv

REWARD, TERMINATED = "compute_reward", "compute_terminated"
_TRIALS = (1.0, 0.37, -2.5, 1e3)
"""Values to put into an info, on both sides of any likely threshold."""
_OF_THE_GOAL = re.compile("success|goal|reach|progress|^dist", re.IGNORECASE)
_PAY_AS_IS = (
    *(gym.ObservationWrapper, gym.ActionWrapper, gym.wrappers.TimeLimit),
    *(gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker),
    *(gym.wrappers.RecordEpisodeStatistics, FrameStack, JointEnv),
)


def goal_method(env: Any, name: str) -> Callable[..., Any] | None:
    if isinstance(env, type):
        return None
    if not hasattr(env, name):  # a vector env may have it only in the envs that it holds
        env = getattr(getattr(env, "unwrapped", None), "envs", [env])[0]
    return next((getattr(x, name) for x in layers(env) if hasattr(x, name)), None)


def pays_as_computed(env: Any) -> bool:
    """Whether nothing around the env that has compute_reward could change what it pays."""
    while not hasattr(env, REWARD):
        if isinstance(env, gym.vector.SyncVectorEnv):
            env = env.envs[0]
        elif isinstance(env, _PAY_AS_IS) or type(env).step is gym.Wrapper.step:
            env = env.env
        else:
            return False
    return True


class _Info(dict[str, Any]):
    """Notes the keys that are asked for. One that it lacks is 0, unless a default is given."""

    def __init__(self, asked: set[str], values: Mapping[str, float]) -> None:
        super().__init__(values)
        self._asked = asked

    def __bool__(self) -> bool:
        return True  # or an env that checks for an info first would not show what it reads

    def __contains__(self, key: Any) -> bool:
        self._asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        return self.get(key, 0.0)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)


class GoalMethod:
    def __init__(self, name: str, method: Callable[..., Any], goal: Space) -> None:
        self._name, self._method, self._goal = name, method, goal
        self.keys: set[str] = set()
        """Those that it has been seen to look up in its info."""
        self._tried: set[str] = set()
        self._in_batches: bool | None = None
        self._one_info = False  # whether a batch takes one info, and not one for each row

    def __call__(self, reached: Leaves, wanted: Leaves) -> Any:
        """[B] The env's answers, in one call if that is seen to give the same."""
        count = len(reached[0])
        if self._in_batches and count:
            return self._guarded(self._together, reached, wanted)
        answers = self._guarded(self._one_by_one, reached, wanted, {})
        # Answers that are all alike would not tell a right batch from a wrong one.
        if self._in_batches is None and count and np.ptp(answers):
            self._in_batches = self._agrees(answers, reached, wanted, False) or self._agrees(
                answers, reached, wanted, True
            )
        return answers

    def check_info(self, reached: Leaves, wanted: Leaves) -> None:
        """Refuse unless whatever info holds does the same to every goal's answer.

        What it did to the step's own goal can then be carried over to any other.
        """
        rows = [(x[:8], y[:8]) for x, y in zip(reached, wanted, strict=True)]
        reached = tuple(np.concatenate([x, x, x]) for x, _ in rows)
        wanted = tuple(np.concatenate([x, y, x[::-1]]) for x, y in rows)
        if self._tried and self._tried == self.keys:
            return
        blank = self(reached, wanted)
        while untried := sorted(self.keys - self._tried, key=str):
            key = untried[0]
            infos = [dict.fromkeys(keys, x) for keys in ([key], self.keys) for x in _TRIALS]
            answers = np.array([self._guarded(self._one_by_one, reached, wanted, x) for x in infos])
            if _OF_THE_GOAL.search(str(key)) or not self._is_apart(blank, answers):
                how = "add a number" if self._name == REWARD else "end the episode"
                raise UsageError(
                    f"the env's {self._name} depends on info[{key!r}] in a way that may differ "
                    f"from goal to goal. For hindsight, info may only {how}, whatever the goal: "
                    "put what else it needs into achieved_goal."
                )
            self._tried.add(key)

    def _agrees(self, answers: Any, reached: Leaves, wanted: Leaves, one_info: bool) -> bool:
        self._one_info = one_info
        try:
            together = self._together(reached, wanted)
        except Exception:
            return False
        return np.allclose(together, answers, atol=1e-7 * np.ptp(answers))

    def _is_apart(self, blank: Any, answers: Any) -> bool:
        """A key that changes nothing may hold what no trial stood for, such as a word."""
        if self._name == TERMINATED:
            return bool(((answers == blank).all(1) | answers.all(1)).all() and answers.all(1).any())
        shifts, rounding = answers - blank, 1e-5 * np.abs(answers).max(1) + 1e-5 * np.ptp(blank)
        alike = (np.ptp(shifts, axis=1) <= rounding).all()
        return bool(alike and np.ptp(blank) and shifts[: len(_TRIALS)].any())

    def _one_by_one(self, reached: Leaves, wanted: Leaves, values: Mapping[str, float]) -> Any:
        info, count = _Info(self.keys, values), len(reached[0])
        return np.array([self._ask(reached, wanted, i, info) for i in range(count)]).reshape(count)

    def _together(self, reached: Leaves, wanted: Leaves) -> Any:
        info, count = _Info(self.keys, {}), len(reached[0])
        infos = info if self._one_info else np.full(count, info)
        return self._ask(reached, wanted, slice(None), infos).reshape(count)

    def _ask(self, reached: Leaves, wanted: Leaves, rows: Any, info: Any) -> Any:
        goals = (self._goal.unflatten([x[rows] for x in side]) for side in (reached, wanted))
        return np.asarray(self._method(*goals, info), np.float32)

    def _guarded(self, ask: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return ask(*arguments)
        except Exception as error:
            raise UsageError(
                f"the env's {self._name} failed on stored goals ({first_line(error)}). For "
                "hindsight it must return one number, from the two goals and numbers in info."
            ) from error
