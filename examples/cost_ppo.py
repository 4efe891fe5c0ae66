"""PPO with a second critic, for the ``cost`` in each step's info, which it learns to avoid."""

from typing import Annotated

import canter
from canter import parts


@parts.options
class CostPPO(canter.PPO):
    penalty: Annotated[float, parts.Option("Reward lost for each unit of cost.", low=0)] = 1.0

    def build(self, spec, seed=0, **setup):
        return parts.Engine(seed, **setup).build(CostLearner, self, spec)


class CostLearner(parts.PPOLearner):
    def __init__(self, options, spec, engine):
        super().__init__(options, spec, engine, extra_critics=["cost"])

    def estimate(self, rollout, columns):
        cost = self.gae(self.extra_critics["cost"], rollout, rollout.extras["cost"])
        advantage = columns["advantage"] - self.options.penalty * cost["advantage"]
        return {"advantage": advantage, "cost_target": cost["target"]}

    def losses(self, batch):
        losses = super().losses(batch)
        error = self.predict(self.extra_critics["cost"], batch) - batch["cost_target"]
        loss = batch.mean(error.square())
        return {**losses, "loss/critic": losses["loss/critic"] + loss, "loss/cost": loss}
