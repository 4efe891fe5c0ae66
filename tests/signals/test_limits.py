"""Bounds on a cost."""

from functools import partial

import numpy as np
import pytest
import torch
from probes import QUIET, small
from signal_envs import Budget, Dear, Follow, follow

import canter
from canter import Linear, UsageError

SLOW = pytest.mark.slow
EAGER = {**QUIET, "compile": False}


@pytest.mark.parametrize(
    ("name", "steps"), [("ppo", 12_000), pytest.param("sac", 30_000, marks=SLOW)]
)
def test_the_constrained_optimum_is_found(name, steps):
    own = (
        {"rollout_steps": 128} if name == "ppo" else {"updates_per_step": 0.5, "target_entropy": -4}
    )
    options = small(name, lr=Linear(5e-3, 0), **own)
    run = canter.train(options, Budget, limits={"cost": 0.5}, steps=steps, **QUIET)
    action = run.policy.act([0])
    assert action @ (1, 2) == pytest.approx(np.sqrt(2.5), rel=0.1) and action @ action < 0.6
    assert np.mean([x for _, x in run.metrics["train/cost"][-20:]]) == pytest.approx(0.5, rel=0.1)


def test_the_multiplier_rises_as_far_as_it_takes():
    options = small("ppo", lr=Linear(5e-3, 0), rollout_steps=128)
    run = canter.train(options, Dear, limits={"cost": 20.1}, steps=12_000, **QUIET)
    assert max(x for _, x in run.metrics["multiplier/cost"]) > 3
    assert abs(run.policy.act([0])[0]) < 0.45


def test_a_logs_cost_is_read_for_its_limit(tmp_path):
    rows = [f"0,0.1,0.2,0.5,0,1,{cost}" for cost in range(9)]
    (tmp_path / "log.csv").write_text(
        "\n".join(["obs,action_0,action_1,reward,next_obs,terminated,cost", *rows])
    )
    run = canter.train(
        small("sac"), Budget, data=tmp_path / "log.csv", limits={"cost": 1}, steps=66, **EAGER
    )
    assert run.status == "finished"


def test_a_limit_that_is_far_off_changes_nothing():
    train = partial(canter.train, small("ppo"), Budget, steps=256, **EAGER)
    run = train(limits={"cost": 50})
    assert {x for _, x in run.metrics["multiplier/cost"]} == {0}
    torch.testing.assert_close(run.policy.state_dict(), train().policy.state_dict(), rtol=0, atol=0)


def test_it_works_the_same_in_any_units():
    def weights(pay, charge):
        given = {"limits": {"cost": 0.1 * charge}, "steps": 256, **EAGER}
        run = canter.train(small("ppo"), partial(Budget, pay, charge), **given)
        assert run.metrics["multiplier/cost"][-1][1] > 0
        return dict(run.policy.network.state_dict())

    torch.testing.assert_close(weights(2.0**10, 2.0**-8), weights(1, 1), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "name", ["dqn", pytest.param("pqn", marks=SLOW), pytest.param("trpo", marks=SLOW)]
)
def test_a_limit_of_nothing_keeps_a_discrete_policy_from_the_cost(name):
    steps = 600 if name == "dqn" else 4000
    run = canter.train(small(name), partial(Follow, True), limits={"cost": 0}, steps=steps, **EAGER)
    assert run.policy.act({"cue": [1], "side": [1]}) == 0


def test_the_cost_critic_learns_the_discounted_cost():
    """The policy stays at random, so each step costs a half."""
    options = small("ppo", lr=0, gamma=0.5, rollout_steps=256)
    run = canter.train(options, partial(Follow, True), limits={"cost": 9}, steps=4096, **EAGER)
    critic = run.learner._signals.terms[0].model
    value = critic.unit * critic.value((torch.ones(1, 1),) * 2)
    assert value.item() == pytest.approx(0.5 / (1 - 0.5), abs=0.15)


class Script:
    """Before each evaluation, it sets what the policy does."""

    def __init__(self, *actions):
        self.actions = actions

    def on_round(self, context):
        last = context.learner.policy.network.body[-1]
        last.weight.data.zero_()
        last.bias.data[:] = torch.tensor(self.actions[context.step // 64 - 1])


def scripted(limit, *actions, **settings):
    given = {"limits": {"cost": limit}, "callbacks": [Script(*actions)], "steps": 64 * len(actions)}
    return canter.train(
        small("ppo"), Budget, **{**EAGER, "eval_every": 64, "eval_episodes": 1}, **given, **settings
    )


def test_the_best_policy_is_the_best_within_the_limits(notices, tmp_path):
    run = scripted(0.3, (0.1, 0.1), (0, 0.5), (0, 0.9), (0.2, 0.2), (1.0, 1), out=tmp_path)
    assert (run.best_score.mean, run.best_score.value("cost")) == (1, 0.25)
    assert not any("limits" in line for line in notices)
    (last,), (best,) = (canter.report(tmp_path, best=best).table for best in (False, True))
    assert (last["mean cost"], best["mean cost"]) == (2, 0.25)
    assert "mean cost" in str(canter.report(tmp_path))
    assert [
        "over its limits" in str(canter.report(tmp_path, best=x).warnings) for x in (False, True)
    ] == [True, False]


def test_a_run_says_if_no_policy_was_within_them_and_stops_for_none_that_is_not(notices):
    run = scripted(-1, (0, 0.5), (0, 0.9), stop_at=0.5)
    assert run.status == "finished" and run.best_score.value("cost") == 0
    assert any("no policy was within the limits" in line for line in notices)


def test_what_cannot_be_limited_is_refused_with_the_remedy():
    with canter.make_envs(Follow, 1, workers=0) as envs, pytest.raises(UsageError, match="by hand"):
        learner, buffer = small("ppo").build(envs.spec), small("ppo").make_buffer(envs.spec)
        canter.OnPolicyTrainer(
            learner, canter.Collector(learner.policy, envs, buffer), limits={"cost": 1}
        )
    train = partial(
        canter.train,
        small("ppo"),
        Budget,
        eval_env=Budget,
        steps=8,
        **{**EAGER, "eval_episodes": 1},
    )
    assert train(limits={"cost": 1}).status == "finished"
    with pytest.raises(UsageError, match="eval_env gave no 'cots'"):
        train(limits={"cots": 1})
    uncosted = canter.record(follow, Follow, steps=8)
    for algorithm, given, remedy in [
        ("ppo", {"limits": {"cost": "low"}}, "must be a number"),
        ("ppo", {"limits": {"c*": 1}}, "in full"),
        ("ppo", {"limits": {"cots": 1}}, "cots"),
        ("sac", {"limits": {"cost": 1}, "data": uncosted}, "or load it, with step_keys"),
        ("iql", {"limits": {"cost": 1}, "data": uncosted}, "Use PPO or SAC"),
    ]:
        with pytest.raises(UsageError, match=remedy):
            canter.train(small(algorithm), Follow, steps=64, **given, **EAGER)
