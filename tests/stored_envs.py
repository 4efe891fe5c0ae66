"""The envs of runs in ``fixtures``, which replay them. So they may never change."""

import gymnasium as gym
import numpy as np


class Corridor(gym.Env):
    """A dot in a picture walks left or right, and may not leave it."""

    observation_space = gym.spaces.Box(0, 255, (5, 5, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.t = (seed or 0) % 5, 0, 0
        return self._obs(), {}

    def step(self, action):
        assert self.action_masks()[action]
        self.column, self.t = self.column + int(action) - 1, self.t + 1
        return self._obs(), self.column / 4, self.column == 4, self.t == 7, {}

    def action_masks(self):
        return np.array([self.column > 0, True, True])

    def _obs(self):
        picture = np.zeros((5, 5, 1), np.uint8)
        picture[self.row, self.column] = 255
        return picture


class Desk(gym.Env):
    """A table of float64 prices, a level, and one of many codes."""

    observation_space = gym.spaces.Dict(
        code=gym.spaces.Discrete(1100),
        level=gym.spaces.Box(-np.inf, np.inf, (2,), np.float64),
        table=gym.spaces.Box(-np.inf, np.inf, (1, 5, 5), np.float64),
    )
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._obs(), {}

    def step(self, action):
        self.t += 1
        return self._obs(), 30 * float(action[0]), False, self.t == 4, {}

    def _obs(self):
        table = np.arange(25.0).reshape(1, 5, 5) * self.t / 10
        return {"code": 270 * self.t, "level": np.array([self.t / 3, 20]), "table": table}


class Level(Desk):
    """The level alone."""

    observation_space = Desk.observation_space["level"]

    def _obs(self):
        return super()._obs()["level"]
