"""Probes for learning from demonstrations, teachers, other rewards and limits."""

import numpy as np
import torch
from gymnasium import spaces
from probes import Probe
from torch import nn

from canter import parts


class Budget(Probe):
    """Pays ``x + 2 y`` at the cost ``x² + y²``. Within d, the best is ``√(d / 5) (1, 2)``."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, pay=1.0, charge=1.0):
        self.pay, self.charge = pay, charge

    def begin(self):
        return np.zeros(1, np.float32), {}

    def move(self, action):
        cost = {"cost": self.charge * float(action @ action)}
        return self.begin()[0], self.pay * float(action @ (1, 2)), True, False, cost


class Dear(Budget):
    """The cost is all but fixed, so only a price far above the rewards' size moves the action."""

    def move(self, action):
        return self.begin()[0], float(action[0]), True, False, {"cost": 20 + action[0] ** 2}


class Follow(Probe):
    """Shows a side at each of 4 steps, and pays for pushing to it. ``paid=False`` pays nothing.

    Pushing to the right costs 1. With ``hidden``, only the first step's ``cue`` shows the side.
    """

    observation_space = spaces.Dict(cue=spaces.Box(-1, 1), side=spaces.Box(-1, 1))

    def __init__(self, discrete=False, paid=1.0, hidden=False):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(2, 6)
        self.paid, self.hidden = paid, hidden

    def begin(self):
        if not (self.hidden and self.t):
            self.side = np.float32([self.np_random.choice([-1, 1])])
        return {"cue": self.side * (not (self.hidden and self.t)), "side": self.side}, {}

    def move(self, action):
        push = 2.0 * action - 1 if np.ndim(action) == 0 else action[0] - 4.0
        paid, cost = self.paid * float(1 - abs(push - self.side[0])), {"cost": float(push > 0)}
        return self.begin()[0], paid, False, self.t == 4, cost


def follow(obs):
    return 4 + obs["side"]


def follow_discretely(obs):
    return int(obs["side"][0] > 0)


class Line(Probe):
    """Ten steps along a line, at up to 0.1 each. Only the far right, beyond ``goal``, pays."""

    action_space = spaces.Box(-1, 1)

    def __init__(self, goal=np.inf):
        self.goal = goal

    def begin(self):
        self.x = np.zeros(1, np.float32)
        return self.x, {}

    def move(self, action):
        self.x = np.clip(self.x + np.float32(0.1) * action, -1, 1)
        return self.x, float(self.x[0] > self.goal), False, self.t == 10, {}


@parts.options
class Leftwards(parts.Reward):
    """A user's reward, in any ``unit``, for the action that lies furthest left."""

    unit: float = 1.0

    def build(self, policy):
        return Left(self.unit)


class Left(nn.Module):
    def __init__(self, unit):
        super().__init__()
        self.register_buffer("unit", torch.tensor(unit))

    def reward(self, steps):
        return -self.unit * steps.action[:, 0]
