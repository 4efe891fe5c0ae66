"""How the hold to a run's first policy follows the returns."""

import pytest
import torch
from probes import small
from signal_envs import Line

import canter
from canter.core.batches import Batch
from canter.signals.anchor import FIRMEST, FIRST, Anchor


def faded_after(*rewards, ends=True, guards=True):
    """Of 1,000 steps, each reward is paid for 100. The first 100 are the warm-up."""
    with canter.make_envs(Line, 1, workers=0) as envs:
        learner = small("ppo").build(envs.spec)
    anchor = Anchor(learner.policy, 100, 1000, guards)
    for reward in torch.tensor(rewards).repeat_interleave(10):
        learner.engine.clock.step += 10
        steps = Batch(reward=reward.expand(10), first=torch.full((10,), ends))
        anchor.follow(steps, learner.engine)
    return anchor.faded.item()


@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_it_eases_while_returns_hold_up_and_tightens_when_they_fall(unit):
    assert faded_after(unit, unit, unit) == pytest.approx(FIRST + 0.4)
    assert faded_after(unit, 2 * unit, 2 * unit) == pytest.approx(FIRST + 0.6)
    assert faded_after(unit, 0.95 * unit) == pytest.approx(FIRST, abs=0.03)
    assert faded_after(unit, unit / 2) == faded_after(-unit, -2 * unit) == pytest.approx(FIRMEST)


def test_with_no_episode_or_no_return_to_go_by_it_eases_all_the_same():
    assert faded_after(*[1.0] * 9, ends=False) == faded_after(1.0, *[0.0] * 8, guards=False) == 1
