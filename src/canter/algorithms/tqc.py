"""Truncated quantile critics (Kuznetsov et al., 2020). Legend: B batch, K quantiles."""

from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from canter.algorithms import hyperparameters as hp
from canter.algorithms.options import OffPolicyOptions
from canter.algorithms.sac import SACLearner
from canter.algorithms.values import critic_report, mean
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.ops.atoms import midpoints
from canter.ops.losses import quantile_loss


@options
class TQC(OffPolicyOptions):
    """SAC whose critics learn quantiles, and drop the highest from their target."""

    lr = 3e-4
    hidden = (256, 256)
    activation = "relu"
    optimizer = "adam"
    batch_size = 256
    gamma = 0.99
    buffer_size = 1_000_000
    random_steps = 1000
    learning_starts = 1000
    update_every = 1
    updates_per_step = 1.0
    normalize_obs = True
    normalize_reward = True
    reward_scaling = "step"
    tau: hp.Tau = 0.005
    entropy_coef: hp.GivenOrLearned = "auto"
    initial_entropy_coef: hp.InitialEntropyCoef = 1.0
    target_entropy: hp.TargetEntropy = None
    target_entropy_share: hp.TargetEntropyShare = 0.2
    n_critics: hp.Critics = 2
    critic_hidden: hp.CriticHidden = None
    critic_network: hp.CriticNetwork = None
    critic_dropout: hp.CriticDropout = 0.0
    share_encoder: hp.ShareEncoder = None
    actor_delay: hp.ActorDelay = 1
    noise_process: hp.NoiseProcess = "gaussian"
    noise_theta: hp.NoiseTheta = 0.15
    quantiles: Annotated[int, Option("Quantiles of each critic.", low=2, high=1000)] = 25
    dropped_quantiles: Annotated[
        int, Option("How many of the highest to drop, for each critic.", low=0)
    ] = 2
    match_mean: hp.MatchMean = True
    critic_subset: ClassVar[None] = None  # every critic's quantiles are pooled

    def __post_init__(self) -> None:
        if self.dropped_quantiles >= self.quantiles:
            raise UsageError(
                f"dropped_quantiles must be below quantiles, which is {self.quantiles}."
            )

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> SACLearner:
        loss = partial(critic_loss, self)
        learner = partial(SACLearner, outputs=self.quantiles, critic_loss=loss, pool=mean)
        return Engine(seed, **setup).build(learner, self, spec)


def critic_loss(
    options: TQC, learner: SACLearner, obs: Leaves, batch: Batch, noise: Tensor
) -> dict[str, Tensor]:
    policy = learner.policy
    with torch.no_grad():
        next_obs = learner.critics.encoded(policy.prepare(batch.next_obs))
        next_action, log_prob = policy.rule.sample(policy.network(next_obs), noise)
        pooled = learner.target_critics(next_obs, next_action).transpose(0, 1).flatten(1)
        kept = options.n_critics * (options.quantiles - options.dropped_quantiles)
        later = pooled.sort(1).values[:, :kept] - learner.entropy_coef.weigh(log_prob)[:, None]
        reward = learner.normalization.scale(batch.reward)
        targets = reward[:, None] + batch.discount[:, None] * later
    quantiles = learner.critics(obs, batch.action)  # [critics, B, K]
    levels = midpoints(options.quantiles, quantiles.device)
    loss = quantile_loss(quantiles, levels, targets, options.match_mean)
    q = quantiles.mean(2)
    return critic_report(learner, batch, mean(loss), q - targets.mean(1), q)
