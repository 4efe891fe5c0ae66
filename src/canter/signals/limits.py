"""A bound on the mean episode sum of a cost, by a Lagrange multiplier. Legend: T time, N envs.

The learner is charged ``λ (c + γ V(s') - V(s))`` for a step, where V is a critic of the cost. That
is the cost, shaped by a potential (Ng et al., 1999). So whatever V is, the best policy is that of
``r - λ c``. Where V is right, the charge is the cost's advantage, and the learner's own values need
not follow λ as it moves.
"""

from typing import Annotated

import torch
from torch import Tensor, nn

from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.engine import Engine
from canter.policies.policy import Policy
from canter.signals.rewards import Reward
from canter.signals.sizes import Episodes, Size
from canter.signals.terms import Term

PROPORTIONAL, INTEGRAL, DERIVATIVE = 0.5, 30.0, 0.005
"""The gains. Errors are shares of the limit, time runs to 1 over the budget, and at a multiplier of
1 the cost counts as much as the reward."""
SMOOTHING, SETTLING = 0.01, 0.03
"""The shares of the budget over which the error, and its unit, are averaged."""


@options
class Cost(Reward):
    key: Annotated[str, Option("Its step key.")] = "cost"
    limit: Annotated[float, Option("The bound on its mean episode sum.")] = 0.0

    def build(self, policy: Policy) -> "CostCritic":
        return CostCritic(self, policy)


class CostCritic(nn.Module):
    unit: Tensor

    def __init__(self, options: Cost, policy: Policy) -> None:
        super().__init__()
        self._key, self.value = options.key, options.network(policy, 1)
        for weight in self.value.body[-1].parameters():
            weight.data.zero_()
        self.register_buffer("unit", torch.ones(()))

    def error(self, steps: Batch) -> Tensor:
        later = steps.discount * self.value(steps.next_obs).squeeze(1).detach()
        return steps.extras[self._key] / self.unit + later - self.value(steps.obs).squeeze(1)

    def reward(self, steps: Batch) -> Tensor:
        return -self.unit * self.error(steps)

    def loss(self, steps: Batch) -> Tensor:
        return self.error(steps).square()


class Limit(Term):
    """Its multiplier follows the episodes of training, by PID control (Stooke et al., 2020)."""

    options: Cost
    controller: Tensor

    def __init__(self, options: Cost, policy: Policy, engine: Engine, gamma: float) -> None:
        super().__init__(f"{options.key}_critic", options, policy, engine, gamma)
        self.episodes = Episodes(policy.spec.n_envs)
        self.register_buffer("controller", torch.zeros(5, dtype=torch.float64))

    def measure(self, steps: Batch, env: Size, usual_step: float) -> None:
        (engine,), cost, first = self._engine, steps.extras[self.options.key], steps["first"]
        self.size.observe(cost, first, engine.ranks)
        self.model.unit.fill_(self.size.returns.spread() or 1)
        mean, count = self.episodes(cost, first, engine.ranks)
        if count:
            self._control(mean, engine.clock.step / (engine.clock.budget or 1))
        multiplier = self.controller[0].float()
        self.factor.copy_(multiplier * self.size.to_match(env, usual_step))
        engine.log({f"multiplier/{self.options.key}": multiplier})

    def _control(self, cost: float, now: float) -> None:
        _, integral, smoothed, usual, then = self.controller.tolist()
        limit, passed = self.options.limit, max(now - then, 0)
        # Far from the limit, an error in shares of it would be far too large.
        usual += (abs(cost) - usual) * (min(passed / SETTLING, 1) if usual else 1)
        error = (cost - limit) / (max(abs(limit), usual) or 1)
        integral = max(integral + INTEGRAL * error * min(passed, SETTLING), 0)
        slope = (error - smoothed) / max(passed, SMOOTHING)
        smoothed += slope * passed
        multiplier = max(integral + PROPORTIONAL * smoothed + DERIVATIVE * max(slope, 0), 0)
        self.controller.copy_(
            self.controller.new_tensor([multiplier, integral, smoothed, usual, now])
        )
