"""What PyTorch's users do to a learner, in a loop of their own or in a callback."""

import copy
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from games import Nim
from probes import QUIET, Encoder, assert_same_bits, classic_env, small

import canter
from canter import parts
from canter.testing.comparing import assert_same_files, differing
from canter.testing.probes import StopAt


class Loop:
    def __init__(self, algorithm, env, **settings):
        envs = canter.make_envs(env, n_envs=2, workers=0)
        self.learner = algorithm.build(envs.spec, **settings)
        self.buffer = algorithm.make_buffer(envs.spec)
        self.collector = canter.Collector(self.learner.policy, envs, self.buffer)

    def go(self, rounds, between=lambda learner: None):
        for _ in range(rounds):
            between(self.learner)
            self.collector.collect(steps=34)
            between(self.learner)
            self.learner.update(self.buffer)
            if self.learner.options.family == "on_policy":
                self.buffer.clear()
        return self.learner


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ppo", {}),
        ("sac", {"buffer_size": 50, "n_step": 2}),
        ("dqn", {"buffer_size": 50, "compact_replay": True, "prioritized": True}),
    ],
)
def test_a_loop_goes_on_exactly_from_its_two_states(name, options, tmp_path):
    first, second = (Loop(small(name, **options), classic_env(name)) for _ in range(2))
    torch.save(first.go(2).state_dict(), tmp_path / "learner")
    state = first.collector.state_dict()
    first.go(2)  # which must leave that state alone
    torch.save(state, tmp_path / "collector")
    second.learner.load_state_dict(torch.load(tmp_path / "learner", weights_only=False))
    state = torch.load(tmp_path / "collector", weights_only=False)
    assert second.collector.load_state_dict(state) == []
    assert_same_bits(first.learner, second.go(2))


@pytest.mark.parametrize("other", [{"buffer_size": 20}, {"compact_replay": True}])
def test_a_collectors_state_must_fit_its_buffer(other):
    loop = Loop(small("dqn"), "CartPole-v1")
    loop.go(1)
    with pytest.raises(canter.UsageError, match="does not fit this replay buffer"):
        Loop(small("dqn", **other), "CartPole-v1").collector.load_state_dict(
            loop.collector.state_dict()
        )


@pytest.mark.parametrize("compact", [False, True])
def test_a_replays_own_state_holds_its_rows(compact):
    dqn = small("dqn", buffer_size=50, compact_replay=compact)
    first, second = Loop(dqn, "CartPole-v1"), Loop(dqn, "CartPole-v1")
    first.go(2)
    second.buffer.load_state_dict(first.buffer.state_dict())
    ours, theirs = (x.buffer.sample(99, np.random.default_rng(0), 0.9, 3) for x in (first, second))
    assert ours.reward.min() >= 1
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    other = Loop(dqn, "Acrobot-v1").buffer
    with pytest.raises(canter.UsageError, match="does not fit this replay buffer"):
        other.load_state_dict(first.buffer.state_dict())
    assert not len(other)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_trainer_refuses_a_collector_of_another_policy(name):
    loop = Loop(small(name), "CartPole-v1")
    collector = canter.Collector(
        copy.deepcopy(loop.learner.policy), loop.collector.envs, loop.buffer
    )
    trainer = canter.OnPolicyTrainer if name == "ppo" else canter.OffPolicyTrainer
    with pytest.raises(canter.UsageError, match="Give it learner.policy itself"):
        trainer(loop.learner, collector, steps=10)


def test_a_change_between_intervals_survives_a_crash(tmp_path):
    def run(out, size=80):
        loop = Loop(small("dqn", buffer_size=size), "CartPole-v1")
        settings = {"steps": 160, "eval_every": 40, "checkpoint_every": 40, "progress": False}
        for interval in canter.OffPolicyTrainer(
            loop.learner, loop.collector, out=tmp_path / out, if_exists="resume", **settings
        ):
            with torch.no_grad():
                loop.learner.policy.network.body[-1].weight.mul_(0.5)
            if out == "whole" and interval.step == 120:  # what a kill here would leave
                shutil.copytree(tmp_path / out, tmp_path / "killed")
        return loop.learner

    whole = run("whole")
    with pytest.raises(canter.UsageError, match="buffer_size has changed"):
        run("killed", size=20)
    with pytest.raises(canter.StorageError, match="give that if_exists='resume'"):
        canter.train("dqn", "CartPole-v1", steps=8, out=tmp_path / "killed", if_exists="resume")
    assert_same_bits(whole, run("killed"))


def test_zeroed_buffers_are_a_fresh_optimiser():
    loop = Loop(small("dqn"), "CartPole-v1")
    fresh = copy.deepcopy(loop.learner.optimizer.state_dict())
    assert all(buffer.any() for buffer in loop.go(1).optimizer.buffers())
    for buffer in loop.learner.optimizer.buffers():
        buffer.zero_()
    torch.testing.assert_close(loop.learner.optimizer.state_dict(), fresh, rtol=0, atol=0)


def test_parts_in_the_wrong_places_are_named():
    loop = Loop(small("dqn"), "CartPole-v1")
    learner, envs = loop.go(1), loop.collector.envs
    data = canter.record(lambda obs: 0, "CartPole-v1", steps=20)
    bc, layout = canter.BC(hidden=(8,)).build(data.spec), learner.policy.layout
    rollouts = Loop(small("ppo"), "CartPole-v1").collector
    for mistake, remedy in [
        (lambda: small("dqn").build(envs), r"make_envs\(env\).spec"),
        (lambda: small("ppo").build(gym.make("CartPole-v1")), r"make_envs\(env\).spec"),
        (lambda: canter.Collector(learner, envs), "Pass learner.policy"),
        (lambda: canter.Collector(learner.policy, gym.make("CartPole-v1")), "canter.make_envs"),
        (lambda: loop.collector.load_state_dict(learner.state_dict()), "this collector"),
        (lambda: rollouts.load_state_dict(loop.collector.state_dict()), "this rollout buffer"),
        (lambda: loop.collector.load_state_dict(rollouts.state_dict()), "this replay buffer"),
        (lambda: loop.buffer.sample(4, 0, 0.9), "default_rng"),
        (lambda: data.sample(4, np.random, layout=layout), "default_rng"),
        (lambda: data.split(0.5, 0), "default_rng"),
        (lambda: canter.OfflineTrainer(bc, data, steps=1, holdout=data), "between 0 and 1"),
        (lambda: parts.Sampler(canter.PPO().build(data.spec)), "use Minibatches"),
    ]:
        with pytest.raises(canter.UsageError, match=remedy):
            mistake()


@pytest.mark.parametrize("compile", ["traced", False])
@pytest.mark.parametrize(
    "report", [lambda x: x.mean(), lambda x: {"loss": x}, lambda x: {"loss": x.mean().item()}]
)
def test_a_step_must_return_scalar_tensors_by_name(report, compile):
    with pytest.raises(canter.UsageError, match="a dict of tensors of one number each"):
        parts.Engine(compile=compile).update(report)(torch.ones(3))


def test_a_trainer_made_by_hand_resumes_exactly(tmp_path):
    def run(out, **settings):
        loop = Loop(small("dqn", buffer_size=80), "CartPole-v1")
        settings |= {"steps": 160, "eval_env": "CartPole-v1", "eval_episodes": 1, "eval_every": 80}
        return canter.OffPolicyTrainer(
            loop.learner, loop.collector, out=tmp_path / out, progress=False, **settings
        ).run()

    whole = run("whole")
    assert run("parts", if_exists="resume", callbacks=[StopAt(100)]).status == "stopped"
    with pytest.raises(canter.UsageError, match="or pass if_exists='resume'"):
        run("parts")
    with pytest.raises(canter.StorageError, match="give that if_exists='resume'"):
        canter.resume(tmp_path / "parts")
    resumed = run("parts", if_exists="resume", callbacks=[Counting(calls := [])])
    assert calls[0] >= 100
    assert_same_bits(whole.learner, resumed.learner)
    assert_same_files(tmp_path / "whole", tmp_path / "parts")
    canter.train("dqn", "CartPole-v1", steps=8, out=tmp_path / "trained", **QUIET)
    with pytest.raises(canter.UsageError, match="use canter.resume"):
        run("trained", if_exists="resume")


class Counting:
    def __init__(self, steps):
        self.on_round = lambda context: steps.append(context.step)


@pytest.mark.parametrize("compile", ["traced", False])
@pytest.mark.parametrize("name", ["ppo", "sac", "dqn"])
def test_train_mode_changes_nothing(name, compile, notices):
    obs = gym.make(classic_env(name)).reset(seed=0)[0]
    algorithm = small(name, encoder=Encoder)
    plain = Loop(algorithm, classic_env(name), compile=compile).go(2)
    assert not any(module.training for module in plain.modules())
    for switch in (lambda x: x.train(), lambda x: x.policy.network.encoding.train()):
        learner = Loop(algorithm, classic_env(name), compile=compile).go(2, switch)
        assert_same_bits(learner, plain)
        switch(learner)
        assert learner.value(obs) == plain.value(obs)
    assert not notices


def test_a_learning_rate_changes_through_a_new_learner():
    loop = Loop(small("dqn"), "CartPole-v1")
    with pytest.raises(canter.UsageError, match="build a learner with the new rate"):
        loop.go(1).optimizer.lr = 0.0
    state, moves = loop.learner.state_dict(), []
    for lr in (1e-2, 1e-3):
        learner = small("dqn", lr=lr).build(loop.collector.envs.spec)
        learner.load_state_dict(state)
        learner.update(loop.buffer)
        moves.append(float((learner.optimizer.flat - loop.learner.optimizer.flat).norm()))
    assert moves[0] / moves[1] == pytest.approx(10, rel=1e-3)


class Resetting:
    def __init__(self):
        self.draws = []

    def on_round(self, context):
        self.draws.append(float(torch.rand(())))
        for layer in context.learner.modules():
            if isinstance(layer, torch.nn.Linear) and context.step == 40:
                layer.reset_parameters()


@pytest.mark.parametrize("env", ["CartPole-v1", Nim])
def test_what_a_callback_draws_follows_from_the_runs_seed(env):
    def run(*callbacks, seed=0):
        algorithm = small("dqn", learning_starts=16, random_steps=16, update_every=4)
        return canter.train(algorithm, env, steps=60, seed=seed, callbacks=callbacks, **QUIET)

    before = torch.get_rng_state()
    whole = run(first := Resetting())
    assert torch.equal(before, torch.get_rng_state())
    resumed = canter.resume(run(Resetting(), StopAt(20)), callbacks=[Resetting()])
    assert_same_bits(whole.learner, resumed.learner)
    assert differing(whole.learner, run().learner)
    run(other := Resetting(), seed=1)
    assert len(np.unique(first.draws + other.draws)) == 2 * len(first.draws) > 2
