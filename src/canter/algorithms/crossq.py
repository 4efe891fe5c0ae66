"""CrossQ (Bhatt et al., 2024): SAC with batch norm in place of target networks."""

from typing import Any

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms import soft_actor
from canter.algorithms.critic_heads import critic_head
from canter.algorithms.options import OffPolicyOptions
from canter.algorithms.sampling import Sampler
from canter.algorithms.soft_actor import actor_loss, improve_actor
from canter.algorithms.values import least, value_of_greedy_action
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.options import options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.nets.architecture import Architecture
from canter.nets.ensembles import Ensemble
from canter.nets.layers import evaluating
from canter.nets.prepared import joined
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class CrossQ(OffPolicyOptions):
    """Off-policy, for bounded continuous actions or mixed ones. Few env steps and updates."""

    lr = 1e-3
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
    network = "batch_norm"
    entropy_coef: hp.GivenOrLearned = "auto"
    initial_entropy_coef: hp.InitialEntropyCoef = 1.0
    target_entropy: hp.TargetEntropy = None
    target_entropy_share: hp.TargetEntropyShare = 0.2
    n_critics: hp.Critics = 2
    critic_hidden: hp.CriticHidden = (1024, 1024)
    critic_network: hp.CriticNetwork = None
    critic_dropout: hp.CriticDropout = 0.0
    share_encoder: hp.ShareEncoder = None
    atoms: hp.Atoms = None
    max_value: hp.MaxValue = 5.0
    actor_delay: hp.ActorDelay = 3
    noise_process: hp.NoiseProcess = "gaussian"
    noise_theta: hp.NoiseTheta = 0.15

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "CrossQLearner":
        return Engine(seed, **setup).build(CrossQLearner, self, spec)


def both_steps(
    policy: Policy, critics: Ensemble, obs: Leaves, batch: Batch, noise: Tensor
) -> tuple[Leaves, Tensor, Tensor]:
    """The observations and actions of each step and then of its next, and the latter's log π.

    In one pass over both, replayed actions and the policy's share their batch statistics.
    """
    # An encoder's gradient must pass through both, or it chases a shift that the norm takes out.
    next_obs = critics.encoded(policy.prepare(batch.next_obs))
    with torch.no_grad(), evaluating(policy):
        next_action, log_prob = policy.rule.sample(policy.network(next_obs), noise)
    return joined(obs, next_obs), torch.cat([batch.action, next_action]), log_prob


class CrossQLearner(nn.Module):
    def __init__(self, options: CrossQ, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = soft_actor.make_policy(options, spec, engine)
        self.head = critic_head(options)
        style = options.critic_network or options.network
        critic = Architecture.of(options, "critic", style=style, dropout=options.critic_dropout)
        self.critics = self.policy.make_q_functions(
            critic, options.n_critics, self.head.outputs, options.share_encoder
        )
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self)
        settings = {**options.optimizer_settings, "betas": (0.5, 0.999)}
        self.critic_optimizer = engine.optimizer(self.critics, **settings)
        self.actor_optimizer = engine.optimizer(self.policy, **settings)
        self.entropy_coef = soft_actor.make_temperature(options, self.policy, engine)
        given = options.target_entropy
        self.target_entropy = -float(self.policy.layout.continuous) if given is None else given
        self.head.fit_scale(self.normalization, self.critics, self.entropy_coef)
        self.step = engine.update(self._step)

    def _reduce(self, outputs: Tensor) -> Tensor:
        return least(self.head.values(outputs))

    def critic_loss(self, obs: Leaves, batch: Batch, noise: Tensor) -> dict[str, Tensor]:
        both, actions, log_prob = both_steps(self.policy, self.critics, obs, batch, noise)
        q, later = self.critics(both, actions).chunk(2, 1)
        return self.head.report(self, batch, q, later.detach(), self.entropy_coef.weigh(log_prob))

    def _step(self, batch: Batch, noise: Tensor, *, with_actor: bool) -> dict[str, Tensor]:
        obs, legal = self.critics.encoded(self.policy.prepare(batch.obs)), self.policy.rule.obeying
        report = self.critic_loss(obs, batch, legal(noise[0], batch.next_mask))
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        if with_actor:
            alpha, drawn = self.entropy_coef, legal(noise[1], batch.mask)
            with evaluating(self.critics):
                losses = actor_loss(self.policy, self.critics, alpha, obs, drawn, self._reduce)
            report |= improve_actor(self.actor_optimizer, alpha, losses, self.target_entropy)
        return report

    def update(self, buffer: ReplayBuffer) -> None:
        options, engine, batch = self.options, self.engine, self.replay.draw(buffer)
        noise = self.policy.rule.draw(engine.stream("noise"), 2, self.replay.rows)
        self.step(batch, noise, with_actor=engine.is_turn(options.actor_delay))

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, self.critics, obs, self._reduce, mask)
