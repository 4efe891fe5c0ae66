"""Soft actor-critic (Haarnoja et al., 2018), and its ensembles for many updates a step.

Legend: B batch, E critics.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms import soft_actor
from canter.algorithms.critic_heads import Scalar, critic_head
from canter.algorithms.options import OffPolicyOptions
from canter.algorithms.sampling import Sampler
from canter.algorithms.soft_actor import actor_loss, improve_actor
from canter.algorithms.values import Reduction, least, mean, value_of_greedy_action
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.nets.architecture import Architecture
from canter.policies.normalizers import Normalization


@options
class SAC(OffPolicyOptions):
    """Off-policy, for bounded continuous actions or mixed ones."""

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
    atoms: hp.Atoms = None
    max_value: hp.MaxValue = 5.0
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
    """``Q(s, a)`` learns ``r + γ (min Q'(s', a') - α log π(a' | s'))``, at a' drawn from π."""
    policy = learner.policy
    with torch.no_grad():
        next_obs = learner.critics.encoded(policy.prepare(batch.next_obs))
        next_action, log_prob = policy.rule.sample(policy.network(next_obs), noise)
        later = learner.target_critics(next_obs, next_action)  # [E, B]
        if "critic_subset" in batch:
            later = later[batch["critic_subset"]]
    q = learner.critics(obs, batch.action)  # [E, B]
    return learner.head.report(learner, batch, q, later, learner.entropy_coef.weigh(log_prob))


class SACLearner(nn.Module):
    """A variant may bring its critics' loss, and for several ``outputs``, the ``pool`` of them."""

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
        self._pool = pool or (least if options.actor_value == "min" else mean)
        self.policy = soft_actor.make_policy(options, spec, engine)
        self.head = Scalar(outputs) if outputs > 1 else critic_head(options)
        style = options.critic_network or options.network
        critic = Architecture.of(options, "critic", style=style, dropout=options.critic_dropout)
        self.critics = self.policy.make_q_functions(
            critic, options.n_critics, self.head.outputs, options.share_encoder
        )
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self)
        # A shared encoder belongs to the first of these, so the actor's loss does not move it.
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        self.entropy_coef = soft_actor.make_temperature(options, self.policy, engine)
        given = options.target_entropy
        self.target_entropy = -float(self.policy.layout.continuous) if given is None else given
        self.head.fit_scale(
            self.normalization, self.critics, self.target_critics, self.entropy_coef
        )
        self.step = engine.update(self._step)

    def _reduce(self, outputs: Tensor) -> Tensor:
        return self._pool(self.head.values(outputs))

    def critic_loss(self, obs: Leaves, batch: Batch, *noise: Tensor) -> dict[str, Tensor]:
        return self._critic_loss(self, obs, batch, *noise)

    def actor_loss(self, obs: Leaves, noise: Tensor) -> dict[str, Tensor]:
        return actor_loss(self.policy, self.critics, self.entropy_coef, obs, noise, self._reduce)

    def _step(
        self, batch: Batch, noise: Tensor, subset: Tensor | None = None, *, with_actor: bool = True
    ) -> dict[str, Tensor]:
        batch = batch if subset is None else batch.replace(critic_subset=subset)
        obs, legal = self.critics.encoded(self.policy.prepare(batch.obs)), self.policy.rule.obeying
        report = self.critic_loss(obs, batch, legal(noise[0], batch.next_mask))
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        if with_actor:
            losses, alpha = self.actor_loss(obs, legal(noise[1], batch.mask)), self.entropy_coef
            report |= improve_actor(self.actor_optimizer, alpha, losses, self.target_entropy)
        self.target_critics.follow(self.options.tau)
        return report

    def update(self, buffer: ReplayBuffer) -> None:
        options, engine, batch = self.options, self.engine, self.replay.draw(buffer)
        noise, subset = self.policy.rule.draw(engine.stream("noise"), 2, self.replay.rows), None
        if options.critic_subset:
            subset = engine.stream("noise").permutation(options.n_critics)[: options.critic_subset]
        self.step(batch, noise, subset, with_actor=engine.is_turn(options.actor_delay))

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, self.critics, obs, self._reduce, mask)
