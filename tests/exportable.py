"""Policies of every algorithm and kind of space, for the tests of each export format."""

import numpy as np
import probes
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from torch import nn

import canter
from canter.core.specs import EnvSpec
from canter.envs import to_gymnasium, to_space

VECTOR, TORQUES = Box(-3, 3, (4,)), Box(np.float32([2, -1]), np.float32([6, 0]))
NESTED = Dict(
    arm=Dict(joints=Tuple([Discrete(3, start=-1), Box(-1, 1, (2,), np.float64)])),
    dials=MultiDiscrete([[2], [3]], start=[[5], [1]]),
    lamps=MultiBinary((2, 3)),
    level=Box(0, 9, (), np.int16),
)
MIXED = Dict(gear=Discrete(3, start=10), grip=MultiBinary(2), push=Box(2, 6, (2, 3), np.float64))
PIXELS = Dict(
    first=Box(0, 255, (3, 20, 24), np.uint8),
    last=Box(0, 255, (20, 24, 3), np.uint8),
    grid=Box(0, 1, (10, 10, 4), bool),
    gray=Box(0, 255, (16, 16), np.uint8),
    depth=Box(0, 4000, (8, 8, 1), np.uint16),
)
SHOWN_MASK = Dict(action_mask=MultiBinary(5), observation=VECTOR)
KINDS = {
    "nested, mixed": ("ppo", NESTED, MIXED, "info", {}),
    "mixed, off-policy": ("sac", NESTED, MIXED, "info", {}),
    "images": ("sac", PIXELS, Box(-1, 1, (2, 3), np.float64), None, {}),
    "stacked frames": ("dqn", Box(0, 255, (4, 84, 84), np.uint8), Discrete(4, start=10), None, {}),
    "tanh bound": ("ppo", Box(-1, 1, (5, 3), np.float64), TORQUES, None, {"action_bound": "tanh"}),
    "unbounded": ("ppo", Discrete(4, start=2), Box(-np.inf, np.inf, (3,)), None, {}),
    "ragged": ("ppo", Box(-1, 1, ()), MultiDiscrete([[2], [4]], start=[[1], [7]]), "method", {}),
    "tuples": (
        "ppo",
        Tuple([VECTOR, Box(0, 200, (3,), np.uint8), Box(-1, 1, (2,), np.float16)]),
        Tuple([Box(-5, 5, (2,), np.int32), Box(0, 1, ()), MultiDiscrete([3], np.uint8)]),
        None,
        {},
    ),
    "combinations": ("dqn", VECTOR, MultiDiscrete([2, 3]), "info", {"dueling": True}),
    "mask in obs": ("dqn", SHOWN_MASK, Discrete(5), "obs", {}),
    "mask twice": ("ppo", SHOWN_MASK, Discrete(5), "method", {"actor_keys": ("observation",)}),
    "many actions": ("ppo", VECTOR, Discrete(1400), "method", {}),
    "own networks": (
        "td3",
        VECTOR,
        TORQUES,
        None,
        {"encoder": probes.Encoder, "actor": probes.body},
    ),
    "clashing keys": ("td3", Dict(action=TORQUES, linear=VECTOR, tanh=VECTOR), TORQUES, None, {}),
}


class Leaky(nn.Module):
    """A cell of the user's, whose state is longer than its output."""

    def __init__(self, inputs, size):
        super().__init__()
        self.state_size = size + 1
        self.layer = nn.Sequential(nn.Linear(inputs + size + 1, size + 1), nn.Dropout(0.5))

    def forward(self, inputs, state):
        return state.mul_(0.5) + self.layer(torch.cat([inputs, state], 1)).tanh()


def spec_of(obs, action, mask=None):
    return EnvSpec(to_space(obs), to_space(action), mask=mask)


def draw(space, count, seed=0):
    batch = batch_space(to_gymnasium(space), count)
    batch.seed(seed)
    return tuple(np.asarray(leaf) for leaf in space.flatten(batch.sample()))


def build(name, spec, **changes):
    """A policy whose weights and statistics are all far from where they start."""
    policy = probes.small(name, **{"normalize_obs": True, **changes}).build(spec).policy
    policy.prepare.observe(tuple(torch.tensor(x) for x in draw(spec.obs, 50, seed=1)))
    return shaken(policy)


def shaken(policy):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in policy.parameters():
            spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
            weight += spread * torch.randn(weight.shape, generator=generator)
        for key, buffer in policy.named_buffers():
            if "running" in key:
                buffer += torch.rand(buffer.shape, generator=generator)
    return policy


def observations(spec, count, rng):
    """A batch, which shows its mask if it has a key for one, and that mask or ``None``."""
    obs, mask = spec.obs.unflatten(draw(spec.obs, count)), None
    if spec.mask:
        scores = [rng.random((count, choices)) for choices in spec.action.choices]
        mask = np.concatenate([x >= np.median(x, 1, keepdims=True) for x in scores], 1)
    if "action_mask" in spec.obs.children:
        obs["action_mask"] = mask.astype(np.int8)
    return obs, mask


def fitting():
    for name in probes.ALL:
        for kind, action, mask in (("box", TORQUES, None), ("masked", Discrete(5), "info")):
            spec = spec_of(VECTOR, action, mask)
            try:
                probes.small(name).build(spec)
            except canter.UsageError:
                continue
            yield pytest.param(name, spec, id=f"{name}-{kind}")
