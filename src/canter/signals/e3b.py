"""Elliptical episodic bonuses (Henaff et al., 2022). Legend: T time, N envs, D features."""

from typing import Annotated, ClassVar

import torch
from torch import Tensor, nn

from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.nets.distributions import categoricals
from canter.nets.layers import mlp
from canter.policies.policy import Policy
from canter.signals.rewards import Reward


@options
class E3B(Reward):
    """Pays for states that are new to their episode. It suits a world that differs each time."""

    in_order: ClassVar[bool] = True

    weight = 0.5
    features: Annotated[int, Option("How many describe a state.", low=1, high=1024)] = 64
    ridge: Annotated[float, Option("Added to their covariance's diagonal.", above=0)] = 0.1

    def build(self, policy: Policy) -> "Ellipses":
        return Ellipses(self, policy)


class Ellipses(nn.Module):
    """Its features are those from which the action between two states can be told."""

    inverse: Tensor  # [N, D, D] of the covariance of each episode's features so far
    own_to_rank = True

    def __init__(self, options: E3B, policy: Policy) -> None:
        super().__init__()
        self._ridge, self._layout, size = options.ridge, policy.layout, options.features
        self.embedding = options.network(policy, size)
        outputs = policy.layout.continuous + sum(policy.layout.choices)
        self.actions = mlp(2 * size, options.hidden[-1:], outputs, "relu")
        self.register_buffer("inverse", torch.eye(size).repeat(policy.spec.n_envs, 1, 1))

    def features(self, obs: tuple[Tensor, ...]) -> Tensor:
        """Of length 1, so that the ridge keeps its meaning as they are learned."""
        return nn.functional.normalize(self.embedding(obs), dim=1)

    def reward(self, steps: Batch) -> Tensor:
        """``φᵀ C⁻¹ φ``, with the inverse kept current by Sherman and Morrison's formula."""
        n_envs, size, _ = self.inverse.shape
        fresh = torch.eye(size, device=self.inverse.device) / self._ridge
        features = self.features(steps.next_obs).view(-1, n_envs, size, 1)
        inverse, bonuses = self.inverse, []
        for new, first in zip(features, steps["first"].view(-1, n_envs, 1, 1), strict=True):
            inverse = fresh.where(first, inverse) if first.any() else inverse
            direction = inverse @ new
            bonuses.append(bonus := new.mT @ direction)
            inverse = inverse.baddbmm(direction / -(1 + bonus), direction.mT)
        self.inverse.copy_(inverse)
        return torch.cat(bonuses).flatten()

    def loss(self, steps: Batch) -> Tensor:
        split, choices = self._layout.continuous, self._layout.choices
        before, after = self.features(steps.obs), self.features(steps.next_obs)
        guess = self.actions(before.shape[1] ** 0.5 * torch.cat([before, after - before], 1))
        loss = (guess[:, :split] - steps.action[:, :split]).square().sum(1) if split else 0
        if choices:
            loss -= categoricals(guess[:, split:], choices, None).log_prob(steps.action[:, split:])
        return loss  # type: ignore[return-value]
