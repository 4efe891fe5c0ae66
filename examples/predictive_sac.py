"""SAC whose critics also predict the next observation, from their last hidden layer."""

from typing import Annotated

import torch
from torch import nn

import canter
from canter import parts


@parts.options
class PredictiveSAC(canter.SAC):
    prediction_coef: Annotated[float, parts.Option("Weight of the prediction loss.", low=0)] = 1.0

    def build(self, spec, seed=0, **setup):
        return parts.Engine(seed, **setup).build(PredictiveLearner, self, spec)


class PredictiveLearner(parts.SACLearner):
    def __init__(self, options, spec, engine):
        super().__init__(options, spec, engine)
        critic = self.critics[0]
        self.predictor = nn.Linear(critic.body[-1].in_features, critic.encoding.size)
        self.predictor_optimizer = engine.optimizer(self.predictor, lr=options.lr)

    def critic_loss(self, obs, batch, *noise):
        losses, critic = super().critic_loss(obs, batch, *noise), self.critics[0]
        with torch.no_grad():
            wanted = critic.encoding(self.policy.prepare(batch.next_obs))
        hidden = critic.body[:-1](torch.cat([critic.encoding(obs), batch.action], 1))
        # The predictor learns first, and the critic is then moved to help it.
        self.predictor_optimizer.minimize(
            (self.predictor(hidden.detach()) - wanted).square().mean()
        )
        error = (self.predictor(hidden) - wanted).square().mean()
        total = losses["loss/critic"] + self.options.prediction_coef * error
        return {**losses, "loss/critic": total, "loss/prediction": error}
