from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs_zoo import Echo, Locked, Masked, Reusing, Spoiled, TensorWalks, Unseeded, Walk
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from canter.envs import check_env, checks


@pytest.fixture(autouse=True)
def fewer_steps(monkeypatch):
    monkeypatch.setattr(checks, "STEPS", 200)


class Global(Walk):
    def observe(self):
        return np.random.rand(3).astype(np.float32)


class Narrow(Walk):
    observation_space = spaces.Box(0, 1, (3,))


class Misnamed(CartPoleEnv):
    def action_mask(self):
        return [True, False]


@pytest.mark.parametrize(
    ("env", "problems"),
    [
        ("CartPole-v1", {}),
        (Locked(), {}),
        (partial(Masked, "method"), {}),
        (lambda: gym.make_vec("CartPole-v1", 2), {}),
        (partial(TensorWalks, 2), {"replay": "warning"}),
        (Misnamed, {"masks": "warning"}),
        (Reusing, {"arrays": "warning"}),
        (Narrow, {"bounds": "warning"}),
        (partial(Spoiled, 1, obs=np.zeros(3)), {"dtypes": "warning"}),
        (partial(Walk, 10**9), {"episodes": "warning"}),
        (Unseeded, {"seeding": "warning", "replay": "warning"}),
        (Global, {"seeding": "warning", "replay": "warning", "generators": "warning"}),
        (lambda: Echo(spaces.Box(-np.inf, np.inf, (2,))), {"actions": "warning"}),
        (partial(Spoiled, reward=np.nan), {"steps": "error"}),
        (lambda: Echo(spaces.Text(3)), {"spaces": "error"}),
    ],
)
def test_each_fault_is_found_and_nothing_else(env, problems):
    before = np.random.get_state()[1:3]
    report = check_env(env)
    assert {f.topic: f.level for f in report.findings if f.level != "ok"} == problems
    assert report.ok == ("error" not in problems.values()) == (report.steps_per_second > 0)
    assert all("\n" not in finding.message for finding in report.findings)
    np.testing.assert_equal(np.random.get_state()[1:3], before)
