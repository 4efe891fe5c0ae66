"""Soft actor-critic for discrete actions (Christodoulou, 2019), with exact expectations.

Legend: B batch, J combinations of the choices.
"""

from typing import Any

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.entropy import Temperature
from canter.algorithms.options import OffPolicyOptions
from canter.algorithms.sampling import Sampler
from canter.algorithms.soft_actor import improve_actor
from canter.algorithms.values import critic_report, least
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.options import options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.nets.architecture import Architecture
from canter.nets.combinations import Combinations
from canter.nets.prepared import live_mean
from canter.policies.heads import Greedy, Stochastic, check_fit
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class DiscreteSAC(OffPolicyOptions):
    """Off-policy, for discrete actions. It learns a stochastic policy."""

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
    tau: hp.Tau = 0.005
    n_critics: hp.Critics = 2
    critic_hidden: hp.CriticHidden = None
    share_encoder: hp.ShareEncoder = None
    entropy_coef: hp.GivenOrLearned = "auto"
    initial_entropy_coef: hp.InitialEntropyCoef = 1.0
    target_entropy_share: hp.TargetEntropyShare = 0.5

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "DiscreteSACLearner":
        return Engine(seed, **setup).build(DiscreteSACLearner, self, spec)


class DiscreteSACLearner(nn.Module):
    def __init__(self, options: DiscreteSAC, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = policy = Policy.for_learner(options, spec, engine, Stochastic)
        check_fit(options, Greedy, policy.layout)  # the critics have an output for each action
        self.actions = Combinations(policy.layout.choices)
        critic = Architecture.of(options, "critic")
        given = critic, options.n_critics, len(self.actions.table), options.share_encoder
        self.critics = policy.make_q_functions(*given, _take_actions=False)
        self.normalization = Normalization.of(policy, options)
        self.replay = Sampler(self)
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        self.entropy_coef = Temperature(
            engine, options.entropy_coef, options.initial_entropy_coef, options.lr
        )
        self.normalization.preserve(self.critics, self.target_critics, self.entropy_coef)
        self.step = engine.update(self._step)

    def _q(self, critics: nn.Module, obs: Leaves) -> Tensor:
        """[critics, B, J], even where J is 1."""
        return critics(obs).view(self.options.n_critics, len(obs[0]), -1)

    def soft_value(
        self, critics: nn.Module, obs: Leaves, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The policy's expected Q-value plus its entropy bonus, and its entropy, both [B]."""
        distribution = self.policy.rule.distribution(self.policy.network(obs), mask)
        probs, entropy = distribution.joint_log_probs.exp(), distribution.entropy()
        with torch.no_grad():
            q = least(self._q(critics, obs))
        return (probs * q).sum(1) + self.entropy_coef() * entropy, entropy

    def critic_loss(self, obs: Leaves, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            next_obs = self.critics.encoded(self.policy.prepare(batch.next_obs))
            next_value = self.soft_value(self.target_critics, next_obs, batch.next_mask)[0]
        taken = self.actions.index(batch.action).expand(self.options.n_critics, -1, -1)
        q = self._q(self.critics, obs).gather(2, taken).squeeze(2)
        error = q - (self.normalization.scale(batch.reward) + batch.discount * next_value)
        return critic_report(self, batch, 0.5 * error.square(), error, q)

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        obs = self.critics.encoded(self.policy.prepare(batch.obs))
        legal = self.actions.legal(batch.mask)
        report = self.critic_loss(obs, batch)
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        value, entropy = self.soft_value(self.critics, obs, batch.mask)
        count = torch.full_like(value, len(self.actions.table)) if legal is None else legal.sum(1)
        target = self.options.target_entropy_share * live_mean(obs, count.log())
        losses = {"loss/actor": -live_mean(obs, value)}
        losses["policy/entropy"] = live_mean(obs, entropy.detach())
        report |= improve_actor(self.actor_optimizer, self.entropy_coef, losses, target)
        self.target_critics.follow(self.options.tau)
        return report

    def update(self, buffer: ReplayBuffer) -> None:
        self.step(self.replay.draw(buffer))

    def value(self, obs: Any, mask: Any = None) -> float:
        self.engine.settle()
        with self.policy.looking_at(obs, mask) as (prepared, legal):
            action = self.policy.rule(self.policy.network(prepared), legal, None)
            q = least(self._q(self.critics, prepared)).gather(1, self.actions.index(action))
            return self.normalization.in_env_units(q)
