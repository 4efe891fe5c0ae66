"""Inputs and rewards as users bring them. The contract has the check that all algorithms pass."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from games import Parallel
from gymnasium import spaces
from probes import QUIET, Bandit, Chain, Probe, learn, small

import canter
from canter import Linear
from canter.core.gym_spaces import to_space
from canter.core.specs import EnvSpec
from canter.nets.layers import multiply_adds

TWO, RANGE = spaces.Discrete(2), spaces.Box(-1, 1, (1,))
ANY = partial(spaces.Box, -np.inf, np.inf)


class Reading(Probe):
    """Pays 1 for the answer that ``show(rng, answer)`` hides in the observation."""

    action_space = TWO

    def __init__(self, space, show):
        self.observation_space, self.show = space, show

    def begin(self):
        self.answer = self.np_random.integers(2)
        self.obs = self.show(self.np_random, self.answer).astype(self.observation_space.dtype)
        return self.obs, {}

    def move(self, action):
        return self.obs, float(action == self.answer), True, False, {}


def prices(rng, answer):
    table = rng.normal(100, 1, (3, 6, 10))
    table[..., -1] += 4 * answer
    return table


def codes(rng, answer):
    """As MiniGrid's are: small numbers, in bytes that are declared up to 255."""
    grid = np.ones((7, 7, 3))
    grid[3, 2 + 2 * answer] = 8, 1, 0
    return grid


def depths(rng, answer):
    field = rng.normal(5000, 1, (1, 17, 17))
    field[..., -1] += 4 * answer
    return field


def counts(rng, answer):
    table = rng.integers(0, 2, (2, 5, 5)) * np.eye(5, k=3) * 200
    table[:, 2, 2] = answer
    return table


READINGS = {
    "counts that could be pixels": (spaces.Box(0, 200, (2, 5, 5), np.int64), counts),
    "float32, three steps apart": (ANY((1,)), lambda _, answer: np.array([5e4 + 0.01 * answer])),
    "a table of prices": (ANY((3, 6, 10)), prices),
    "codes with loose bounds": (spaces.Box(0, 255, (7, 7, 3), np.uint8), codes),
    "a large grid of depths": (ANY((1, 17, 17)), depths),
    "float64": (ANY((1,), np.float64), lambda _, answer: np.array([5e6 + 0.2 * answer - 0.1])),
    "int64": (spaces.Box(0, 2**40, (1,), np.int64), lambda _, answer: np.array([2**35 + answer])),
    "a code among many": (spaces.Discrete(100_000), lambda _, answer: 511 + answer * 99_328),
}


@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize("reading", READINGS)
def test_what_an_observation_says_is_learned(name, reading):
    env = partial(Reading, *READINGS[reading])
    updates = 120 if reading in ("a large grid of depths", "a code among many") else 40
    assert learn(name, env, updates, {"eval_episodes": 40}).score.mean == 1


def test_a_table_of_float64_is_cloned(tmp_path):
    rows = "".join(f"{5e6 + 0.1 * (i % 2):.1f},{i % 2}\n" for i in range(64))
    (tmp_path / "log.csv").write_text(f"obs,action\n{rows}")
    policy = canter.train(small("bc"), data=tmp_path / "log.csv", steps=60, progress=False).policy
    assert [policy.act([5e6]), policy.act([5e6 + 0.1])] == [0, 1]


def test_many_codes_cost_no_more_than_a_thousand():
    work = [multiply_adds(to_space(spaces.Discrete(n)), (64,), "mlp") for n in (1000, 100_000)]
    policy = canter.PPO().build(EnvSpec(to_space(spaces.Discrete(100_000)), to_space(TWO))).policy
    (inputs,) = policy.prepare((torch.arange(0, 100_000, 97),))
    assert work[1] < work[0] and inputs.shape[1] < 1000
    assert len(inputs.unique(dim=0)) == len(inputs)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_feature_that_never_moved_changes_no_action(name):
    shown = [np.float32([side, 20]) for side in (-1, 1)]
    policy = learn(
        name, partial(Bandit, RANGE, lambda i, a: -abs(a[0] - 0.5), ANY((2,)), shown), 20
    ).policy
    actions = [policy.act([1, reading]).item() for reading in (20, 19.999, 25)]
    assert actions == [actions[0]] * 3 and actions[0] != policy.act([-1, 20]).item()


def gamble(odds):
    """A sure 1, or 5 with a loss at every ``odds``-th try that brings it to -15 on average."""
    tries = iter(range(10**9))
    return Bandit(TWO, lambda _, risks: 5 - 20 * odds * (next(tries) % odds == 3) if risks else 1)


@pytest.mark.parametrize("odds", [5, 50])
@pytest.mark.parametrize("name", ["dqn", "qrdqn", "iqn", "rainbow", "discretesac"])
def test_a_value_is_an_expectation(name, odds):
    updates = {"iqn": 700 if odds == 50 else 400, "rainbow": 400}.get(name, 175)
    run = learn(name, partial(gamble, odds), updates, lr=Linear(5e-3, 0), random_steps=1000)
    sure, risky = (run.learner.value([0], mask=mask) for mask in ([1, 0], [0, 1]))
    slack = odds / 5 + 2 if name == "rainbow" else 4  # its grid is as wide as the loss is large
    assert (sure, risky) == pytest.approx((1, -15), abs=slack) and run.policy.act([0]) == 0


@pytest.mark.parametrize(
    ("name", "change"), [("dqn", {"loss": "huber"}), ("qrdqn", {"match_mean": False})]
)
def test_a_bounded_gradient_takes_the_gamble(name, change):
    options = {"lr": Linear(5e-3, 0), "random_steps": 1000, "normalize_reward": False, **change}
    assert learn(name, partial(gamble, 50), 300, **options).policy.act([0]) == 1


@pytest.mark.parametrize(("over", "action"), [("round", 0), ("batch", 1)])
def test_ppo_weighs_a_rare_loss_in_full(over, action):
    ppo = canter.PPO(
        hidden=(8,), batch_size=16, rollout_steps=1024, epochs=2, standardize_over=over
    )
    run = canter.train(ppo, partial(gamble, 100), steps=3072, n_envs=1, **QUIET)
    assert run.policy.act([0]) == action


class Herding(Parallel):
    """Two agents push one point, and are paid for keeping it near 0."""

    possible_agents, observations = ["agent_0", "agent_1"], ANY((2,), np.float64)

    def __init__(self, scale=1, shift=0, reward=1):
        self.units = scale, shift, reward

    def begin(self):
        self.place = self.rng.uniform(-1, 1)

    def observe(self, agent):
        return np.array([self.place, self.t]) * self.units[0] + self.units[1]

    def move(self, actions):
        self.place += 0.2 * (sum(actions.values()) - 1)
        rewards = dict.fromkeys(actions, -abs(self.place) * self.units[2])
        return rewards, self.agents * int(abs(self.place) > 1), self.agents * (self.t == 5)


@pytest.mark.parametrize("name", ["mappo", "vdn", "qmix", "dqn"])
def test_several_agents_learn_the_same_in_any_units(name):
    own, *others = (
        canter.train(small(name), partial(Herding, *units), steps=80, compile=False, **QUIET)
        for units in ((), (2.0**20, 1e6, 2.0**-20), (2.0**-20, -1, 2.0**20))
    )
    assert own.learner.engine.updates
    for other in others:
        weights = (dict(run.learner.named_parameters()) for run in (own, other))
        torch.testing.assert_close(*weights, rtol=1e-2, atol=1e-3)


class Solved(Chain):
    """Each step pays 1, but for the first ``falls`` episodes, which terminate."""

    def __init__(self, falls):
        super().__init__(TWO, 8)
        self.falls = falls

    def begin(self):
        self.falls, self.terminates = self.falls - 1, self.falls > 0
        return super().begin()


class Paid(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 0.1 * self.np_random.normal()


@pytest.mark.parametrize(
    ("env", "slows"),
    [(lambda: Solved(2), True), (lambda: Solved(0), False), (lambda: Paid(Solved(2)), False)],
)
def test_ppo_slows_down_only_once_nothing_is_left_to_learn(env, slows):
    ppo = small("ppo", gamma=0.5, lr=0.02, advantage_floor=1)
    run = canter.train(ppo, env, steps=1280, n_envs=1, log_every=64, **QUIET)
    shares = [share for _, share in run.metrics["policy/step_share"]]
    counted = run.policy.prepare.leaves[0][1].moments.count
    assert shares[0] == 1
    assert (shares[-1] < 0.1 and counted < 640) if slows else (min(shares), counted) == (1, 1280)
