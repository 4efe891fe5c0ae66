"""Diversity is all you need (Eysenbach et al., 2019): skills that states tell apart."""

import math
from dataclasses import replace
from typing import Annotated

from torch import Tensor, nn

from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.spaces import SKILL
from canter.policies.policy import Policy
from canter.signals.rewards import Reward


@options
class DIAYN(Reward):
    """Each episode draws a skill, which the policy sees. It is paid for showing which that is."""

    skills: Annotated[int, Option("How many there are.", low=2, high=1000)] = 8

    def build(self, policy: Policy) -> "Recogniser":
        if SKILL in (self.keys or ()):
            raise UsageError(f"DIAYN must guess the {SKILL}. Take that out of its keys.")
        others = tuple(str(key) for key in policy.spec.obs.children if key != SKILL)
        return Recogniser(replace(self, keys=self.keys or others), policy)


class Recogniser(nn.Module):
    def __init__(self, options: DIAYN, policy: Policy) -> None:
        super().__init__()
        self.network, self._chance = options.network(policy, options.skills), 1 / options.skills

    def loss(self, steps: Batch) -> Tensor:
        skill = steps.obs[-1].reshape(len(steps.reward), -1)[:, -1:].long()  # it may be stacked
        return -self.network(steps.next_obs).log_softmax(1).gather(1, skill).squeeze(1)

    def reward(self, steps: Batch) -> Tensor:
        """``log q(z | s') - log p(z)``."""
        return -self.loss(steps) - math.log(self._chance)
