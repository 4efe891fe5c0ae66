"""Random network distillation (Burda et al., 2019): a reward for what was seldom seen so far."""

from torch import Tensor, nn

from canter.core.batches import Batch
from canter.core.options import options
from canter.policies.policy import Policy
from canter.signals.rewards import Reward

OUTPUTS = 32


@options
class RND(Reward):
    """Pays for states that are new to the whole run. It suits a world that stays the same."""

    weight = 0.5

    def build(self, policy: Policy) -> "Distillation":
        return Distillation(self, policy)


class Distillation(nn.Module):
    def __init__(self, options: RND, policy: Policy) -> None:
        super().__init__()
        self.random = options.network(policy, OUTPUTS).requires_grad_(False)
        self.predictor = options.network(policy, OUTPUTS)

    def reward(self, steps: Batch) -> Tensor:
        return (self.predictor(steps.next_obs) - self.random(steps.next_obs)).square().mean(1)

    def loss(self, steps: Batch) -> Tensor:
        return self.reward(steps)
