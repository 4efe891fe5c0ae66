"""The env of a run in ``fixtures``, which replays it. So it may never change."""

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
