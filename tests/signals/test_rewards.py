"""Rewards that are added in training."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import ALL, OFFLINE, QUIET, action_space, small
from signal_envs import Budget, Follow, Leftwards, Line, follow, follow_discretely

import canter
from canter import AMP, DIAYN, E3B, GAIL, RND, Linear, UsageError, parts
from canter.algorithms.sampling import Sampler
from canter.buffers.gathering import gathered
from canter.core.batches import Batch, each_array

SLOW = pytest.mark.slow
EAGER = {**QUIET, "compile": False}
RIGHT = {"cue": [1], "side": [1]}


def policy_of(env, n_envs=1):
    with canter.make_envs(env, n_envs, workers=0) as envs:
        return small("ppo").build(envs.spec).policy


@pytest.mark.parametrize(
    "name",
    [x if x in ("ppo", "dqn") else pytest.param(x, marks=SLOW) for x in ALL if x not in OFFLINE],
)
def test_every_algorithm_learns_from_a_users_reward_and_is_scored_by_the_envs(name):
    discrete, options = isinstance(action_space(name), spaces.Discrete), small(name, gamma=0.5)
    steps = 1500 if options.family == "on_policy" else 300
    given = {"rewards": [Leftwards()], "env_reward": 0, "steps": steps, **EAGER, "eval_episodes": 4}
    run = canter.train(options, partial(Follow, discrete), **given)
    assert np.ravel(run.policy.act(RIGHT))[0] < (0.5 if discrete else 3.5)
    assert run.score.mean == canter.evaluate(run.policy, partial(Follow, discrete), 4).mean
    assert run.metrics["reward/leftwards"]


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_weight_means_the_same_in_any_units(name):
    def weights(unit, paid):
        given = {"rewards": [Leftwards(unit=unit)], "steps": 128, **EAGER}
        run = canter.train(small(name), partial(Follow, True, paid), **given)
        return dict(run.policy.network.state_dict())

    torch.testing.assert_close(weights(2.0**-12, 2.0**9), weights(1.0, 1.0), atol=1e-4, rtol=1e-3)


def test_an_env_reward_of_0_has_no_say():
    given = {"rewards": [Leftwards()], "env_reward": 0, "steps": 128, **EAGER}
    runs = (canter.train(small("ppo"), partial(Follow, paid=x), **given) for x in (1.0, -30.0))
    torch.testing.assert_close(*(x.policy.state_dict() for x in runs), atol=0, rtol=0)


def test_a_replay_pays_each_step_of_a_return_anew_when_it_is_drawn(monkeypatch):
    found, draw = [], Sampler.draw

    def spy(sampler, replay):
        drawn = draw(sampler, replay)
        factor = float(sampler._parts[1].root._signals.terms[0].factor)
        weight = sampler._parts[1].clock.read(Linear(3, 1))
        for position, paid in zip(drawn.arguments[0], gathered(drawn).reward, strict=True):
            rows = np.arange(position, min(position + 2, position // 4 * 4 + 4, replay.added))
            each = 0.5 * replay.column("reward", rows)
            each -= weight * factor * replay.column("action", rows)[:, 0]
            found.append((paid, each @ 0.9 ** np.arange(len(rows))))
        return drawn

    monkeypatch.setattr(Sampler, "draw", spy)
    given = {"rewards": [Leftwards(weight=Linear(3, 1))], "env_reward": 0.5, "steps": 70}
    canter.train(small("dqn", n_step=2), partial(Follow, True), **given, **EAGER)
    np.testing.assert_allclose(*zip(*found, strict=True), atol=1e-5)
    assert len({round(float(x), 3) for x, _ in found}) > 12


def test_e3b_pays_what_inverting_each_episodes_covariance_gives():
    model, rng = E3B(features=5).build(policy_of(Line, 2)), np.random.default_rng(0)
    obs, first = torch.randn(12, 1), torch.tensor(rng.random(12) < 0.25) | (torch.arange(12) < 2)
    with torch.no_grad():
        halves = (Batch(next_obs=(obs[x],), first=first[x]) for x in (slice(4), slice(4, 12)))
        paid, features = torch.cat([*map(model.reward, halves)]), model.features((obs,)).double()
    seen = [[], []]
    for row, new in enumerate(features):
        seen[row % 2] = before = [] if first[row] else seen[row % 2]
        covariance = 0.1 * torch.eye(5) + sum(torch.outer(x, x) for x in before)
        wanted = new @ covariance.double().inverse() @ new
        assert paid[row].item() == pytest.approx(wanted.item(), rel=1e-3)
        before.append(new)


def test_rnd_pays_less_where_it_has_been():
    run = canter.train(small("ppo", lr=0), Line, rewards=[RND()], steps=1024, **EAGER)
    with torch.no_grad():
        near, far = run.learner._signals.terms[0].model.reward(
            Batch(next_obs=(torch.tensor([[0.0], [1]]),))
        )
    assert 0 < 10 * near < far


@SLOW
@pytest.mark.parametrize("reward", [RND(), None])
def test_curiosity_finds_a_reward_that_chance_does_not(reward):
    given = {"rewards": [reward] * bool(reward), "steps": 12_000, **QUIET}
    run = canter.train(small("ppo", lr=1e-3, rollout_steps=256), partial(Line, 0.75), **given)
    assert any(paid > 0.3 for _, paid in run.metrics["train/return"]) == bool(reward)


@pytest.mark.parametrize(
    ("name", "discrete"), [("ppo", True), pytest.param("sac", False, marks=SLOW)]
)
def test_gail_learns_what_was_demonstrated(name, discrete):
    env = partial(Follow, discrete)
    data = canter.record(follow_discretely if discrete else follow, env, steps=20)
    given = {"rewards": [GAIL(data)], "env_reward": 0, "steps": 1500 if discrete else 3000}
    run = canter.train(small(name, gamma=0.5, lr=2e-3), env, **given, **EAGER)
    assert canter.evaluate(run.policy, env, 8).mean > 3


@pytest.mark.parametrize("pace", [-0.04, pytest.param(0.04, marks=SLOW)])
def test_amp_learns_a_pace_from_a_clip_of_observations(pace):
    given = {"rewards": [AMP([pace * np.arange(11.0)[:, None]])], "env_reward": 0, "steps": 8000}
    run = canter.train(small("ppo", lr=2e-3), Line, **given, **EAGER)
    (episode,) = canter.evaluate(run.policy, Line, 1, transitions=True).transitions
    assert episode["obs"][-1, 0] == pytest.approx(9 * pace, abs=0.15)


def test_a_folder_is_not_taken_up_with_other_clips(tmp_path):
    train = partial(
        canter.train, small("ppo"), Line, steps=8, out=tmp_path, if_exists="resume", **EAGER
    )
    for _ in range(2):
        train(rewards=[AMP([np.zeros((5, 1))])])
    with pytest.raises(UsageError, match="AMP's data has changed"):
        train(rewards=[AMP([np.ones((5, 1))])])


def test_demonstrations_that_terminate_make_each_step_cost():
    def paid(env, kind):
        data = canter.record(lambda _: np.zeros(env.action_space.shape), env, steps=20)
        batch = data.batch(np.arange(9), (policy := policy_of(env)).layout, 0.9)
        steps = Batch(each_array(torch.tensor, batch))
        return kind(data).build(policy).reward(steps)

    for kind in GAIL, AMP:
        assert (paid(Line(), kind) > 0).all() and (paid(Budget(), kind) < 0).all()


def test_diayns_skills_go_their_own_ways_and_the_policy_takes_one(tmp_path):
    given = {"rewards": [DIAYN(skills=2)], "env_reward": 0, "steps": 2500, "out": tmp_path}
    canter.train(small("ppo"), Line, **given, **EAGER)
    policy = canter.load(tmp_path)
    pushes = [policy.act({"obs": [0], "skill": skill})[0] for skill in (0, 1)]
    assert min(pushes) < -0.5 and max(pushes) > 0.5
    episodes = canter.evaluate(policy, Line, 12, transitions=True).transitions
    assert {tuple(np.unique(x["obs"]["skill"])) for x in episodes} == {(0,), (1,)}


@parts.options
class Shapeless(Leftwards):
    def build(self, policy):
        model = super().build(policy)
        model.reward = lambda steps: steps.action
        return model


def test_what_is_no_reward_is_refused_with_the_remedy():
    for algorithm, given, remedy in [
        ("ppo", {"rewards": ["rdn"]}, "Did you mean 'rnd'"),
        ("ppo", {"rewards": [RND]}, r"Pass RND\(\)"),
        ("ppo", {"rewards": [len]}, "subclass of canter.parts.Reward"),
        ("ppo", {"rewards": ["e3b", "wieght=2"]}, "Did you mean 'weight'"),
        ("ppo", {"rewards": [GAIL()]}, "needs demonstrations"),
        (
            "ppo",
            {"rewards": [GAIL(canter.record(follow, Follow, steps=4))]},
            "for GAIL, .* does not fit",
        ),
        ("ppo", {"rewards": [AMP([3])]}, "list of clips"),
        ("ppo", {"rewards": [RND(keys=["x"])]}, "RND's keys"),
        ("ppo", {"rewards": [DIAYN(keys=["skill"])]}, "must guess"),
        ("ppo", {"rewards": [DIAYN()], "frame_stack": 2}, "cannot be stacked"),
        ("ppo", {"rewards": [DIAYN(), AMP([])]}, "no demonstration has"),
        ("ppo", {"rewards": [DIAYN()], "init": policy_of(Line)}, "init takes no skill"),
        ("ppo", {"rewards": [DIAYN(), DIAYN()]}, "Keep one"),
        ("ppo", {"rewards": [Shapeless()]}, "one number for each"),
        ("ppo", {"rewards": [parts.Reward()]}, "needs a build"),
        ("ppo", {"env_reward": 0}, "Add rewards="),
        ("bc", {"rewards": [RND()], "teacher": len}, "Use PPO or SAC"),
    ]:
        with pytest.raises(UsageError, match=remedy):
            canter.train(small(algorithm), Line, steps=64, **given, **EAGER)
