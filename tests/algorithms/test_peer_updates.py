"""Given the same weights, batches and noise, an update moves as Stable-Baselines3's does."""

import numpy as np
import pytest
import torch

import canter
from canter.core.batches import Batch
from canter.core.specs import EnvSpec, Space

pytestmark = pytest.mark.extras
B, UPDATES = 32, 40
SPEC = EnvSpec(Space("box", (11,)), Space("box", (3,), low=-1, high=1))


def filled_peer(name):
    """A model whose replay holds Hopper's falls, and which has not learned yet."""
    import stable_baselines3

    settings = {"learning_rate": 1e-3, "tau": 0.05, "policy_kwargs": {"net_arch": [16, 16]}}
    peer = getattr(stable_baselines3, name)(
        "MlpPolicy", "Hopper-v5", buffer_size=200, learning_starts=200, seed=0, **settings
    )
    peer.learn(200)
    assert peer.replay_buffer.dones.any()
    return peer


def weights(peer, learner):
    """Each of the peer's tensors, in our layout, with ours."""
    actor = [each.detach() for each in peer.actor.parameters()]
    if hasattr(peer.actor, "log_std"):  # two heads, where we have one of twice the width
        actor[-4:] = torch.cat(actor[-4::2]), torch.cat(actor[-3::2])
    pairs = [
        (actor, learner.policy.network.parameters()),
        (peer.critic.parameters(), learner.critics.parameters()),
        (peer.critic_target.parameters(), learner.target_critics.parameters()),
    ]
    if hasattr(peer, "actor_target"):
        pairs.append((peer.actor_target.parameters(), learner.target_actor.parameters()))
    return [pair for both in pairs for pair in zip(*both, strict=True)]


def gap_after_updates(name, **changes):
    peer = filled_peer(name)
    options = {"hidden": (16, 16), "batch_size": B, "lr": 1e-3, "tau": 0.05} | changes
    learner = getattr(canter, name)(**options).build(SPEC, compile=False)
    with torch.no_grad():
        for theirs, ours in weights(peer, learner):
            ours.copy_(theirs)
    for update in range(1, UPDATES + 1):
        peer.set_random_seed(update)
        peer.train(1, B)
        peer.set_random_seed(update)
        drawn = peer.replay_buffer.sample(B)
        obs, next_obs = drawn.observations.float(), drawn.next_observations.float()
        discount = peer.gamma * (1 - drawn.dones[:, 0])
        batch = Batch((obs,), drawn.actions, drawn.rewards[:, 0], (next_obs,), discount)
        first, second = torch.randn(B, 3), torch.randn(B, 3)
        if name == "TD3":
            learner.step(batch, first, with_actor=update % 2 == 0)
        else:
            learner.step(batch, torch.stack([second, first]))
    return np.max([(theirs - ours).abs().max().item() for theirs, ours in weights(peer, learner)])


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_every_weight_follows_the_peers(name):
    assert gap_after_updates(name) < 1e-5


@pytest.mark.parametrize(
    ("name", "change"), [("TD3", {"target_noise_clip": 0.1}), ("SAC", {"actor_value": "mean"})]
)
def test_another_update_does_not(name, change):
    assert gap_after_updates(name, **change) > 1e-3
