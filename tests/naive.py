"""Learners and batches to hold beside a naive version of a loss."""

import torch

from canter.core.batches import Batch
from canter.core.spaces import Space
from canter.core.specs import EnvSpec

B = 12
CONTINUOUS = EnvSpec(Space("box", (3,)), Space("box", (2,), low=-1, high=1))
DISCRETE = EnvSpec(Space("box", (3,)), Space("discrete", (), "int64", 0, 3), mask="info")


def shaken(algorithm, spec):
    """A learner whose targets differ from its networks."""
    torch.manual_seed(0)
    learner = algorithm.build(spec, compile=False)
    with torch.no_grad():
        for parameter in learner.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return learner


def batch_of(action, next_mask=None):
    discount = 0.9 * (torch.rand(B) < 0.7)
    return Batch(
        obs=(torch.randn(B, 3),),
        action=action,
        reward=3 * torch.randn(B),
        next_obs=(torch.randn(B, 3),),
        discount=discount,
        mask=None,
        next_mask=next_mask,
    )


def samples(batch):
    return zip(
        batch.obs[0], batch.action, batch.reward, batch.next_obs[0], batch.discount, strict=True
    )


def q(critic, obs, action):
    return critic.body(torch.cat([obs, action]))[0]


def mean(values):
    return float(sum(values).detach()) / B
