"""XQC (Palenicek et al., 2026): SAC with batch norm, unit-length weights and categorical critics.

Legend: B batch, E critics, K atoms.
"""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.categorical import categorical_report, expected
from canter.algorithms.crossq import both_steps
from canter.algorithms.entropy import Temperature
from canter.algorithms.options import OffPolicyOptions
from canter.algorithms.sac import actor_loss, improve_actor
from canter.algorithms.sampling import Sampler
from canter.algorithms.values import least, value_of_greedy_action
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.core.schedules import Linear
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.nets.layers import evaluating
from canter.nets.networks import Architecture
from canter.policies.heads import Squashed
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class XQC(OffPolicyOptions):
    """Off-policy, for bounded continuous actions. The fewest env steps, on hard control tasks."""

    lr = Linear(3e-4, 3e-5, 500_000)
    hidden = (256, 256, 256, 256)
    activation = "relu"
    optimizer = "adam"
    batch_size: Annotated[int, Option("Transitions in each step, for batch norm too.", low=8)] = 256
    gamma = 0.99
    buffer_size = 1_000_000
    random_steps = 5000
    learning_starts = 5000
    update_every = 1
    updates_per_step = 2.0
    normalize_obs = True
    normalize_reward = True
    reward_scaling = "return"
    network = "unit_norm"
    tau: hp.Tau = 0.005
    entropy_coef: hp.GivenOrLearned = "auto"
    initial_entropy_coef: hp.InitialEntropyCoef = 0.01
    target_entropy: Annotated[
        float | None,
        Option("What a learned weight aims at. By default, minus half the action's size."),
    ] = None
    n_critics: hp.Critics = 2
    critic_hidden: hp.CriticHidden = (512, 512, 512, 512)
    critic_network: hp.CriticNetwork = None
    actor_delay: hp.ActorDelay = 3
    atoms: Annotated[int, Option("Returns on the distribution's grid.", low=2, high=1000)] = 101
    max_value: Annotated[
        float, Option("The grid runs from minus this to this, in scaled reward units.", above=0)
    ] = 5.0
    noise_process: hp.NoiseProcess = "gaussian"
    noise_theta: hp.NoiseTheta = 0.15

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "XQCLearner":
        return Engine(seed, **setup).build(XQCLearner, self, spec)


class XQCLearner(nn.Module):
    support: Tensor

    def __init__(self, options: XQC, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        noise: dict[str, Any] = {"process": options.noise_process, "theta": options.noise_theta}
        self.policy = Policy.for_learner(options, spec, engine, Squashed, **noise)
        critic = Architecture.of(options, "critic", style=options.critic_network or options.network)
        self.critics = self.policy.make_q_functions(critic, options.n_critics, options.atoms)
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self)
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        self.entropy_coef = Temperature(
            engine, options.entropy_coef, options.initial_entropy_coef, options.lr
        )
        given = options.target_entropy
        self.target_entropy = -spec.action.size / 2 if given is None else given
        self.limits = -options.max_value, options.max_value
        self.register_buffer("support", torch.linspace(*self.limits, options.atoms), False)
        self.normalization.keep_within(*self.limits)
        self.step = engine.update(self._step)

    def least_value(self, logits: Tensor) -> Tensor:
        """[E, B, K] to [B]."""
        return least(expected(logits, self.support))

    def critic_loss(self, obs: Leaves, batch: Batch, noise: Tensor) -> dict[str, Tensor]:
        """The cross-entropy from ``r + γ (Z' - α log π)``, by the target with the lower mean."""
        both, actions, log_prob = both_steps(self.policy, obs, batch, noise)
        with torch.no_grad():
            later = self.target_critics(both, actions).chunk(2, 1)[1].softmax(2)  # [E, B, K]
            lowest = (later * self.support).sum(2).argmin(0)
            probs = later.gather(0, lowest[None, :, None].expand_as(later[:1]))[0]
            values = self.support - self.entropy_coef() * log_prob[:, None]  # [B, K]
        logits = self.critics(both, actions).chunk(2, 1)[0]
        return categorical_report(self, batch, logits, values, probs, self.support, self.limits)

    def _step(self, batch: Batch, noise: Tensor, *, with_actor: bool) -> dict[str, Tensor]:
        obs = self.policy.prepare(batch.obs)
        report = self.critic_loss(obs, batch, noise[0])
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        if with_actor:
            alpha, value = self.entropy_coef, self.least_value
            with evaluating(self.critics):
                losses = actor_loss(self.policy, self.critics, alpha, obs, noise[1], value)
                report |= improve_actor(self.actor_optimizer, alpha, losses, self.target_entropy)
        self.target_critics.follow(self.options.tau)
        return report

    def update(self, buffer: ReplayBuffer) -> None:
        options, engine, batch = self.options, self.engine, self.replay.draw(buffer)
        noise = engine.noise(2, options.batch_size, self.policy.layout.size)
        self.step(batch, noise, with_actor=engine.is_turn(options.actor_delay))

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, self.critics, obs, self.least_value)
