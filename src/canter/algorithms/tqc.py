"""Truncated quantile critics (Kuznetsov et al., 2020). Legend: B batch, K quantiles."""

from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor

from canter.algorithms.options import MatchMean, Tau
from canter.algorithms.sac import SACLearner, SquashedOptions, soft_next_action
from canter.algorithms.sampling import critic_mean
from canter.algorithms.values import mean
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.ops.atoms import midpoints
from canter.ops.losses import quantile_loss


@options
class TQC(SquashedOptions):
    """SAC whose critics learn quantiles, and drop the highest from their target."""

    tau: Tau = 0.005
    quantiles: Annotated[int, Option("Quantiles of each critic.", low=2, high=1000)] = 25
    dropped_quantiles: Annotated[
        int, Option("How many of the highest to drop, for each critic.", low=0)
    ] = 2
    match_mean: MatchMean = True

    def __post_init__(self) -> None:
        if self.dropped_quantiles >= self.quantiles:
            raise UsageError(
                f"dropped_quantiles must be below quantiles, which is {self.quantiles}."
            )

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> SACLearner:
        learner = partial(SACLearner, outputs=self.quantiles, critic_loss=critic_loss, pool=mean)
        return Engine(seed, **setup).build(learner, self, spec)


def critic_loss(learner: SACLearner, obs: Leaves, batch: Batch, noise: Tensor) -> dict[str, Tensor]:
    options = learner.options
    with torch.no_grad():
        next_obs = learner.policy.prepare(batch.next_obs)
        next_action, bonus = soft_next_action(learner, next_obs, noise)
        pooled = learner.target_critics(next_obs, next_action).transpose(0, 1).flatten(1)
        kept = options.n_critics * (options.quantiles - options.dropped_quantiles)
        later = pooled.sort(1).values[:, :kept] + bonus[:, None]
        targets = (
            learner.normalization.scale(batch.reward)[:, None] + batch.discount[:, None] * later
        )
    quantiles = learner.critics(obs, batch.action)  # [critics, B, K]
    levels = midpoints(options.quantiles, quantiles.device)
    loss = quantile_loss(quantiles, levels, targets, options.match_mean)
    q = quantiles.mean(2)
    return {
        "loss/critic": critic_mean(batch, mean(loss), q - targets.mean(1)),
        "critic/value": learner.normalization.unscale(q.mean()),
    }
