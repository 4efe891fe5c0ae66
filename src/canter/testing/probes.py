"""Tiny envs with known answers, and networks such as a user might bring."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Probe(gym.Env):
    """Refuses any action outside its space. A subclass has ``begin`` and ``move``."""

    observation_space: Any = spaces.Box(-1, 1, (1,))
    action_space: Any

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.t = 0
        return self.begin()

    def step(self, action: Any) -> Step:
        if not self.action_space.contains(action):
            raise AssertionError(f"{action!r} is not in {self.action_space}")
        self.t += 1
        return self.move(action)

    def begin(self) -> tuple[Any, dict[str, Any]]:
        raise NotImplementedError

    def move(self, action: Any) -> Step:
        raise NotImplementedError


class Bandit(Probe):
    """One-step episodes that pay ``pay(index, action)`` for the observation ``shown[index]``."""

    def __init__(
        self,
        actions: spaces.Space,
        pay: Callable[[int, Any], Any],
        observations: spaces.Space | None = None,
        shown: Sequence[Any] | None = None,
    ) -> None:
        self.action_space, self.pay = actions, pay
        self.observation_space = self.observation_space if observations is None else observations
        self.shown = shown or [np.zeros(1, np.float32)]

    def begin(self) -> tuple[Any, dict[str, Any]]:
        self.index = int(self.np_random.integers(len(self.shown)))
        return self.shown[self.index], {}

    def move(self, action: Any) -> Step:
        return self.shown[self.index], float(self.pay(self.index, action)), True, False, {}


class Chain(Probe):
    """The start state pays ``first`` and leads to a loop that pays 1, cut off at ``length``."""

    def __init__(
        self, actions: spaces.Space, length: int, first: float = 1.0, terminates: bool = False
    ) -> None:
        self.action_space = actions
        self.length, self.first, self.terminates = length, first, terminates
        self.start = np.array([1.0 if first == 1 else -1.0], np.float32)
        self.loop = np.ones(1, np.float32)

    def begin(self) -> tuple[Any, dict[str, Any]]:
        return self.start, {}

    def move(self, action: Any) -> Step:
        over = self.t == self.length
        reward = self.first if self.t == 1 else 1.0
        return self.loop, reward, over and self.terminates, over and not self.terminates, {}


class UnevenChain(Chain):
    """Cut off early or late in turn, so that a recurrent policy sees what follows the early cut."""

    def begin(self) -> tuple[Any, dict[str, Any]]:
        self.length = 15 - self.length
        return super().begin()


class Cue(Probe):
    """Shows a sign, and after ``delay`` steps asks for half of it. That answer pays 1.

    With no memory, no answer can expect more than 0.5.
    """

    observation_space: Any = spaces.Box(-1, 1, (2,))

    def __init__(self, actions: spaces.Space, delay: int = 2) -> None:
        self.action_space, self.delay = actions, delay

    def begin(self) -> tuple[Any, dict[str, Any]]:
        self.sign = int(self.np_random.choice([-1, 1]))
        return np.array([self.sign, 0], np.float32), {}

    def move(self, action: Any) -> Step:
        answer = action - 0.5 if isinstance(self.action_space, spaces.Discrete) else action[0]
        over, obs = self.t > self.delay, np.array([0, self.t == self.delay], np.float32)
        return obs, over * float(1 - abs(answer - self.sign / 2)), over, False, {}


class Masked(Probe):
    """Three of many actions are legal in each of two states. The middle one pays."""

    def __init__(self, convention: str, count: int = 1400) -> None:
        self.convention, self.action_space = convention, spaces.Discrete(count)
        self.observation_space = plain = spaces.Box(0, 1, (2,))
        if convention == "obs":
            mask = spaces.MultiBinary(count)
            self.observation_space = spaces.Dict(observation=plain, action_mask=mask)
        if convention == "method":
            self.action_masks = lambda: self.mask(self.state)

    def legal(self, state: int) -> list[int]:
        return [3 + state, self.action_space.n // 2 + state, self.action_space.n - 2 + state]

    def mask(self, state: int) -> Any:
        mask = np.zeros(self.action_space.n, np.int8)
        mask[self.legal(state)] = 1
        return mask

    def view(self, state: int) -> tuple[Any, dict[str, Any]]:
        obs, mask = np.eye(2, dtype=np.float32)[state], self.mask(state)
        if self.convention == "obs":
            return {"observation": obs, "action_mask": mask}, {}
        return obs, {"action_mask": mask} if self.convention == "info" else {}

    def begin(self) -> tuple[Any, dict[str, Any]]:
        self.state = 0
        return self.view(0)

    def move(self, action: Any) -> Step:
        if action not in self.legal(self.state):
            raise AssertionError(f"the action {action} is masked")
        reward = float(action == self.legal(self.state)[1])
        self.state = 1
        obs, info = self.view(1)
        return obs, reward, self.t == 2, False, info


class Drift(Probe):
    """Each action pushes a point, which is paid for staying near 0. One sensor never moves."""

    observation_space: Any = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self, actions: spaces.Space) -> None:
        self.action_space = actions

    def begin(self) -> tuple[Any, dict[str, Any]]:
        self.place = self.np_random.uniform(-1, 1)
        return np.array([self.place, 0, 1]), {}

    def move(self, action: Any) -> Step:
        push = 2.0 * action - 1 if isinstance(self.action_space, spaces.Discrete) else action[0]
        self.place += 0.3 * float(push)
        obs, fell = np.array([self.place, self.t, 1]), bool(abs(self.place) > 1.2)
        return obs, 1 - abs(self.place) - 3 * fell, fell, self.t == 6, {}


class InUnits(gym.Wrapper):
    """The same task, with ``obs * scale + shift`` in float64, and rewards times ``reward``."""

    def __init__(self, env: gym.Env, scale: Any = 1, shift: Any = 0, reward: float = 1) -> None:
        super().__init__(env)
        self._units = np.asarray(scale), np.asarray(shift), reward
        space: Any = env.observation_space
        bounds = self.converted(space.low), self.converted(space.high)
        self.observation_space = spaces.Box(*bounds, dtype=np.float64)

    def converted(self, obs: Any) -> Any:
        return np.asarray(obs, np.float64) * self._units[0] + self._units[1]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.converted(obs), info

    def step(self, action: Any) -> Step:
        obs, reward, *rest = self.env.step(action)
        return self.converted(obs), float(reward) * self._units[2], *rest  # type: ignore[return-value]


class Encoder(nn.Module):
    """With dropout and batch norm."""

    def __init__(self, obs_spec: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(obs_spec.size, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(obs)


def body(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, outputs))


class StopAt:
    def __init__(self, step: int) -> None:
        self.step = step

    def on_round(self, context: Any) -> None:
        if context.step >= self.step:
            context.stop()
