"""Quantile regression DQN (Dabney et al., 2018). Legend: B batch, K quantiles."""

from typing import Any

from torch import Tensor

from canter.algorithms.dqn import QLearner, QOptions, make_q_policy, td_outputs
from canter.algorithms.options import MatchMean, QuantileCount
from canter.algorithms.sampling import critic_mean
from canter.core.batches import Batch
from canter.core.options import options
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.ops.atoms import midpoints
from canter.ops.losses import quantile_loss
from canter.policies.heads import Quantiles, of_action


@options
class QRDQN(QOptions):
    """Off-policy, for discrete actions. It learns a distribution of returns, with no set range."""

    quantiles: QuantileCount = 32
    match_mean: MatchMean = True

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> QLearner:
        return Engine(seed, **setup).build(_learner, self, spec)


def losses(learner: QLearner, batch: Batch, levels: Tensor | None = None) -> dict[str, Tensor]:
    """``levels`` [2, B, K], at obs and at next_obs, are for a network that takes any."""
    options: Any = learner.options
    rule, given = learner.policy.rule, (None, None) if levels is None else levels
    output, later, best = td_outputs(learner, batch, options.double, (*given, None))
    reward = learner.normalization.scale(batch.reward)
    targets = reward[:, None] + batch.discount[:, None] * of_action(rule.by_action(later), best)
    quantiles = of_action(rule.by_action(output), rule.index(batch.action))  # [B, K]
    at = midpoints(quantiles.shape[1], quantiles.device) if levels is None else levels[0]
    loss, q = quantile_loss(quantiles, at, targets, options.match_mean).sum(1), quantiles.mean(1)
    return {
        "loss/critic": critic_mean(batch, loss, q - targets.mean(1)),
        "critic/value": learner.normalization.unscale(q.mean()),
    }


def _learner(options: QRDQN, spec: EnvSpec, engine: Engine) -> QLearner:
    policy = make_q_policy(options, spec, engine, Quantiles, count=options.quantiles)
    return QLearner(options, policy, engine, losses)
