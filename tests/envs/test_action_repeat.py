"""A held action gives what stepping the env by hand with it gives."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs_zoo import Masked, SelfSaving, Walk, stored, trace
from games import Nim
from probes import QUIET, assert_same_bits, small
from torch_envs import Boat, Ferry

import canter
from canter import UsageError
from canter.cli.main import main
from canter.testing.probes import StopAt


class Tabled(Boat):
    """A step after its end would read past its table."""

    prices = torch.arange(7.0)
    max_steps = 7

    def reset(self, rng):
        return super().reset(rng) | {"t": torch.zeros(rng.n_envs, dtype=torch.int64)}

    def step(self, state, action, rng):
        after, reward, ended, keys = super().step(state, action, rng)
        return after | {"t": state["t"] + 1}, reward + self.prices[state["t"]], ended, keys


class Scaling(gym.Wrapper):
    def step(self, action):
        action *= 0.5
        *rest, info = self.env.step(action)
        return *rest, {**info, "cost": abs(action[0])}


def by_hand(env, seed, actions, times):
    """Each decision's last observation, reward, two flags and cost."""
    env.reset(seed=seed)
    for action in actions:
        total = cost = 0
        for _ in range(times):
            obs, reward, terminated, truncated, info = env.step(np.array(action, np.float32))
            total, cost = total + reward, cost + float(info["cost"])
            if terminated or truncated:
                break
        yield [*obs, total, terminated, truncated, cost]


def pendulum():
    return Scaling(gym.make("Pendulum-v1", max_episode_steps=7))


@pytest.mark.parametrize("times", [2, 3])
@pytest.mark.parametrize(
    ("env", "alone"), [(pendulum, pendulum), (Tabled, Tabled.as_gymnasium)], ids=["gym", "torch"]
)
def test_a_decision_is_the_steps_up_to_an_end(env, alone, times):
    with canter.make_envs(env, 6, workers=0, action_repeat=times, step_keys=["cost"]) as envs:
        rows = trace(envs, 12)
    episodes = [(t, x) for t, row in enumerate(rows) for x in row["episodes"]]
    assert len(episodes) >= 18 and max(x.length for _, x in episodes) == -(-7 // times)
    for t, episode in episodes:
        own, i = rows[t + 1 - episode.length : t + 1], episode.env
        names = "reward", "terminated", "truncated"
        found = [
            [*x["next_obs"][0][i], *(x[name][i] for name in names), x["extras"]["cost"][i]]
            for x in own
        ]
        wanted = [*by_hand(alone(), episode.seed, [x["action"][0][i] for x in own], times)]
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-6)
        assert episode.total_reward == pytest.approx(sum(x[-4] for x in wanted), abs=1e-5)
        assert episode.info["cost"] == pytest.approx(sum(x[-1] for x in wanted), abs=1e-5)


@pytest.mark.parametrize("env", [partial(Walk, 9), partial(SelfSaving, 9), Boat])
def test_an_episode_is_restored_and_its_stack_has_a_frame_for_each_decision(env):
    make = partial(canter.make_envs, env, 2, workers=0, action_repeat=2, frame_stack=2)
    with make() as envs, make() as fresh:
        trace(envs, 2)
        assert env is Boat or envs.obs[0][0, :, 0].tolist() == [2, 4]
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        assert trace(fresh, 2) == trace(envs, 2)


def test_a_policy_and_its_data_keep_the_repeat(tmp_path, capsys):
    settings = {**QUIET, "steps": 80, "action_repeat": 4, "compile": False}
    whole = canter.train(small("sac"), "Pendulum-v1", **settings)
    canter.train(
        small("sac"), "Pendulum-v1", out=tmp_path / "a", callbacks=[StopAt(70)], **settings
    )
    assert_same_bits(whole.learner, canter.resume(tmp_path / "a", callbacks=[]).learner)
    policy, play = canter.load(tmp_path / "a"), partial(canter.evaluate, env="Pendulum-v1")
    assert (
        play(policy, episodes=1).lengths
        == [50]
        == play(policy.act, episodes=1, action_repeat=4).lengths
    )
    assert play(policy, episodes=1, action_repeat=1).lengths == [200]
    assert main(["record", str(tmp_path / "a"), str(tmp_path / "data"), "--episodes", "2"]) == 0
    data = canter.Dataset.load(tmp_path / "data")
    clone = canter.train(small("bc"), data=data, steps=2, **QUIET).policy
    assert (len(data), play(clone, episodes=1).lengths) == (100, [50])
    for _ in range(2):  # the second finds the folder that the first has left
        again = {"init": policy, "out": tmp_path / "b", "if_exists": "resume", "steps": 2}
        tuned = canter.train(small("sac"), "Pendulum-v1", **again, **QUIET).policy
        assert tuned.spec.action_repeat == 4
    with canter.make_envs("Pendulum-v1") as envs, pytest.raises(UsageError, match="has action_r"):
        canter.Collector(policy, envs)


@pytest.mark.parametrize(("own", "other"), [(1, 4), (4, 1), (2, 4)])
def test_data_of_one_repeat_is_mixed_with_no_other(own, other):
    ours, theirs = (
        canter.record(lambda _: [0.5], "Pendulum-v1", steps=5, action_repeat=x)
        for x in (own, other)
    )
    train = partial(canter.train, data=ours, action_repeat=other, steps=2, **QUIET)
    for use in (
        partial(train, small("sac"), "Pendulum-v1"),
        partial(train, small("bc")),
        partial(canter.Dataset.concatenate, [theirs, ours]),
    ):
        with pytest.raises(UsageError, match=f"has action_repeat={own}, and so fits no"):
            use()
    log = canter.Dataset.from_arrays(*ours.obs, *ours.action, spec=theirs.spec)
    assert len(log.for_spec(theirs.spec)) == 5


@pytest.mark.parametrize("backend", ["traced", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_torch_env_holds_actions_inside_its_graph(backend, notices):
    settings = {**QUIET, "steps": 256, "eval_episodes": 4, "action_repeat": 3, "compile": backend}
    run = canter.train(small("ppo"), Tabled, **settings)
    assert not notices and max(run.score.lengths) == 3
    seeds = [episode.seed for episode in run.score.episodes]
    slowly = canter.evaluate(run.policy, Tabled, seeds=seeds, wrappers=[gym.Wrapper])
    np.testing.assert_allclose(run.score.returns, slowly.returns, rtol=1e-5)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (partial(Masked, "info"), "may cease to be legal"),
        (Ferry, "may cease to be legal"),
        (Nim, "needs a single gymnasium.Env"),
        (lambda: gym.make_vec("CartPole-v1", 2), "needs a single gymnasium.Env"),
    ],
)
def test_what_cannot_hold_an_action_is_refused(env, message):
    with pytest.raises(UsageError, match=message):
        canter.make_envs(env, action_repeat=2)
