"""The size of a round's advantages, and how large a step it warrants. Legend: T time, N envs."""

from typing import Any

import torch
from torch import Tensor, nn

from canter.buffers.rollout import Rollout
from canter.engine.distributed.ranks import Ranks
from canter.ops.losses import standardize
from canter.policies.normalizers import Normalization

ALIKE = 0.02
"""Rewards are all but constant where their deviation is at most this share of their mean."""


class AdvantageScale(nn.Module):
    """Standardises advantages, and gives the share of the learning rate that a round deserves.

    Once a task of survival is solved, no episode terminates and every step pays the same, so the
    advantages are the critic's noise. Standardising and Adam both blow that up to full-sized steps,
    on which the policy wanders off. So in such a round, steps shrink with the advantages' mean
    square, below that of ``advantage_floor``. Until a first round of another kind, they do not:
    wandering is then the only way to find the goal.

    Standardising each batch by itself would shrink those that hold a rare large reward, and so
    favour gambles.
    """

    mean: Tensor
    deviation: Tensor
    step_share: Tensor

    def __init__(self, options: Any, normalization: Normalization) -> None:
        super().__init__()
        self._options, self._ranks = options, Ranks.current()
        self._normalization = (normalization,)  # in a tuple, so that it is not a submodule
        for name, start in (("mean", 0.0), ("deviation", 1.0), ("step_share", 1.0)):
            self.register_buffer(name, torch.tensor(start), persistent=False)

    def measure(self, advantage: Tensor, rollout: Rollout) -> None:
        """Take in a round, and its ``advantage`` [T * N]."""
        columns = advantage.view_as(rollout.reward), rollout.reward, rollout.terminated
        own = torch.stack([column[rollout.alive].double() for column in columns])
        sums = torch.stack([torch.ones_like(own).sum(1), own.sum(1), own.square().sum(1)])
        count, total, squares = self._ranks.stack(sums).sum(0)
        mean, square = total / count.clamp(min=1), squares / count.clamp(min=1)
        deviation = (square - mean**2).clamp(min=0).sqrt()
        self.mean.copy_(mean[0])
        self.deviation.copy_(deviation[0])
        (normalization,), options = self._normalization, self._options
        if mean[2] > 0 or deviation[1] > ALIKE * mean[1].abs():
            normalization.pace = 1.0
        elif normalization.pace and options.advantage_floor and options.normalize_reward:
            normalization.pace = min(max(float(square[0]) / options.advantage_floor**2, 1e-6), 1)
        self.step_share.fill_(normalization.pace or 1)

    def forward(self, advantage: Tensor, weight: Tensor) -> Tensor:
        if not self._options.normalize_advantage:
            return advantage
        if self._options.standardize_over == "batch":
            return standardize(advantage, weight)
        return (advantage - self.mean) / (self.deviation + 1e-8)
