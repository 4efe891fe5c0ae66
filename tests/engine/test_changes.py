"""What a callback or a network does to a run is repeatable, and reaches all that the run saves."""

import random

import numpy as np
import pytest
import torch
from probes import QUIET, StopAt, assert_same_bits
from torch import nn

import canter
from canter import parts
from canter.testing.comparing import assert_same_files

SMALL = {"hidden": (4,), "rollout_steps": 16, "epochs": 1}


class Gained(nn.Module):
    def __init__(self, obs_spec):
        super().__init__()
        self.gain, self.shift = 1.0, None

    def forward(self, x):
        return x * self.gain + (self.shift or 0)


class Annealing:
    def on_round(self, context):
        encoder = context.learner.policy.network.encoding.encoder
        encoder.gain *= -1.5
        encoder.shift = np.int64(context.step // 16)


def resumed_and_whole(algorithm, folder, *callbacks, **settings):
    settings = {**QUIET, "steps": 48, "n_envs": 2, **settings}
    whole = canter.train(
        algorithm, "CartPole-v1", out=folder / "whole", callbacks=callbacks, **settings
    )
    canter.train(
        algorithm, "CartPole-v1", out=folder / "cut", callbacks=[*callbacks, StopAt(32)], **settings
    )
    return canter.resume(folder / "cut", callbacks=callbacks), whole


def test_a_number_that_a_callback_changes_in_a_network_is_saved(tmp_path):
    algorithm = canter.PPO(encoder=Gained, **SMALL)
    resumed, whole = resumed_and_whole(
        algorithm, tmp_path, Annealing(), eval_episodes=1, eval_every=16
    )
    assert_same_files(resumed.path, whole.path)
    loaded = canter.load(whole.path / "policy.safetensors", encoder=Gained)
    encoder = loaded.network.encoding.encoder
    assert (encoder.gain, encoder.shift) == (-3.375, 3)
    loaded.load_state_dict(algorithm.build(loaded.spec).policy.state_dict())
    assert (encoder.gain, encoder.shift) == (1.0, None)


@pytest.mark.slow
def test_that_number_reaches_an_actor_in_another_process_and_an_export(tmp_path):
    class Once:
        def on_round(self, context):
            if context.step == 16:
                context.learner.policy.network.encoding.encoder.gain = 1000.0

    algorithm = canter.PPO(encoder=Gained, lr=1e-9, normalize_obs=False, **SMALL)
    settings = {**QUIET, "steps": 96, "log_every": 16, "overlap": True, "callbacks": [Once()]}
    run = canter.train(algorithm, "CartPole-v1", **settings)
    assert run.metrics["policy/lag_kl"][-1][1] < 1e-9
    run.policy.export(tmp_path / "policy.pt2")  # which checks it against the policy


class Counting(parts.PPOLearner):
    rounds = 0

    def update(self, buffer):
        self.rounds += 1
        self.clip.fill_(0.001 / self.rounds)
        super().update(buffer)


@parts.options
class Counted(canter.PPO):
    def build(self, spec, seed=0, **setup):
        return parts.Engine(seed, **setup).build(Counting, self, spec)


def test_a_learners_own_counter_is_resumed(tmp_path):
    resumed, _ = resumed_and_whole(Counted(**SMALL), tmp_path)
    assert resumed.learner.rounds == 3


class Jittered(nn.Module):
    def __init__(self, obs_spec):
        super().__init__()

    def forward(self, x):
        return x * random.random() + np.random.rand() if x.any() else x


class Perturbing:
    @torch.no_grad()
    def on_round(self, context):
        context.learner.policy.network.body[0].bias.add_(random.random() - np.random.rand())


@pytest.mark.parametrize("compile", ["eager", "traced"])
def test_draws_from_pythons_and_numpys_generators_follow_from_the_seed(compile, tmp_path):
    random.seed(0)
    np.random.seed(0)
    assert np.random.randn() == pytest.approx(1.764052)
    algorithm = canter.PPO(encoder=Jittered, **SMALL)
    resumed, whole = resumed_and_whole(algorithm, tmp_path, Perturbing(), compile=compile)
    assert_same_bits(resumed.learner, whole.learner)
    assert (random.random(), np.random.randn()) == pytest.approx((0.8444218, 0.4001572))


def frozen(obs_spec):
    return nn.Linear(4, 4).requires_grad_(False)


@pytest.mark.parametrize("tau", [None, 0.1])
def test_a_target_gets_the_frozen_weights_that_its_network_is_given(tau):
    class Loading:
        def on_start(self, context):
            context.learner.policy.network.encoding.encoder.weight.fill_(0.5)

    algorithm = canter.DQN(encoder=frozen, hidden=(4,), learning_starts=8, target_every=8, tau=tau)
    run = canter.train(algorithm, "CartPole-v1", steps=24, callbacks=[Loading()], **QUIET)
    assert run.learner.target.network.encoding.encoder.weight.eq(0.5).all()
    warm = canter.train(algorithm, "CartPole-v1", steps=1, init=run.policy, seed=1, **QUIET)
    assert warm.learner.target.network.encoding.encoder.weight.eq(0.5).all()
