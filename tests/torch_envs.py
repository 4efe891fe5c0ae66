"""Small ``TorchEnv``s with known behaviour, for tests."""

from math import inf

import numpy as np
import torch
from gymnasium import spaces

import canter


class Boat(canter.TorchEnv):
    """Noisy at every step. Episodes end both ways, and at different steps."""

    observation_space, action_space = spaces.Box(-inf, inf, (2,)), spaces.Box(-2, 1, (1,))
    max_steps = 12
    wind = 0.0

    def __init__(self, edge=2.2):
        self.edge = edge

    def reset(self, rng):
        return {"x": 4 * rng.uniform() - 2, "v": rng.normal()}

    def observe(self, state):
        return torch.stack([state["x"], state["v"]], 1)

    def push(self, action):
        return action[:, 0]

    def step(self, state, action, rng):
        v = state["v"] + 0.2 * self.push(action) + 0.1 * rng.uniform() + self.wind
        x = state["x"] + 0.1 * v
        keys = {"cost": v.abs(), "terms": {"far": x.abs() > 1}, "is_success": x.abs() < 1}
        return {"x": x, "v": v}, -x.abs(), x.abs() > self.edge, keys


class Ferry(Boat):
    """May not push further out."""

    action_space = spaces.Discrete(3, start=-1)

    def push(self, action):
        return action.float()

    def mask(self, state):
        x = state["x"]
        return torch.stack([x > -0.5, torch.ones_like(x) > 0, x < 0.5], 1)


class Branching(Boat):
    """The same env, which cannot be traced."""

    def step(self, state, action, rng):
        if state["x"].isnan().any():
            raise AssertionError
        return super().step(state, action, rng)


class Leaky(Boat):
    """Spoils one thing at the fifth step of an episode that began to the right."""

    def __init__(self, what):
        self.what, self.edge = what, inf

    def reset(self, rng):
        state = super().reset(rng)
        return {**state, "left": torch.where(state["x"] > 0, 5, 99)}

    def spoiled(self, state, what, value):
        return torch.where(state["left"] == 0, torch.nan, value) if what == self.what else value

    def observe(self, state):
        return torch.stack([self.spoiled(state, "observation", state["x"]), state["v"]], 1)

    def step(self, state, action, rng):
        after, reward, ended, keys = super().step(state, action, rng)
        after["left"] = state["left"] - 1
        if self.what == "raise" and (after["left"] == 0).any():
            raise ZeroDivisionError("the hull broke")
        if self.what == "index":
            reward = reward * torch.ones(1)[(after["left"] == 0).long()]
        keys["cost"] = self.spoiled(after, "cost", keys["cost"])
        return after, self.spoiled(after, "reward", reward), ended, keys


class TorchWalk(canter.TorchEnv):
    """``envs_zoo.Walk``. With no ``length``, an episode ends after 1 or 3 steps, or is cut at 4."""

    observation_space = spaces.Box(-inf, inf, (3,))
    action_space = spaces.Discrete(3, start=10)
    max_steps = 4

    def __init__(self, length=3):
        self.length, self.pay, self.offset = length, 1.0, 0.0

    def reset(self, rng):
        zeros, end = torch.zeros(rng.n_envs), 1 + 2 * rng.integers(3)
        end = torch.full_like(end, self.length) if self.length else end
        return {"t": zeros, "drawn": rng.uniform(), "total": zeros + self.offset, "end": end}

    def observe(self, state):
        return torch.stack([state["t"], state["drawn"], state["total"]], 1)

    def step(self, state, action, rng):
        t, total = state["t"] + 1, state["total"] + action
        keys = {"is_success": t >= state["end"].clamp(max=4), "distance": total}
        return {**state, "t": t, "total": total}, self.pay + 0 * t, t == state["end"], keys

    def shift(self, by):
        self.offset += by
        return self.offset


class Everything(canter.TorchEnv):
    """Each kind of space and dtype. It observes its last action, and shows its mask."""

    action_space = spaces.Dict(
        gear=spaces.Discrete(3, start=1),
        limbs=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
        free=spaces.Box(-inf, inf, (1,), np.float64),
        steer=spaces.Box(0, 4, (2, 2)),
    )
    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(12),
        last=action_space,
        picture=spaces.Box(0, 255, (2, 3), np.uint8),
    )
    max_steps = 5

    def reset(self, rng):
        n = rng.n_envs
        return {
            "gear": 1 + rng.integers(3),
            "joints": torch.zeros(n, 2, dtype=torch.int32),
            "grips": rng.uniform(2) < 0.5,
            "free": rng.normal(1).double(),
            "steer": rng.uniform(2, 2),
            "picture": rng.integers(256, 2, 3).to(torch.uint8),
            "phase": torch.polar(torch.ones(n), rng.uniform()),
            "rough": rng.normal().bfloat16(),
        }

    def observe(self, state):
        gears = state["gear"][:, None] != torch.arange(1, 4)  # never the same twice
        last = {name: state[name] for name in ("gear", "free", "steer")}
        return {
            "action_mask": torch.cat([gears, gears.new_ones(len(gears), 9)], 1),
            "last": last | {"limbs": (state["joints"], state["grips"])},
            "picture": state["picture"],
        }

    def step(self, state, action, rng):
        joints, grips = action["limbs"]
        taken = {name: action[name] for name in ("gear", "free", "steer")}
        is_illegal = action["gear"] == state["gear"]
        return {**state, **taken, "joints": joints, "grips": grips > 0}, 1.0, is_illegal


class Reach(canter.TorchEnv):
    observation_space = spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.Box(-9, 9, (2,)))
    )
    action_space, max_steps = spaces.Box(-1, 1, (2,)), 6

    def reset(self, rng):
        return {"at": rng.uniform(2), "goal": rng.uniform(2)}

    def observe(self, state):
        at = state["at"]
        return {"observation": at, "achieved_goal": at, "desired_goal": state["goal"]}

    def compute_reward(self, achieved, desired, info):
        return -(achieved - desired).norm(dim=1)

    def step(self, state, action, rng):
        at = state["at"] + 0.1 * action
        return {**state, "at": at}, self.compute_reward(at, state["goal"], {}), False


class Drawn(Boat):
    def render(self, state):
        column = (state["x"] + 4).long().clamp(0, 7)[:, None, None, None]
        return 255 * (torch.arange(8)[:, None].expand(8, 8, 3) == column).to(torch.uint8)
