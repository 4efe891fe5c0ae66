"""Small envs with known behaviour, for tests. Importing this does not import PyTorch."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


class Walk(gym.Env):
    """Observes (steps so far, a number drawn at the reset, the sum of its actions).

    Pays ``pay`` a step. With ``length=None``, episodes last 1 to 5 steps according to the seed,
    and the even lengths end by truncation.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(3, start=10)
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, length=3, render_mode=None):
        self.length, self.render_mode = length, render_mode
        self.pay, self.offset, self.real_steps = 1.0, 0.0, 0

    def observe(self):
        return np.array([self.t, self.drawn, self.total], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.total, self.drawn = 0, self.offset, self.np_random.random()
        self.end = self.length or int(self.np_random.integers(1, 6))
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.t < self.end, "stepped past the end"
        self.t, self.total = self.t + 1, self.total + int(action)
        self.real_steps += 1
        over = self.t == self.end
        info = {"is_success": over, "distance": self.total}
        return (
            self.observe(),
            self.pay,
            over and self.end % 2 == 1,
            over and self.end % 2 == 0,
            info,
        )

    def shift(self, by):
        self.offset += by
        return self.offset

    def render(self):
        return np.full((2, 2, 3), self.t, np.uint8)


class Reusing(Walk):
    """Returns one array, which it changes in place."""

    def observe(self):
        self.array = getattr(self, "array", np.zeros(3, np.float32))
        self.array[:] = super().observe()
        return self.array


class Locked(Walk):
    """Cannot be pickled or copied."""

    def __init__(self, length=3):
        super().__init__(length)
        self.lock = threading.Lock()


class Spoiled(Walk):
    """At step ``at`` of its life, replaces parts of what ``step`` returns."""

    FIELDS = ("obs", "reward", "terminated", "truncated", "info")

    def __init__(self, at=50, length=7, **replaced):
        super().__init__(length)
        self.at, self.replaced = at, replaced

    def step(self, action):
        result = dict(zip(self.FIELDS, super().step(action), strict=True))
        if self.real_steps == self.at:
            result.update(self.replaced)
        return tuple(result.values())


class Fragile(Walk):
    """Raises, exits or hangs when it is given action 12; only once, if ``marker`` is a path."""

    def __init__(self, how, marker=None):
        super().__init__(length=100)
        self.how, self.marker = how, marker

    def step(self, action):
        if action == 12 and not (self.marker and Path(self.marker).exists()):
            if self.marker:
                Path(self.marker).touch()
            if self.how == "raise":
                raise ZeroDivisionError("the arm broke")
            if self.how == "exit":
                os._exit(7)
            time.sleep(3600)
        return super().step(action)


class Slow(Walk):
    def step(self, action):
        print("stepping")
        time.sleep(0.003)
        return super().step(action)

    def process(self):
        return os.getpid(), "torch" in sys.modules


class Unseeded(Walk):
    """Ignores its seed, so no replay can restore it."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.drawn = int.from_bytes(os.urandom(3)) / 2**24
        return self.observe(), {}


class SelfSaving(Unseeded):
    def state_dict(self):
        return {"walk": (self.t, self.total, np.float64(self.drawn), self.end)}

    def load_state_dict(self, state):
        self.t, self.total, self.drawn, self.end = state["walk"]


class Masked(Walk):
    """Allows only action ``10 + t % 3``, and nothing once it has ended."""

    def __init__(self, via, length=None):
        super().__init__(length)
        self.via = via
        if via == "method":
            self.action_masks = self.legal
        if via == "obs":
            parts = {"action_mask": spaces.MultiBinary(3), "walk": Walk.observation_space}
            self.observation_space = spaces.Dict(parts)

    def legal(self):
        return ((np.arange(3) == self.t % 3) & (self.t < self.end)).astype(np.int8)

    def dress(self, obs, info):
        if self.via == "obs":
            return {"action_mask": self.legal(), "walk": obs}, info
        return obs, ({**info, "action_mask": self.legal()} if self.via == "info" else info)

    def reset(self, *, seed=None, options=None):
        return self.dress(*super().reset(seed=seed))

    def step(self, action):
        assert self.legal()[action - 10], "illegal action"
        obs, reward, terminated, truncated, info = super().step(action)
        obs, info = self.dress(obs, info)
        return obs, reward, terminated, truncated, info


class Echo(gym.Env):
    """Observes the action that it was last given, in any space."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return action, 1.0, self.t == 3, False, {}


class Opaque(gym.vector.VectorEnv):
    """A next-step vector env of its own kind, which ignores ``reset_mask``."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, make, n):
        self.inner = gym.vector.SyncVectorEnv([make] * n)
        self.num_envs = n
        self.single_observation_space = self.inner.single_observation_space
        self.single_action_space = self.inner.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, actions):
        return self.inner.step(actions)


class TensorWalks:
    """``Walk`` as a GPU simulator would have it: tensors in, and its own buffer out."""

    single_observation_space = Walk.observation_space
    single_action_space = Walk.action_space

    def __init__(self, n, length=3, mode=AutoresetMode.SAME_STEP, final_obs=True):
        import torch

        self.torch, self.num_envs, self.length, self.final_obs = torch, n, length, final_obs
        self.metadata = {"autoreset_mode": mode}
        self.state, self.end, self.rng = torch.zeros(n, 3), torch.zeros(n), torch.Generator()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng.manual_seed(seed)
        rows, count = options["reset_mask"] if options else ..., self.num_envs
        self.state[rows] = 0.0
        self.state[rows, 1] = self.torch.rand(count, generator=self.rng)[rows]
        drawn = self.torch.randint(1, 6, (count,), generator=self.rng).float()
        self.end[rows] = self.length or drawn[rows]
        return self.state, {}

    def step(self, actions):
        assert actions.dtype == self.torch.int64
        assert ((actions >= 10) & (actions <= 12)).all()
        self.state[:, 0] += 1
        self.state[:, 2] += actions
        over, odd = self.state[:, 0] == self.end, self.end % 2 == 1
        info = {"is_success": over, "distance": self.state[:, 2].clone()}
        if over.any() and self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            if self.final_obs:
                info["final_obs"] = self.state.clone()
            self.reset(options={"reset_mask": over})
        return self.state, self.torch.ones(self.num_envs), over & odd, over & ~odd, info


class SavingTensorWalks(TensorWalks):
    def state_dict(self):
        return {"state": self.state, "end": self.end, "rng": self.rng.get_state()}

    def load_state_dict(self, state):
        self.state, self.end = state["state"], state["end"]
        self.rng.set_state(state["rng"])


def stored(state):
    """A state after a round trip through JSON, with only its arrays kept aside."""
    arrays = []

    def aside(value):
        assert isinstance(value, np.ndarray) and value.dtype.kind in "biuf", repr(value)
        arrays.append(value.copy())
        return {"@": len(arrays) - 1}

    text = json.dumps(state, default=aside, allow_nan=False)
    return json.loads(text, object_hook=lambda item: arrays[item["@"]] if "@" in item else item)


def trace(envs, steps, start=0):
    """Step with legal actions that depend only on the step, and return everything as lists."""
    rows, spec = [], envs.spec
    for t in range(start, start + steps):
        rng, action = np.random.default_rng(t), []
        for leaf in spec.action.leaves:
            shape = (spec.n_envs, *leaf.shape)
            if leaf.kind == "box":
                action.append(rng.uniform(leaf.low, leaf.high, shape))
            elif envs.mask is None:
                action.append(rng.integers(leaf.low, leaf.high + 1, shape))
            else:
                action.append((rng.random(envs.mask.shape) + envs.mask).argmax(1) + int(leaf.low))
        step = envs.step(tuple(action))
        row = {"episodes": list(step.episodes), "after": [x.tolist() for x in envs.obs]}
        for name in ("obs", "action", "next_obs"):
            row[name] = [leaf.tolist() for leaf in getattr(step, name)]
        for name in ("reward", "terminated", "truncated", "mask", "next_mask", "alive"):
            row[name] = None if getattr(step, name) is None else getattr(step, name).tolist()
        row["extras"] = {name: column.tolist() for name, column in step.extras.items()}
        rows.append(row)
    return rows
