"""A bound on the mean episode sum of a cost, by a Lagrange multiplier. Legend: T time, N envs.

The learner is charged ``λ (c + γ V(s') - V(s))`` for a step, where V is a critic of the cost. That
is the cost, shaped by a potential (Ng et al., 1999). So whatever V is, the best policy is that of
``r - λ c``. Where V is right, the charge is the cost's advantage, and the learner's own values need
not follow λ as it moves.
"""

from dataclasses import astuple
from typing import Annotated

import torch
from torch import Tensor, nn

from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.engine import Engine
from canter.policies.policy import Policy
from canter.signals.pid import Controller
from canter.signals.rewards import Reward
from canter.signals.sizes import Episodes, Size
from canter.signals.terms import Term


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
    """Its multiplier follows the episodes of training."""

    options: Cost
    controller: Tensor

    def __init__(self, options: Cost, policy: Policy, engine: Engine, gamma: float) -> None:
        super().__init__(f"{options.key}_critic", options, policy, engine, gamma)
        self.episodes = Episodes(policy.spec.n_envs)
        self.register_buffer("controller", torch.tensor(astuple(Controller()), dtype=torch.float64))

    def measure(self, steps: Batch, env: Size, usual_step: float) -> None:
        (engine,), cost, first = self._engine, steps.extras[self.options.key], steps["first"]
        self.size.observe(cost, first, engine.ranks)
        self.model.unit.fill_(self.size.returns.spread() or 1)
        mean, count = self.episodes(cost, first, engine.ranks)
        if count:
            controller = Controller(*self.controller.tolist())
            controller.hear(
                mean, self.options.limit, engine.clock.step / (engine.clock.budget or 1)
            )
            self.controller.copy_(self.controller.new_tensor(astuple(controller)))
        self.factor.copy_(self.multiplier * self.size.to_match(env, usual_step))
        engine.log({f"multiplier/{self.options.key}": self.multiplier})

    @property
    def multiplier(self) -> Tensor:
        return self.controller[0].float()
