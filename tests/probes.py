"""Tiny envs with known answers, and small settings under which every algorithm solves them."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import canter
from canter.experiments.registry import algorithm_class

ALL = ["reinforce", "ppo", "dqn", "td3", "sac", "bc", "td3bc", "iql", "cql"]
ONLINE = [name for name in ALL if algorithm_class(name).family != "offline"]
OFFLINE = [name for name in ALL if name not in ONLINE]
OFF_POLICY = [name for name in ALL if algorithm_class(name).family == "off_policy"]
CONTINUOUS = [name for name in ONLINE if name != "dqn"]
DISCRETE = [name for name in ONLINE if name not in ("sac", "td3")]
QUIET = {"progress": False, "eval_every": 0, "eval_episodes": 0, "workers": 0}

_SMALL = {
    "on_policy": {"rollout_steps": 64, "lr": 1e-2},
    "off_policy": {"batch_size": 32, "random_steps": 64, "learning_starts": 64, "lr": 5e-3},
    "offline": {"batch_size": 32, "lr": 5e-3},
}
_OWN = {
    "ppo": {"epochs": 2, "batch_size": 32, "lr": 5e-3},
    "dqn": {"tau": 0.2, "epsilon": 0.3},
    "td3": {"tau": 0.2, "noise": 0.3},
    "td3bc": {"tau": 0.2},
    "iql": {"tau": 0.2},
    "cql": {"tau": 0.2, "action_samples": 3, "initial_entropy_coef": 0.1},
    "sac": {"tau": 0.2, "initial_entropy_coef": 0.01},
}


def small(name, **changes):
    cls = algorithm_class(name)
    discount = {} if name == "bc" else {"gamma": 0.9}
    return cls(
        **{"hidden": (16,), **discount, **_SMALL[cls.family], **_OWN.get(name, {}), **changes}
    )


def budget(name, updates):
    """The env steps in which the small settings learn about as much as in that many updates."""
    return {"ppo": 8 * updates, "reinforce": 16 * updates}.get(name, updates + 64)


def learn(name, env, updates=400, settings=None, **changes):
    settings = {**QUIET, "steps": budget(name, updates), **(settings or {})}
    return canter.train(small(name, **changes), env, **settings)


def action_space(name):
    return spaces.Discrete(2) if name in DISCRETE else spaces.Box(-1, 1, (1,))


def classic_env(name):
    return "CartPole-v1" if name in DISCRETE else "Pendulum-v1"


def inputs(name):
    """What ``train`` needs beside the algorithm, for a short run on a classic task."""
    if name in ONLINE:
        return {"env": classic_env(name)}
    obs = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    columns = (obs, np.tanh(obs[:, :1]), obs[:, 1], obs[::-1], obs[:, 2] > 1)
    return {"env": "Pendulum-v1", "data": canter.Dataset.from_arrays(*columns)}


class Probe(gym.Env):
    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return self.move(action)


class Bandit(Probe):
    """One-step episodes that pay ``pay(obs, action)`` for an observation drawn from ``shown``."""

    def __init__(self, actions, pay, observations=None, shown=None):
        self.action_space, self.pay = actions, pay
        self.observation_space = observations or spaces.Box(-1, 1, (1,))
        self.shown = shown or [np.zeros(1, np.float32)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.index = 0, int(self.np_random.integers(len(self.shown)))
        return self.shown[self.index], {}

    def move(self, action):
        return self.shown[self.index], float(self.pay(self.index, action)), True, False, {}


class Chain(Probe):
    """The start state pays ``first`` and leads to a loop that pays 1, cut off at ``length``."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, actions, length, first=1.0, terminates=False):
        self.action_space = actions
        self.length, self.first, self.terminates = length, first, terminates
        self.start = np.float32([1.0 if first == 1 else -1.0])
        self.loop = np.float32([1.0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.start, {}

    def move(self, action):
        over = self.t == self.length
        reward = self.first if self.t == 1 else 1.0
        return self.loop, reward, over and self.terminates, over and not self.terminates, {}


class Masked(Probe):
    """Three of many actions are legal in each of two states. The middle one pays."""

    def __init__(self, convention, count=1400):
        self.convention, self.action_space = convention, spaces.Discrete(count)
        self.observation_space = spaces.Box(0, 1, (2,))
        if convention == "obs":
            parts = {
                "observation": self.observation_space,
                "action_mask": spaces.MultiBinary(count),
            }
            self.observation_space = spaces.Dict(parts)
        if convention == "method":
            self.action_masks = lambda: self.mask(self.state)

    def legal(self, state):
        return [3 + state, self.action_space.n // 2 + state, self.action_space.n - 2 + state]

    def mask(self, state):
        return np.isin(np.arange(self.action_space.n), self.legal(state)).astype(np.int8)

    def view(self, state):
        obs, mask = np.eye(2, dtype=np.float32)[state], self.mask(state)
        if self.convention == "obs":
            return {"observation": obs, "action_mask": mask}, {}
        return obs, {"action_mask": mask} if self.convention == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.state = 0
        return self.view(0)

    def move(self, action):
        assert action in self.legal(self.state), action
        reward = float(action == self.legal(self.state)[1])
        self.state = 1
        obs, info = self.view(1)
        return obs, reward, self.t == 2, False, info


class BySeed(Probe):
    """Lasts 1 step from an even seed and 100 from an odd one, and reports success at the end."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, 100 if seed and seed % 2 else 1
        return np.zeros(1, np.float32), {}

    def move(self, action):
        info = {"is_success": self.length == 1, "shortfall": -self.length}
        return np.zeros(1, np.float32), 1.0, self.t == self.length, False, info


class Encoder(torch.nn.Module):
    """A user's own, with dropout and batch norm."""

    def __init__(self, obs_spec):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(nn.Linear(obs_spec.size, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))

    def forward(self, obs):
        return self.layers(obs)


def body(inputs, outputs):
    nn = torch.nn
    return nn.Sequential(nn.Linear(inputs, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, outputs))


class StopAt:
    def __init__(self, step):
        self.step = step

    def on_round(self, context):
        if context.step >= self.step:
            context.stop()


def tensors(module):
    return {name: x for name, x in module.state_dict().items() if isinstance(x, torch.Tensor)}


def assert_same_bits(first, second):
    ours, theirs = tensors(first), tensors(second)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def environment(**changes):
    """For a new process that can import this file."""
    return {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **changes}


def python(*arguments, check=True, cwd=None, **changes):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=environment(**changes)
    )
    assert not check or done.returncode == 0, done.stderr
    return done
