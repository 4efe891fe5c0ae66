"""Quantile regression DQN (Dabney et al., 2018). Legend: B batch, K quantiles."""

from functools import partial
from typing import Any

from torch import Tensor

from canter.algorithms import hyperparameters as hp
from canter.algorithms.dqn import EPSILON, QLearner, QOptions, make_q_policy, td_outputs
from canter.algorithms.values import critic_report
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

    lr = 5e-4
    hidden = (128, 128)
    activation = "relu"
    optimizer = "adam"
    batch_size = 64
    gamma = 0.99
    buffer_size = 1_000_000
    random_steps = 1000
    learning_starts = 1000
    update_every = 1
    updates_per_step = 1.0
    normalize_obs = True
    normalize_reward = True
    reward_scaling = "step"
    double = True
    target_every = 250
    epsilon = EPSILON
    quantiles: hp.QuantileCount = 32
    match_mean: hp.MatchMean = True

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> QLearner:
        return Engine(seed, **setup).build(_learner, self, spec)


def losses(
    learner: QLearner, batch: Batch, levels: Tensor | None = None, *, match_mean: bool
) -> dict[str, Tensor]:
    """``levels`` [2, B, K], at obs and at next_obs, are for a network that takes any."""
    head, given = learner.policy.rule, (None, None) if levels is None else levels
    output, backup = td_outputs(learner, batch, learner.options.double, (*given, None))
    later = backup.at_next_action(head.by_action(backup.later))
    targets = backup.reward[:, None] + batch.discount[:, None] * later
    quantiles = of_action(head.by_action(output), head.index(batch.action))  # [B, K]
    at = midpoints(quantiles.shape[1], quantiles.device) if levels is None else levels[0]
    loss, q = quantile_loss(quantiles, at, targets, match_mean).sum(1), quantiles.mean(1)
    return critic_report(learner, batch, loss, q - targets.mean(1), q)


def _learner(options: QRDQN, spec: EnvSpec, engine: Engine) -> QLearner:
    policy = make_q_policy(options, spec, engine, Quantiles, count=options.quantiles)
    return QLearner(options, policy, engine, partial(losses, match_mean=options.match_mean))
