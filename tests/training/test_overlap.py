"""Collecting in another process: by hand, and under a trainer."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from envs_zoo import TensorWalks
from gymnasium import spaces
from probes import QUIET, BySeed, Masked, Probe, StopAt, assert_same_bits, small

import canter
from canter.buffers.gathering import gathered
from canter.testing.comparing import assert_same_files


class Gated(BySeed):
    """Its steps wait for a file."""

    gate = None

    def move(self, action):
        while self.gate and not os.path.exists(self.gate):
            time.sleep(0.01)
        return super().move(action)


def test_by_hand(tmp_path):
    with canter.AsyncCollector(Gated, 3, workers=0) as actors:
        learner = small("dqn").build(actors.spec)
        with pytest.raises(canter.UsageError, match="Call push"):
            actors.start(steps=3)
        last = learner.policy.network.body[-1]
        last.weight.data.zero_()
        last.bias.data.copy_(torch.tensor([1.0, 0]))
        actors.push(learner.policy)
        actors.set_exploration([0, 0.4, 1])
        actors.set_attr("gate", str(tmp_path / "gate"))
        actors.start(steps=1500)
        assert actors.poll() is None
        with pytest.raises(canter.UsageError, match="still at work"):
            actors.start(steps=3)
        last.bias.data.copy_(torch.tensor([0.0, 1]))
        actors.push(learner.policy)  # for the next start, and not for this one
        (tmp_path / "gate").touch()
        steps = actors.wait()
        assert steps.action.mean(0) == pytest.approx([0, 0.2, 0.5], abs=0.06)
        assert steps.obs.shape == (500, 3, 1) and learner.policy.clock.step == 1500

        actors.set_exploration(0)
        actors.start(episodes=7)
        while (episodes := actors.poll()) is None:
            time.sleep(0.01)
        lengths = episodes.score.lengths
        assert sorted(set(lengths)) == [1, 100] and episodes.alive.shape == (100, 7)
        for column in (episodes.alive, episodes.reward, episodes.action):
            assert (column == (np.arange(100)[:, None] < lengths)).all()
        assert (episodes.terminated.argmax(0) == lengths - 1).all()
        with pytest.raises(canter.UsageError, match="not episodes="):
            episodes.add_to(canter.ReplayBuffer(actors.spec, 9))
        for wrong in (lambda: actors.set_exploration([1, 1]), actors.wait, actors.start):
            with pytest.raises(canter.UsageError):
                wrong()
        actors.start(steps=10**9)
        pid = actors._remote.child.pid
    assert not psutil.pid_exists(pid)


def test_its_steps_fill_a_buffer_as_a_collectors_do():
    def env():
        return Masked("obs", 12)

    options = small("ppo", memory="gru")
    with canter.make_envs(env, 2, workers=0) as envs, canter.AsyncCollector(env, 2) as actors:
        policy, ours, theirs = (
            options.build(envs.spec).policy,
            *map(canter.RolloutBuffer, [envs.spec] * 2),
        )
        actors.push(policy)
        collector = canter.Collector(policy, envs, theirs)
        for _ in range(2):
            actors.start(steps=6)
            collector.collect(6)
            actors.wait().add_to(ours)
        with pytest.raises(canter.UsageError, match="no level to set"):
            actors.set_exploration(0.1)
    found, wanted = vars(ours.rollout()), vars(theirs.rollout())
    log_prob = policy.log_prob(*(wanted[name] for name in ("obs", "action", "mask", "state")))
    torch.testing.assert_close(found, {**wanted, "log_prob": log_prob.detach()})


class Stamp:
    """Moves the mean action to a thousandth of the step, after each round."""

    def on_round(self, context):
        context.learner.policy.network.body[-1].bias.data.fill_(context.step / 1000)


class Echo(Probe):
    action_space = spaces.Box(-1, 1, (1,))

    def begin(self):
        return np.zeros(1, np.float32), {}

    def move(self, action):
        return np.zeros(1, np.float32), float(action[0]), True, False, {}


def test_the_lag_is_one_round_and_ppo_knows_who_acted():
    """The mean moves by 0.1 from round to round. At a deviation of 1, that is a KL of 0.005."""
    options = small("ppo", lr=0, log_std=0, rollout_steps=100, batch_size=100, epochs=1)
    settings = {**QUIET, "steps": 400, "n_envs": 4, "log_every": 100, "callbacks": [Stamp()]}
    runs = [canter.train(options, Echo, overlap=overlap, **settings) for overlap in (False, True)]
    assert runs[0].metrics["train/return"] == runs[1].metrics["train/return"]
    assert [x for _, x in runs[1].metrics["train/updates"]] == [0, 1, 2, 4]
    assert max(kl for run in runs for _, kl in run.metrics["policy/kl"]) < 1e-6
    kls = [kl for _, kl in runs[1].metrics["policy/lag_kl"]]
    assert kls == pytest.approx([0.005, 0.005, 0.0025], rel=0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("ppo", {"memory": "lstm"}), ("td3", {"update_every": 10, "noise_process": "pink"})],
)
def test_a_run_resumes_exactly_on_other_workers(name, options, tmp_path):
    settings = {**QUIET, "steps": 300, "n_envs": 2, "overlap": True, "eval_every": 100}
    settings |= {"eval_episodes": 1, "eval_max_steps": 5, "compile": False}
    algorithm = small(name, **options)
    whole = canter.train(algorithm, "Pendulum-v1", out=tmp_path / "whole", **settings)
    part = canter.train(
        algorithm, "Pendulum-v1", out=tmp_path / "parts", callbacks=[StopAt(110)], **settings
    )
    assert_same_bits(whole.learner, canter.resume(part, callbacks=[], workers=2).learner)
    assert_same_files(tmp_path / "whole", tmp_path / "parts")
    assert whole.learner.engine.updates == {"ppo": 20, "td3": 300 - 64}[name]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raises", "dies", "hangs"])
def test_an_actor_that_fails_ends_the_run_with_the_cause_and_a_checkpoint(fault, tmp_path):
    class Failing(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 150 and fault == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(99 if (self.steps, fault) == (150, "hangs") else 0)
            assert self.steps < 150, "worn out"
            return self.env.step(action)

    settings = {**QUIET, "n_envs": 1, "overlap": True, "checkpoint_every": 64, "out": tmp_path}
    cause = {"raises": "worn out", "dies": "SIGKILL", "hangs": "worker_timeout"}[fault]
    settings["worker_timeout"] = 3 if fault == "hangs" else 300
    with pytest.raises(canter.EnvError, match=f"(?s){cause}.*checkpoint at step 128 is good"):
        canter.train(small("ppo"), "CartPole-v1", wrappers=[Failing], **settings)


def test_ppo_weighs_each_advantage_from_the_policy_that_acted_to_its_own():
    options = small(
        "ppo", lr=0, epochs=1, batch_size=8, normalize_advantage=False, normalize_obs=False
    )
    with canter.make_envs(Echo, 2, workers=0) as envs:
        learner, buffer = options.build(envs.spec), canter.RolloutBuffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(8)
    rollout, odds = buffer.rollout(), torch.tensor([0.1, 0.5, 1, 2, 3, 1, 1, 50])
    now = learner.policy.log_prob(rollout.obs, rollout.action, None, None).detach()
    buffer.log_probs.extend((now - odds.log()).view(4, 2).numpy())
    learner.update(buffer)
    advantage = gathered(learner.minibatches.whole(rollout.alive))["advantage"]
    expected = -(odds.clamp(max=4) * advantage).mean().item()
    assert learner.step.latest["loss/actor"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_an_env_of_tensors_gives_the_same_steps_in_the_background():
    options = small("ppo", lr=0, rollout_steps=16, memory="gru", normalize_obs=False)
    settings = {**QUIET, "steps": 64, "log_every": 64, "compile": False, "env_kwargs": {"n": 2}}
    ours, theirs = (
        canter.train(options, TensorWalks, overlap=x, **settings).metrics for x in (True, False)
    )
    assert all(ours[name] == theirs[name] for name in ("train/return", "loss/critic"))
