"""Envs with a known flaw, in which `diagnosis.py` plants its failures."""

import math

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

import canter
from canter.envs.tensor.classic import CartPole, Pendulum, Step
from canter.envs.tensor.env import State
from canter.envs.tensor.rng import Rng


class OwnCartPole(CartPole):
    """As a user's env would be: with no registered score that solves it."""


class RawPendulum(Pendulum):
    """Its sensors count in thousandths, from a zero that lies far off."""

    observation_space = Box(-math.inf, math.inf, (3,))

    def observe(self, state: State) -> Tensor:
        return 1000 * super().observe(state) + 5000


class RawCartPole(CartPole):
    """Its sensors have a large offset."""

    observation_space = Box(-math.inf, math.inf, (4,))

    def observe(self, state: State) -> Tensor:
        return super().observe(state) + 300


class Blind(canter.TorchEnv):
    """The reward is for naming a coin's side, which the observation leaves out."""

    observation_space, action_space, max_steps = Box(-math.inf, math.inf, (3,)), Discrete(2), 20

    def reset(self, rng: Rng) -> State:
        return {"coin": rng.uniform(), "seen": rng.normal(3)}

    def observe(self, state: State) -> Tensor:
        return state["seen"]

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        reward = (action == (state["coin"] > 0.5)).float()
        return self.reset(rng), reward, reward < 0


class Corridor(canter.TorchEnv):
    """Three cells that look alike, and the second swaps left and right (Sutton and Barto, 13.1).

    Only a policy that samples gets through.
    """

    observation_space, action_space, max_steps = Box(0, 1, (1,)), Discrete(2), 100

    def reset(self, rng: Rng) -> State:
        return {"cell": 0 * rng.uniform()}

    def observe(self, state: State) -> Tensor:
        return torch.ones_like(state["cell"])[:, None]

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        move = (2.0 * action - 1) * torch.where(state["cell"] == 1, -1.0, 1.0)
        cell = (state["cell"] + move).clamp(min=0)
        return {"cell": cell}, -torch.ones_like(cell), cell >= 3


class Lane(canter.TorchEnv):
    """The only reward lies 56 steps to the right, and there is time for 100."""

    observation_space, action_space, max_steps = Box(-100, 100, (1,)), Discrete(2), 100

    def reset(self, rng: Rng) -> State:
        return {"x": 0 * rng.uniform()}

    def observe(self, state: State) -> Tensor:
        return state["x"][:, None]

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        x = state["x"] + 2.0 * action - 1
        return {"x": x}, (x >= 56).float(), x >= 56


class Boat(canter.TorchEnv):
    """Bring a boat to rest at 0."""

    observation_space, action_space, max_steps = Box(-math.inf, math.inf, (2,)), Box(-1, 1), 80

    def reset(self, rng: Rng) -> State:
        return {"x": 4 * rng.uniform() - 2, "v": 0.5 * rng.normal()}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["x"], state["v"]], 1)

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        v = state["v"] + 0.2 * action[:, 0]
        x = state["x"] + 0.1 * v
        return {"x": x, "v": v}, -x.abs(), torch.zeros_like(x, dtype=torch.bool)


class Cue(canter.TorchEnv):
    """The reward is for naming the largest of four numbers."""

    observation_space, action_space, max_steps = Box(-math.inf, math.inf, (4,)), Discrete(4), 20

    def reset(self, rng: Rng) -> State:
        return {"seen": rng.normal(4)}

    def observe(self, state: State) -> Tensor:
        return state["seen"]

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        reward = (action == state["seen"].argmax(1)).float()
        return self.reset(rng), reward, reward < 0
