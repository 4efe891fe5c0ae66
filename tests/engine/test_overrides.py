"""Slips in a subclass of a built-in algorithm, which would otherwise train as its parent does."""

import pytest

import canter
from canter import parts

SMALL = {"rollout_steps": 8, "batch_size": 8, "epochs": 1}


def train(learner, **settings):
    @parts.options
    class Own(canter.PPO):
        def build(self, spec, seed=0, **setup):
            return parts.Engine(seed, **setup).build(learner, self, spec)

    canter.train(Own(**SMALL), "CartPole-v1", steps=8, eval_episodes=0, compile=False, **settings)


def test_a_loss_on_the_options_is_refused():
    @parts.options
    class Misplaced(canter.PPO):
        def actor_loss(self, log_ratio, advantage): ...

    with pytest.raises(canter.UsageError, match=r"Misplaced.actor_loss would never.*PPOLearner"):
        canter.train(Misplaced(), "CartPole-v1", steps=8)
    with pytest.raises(canter.UsageError, match=r"write Misplaced\(clip=0.2\)"):
        Misplaced(clip_range=0.1)


def test_a_loss_that_nothing_calls_gets_a_notice(caplog):
    class Typo(parts.PPOLearner):
        def policy_loss(self, log_ratio, advantage):
            return {"loss/actor": -log_ratio * advantage}

    class Helped(Typo):
        def actor_loss(self, log_ratio, advantage):
            return self.policy_loss(log_ratio, advantage)

    train(Helped)
    assert "overrides nothing" not in caplog.text
    train(Typo)
    assert "Typo.policy_loss overrides nothing" in caplog.text and "actor_loss" in caplog.text


def test_a_loss_that_was_broadcast_is_refused():
    class Wide(parts.PPOLearner):
        def actor_loss(self, log_ratio, advantage):
            return super().actor_loss(log_ratio, advantage[:, None])

    with pytest.raises(canter.UsageError, match=r"the loss has shape \[8\].*broadcast"):
        train(Wide)


def test_a_crash_in_a_loss_can_be_located_from_the_folder(tmp_path):
    class Crash(parts.PPOLearner):
        def losses(self, batch):
            return batch["advantages"]

    with pytest.raises(KeyError):
        train(Crash, out=tmp_path)
    (finding,) = canter.diagnose(tmp_path)
    assert "KeyError: 'advantages' (in losses, test_overrides.py:" in finding.message
