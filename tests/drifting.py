"""Envs that carry state over a reset, or draw from generators that they do not own."""

import random
import threading

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

SHARED = np.random.default_rng(0)


class Days(gym.Env):
    """Moves on a day at each reset. Day d of 10 pays d, at the last of its steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)
    day = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.t = self.day + 1, 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t += 1
        over = self.t == 3
        return np.float32([self.t, 0]), float(over * (self.day % 10)), over, False, {}


class SavedDays(Days):
    def state_dict(self):
        return {"day": self.day, "t": getattr(self, "t", 0)}

    def load_state_dict(self, state):
        self.day, self.t = state["day"], state["t"]


class LockedDays(SavedDays):
    def __init__(self):
        self.lock = threading.Lock()


class Tape(Days):
    """Reads on through a series at each step, so the days pass only as it is played."""

    position = 0

    def step(self, action):
        self.position += 1
        self.day = (self.position - 1) // 3
        return super().step(action)


class Promoting(Days):
    """Pays for ten 1s in a row, which chance never finds, and from then on pays double."""

    def __init__(self):
        self.level = 1

    def reset(self, *, seed=None, options=None):
        self.t = self.ones = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t, self.ones = self.t + 1, self.ones + int(action)
        reward = float(self.level * (self.ones == 10))
        self.level += self.ones == 10
        return np.zeros(2, np.float32), reward, self.t == 10, False, {}


def _torch_draw(env):
    import torch

    return float(torch.rand(()))


def _hidden_draw(env):
    """As a library would, in a way that the env's code does not show."""
    return getattr(np, "ran" + "dom").standard_normal()


DRAWS = {
    "own": lambda env: env.np_random.random(),
    "random": lambda env: random.random(),
    "numpy": lambda env: np.random.normal(),
    "module": lambda env: SHARED.random(),
    "unseeded": lambda env: env.rng.random(),
    "fixed": lambda env: env.fixed.random(),
}


class Noisy(gym.Env):
    """Shows and pays what it draws. An action of 1 ends the episode sooner, and wears it."""

    observation_space, action_space = Days.observation_space, Days.action_space

    def __init__(self, draw=DRAWS["own"], wears=False):
        self.draw, self.wears, self.wear = draw, wears, 0
        self.rng, self.fixed = np.random.default_rng(), np.random.default_rng(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([self.draw(self), 0]), {}

    def step(self, action):
        self.t += 1 + int(action)
        self.wear += self.wears * int(action)
        obs = np.float32([self.draw(self) - 0.3, self.t])
        return obs, float(obs[0]) + int(action) - 0.1 * self.wear, self.t >= 5, False, {}


class Seasons(gym.Wrapper):
    """Pays a bonus that grows with each reset."""

    resets = 0

    def reset(self, **arguments):
        self.resets += 1
        return super().reset(**arguments)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.resets % 4, *rest


class Simulator:
    """Like mjlab's and ManiSkill's: tensors, and PyTorch's global generator, which a seed rewinds.

    Rows end sooner with action 1. ``mode`` is what it does then, and it declares nothing.
    """

    single_observation_space, single_action_space = Days.observation_space, Days.action_space

    def __init__(self, n=3, mode=AutoresetMode.SAME_STEP, rows_by=None, length=None, clock=True):
        import torch

        self.torch, self.num_envs, self.mode, self.rows_by = torch, n, mode, rows_by
        self.length, self.clock, self.starts = length, clock, []
        self.t, self.x, self.over = torch.zeros(n), torch.zeros(n), torch.zeros(n, dtype=bool)

    def observe(self):
        return self.torch.stack([self.t * self.clock, self.x], 1)

    def restart(self, rows):
        self.t[rows], self.over[rows] = 0, False
        self.x[rows] = self.torch.rand(len(self.t[rows]))
        self.starts += self.x[rows].tolist()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.torch.manual_seed(seed)
        self.restart((options or {}).get(self.rows_by, slice(None)))
        return self.observe(), {}

    def step(self, action):
        resetting = self.over & (self.mode is AutoresetMode.NEXT_STEP)
        self.t += 1
        self.x += self.torch.rand(self.num_envs) + action
        reward = (1.0 if self.length else self.x.clone()) * ~resetting
        self.over = (self.t >= self.length) if self.length else (self.x > 4)
        self.restart(resetting)
        over, obs = self.over.clone(), self.observe()
        if self.mode is AutoresetMode.SAME_STEP:
            self.restart(over)
            obs = self.observe()
        return obs, reward, over, self.torch.zeros_like(over), {}
