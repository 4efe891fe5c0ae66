"""Restoring envs by replay."""

import collections
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs_zoo import Fragile, SelfSaving, Unseeded, Walk, stored, trace

from canter.core.errors import EnvError, UsageError
from canter.envs import make_envs
from canter.envs.restore import journal
from canter.envs.restore.packing import pack, unpack


def resume(env, steps=13, **options):
    """The reasons that a restore gave, and whether the steps that followed were the same."""
    make = partial(make_envs, env, 2, workers=0, **options)
    with make() as envs, make() as fresh:
        trace(envs, steps)
        reasons = fresh.load_state_dict(stored(envs.state_dict()))
        return reasons, trace(fresh, 12, steps) == trace(envs, 12, steps)


class OwnGenerators(Walk):
    def __init__(self):
        super().__init__(None)
        self.python, self.legacy = random.Random(1), np.random.RandomState(2)

    def observe(self):
        return super().observe() + np.float32(self.python.random() + self.legacy.normal())


class CountsResets(Walk):
    def reset(self, *, seed=None, options=None):
        self.offset += 1
        return super().reset(seed=seed)


class Tally(gym.ObservationWrapper):
    seen = 0

    def observation(self, obs):
        self.seen += 1
        return obs + self.seen

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize("mode", ["independent", "consecutive", "repeat"])
@pytest.mark.parametrize("steps", [0, 1, 47])
@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "Pendulum-v1",
        "FrozenLake-v1",
        OwnGenerators,
        lambda: Tally(Walk(None)),
        lambda: gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(Walk(None))),
    ],
)
def test_replay_is_exact(env, steps, mode):
    assert resume(env, steps, env_seeding=mode) == ([], True)


def test_state_that_outlasts_episodes_is_noticed():
    assert resume(CountsResets, 2) == ([], True)
    reasons, same = resume(CountsResets)
    assert "env 0 began a new episode (and so did 1 more)" in reasons[0] and not same


def test_a_failed_replay_begins_the_next_episode():
    with make_envs(Unseeded) as envs, make_envs(Unseeded) as fresh:
        trace(envs, 4)
        assert "another observation" in fresh.load_state_dict(envs.state_dict())[0]
        assert fresh.restarted == [0] and fresh.obs[0][0, 0] == 0
        (episode,) = trace(fresh, 3)[-1]["episodes"]
        assert (episode.length, episode.total_reward) == (3, 3)
        assert episode.seed == trace(envs, 5)[-1]["episodes"][0].seed


@pytest.mark.parametrize("closed", [False, True])
def test_an_env_that_saves_itself_is_asked_and_keeps_its_time_limit(closed):
    make = partial(make_envs, lambda: gym.wrappers.TimeLimit(SelfSaving(100), 9))
    with make() as envs, make() as fresh:
        drawn = trace(envs, 6)[-1]["after"][0][0][1]
        if closed:
            envs.close()
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        assert fresh.call("real_steps") == [0]
        last = trace(fresh, 3)[-1]
    assert (last["next_obs"][0][0][:2], last["truncated"]) == ([9, drawn], [True])
    assert last["episodes"][0].total_reward == 9


def test_a_state_dict_that_cannot_be_stored_gives_a_reason():
    class Opaque(SelfSaving):
        def state_dict(self):
            return {"thing": object()}

    assert "object cannot be stored" in resume(Opaque)[0][0]


def test_after_an_exception_the_same_envs_can_go_back_a_step():
    with make_envs(lambda: Fragile("raise"), 2, workers=0) as envs:
        envs.step((np.array([10, 11]),))
        with pytest.raises(EnvError):
            envs.step((np.array([11, 12]),))
        assert envs.load_state_dict(envs.state_dict()) == []
        assert envs.step((np.array([10, 10]),)).next_obs[0][:, 2].tolist() == [20, 21]


def test_the_journal_stays_bounded(monkeypatch):
    monkeypatch.setattr(journal, "MAX_STEPS", 1500)
    assert resume(partial(Walk, 10**9), 1500) == ([], True)
    with make_envs(partial(Walk, 10**9)) as envs:
        for step in range(3000):
            envs.set_attr("pay", step)
            envs.step((np.array([10]),))
        state = envs.state_dict()
        assert (len(state["journal"]["actions"][0]), len(state["journal"]["calls"])) == (0, 1)
        envs.set_attr("pay", 0)
        assert "too long to replay" in envs.load_state_dict(stored(state))[0]
        assert envs.call("pay") == [2999]


def test_calls_that_cannot_be_kept_give_reasons():
    with make_envs(Walk) as envs:
        envs.set_attr("render_mode", lambda: None)
        assert "'render_mode' is not replayed" in envs.load_state_dict(envs.state_dict())[0]
    with make_envs(partial(Walk, 1)) as envs:
        for _ in range(journal.MAX_CALLS + 100):
            envs.call("shift", 0)
            envs.step((np.array([10]),))
        state = envs.state_dict()
        assert len(state["journal"]["calls"]) < 200
        assert "only the latest are replayed" in envs.load_state_dict(state)[0]


def test_set_attr_passes_a_wrapper_that_only_forwards():
    class Forwarding(gym.Wrapper):
        def __getattr__(self, name):
            return getattr(self.env, name)

    with make_envs(Walk, wrappers=[lambda env: gym.wrappers.TimeLimit(env, 9), Forwarding]) as envs:
        envs.set_attr("pay", 5.0)
        envs.set_attr("_max_episode_steps", 1)
        row = trace(envs, 1)[0]
    assert (row["reward"], row["truncated"]) == ([5.0], [True])


def test_a_state_of_other_envs_is_refused():
    with (
        make_envs(Walk, 2) as two,
        make_envs(Walk) as one,
        pytest.raises(UsageError, match="n_envs"),
    ):
        one.load_state_dict(two.state_dict())


def test_packing_keeps_types():
    value = {
        "plain": [1, 2.5, None, "a", True, float("inf")],
        "tuple": (np.float32(1), np.bool_(True), np.array(3), np.arange(4).reshape(2, 2)),
        "keys": {1: b"bytes", (2, 3): {4}},
        "queue": collections.deque([1], maxlen=3),
    }
    assert repr(unpack(stored(pack(value)))) == repr(value)
    for generator in (np.random.default_rng(1), np.random.RandomState(1), random.Random(1)):
        generator.random()
        assert unpack(stored(pack(generator))).random() == generator.random()
