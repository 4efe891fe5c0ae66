"""A round's log-probabilities and values, where one pass through a shared encoder gives both."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.algorithms.actor_critic import assess
from canter.buffers import rounds
from canter.testing.probes import Bandit

IMAGES = spaces.Box(0, 255, (8, 9, 3), np.uint8)


class Viewing(torch.nn.Module):
    """Written for contiguous images, as most encoders are."""

    def __init__(self, obs_spec):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 2, 3)

    def forward(self, x):
        return self.layer(x).view(len(x), -1)


@pytest.mark.parametrize("encoder", [None, Viewing, "canter.nets.layers:flatten"])
@pytest.mark.parametrize("memory", [None, "gru"])
def test_one_pass_gives_what_two_do(encoder, memory, monkeypatch):
    monkeypatch.setattr(rounds, "_CHUNK_SCALARS", 7 * 256)
    shown = list(np.random.default_rng(0).integers(256, size=(2, *IMAGES.shape), dtype=np.uint8))
    env = partial(Bandit, spaces.Discrete(3), lambda index, action: index + action, IMAGES, shown)
    with canter.make_envs(env, 2, workers=0) as envs:
        learner = canter.PPO(encoder=encoder, memory=memory).build(envs.spec, compile=False)
        buffer = canter.RolloutBuffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(20)
    rollout, passes = buffer.rollout(), []
    learner.critic.encoding.register_forward_hook(lambda *call: passes.append(len(call[2])))
    with torch.no_grad():
        found = assess(learner, rollout, 0.99, 0.95)
        assert sum(passes) == len(rollout.action) + len(rollout.final_obs[0])
        log_prob = learner.policy.log_prob(rollout.obs, rollout.action, None, rollout.state)
        torch.testing.assert_close(
            found, {**learner.gae(learner.critic, rollout, rollout.reward), "log_prob": log_prob}
        )
