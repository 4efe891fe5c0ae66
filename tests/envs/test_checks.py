from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs_zoo import Echo, Locked, Masked, Reusing, Spoiled, TensorWalks, Unseeded, Walk
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import TransformReward

from canter.envs import check as checks
from canter.envs import check_env


@pytest.fixture(autouse=True)
def fewer_steps(monkeypatch):
    monkeypatch.setattr(checks, "STEPS", 200)


class Global(Walk):
    def observe(self):
        return np.random.rand(3).astype(np.float32)


class Importing(Walk):
    def __init__(self):
        super().__init__()
        np.random.rand()  # as a library does when it is imported


class Windows(Walk):
    """Shows overlapping views of an array that never changes."""

    prices = np.arange(9, dtype=np.float32)

    def observe(self):
        return self.prices[self.t : self.t + 3]


class SharedDay(Walk):
    day = 0

    def reset(self, *, seed=None, options=None):
        SharedDay.day += 1
        self.offset = SharedDay.day
        return super().reset(seed=seed)


class Narrow(Walk):
    observation_space = spaces.Box(0, 1, (3,))


class Misnamed(CartPoleEnv):
    def action_mask(self):
        return [True, False]


@pytest.mark.parametrize(
    ("env", "problems"),
    [
        ("CartPole-v1", {}),
        (Locked(), {"replay": "warning"}),
        (partial(Masked, "method"), {}),
        (lambda: gym.make_vec("CartPole-v1", 2), {}),
        (partial(TensorWalks, 2), {"replay": "warning"}),
        (Misnamed, {"masks": "warning"}),
        (Reusing, {"arrays": "warning"}),
        (Narrow, {"bounds": "warning"}),
        (partial(Spoiled, 1, obs=np.zeros(3)), {"dtypes": "warning"}),
        (partial(Walk, 10**9), {"episodes": "warning"}),
        (Unseeded, {"seeding": "warning", "replay": "warning"}),
        (Global, {}),
        (Importing, {}),
        (Windows, {}),
        (lambda: TransformReward(Walk(), lambda reward: 0.0), {"rewards": "warning"}),
        (SharedDay, {"evaluation": "error", "seeding": "warning", "replay": "warning"}),
        (lambda: Echo(spaces.Box(-np.inf, np.inf, (2,))), {"actions": "warning"}),
        (partial(Spoiled, reward=np.nan), {"steps": "error"}),
        (lambda: Echo(spaces.Text(3)), {"spaces": "error"}),
    ],
)
def test_each_fault_is_found_and_nothing_else(env, problems):
    before = np.random.get_state()[1:3]
    report = check_env(env)
    assert {f.topic: f.level for f in report.findings if f.level != "ok"} == problems
    assert report.ok == ("error" not in problems.values())
    assert (report.steps_per_second > 0) == (report.ok or "evaluation" in problems)
    assert all("\n" not in finding.message for finding in report.findings)
    np.testing.assert_equal(np.random.get_state()[1:3], before)


@pytest.mark.parametrize(("env", "draws"), [(Global, True), (Importing, False)])
def test_only_what_episodes_draw_is_put_down_to_the_env(env, draws):
    (finding,) = (x for x in check_env(env).findings if x.topic == "generators")
    assert ("numpy.random" in finding.message) == draws
