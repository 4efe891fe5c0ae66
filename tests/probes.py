"""The probes of the published contract, by algorithm name, and a few that only these tests use."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from canter.config.registry import ALGORITHMS, algorithm_class
from canter.testing import probes as published
from canter.testing.comparing import assert_same_bits as assert_same_bits
from canter.testing.comparing import tensors as tensors
from canter.testing.probes import Bandit as Bandit
from canter.testing.probes import Chain as Chain
from canter.testing.probes import Masked as Masked
from canter.testing.probes import Probe
from canter.testing.probes import StopAt as StopAt
from canter.testing.subject import QUIET as QUIET
from canter.testing.subject import Subject

ALL = list(ALGORITHMS)
OFFLINE = [name for name in ALL if algorithm_class(name).family == "offline"]
# Every algorithm is in the contract. These, one for each kind of policy and of round, also test
# the layers beneath them in full.
ONLINE = ["reinforce", "ppo", "dqn", "td3", "sac"]
OFF_POLICY = ["dqn", "td3", "sac"]
CONTINUOUS = [name for name in ONLINE if name != "dqn"]
DISCRETE = [name for name in ONLINE if name not in ("sac", "td3")]
_OWN = {"reinforce": {"lr": 1e-2}, "cql": {"initial_entropy_coef": 0.1}}


def small(name, **changes):
    return Subject(name, {**_OWN.get(name, {}), **changes}).small()


def learn(name, env, updates=400, settings=None, **changes):
    return Subject(name, {**_OWN.get(name, {}), **changes}).learn(env, updates, settings)


@functools.cache
def _subject(name):
    """One for each name, since it builds two learners to find its action spaces."""
    return Subject(name, {})


def action_space(name):
    return _subject(name).action_spaces[0]


def inputs(name):
    return _subject(name).inputs()


def classic_env(name):
    return inputs(name)["env"]


class Encoder(published.Encoder):
    """Under an import name of the user's own."""


def body(inputs, outputs):
    return published.body(inputs, outputs)


class BySeed(Probe):
    """Lasts 1 step from an even seed and 100 from an odd one, and reports success at the end."""

    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.length = 100 if seed and seed % 2 else 1
        return super().reset(seed=seed)

    def begin(self):
        return np.zeros(1, np.float32), {}

    def move(self, action):
        info = {"is_success": self.length == 1, "shortfall": -self.length}
        return np.zeros(1, np.float32), 1.0, self.t == self.length, False, info


def until_signalled(function, *arguments, **settings):
    """The result that the exception of a signal carries."""
    with pytest.raises((SystemExit, KeyboardInterrupt)) as stop:
        function(*arguments, **settings)
    return stop.value.result


def environment(**changes):
    """For a new process that can import this file."""
    path = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.getenv("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path, **changes}


def python(*arguments, check=True, cwd=None, **changes):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=environment(**changes)
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def torchrun(*arguments, restarts=0, check=True):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", restarts]
    here = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return python(*launcher, *here, *arguments, check=check, GLOO_SOCKET_IFNAME="lo")


class Dial(Probe):
    """Two steps. Each pays up to 1 for the dial's place, and 1 for the best legal pair of choices.

    The choice that would pay most is never legal.
    """

    action_space = spaces.Dict(dial=spaces.Box(2, 6, (1,)), pick=spaces.MultiDiscrete([4, 2]))
    MASKS = np.array([[1, 1, 1, 0, 1, 1], [0, 1, 1, 0, 1, 1]], bool)
    BEST = ((3.3, [0, 1]), (4.7, [2, 0]))

    def begin(self):
        return np.float32([-1]), {}

    def action_masks(self):
        return self.MASKS[min(self.t, 1)]

    def move(self, action):
        (place, picks), (first, second) = self.BEST[self.t - 1], action["pick"]
        assert self.MASKS[self.t - 1, first], f"{first} is masked"
        paid = 1 - abs(action["dial"][0] - place) / 2 + np.mean([first, second] == np.array(picks))
        return np.float32([1]), float(paid), self.t == 2, False, {}


class Spot(Probe):
    """A camera image with a bright spot. The action is paid for pointing to its side."""

    observation_space = spaces.Box(0, 255, (20, 18, 3), np.uint8)

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def begin(self):
        self.side = int(self.np_random.integers(2))
        image = self.np_random.integers(0, 40, (20, 18, 3), np.uint8)
        image[8:12, 3 + 9 * self.side : 6 + 9 * self.side] = 255
        return image, {}

    def move(self, action):
        push = 2.0 * action - 1 if isinstance(self.action_space, spaces.Discrete) else action[0]
        paid = float(push * (2 * self.side - 1))
        return self.begin()[0], paid, False, self.t == 7, {}


class Elsewhere(Subject):
    """For the contract's checks of tracing, compiling and resuming, in an env of one's choice."""

    def __init__(self, name, inputs, **options):
        super().__init__(name, options)
        self.inputs = lambda: dict(inputs)
