"""Statistics and reward scales, beside NumPy's."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from probes import QUIET, Bandit, Chain, small

import canter
from canter.core.spaces import Space
from canter.nets.preparation import Preparation


def collected(algorithm, env, steps):
    with canter.make_envs(env, 1, workers=0) as envs:
        learner = algorithm.build(envs.spec, compile=False, steps=1000)
        buffer = algorithm.make_buffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(steps)
    return learner, buffer


@pytest.mark.parametrize(
    ("algorithm", "unit"),
    [
        (canter.PPO(gamma=0.5), np.std([8, 5, 3.5, 8])),
        (canter.DQN(gamma=0.5, reward_scaling="return"), np.std([8, 5, 3.5, 8])),
        (canter.DQN(), np.sqrt(np.mean([64, 1, 1, 64]))),
        (canter.DQN(normalize_reward=False), 1),
    ],
)
def test_the_unit_of_reward(algorithm, unit):
    learner, buffer = collected(algorithm, partial(Chain, spaces.Discrete(2), 3, first=8), 4)
    on_policy = algorithm.family == "on_policy"
    learner.normalization.follow(buffer.rollout() if on_policy else buffer)
    assert learner.normalization.scale(torch.tensor(1.0)).item() == pytest.approx(1 / unit)


@pytest.mark.parametrize("name", ["ppo", "pqn", "dqn", "iqn", "discretesac", "td3", "sac", "tqc"])
def test_a_first_large_reward_leaves_the_values_as_they_were(name):
    space = spaces.Box(-1, 1, (1,)) if name in ("td3", "sac", "tqc") else spaces.Discrete(2)
    algorithm, pay = small(name, normalize_obs=False), [1.0]
    with canter.make_envs(lambda: Bandit(space, lambda *_: pay[0]), 8, workers=0) as envs:
        learner = algorithm.build(envs.spec, compile=False, steps=1000)
        buffer, found = algorithm.make_buffer(envs.spec), []
        collector = canter.Collector(learner.policy, envs, buffer)
        for pay[0] in (1.0, 1e4):
            collector.collect(256)
            learner.normalization.follow(buffer.rollout() if name in ("ppo", "pqn") else buffer)
            found.append((learner.value([0.5]), learner.normalization.reward_scale.item()))
    assert found[1][1] > 1000 * found[0][1]
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-4) and found[0][0] != 0


@given(st.integers(-6, 6), st.floats(-1e6, 1e6), st.integers(1, 39), st.integers(0, 99))
def test_any_shift_and_scale_read_as_standard_scores(power, shift, cut, seed):
    own = np.random.default_rng(seed).normal(size=(40, 2))
    prepare = Preparation(Space("box", (2,), "float64"), True)
    seen = torch.tensor(own * 10.0**power + shift)
    for part in (seen[:cut], seen[cut:]):
        prepare.observe((part,))
    np.testing.assert_allclose(prepare((seen,))[0], (own - own.mean(0)) / own.std(0), atol=2e-3)


@pytest.mark.parametrize("name", ["ppo", "sac", "td3", "rainbow"])
def test_no_action_before_the_first_update_depends_on_units(name):
    space, taken = spaces.Discrete(5) if name == "rainbow" else spaces.Box(-1, 1, (1,)), {}
    options = {} if name == "ppo" else {"random_steps": 0}
    for size in (1, 1e6):
        actions = taken[size] = []
        shown = [np.float32([size]), np.float32([-size])]
        pay = partial(lambda actions, _, action: actions.append(float(action.sum())) or 0, actions)
        env = partial(Bandit, space, pay, spaces.Box(-np.inf, np.inf, (1,)), shown)
        canter.train(small(name, **options), env, steps=32, n_envs=1, compile=False, **QUIET)
    assert taken[1] == taken[1e6] and len(set(taken[1])) > 1
