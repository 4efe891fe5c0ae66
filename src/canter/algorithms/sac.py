"""Soft actor-critic (Haarnoja et al., 2018), and its ensembles for many updates a step.

Legend: B batch, A action dimensions.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from canter.algorithms.entropy import EntropyCoef
from canter.algorithms.options import (
    ActorDelay,
    CriticHidden,
    Critics,
    NoiseProcess,
    NoiseTheta,
    OffPolicyOptions,
    Tau,
    UpdatesPerStep,
)
from canter.algorithms.sampling import Sampler, critic_mean
from canter.algorithms.values import Pool, least, mean, value_of_greedy_action
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.schedules import Rate
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.nets.layers import Style
from canter.nets.networks import Architecture, Ensemble
from canter.policies.heads import Squashed
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy

Subset = Annotated[
    int | None, Option("Critics drawn for each target's minimum. By default, all.", low=1)
]
ActorValue = Annotated[Literal["min", "mean"], Option("What the actor makes of the critics.")]
CriticDropout = Annotated[float, Option("Dropout in the critics.", low=0, high=0.9)]
CriticNetwork = Annotated[Style | None, Option("The critics' bodies, if not network.")]


@options
class EntropyOptions(OffPolicyOptions):
    """What every kind of SAC takes."""

    entropy_coef: Annotated[
        Literal["auto"] | Rate, Option("Weight of the entropy bonus; auto learns it.", low=0)
    ] = "auto"
    initial_entropy_coef: Annotated[float, Option("Where a learned weight starts.", above=0)] = 1.0
    n_critics: Critics = 2
    critic_hidden: CriticHidden = None


@options
class SquashedOptions(EntropyOptions):
    """What those for continuous actions take."""

    target_entropy: Annotated[
        float | None, Option("What a learned weight aims at. By default, minus the action's size.")
    ] = None
    noise_process: NoiseProcess = "gaussian"
    noise_theta: NoiseTheta = 0.15
    actor_delay: ActorDelay = 1
    critic_dropout: CriticDropout = 0.0
    critic_network: CriticNetwork = None


@options
class SAC(SquashedOptions):
    """Off-policy, for bounded continuous actions. The first thing to try when steps are dear."""

    tau: Tau = 0.005
    critic_subset: Subset = None
    actor_value: ActorValue = "min"

    def __post_init__(self) -> None:
        if (self.critic_subset or 0) > self.n_critics:
            raise UsageError(f"critic_subset must be at most n_critics, which is {self.n_critics}.")

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "SACLearner":
        return Engine(seed, **setup).build(SACLearner, self, spec)


@options
class REDQ(SAC):
    """SAC with ten critics, two of which give each target, and 20 updates a step (Chen, 2021)."""

    n_critics: Critics = 10
    critic_subset: Subset = 2
    actor_value: ActorValue = "mean"
    updates_per_step: UpdatesPerStep = 20.0
    actor_delay: ActorDelay = 20


@options
class DroQ(SAC):
    """SAC with dropout and layer norm in two critics, and 20 updates a step (Hiraoka, 2022)."""

    critic_dropout: CriticDropout = 0.01
    critic_network: CriticNetwork = "layer_norm"
    actor_value: ActorValue = "mean"
    updates_per_step: UpdatesPerStep = 20.0
    actor_delay: ActorDelay = 20


def make_networks(
    options: SquashedOptions, spec: EnvSpec, engine: Engine, outputs: int = 1
) -> tuple[Policy, Ensemble]:
    noise: dict[str, Any] = {"process": options.noise_process, "theta": options.noise_theta}
    policy = Policy.for_learner(options, spec, engine, Squashed, **noise)
    critic = Architecture.of(options, "critic", dropout=options.critic_dropout)
    critic = critic.replace(style=options.critic_network or options.network)
    return policy, policy.make_q_functions(critic, options.n_critics, outputs)


def target_entropy(options: SquashedOptions, spec: EnvSpec) -> float:
    return -float(spec.action.size) if options.target_entropy is None else options.target_entropy


def soft_next_action(learner: Any, next_obs: Leaves, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action [B, A] of the policy at ``next_obs``, and its entropy bonus [B]."""
    action, log_prob = learner.policy.rule.sample(learner.policy.network(next_obs), noise)
    return action, -learner.entropy_coef() * log_prob


def squared_errors(learner: Any, batch: Batch, q: Tensor, next_value: Tensor) -> dict[str, Tensor]:
    """The loss of ``q`` [critics, B]."""
    error = q - (learner.normalization.scale(batch.reward) + batch.discount * next_value)
    return {
        "loss/critic": critic_mean(batch, 0.5 * error.square(), error),
        "critic/value": learner.normalization.unscale(q.mean()),
    }


def critic_loss(
    learner: Any, obs: Leaves, batch: Batch, noise: Tensor, subset: Tensor | None = None
) -> dict[str, Tensor]:
    """The target is the least of the target critics, or of the ``subset`` of them."""
    with torch.no_grad():
        next_obs = learner.policy.prepare(batch.next_obs)
        next_action, bonus = soft_next_action(learner, next_obs, noise)
        next_q = learner.target_critics(next_obs, next_action)
        next_value = least(next_q if subset is None else next_q[subset]) + bonus
    return squared_errors(learner, batch, learner.critics(obs, batch.action), next_value)


def actor_loss(learner: Any, obs: Leaves, noise: Tensor, pool: Pool = least) -> dict[str, Tensor]:
    action, log_prob = learner.policy.rule.sample(learner.policy.network(obs), noise)
    loss = learner.entropy_coef() * log_prob - pool(learner.critics(obs, action))
    return {"loss/actor": loss.mean(), "policy/entropy": -log_prob.detach().mean()}


def improve_actor(learner: Any, losses: dict[str, Tensor], target: Any = None) -> dict[str, Tensor]:
    """A step of the actor, and one of the entropy weight towards ``target`` or the learner's."""
    norm, coef = learner.actor_optimizer.minimize(losses["loss/actor"]), learner.entropy_coef()
    target = learner.target_entropy if target is None else target
    learner.entropy_coef.adapt(losses["policy/entropy"] - target)
    return {**losses, "grad_norm/actor": norm, "policy/entropy_coef": coef}


class SACLearner(nn.Module):
    """A variant whose critics have several ``outputs`` brings their loss and their ``pool``."""

    def __init__(
        self,
        options: Any,
        spec: EnvSpec,
        engine: Engine,
        outputs: int = 1,
        critic_loss: Callable[..., dict[str, Tensor]] = critic_loss,
        pool: Pool | None = None,
    ) -> None:
        super().__init__()
        self.options, self.engine, self._critic_loss = options, engine, critic_loss
        self.pool = pool or (least if options.actor_value == "min" else mean)
        self.policy, self.critics = make_networks(options, spec, engine, outputs)
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self)
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        self.entropy_coef = EntropyCoef.of(options, engine)
        self.target_entropy = target_entropy(options, spec)
        self.normalization.preserve(self.critics, self.target_critics, self.entropy_coef)
        self.step = engine.update(self._step)

    def critic_loss(self, obs: Leaves, batch: Batch, *noise: Tensor) -> dict[str, Tensor]:
        return self._critic_loss(self, obs, batch, *noise)

    def actor_loss(self, obs: Leaves, noise: Tensor) -> dict[str, Tensor]:
        return actor_loss(self, obs, noise, self.pool)

    def _step(
        self, batch: Batch, noise: Tensor, *subset: Tensor, with_actor: bool = True
    ) -> dict[str, Tensor]:
        obs = self.policy.prepare(batch.obs)
        report = self.critic_loss(obs, batch, noise[0], *subset)
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        if with_actor:
            report |= improve_actor(self, self.actor_loss(obs, noise[1]))
        self.target_critics.follow(self.options.tau)
        return report

    def update(self, buffer: ReplayBuffer) -> None:
        options, engine, batch = self.options, self.engine, self.replay.draw(buffer)
        drawn = [engine.noise(2, options.batch_size, self.policy.layout.size)]
        if size := getattr(options, "critic_subset", None):
            drawn.append(engine.stream("noise").permutation(options.n_critics)[:size])  # type: ignore[arg-type]
        self.step(batch, *drawn, with_actor=engine.is_turn(options.actor_delay))

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, obs, self.pool)
