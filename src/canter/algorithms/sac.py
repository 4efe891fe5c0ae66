"""Soft actor-critic (Haarnoja et al., 2018), and its ensembles for many updates a step.

Legend: B batch, A action dimensions, E critics.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.entropy import Temperature
from canter.algorithms.options import OffPolicyOptions
from canter.algorithms.sampling import Sampler
from canter.algorithms.values import Reduction, critic_report, least, mean, value_of_greedy_action
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.engine.optimizers import Optimizer
from canter.nets.networks import Architecture, Ensemble
from canter.policies.heads import Squashed
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class SAC(OffPolicyOptions):
    """Off-policy, for bounded continuous actions. The first thing to try when steps are costly."""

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
    n_critics: hp.Critics = 2
    critic_hidden: hp.CriticHidden = None
    critic_network: hp.CriticNetwork = None
    critic_dropout: hp.CriticDropout = 0.0
    critic_subset: Annotated[
        int | None, Option("Critics drawn for each target's minimum. By default, all.", low=1)
    ] = None
    actor_value: Annotated[
        Literal["min", "mean"], Option("What the actor makes of the critics.")
    ] = "min"
    actor_delay: hp.ActorDelay = 1
    noise_process: hp.NoiseProcess = "gaussian"
    noise_theta: hp.NoiseTheta = 0.15

    def __post_init__(self) -> None:
        if (self.critic_subset or 0) > self.n_critics:
            raise UsageError(f"critic_subset must be at most n_critics, which is {self.n_critics}.")

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "SACLearner":
        return Engine(seed, **setup).build(SACLearner, self, spec)


@options
class REDQ(SAC):
    """SAC with ten critics, two of which give each target, and 20 updates a step (Chen, 2021)."""

    n_critics = 10
    critic_subset = 2
    actor_value = "mean"
    updates_per_step = 20.0
    actor_delay = 20


@options
class DroQ(SAC):
    """SAC with dropout and layer norm in two critics, and 20 updates a step (Hiraoka, 2022)."""

    critic_dropout = 0.01
    critic_network = "layer_norm"
    actor_value = "mean"
    updates_per_step = 20.0
    actor_delay = 20


def critic_loss(
    learner: "SACLearner", obs: Leaves, batch: Batch, noise: Tensor
) -> dict[str, Tensor]:
    """``(Q(s, a) - r - γ (min Q'(s', a') - α log π(a' | s')))² / 2``, at a' drawn from π."""
    policy = learner.policy
    with torch.no_grad():
        next_obs = policy.prepare(batch.next_obs)
        next_action, log_prob = policy.rule.sample(policy.network(next_obs), noise)
        next_q = learner.target_critics(next_obs, next_action)  # [E, B]
        if "critic_subset" in batch:
            next_q = next_q[batch["critic_subset"]]
        next_value = least(next_q) - learner.entropy_coef() * log_prob
        target = learner.normalization.scale(batch.reward) + batch.discount * next_value
    q = learner.critics(obs, batch.action)  # [E, B]
    error = q - target
    return critic_report(learner, batch, 0.5 * error.square(), error, q)


def actor_loss(
    policy: Policy,
    critics: Ensemble,
    alpha: Temperature,
    obs: Leaves,
    noise: Tensor,
    reduce: Reduction = least,
) -> dict[str, Tensor]:
    """``α log π(a | s) - min Q(s, a)``, at the action that ``noise`` [B, A] draws from π."""
    action, log_prob = policy.rule.sample(policy.network(obs), noise)
    loss = alpha() * log_prob - reduce(critics(obs, action))
    return {"loss/actor": loss.mean(), "policy/entropy": -log_prob.detach().mean()}


def improve_actor(
    optimizer: Optimizer, alpha: Temperature, losses: dict[str, Tensor], target: float | Tensor
) -> dict[str, Tensor]:
    """A step of the actor, and one of α towards the ``target`` entropy."""
    norm, coef = optimizer.minimize(losses["loss/actor"]), alpha()
    alpha.adapt(losses["policy/entropy"] - target)
    return {**losses, "grad_norm/actor": norm, "policy/entropy_coef": coef}


class SACLearner(nn.Module):
    """A variant whose critics have several ``outputs`` brings their loss, and ``pool`` of them."""

    def __init__(
        self,
        options: SAC,
        spec: EnvSpec,
        engine: Engine,
        outputs: int = 1,
        critic_loss: Callable[..., dict[str, Tensor]] = critic_loss,
        pool: Reduction | None = None,
    ) -> None:
        super().__init__()
        self.options, self.engine, self._critic_loss = options, engine, critic_loss
        self._reduce = pool or (least if options.actor_value == "min" else mean)
        noise: dict[str, Any] = {"process": options.noise_process, "theta": options.noise_theta}
        self.policy = Policy.for_learner(options, spec, engine, Squashed, **noise)
        style = options.critic_network or options.network
        critic = Architecture.of(options, "critic", style=style, dropout=options.critic_dropout)
        self.critics = self.policy.make_q_functions(critic, options.n_critics, outputs)
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self)
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        self.entropy_coef = Temperature(
            engine, options.entropy_coef, options.initial_entropy_coef, options.lr
        )
        given = options.target_entropy
        self.target_entropy = -float(spec.action.size) if given is None else given
        self.normalization.preserve(self.critics, self.target_critics, self.entropy_coef)
        self.step = engine.update(self._step)

    def critic_loss(self, obs: Leaves, batch: Batch, *noise: Tensor) -> dict[str, Tensor]:
        return self._critic_loss(self, obs, batch, *noise)

    def actor_loss(self, obs: Leaves, noise: Tensor) -> dict[str, Tensor]:
        return actor_loss(self.policy, self.critics, self.entropy_coef, obs, noise, self._reduce)

    def _step(
        self, batch: Batch, noise: Tensor, subset: Tensor | None = None, *, with_actor: bool = True
    ) -> dict[str, Tensor]:
        batch = batch if subset is None else batch.replace(critic_subset=subset)
        obs = self.policy.prepare(batch.obs)
        report = self.critic_loss(obs, batch, noise[0])
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        if with_actor:
            losses, alpha = self.actor_loss(obs, noise[1]), self.entropy_coef
            report |= improve_actor(self.actor_optimizer, alpha, losses, self.target_entropy)
        self.target_critics.follow(self.options.tau)
        return report

    def update(self, buffer: ReplayBuffer) -> None:
        options, engine, batch = self.options, self.engine, self.replay.draw(buffer)
        noise, subset = engine.noise(2, options.batch_size, self.policy.layout.size), None
        if options.critic_subset:
            subset = engine.stream("noise").permutation(options.n_critics)[: options.critic_subset]
        self.step(batch, noise, subset, with_actor=engine.is_turn(options.actor_delay))

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, self.critics, obs, self._reduce)
