"""An evaluation plays the same episodes for anyone, in the env's units, and changes no training."""

import random
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from drifting import (
    DRAWS,
    Days,
    LockedDays,
    Noisy,
    Promoting,
    SavedDays,
    Seasons,
    Simulator,
    Tape,
    _hidden_draw,
    _torch_draw,
)
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import DISCRETE, Bandit, StopAt, assert_same_bits, small

import canter

TRAIN = {"steps": 96, "eval_every": 48, "progress": False, "compile": False}


def untrained(env):
    with canter.make_envs(env, workers=0) as envs:
        return canter.PPO(hidden=(4,)).build(envs.spec, compile=False).policy


def always(action, env):
    policy = untrained(env)
    policy.network.body[-1].bias.data[action] = 100.0
    return policy


CALENDARS = {
    "saved": SavedDays,
    "unsaved": Days,
    "by steps": Tape,
    "instance": SavedDays(),
    "uncopyable": LockedDays(),
    "vector": lambda: SyncVectorEnv([Days] * 3),
    "stacked": lambda: wrappers.FrameStackObservation(SavedDays(), 2),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_every_player_gets_each_of_ten_days_every_time(name):
    env = CALENDARS[name]
    for player in (lambda obs: 0, untrained(env), lambda obs: 1):
        returns = canter.evaluate(player, env).returns
        assert sorted(returns) == list(range(10))
        assert name in ("vector", "uncopyable", "instance") or returns.tolist() == list(range(10))


@pytest.mark.parametrize("name", DISCRETE)
def test_the_curve_of_an_env_that_moves_on_is_flat(name):
    run = canter.train(small(name), SavedDays, **TRAIN)
    assert [score.mean for score in (*run.evaluations, run.score)] == [4.5] * 4


def test_an_env_that_moves_on_at_the_end_of_a_long_episode_plays_each_day():
    class Long(Days):
        day = 0

        def reset(self, *, seed=None, options=None):
            self.t = 0
            return np.zeros(2, np.float32), {}

        def step(self, action):
            self.t += 1
            self.day += (over := self.t == 288)
            return np.zeros(2, np.float32), float(over * self.day), over, False, {}

    assert canter.evaluate(lambda obs: 0, Long, 3).returns.tolist() == [1, 2, 3]


def test_an_instance_that_has_been_trained_in_plays_the_days_that_its_run_did():
    env = Days()
    run = canter.train(small("ppo"), env, **TRAIN, eval_episodes=3)
    assert canter.evaluate(lambda obs: 0, env, 3).returns.tolist() == run.score.returns.tolist()
    env.day = 6
    assert canter.evaluate(lambda obs: 0, env, 3).returns.tolist() == [7, 8, 9]


def test_what_an_env_draws_without_a_seed_as_it_is_made_is_the_same_each_time():
    def make():
        return wrappers.TransformReward(Days(), partial(np.add, np.random.default_rng().random()))

    assert len({canter.evaluate(lambda obs: 0, make, 2).mean for _ in range(2)}) == 1


def test_a_trace_that_only_a_good_player_leaves_reaches_no_other_episode():
    for player in (lambda obs: 1, always(1, Promoting)):
        assert canter.evaluate(player, Promoting, 20).returns.tolist() == [1] * 20


def test_state_that_all_copies_share_is_refused_before_training(tmp_path):
    class Shared(Days):
        def reset(self, *, seed=None, options=None):
            Shared.day += 1
            self.t = 0
            return np.zeros(2, np.float32), {}

    with pytest.raises(canter.UsageError, match=r"shares Shared\.day among its copies"):
        canter.train(small("ppo"), Shared, out=tmp_path / "run", **TRAIN)
    assert not (tmp_path / "run").exists()


def test_an_eval_env_that_cannot_be_had_afresh_is_refused():
    drifting, shared = Days(), Days()
    drifting.lock = threading.Lock()
    for env, eval_env, message in (
        (Days, drifting, "moves on from episode to episode"),
        (locked := LockedDays(), locked, "the very LockedDays that trains"),
        (lambda: shared, lambda: shared, "the same env twice"),
    ):
        with pytest.raises(canter.UsageError, match=message):
            canter.train(small("ppo"), env, eval_env=eval_env, n_envs=1, **TRAIN)


def far_from_zero():
    """Pays for saying whether the observation, near 1,000, is above its mean."""

    class Far(Days):
        def reset(self, *, seed=None, options=None):
            gym.Env.reset(self, seed=seed)
            self.x = self.np_random.choice([-1.0, 1.0])
            return np.float32([1000 + self.x, 7]), {}

        def step(self, action):
            return np.float32([1000 + self.x, 7]), 100.0 * (action == (self.x > 0)), True, False, {}

    return Far()


def clip_obs(env):
    return wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), None)


def clip_reward(env):
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


NORMALIZED = {
    "wrappers": {"wrappers": [wrappers.NormalizeObservation]},
    "with clips": {
        "wrappers": [wrappers.NormalizeObservation, clip_obs, wrappers.NormalizeReward, clip_reward]
    },
    "in processes": {
        "env": lambda: AsyncVectorEnv(
            [lambda: wrappers.NormalizeReward(wrappers.NormalizeObservation(far_from_zero()))] * 2
        )
    },
    "vector": {
        "env": lambda: wrappers.vector.NormalizeReward(
            wrappers.vector.NormalizeObservation(SyncVectorEnv([far_from_zero] * 8))
        )
    },
}


@pytest.mark.parametrize("kind", NORMALIZED)
@pytest.mark.parametrize("name", ["ppo", pytest.param("dqn", marks=pytest.mark.slow)])
def test_a_normalizer_bends_no_score_and_the_saved_policy_works(name, kind, tmp_path):
    making = {"env": far_from_zero, **NORMALIZED[kind]}
    algorithm = small(name, normalize_obs=False, lr=0.01)
    longer = {"steps": 384 if name == "ppo" else 1024, "eval_every": 0}
    run = canter.train(algorithm, **making, **TRAIN | longer, out=tmp_path)
    policy = canter.load(tmp_path)
    scores = run.score, canter.evaluate(policy, **making), canter.evaluate(policy, far_from_zero)
    assert [score.mean for score in scores] == [100] * 3
    assert policy.act(np.float32([[999, 7], [1001, 7]])).tolist() == [0, 1]


def test_a_fitted_normalizer_is_kept_for_a_player_that_is_not_canters():
    env = wrappers.NormalizeObservation(far_from_zero())
    for seed in range(200):
        env.reset(seed=seed)
    assert canter.evaluate(lambda obs: int(obs[0] > 0), env, 40).mean == 100


class RunningMean(gym.ObservationWrapper):
    mean = 0.0

    def observation(self, obs):
        self.mean = 0.9 * self.mean + 0.1 * obs
        return obs - self.mean


class RunningScale(gym.RewardWrapper):
    total = 1.0

    def reward(self, reward):
        self.total += abs(reward)
        return reward / self.total


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        ([RunningScale], "by what it has seen in earlier episodes"),
        ([RunningMean], "by what it has seen in earlier episodes"),
        ([wrappers.NormalizeObservation, RunningMean], "RunningMean reads what NormalizeObs"),
    ],
)
def test_statistics_that_cannot_be_passed_over_are_refused(stack, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.train(small("ppo"), Noisy, wrappers=stack, **TRAIN)


def global_states():
    return random.getstate(), np.random.get_state()[1:], torch.get_rng_state().tolist()


@pytest.mark.parametrize("draw", [*DRAWS.values(), _torch_draw, _hidden_draw])
def test_an_env_that_draws_from_shared_generators_repeats_and_resumes(draw):
    train = partial(canter.train, small("ppo"), partial(Noisy, draw), **TRAIN, eval_episodes=2)
    np.random.normal()  # which leaves the second of its pair behind
    before, whole = global_states(), train(workers=0)
    np.testing.assert_equal(global_states(), before)
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    resumed = canter.resume(train(workers=0, callbacks=[StopAt(48)]), callbacks=[])
    assert_same_bits(resumed.learner, whole.learner)
    assert resumed.score.returns.tolist() == whole.score.returns.tolist()


def test_an_env_that_seeds_the_global_generators_draws_what_it_would_alone():
    class Seeding(Noisy):
        def reset(self, *, seed=None, options=None):
            np.random.seed(seed)
            return super().reset(seed=seed)

    env, by_hand = Seeding(DRAWS["numpy"]), []
    for seed in range(3):
        env.reset(seed=seed)
        by_hand.append(sum(env.step(0)[1] for _ in range(5)))
    score = canter.evaluate(always(0, Noisy), partial(Seeding, DRAWS["numpy"]), seeds=range(3))
    assert score.returns.tolist() == pytest.approx(by_hand)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_evaluation_does_not_rewind_a_simulator_that_seeds_the_global_generators(name):
    made = []

    def make():
        made.append(Simulator())
        made[-1].metadata = {"autoreset_mode": "same_step"}
        return made[-1]

    run = canter.train(small(name), make, **TRAIN | {"eval_every": 12}, eval_episodes=2)
    assert len(set(made[0].starts)) == len(made[0].starts) > 20
    assert_same_bits(run.learner, canter.train(small(name), make, **TRAIN, eval_episodes=0).learner)


def test_a_rule_and_a_policy_play_a_simulators_same_episodes():
    scores = [
        canter.evaluate(player, Simulator, 7) for player in (lambda obs: 1, always(1, Simulator))
    ]
    assert scores[0].returns.tolist() == scores[1].returns.tolist()
    assert len(set(scores[0].returns)) == 7


def test_a_rule_that_draws_from_a_global_generator_has_one_score_and_moves_none():
    before = global_states()
    first, second = (canter.evaluate(lambda obs: random.randrange(2), Noisy) for _ in range(2))
    assert first.returns.tolist() == second.returns.tolist() and len(set(first.lengths)) > 1
    np.testing.assert_equal(global_states(), before)


def test_a_copy_has_its_own_env_in_the_closure_of_a_wrapper():
    core = Days()
    env = wrappers.TransformReward(core, lambda reward: core.t)
    assert canter.evaluate(lambda obs: 0, env).mean == 1 + 2 + 3


def test_an_env_that_does_not_repeat_is_pointed_out_in_the_record(tmp_path):
    env = partial(Bandit, spaces.Discrete(2), lambda *_: random.SystemRandom().random())
    canter.train(small("ppo"), env, out=tmp_path, **TRAIN, eval_episodes=1)
    assert "scores vary by chance" in (tmp_path / "run.json").read_text()


WRAPPERS = [
    *(Seasons, wrappers.NormalizeObservation, wrappers.NormalizeReward),
    *(wrappers.RecordEpisodeStatistics, partial(wrappers.TimeLimit, max_episode_steps=4)),
]
ENVS = st.one_of(
    st.sampled_from([Days, SavedDays, Tape]),
    st.builds(partial, st.just(Noisy), st.sampled_from(list(DRAWS.values())), st.booleans()),
)
STACKS = st.lists(st.integers(0, len(WRAPPERS) - 1), unique=True).map(
    lambda chosen: [WRAPPERS[index] for index in sorted(chosen)]
)


def check_protocol(env, stack, name, seed, workers, eval_workers):
    train = partial(canter.train, small(name), env, wrappers=stack, seed=seed, n_envs=2, **TRAIN)
    run = train(workers=workers, eval_workers=eval_workers, eval_episodes=9)
    assert_same_bits(run.learner, train(workers=0, eval_episodes=0).learner)
    policy = run.policy
    for player, count in ((policy, 0), (lambda obs: policy.act(obs), eval_workers)):
        score = canter.evaluate(player, env, 9, wrappers=stack, workers=count)
        assert score.returns.tolist() == run.score.returns.tolist()


@settings(max_examples=6)
@given(ENVS, STACKS, st.sampled_from(["ppo", "dqn"]), st.integers(0, 99))
def test_equal_players_get_equal_scores_and_training_does_not_notice(env, stack, name, seed):
    check_protocol(env, stack, name, seed, 0, 0)


@pytest.mark.slow
@settings(max_examples=8)
@given(ENVS, STACKS, st.sampled_from(DISCRETE), *[st.integers(0, 2)] * 3)
def test_that_holds_for_any_number_of_workers(env, stack, name, seed, workers, eval_workers):
    check_protocol(env, stack, name, seed, workers, eval_workers)
