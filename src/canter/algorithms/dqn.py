"""Deep Q-learning (Mnih et al., 2015), with double targets and a duelling head.

Its variants bring a policy and a loss to the same learner. Legend: B batch, J actions,
K numbers for each action.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.options import OffPolicyOptions, refuse_actor
from canter.algorithms.sampling import Sampler
from canter.algorithms.values import HasPolicy, best_q_value, critic_report
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.core.schedules import Linear
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.engine.optimizers import Optimizer
from canter.engine.targets import Target
from canter.nets.architecture import Architecture
from canter.nets.distributions import masked
from canter.ops.losses import huber
from canter.ops.munchausen import munchausen, under_policy
from canter.policies.heads import Atoms, Greedy, of_action
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy

EPSILON = Linear(1.0, 0.05, steps=10_000)
Noise = Tensor | Sequence[Tensor | None]
"""For three passes: at obs, of the target, and that which chooses the action for ``double``."""
NO_NOISE = (None, None, None)


@options
class QOptions(OffPolicyOptions):
    """What DQN and its variants take. Their one network is the ``critic``."""

    lr = 5e-4
    hidden = (128, 128)
    batch_size = 64
    burn_in = 4
    double: hp.Double = True
    dueling: hp.Dueling = False
    target_every: hp.TargetEvery = 250
    tau: hp.OptionalTau = None
    epsilon: hp.Epsilon = EPSILON
    munchausen: Annotated[
        float, Option("Weight of the log-policy that targets add: α, usually 0.9.", low=0, high=1)
    ] = 0.0
    munchausen_temperature: Annotated[
        float, Option("That policy's, in scaled reward units: τ.", above=0, needs="munchausen")
    ] = 0.03

    def __post_init__(self) -> None:
        refuse_actor(self)


@options
class DQN(QOptions):
    """Off-policy, for discrete actions. Its one network is the ``critic``."""

    lr = 5e-4
    hidden = (128, 128)
    activation = "relu"
    optimizer = "adam"
    batch_size = 128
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
    target_every = 125
    epsilon = EPSILON
    loss: hp.TDLoss = "squared"

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "DQNLearner":
        return Engine(seed, **setup).build(DQNLearner, self, spec)


class HasTarget(HasPolicy, Protocol):
    """A learner whose policy's network is a Q-function, of which it keeps an older copy."""

    options: Any
    target: Target


def make_q_policy(
    options: Any,
    spec: EnvSpec,
    engine: Engine,
    rule: type[Greedy] = Greedy,
    network: dict[str, Any] | None = None,
    **settings: Any,
) -> Policy:
    """``network`` adds to the critic's architecture, and ``settings`` go to the head."""
    critic = Architecture.of(options, "critic", **(network or {}))
    settings = {"epsilon": options.epsilon, "dueling": options.dueling, **settings}
    return Policy.for_learner(options, spec, engine, rule, critic, **settings)


class Backup(NamedTuple):
    """What targets are made of."""

    reward: Tensor  # [B] scaled
    later: Tensor  # the target's output at next_obs
    at_next_action: Callable[[Tensor], Tensor]  # from [B, J, K] to [B, K]


def td_outputs(
    learner: HasTarget, batch: Batch, double: bool, noise: Noise = NO_NOISE
) -> tuple[Tensor, Backup]:
    """The network's output at obs, and what it is to learn from."""
    policy, options, head = learner.policy, learner.options, learner.policy.rule
    obs = policy.prepare(batch.obs)
    with torch.no_grad():
        next_obs, reward = policy.prepare(batch.next_obs), learner.normalization.scale(batch.reward)
        later = learner.target(next_obs, noise=noise[1])
        ranking = head.q_values(policy.network(next_obs, noise=noise[2]) if double else later)
        at_next_action = partial(of_action, index=head.best(ranking, batch.next_mask))
        if isinstance(options, QOptions) and options.munchausen:
            q = masked(head.q_values(learner.target(obs, noise=noise[1])), head.legal(batch.mask))
            next_q = masked(ranking, head.legal(batch.next_mask))
            weights = options.munchausen, options.munchausen_temperature
            bonus, probs = munchausen(q, head.index(batch.action), next_q, batch.discount, *weights)
            reward, at_next_action = reward + bonus, partial(under_policy, probs=probs)
    return policy.network(obs, noise=noise[0]), Backup(reward, later, at_next_action)


def td_errors(
    learner: HasTarget, batch: Batch, double: bool, noise: Noise = NO_NOISE
) -> tuple[Tensor, Tensor, Tensor]:
    """All Q-values [B, J], those of the actions taken [B], and how far these are off [B]."""
    head, (output, backup) = learner.policy.rule, td_outputs(learner, batch, double, noise)
    next_value = backup.at_next_action(head.q_values(backup.later)[:, :, None]).squeeze(1)
    q_values = head.q_values(output)
    q = q_values.gather(1, head.index(batch.action)).squeeze(1)
    return q_values, q, q - (backup.reward + batch.discount * next_value)


def losses(
    learner: "QLearner", batch: Batch, noise: Noise = NO_NOISE, *, loss: hp.TDLoss = "squared"
) -> dict[str, Tensor]:
    _, q, error = td_errors(learner, batch, learner.options.double, noise)
    by_sample = huber(error) if loss == "huber" else error.square()
    return critic_report(learner, batch, by_sample, error, q)


def descend(
    losses: dict[str, Tensor], optimizer: Optimizer, target: Target, tau: float | None
) -> dict[str, Tensor]:
    """One gradient step, which a soft target then follows."""
    norm = optimizer.minimize(losses["loss/critic"])
    if tau is not None:
        target.follow(tau)
    return {**losses, "grad_norm/critic": norm}


class QLearner(nn.Module):
    """Descends ``loss/critic`` of ``losses(learner, batch, *draw_noise())``, and keeps a target."""

    def __init__(
        self,
        options: QOptions,
        policy: Policy,
        engine: Engine,
        losses: Callable[..., dict[str, Tensor]],
        draw_noise: Callable[[], tuple[Any, ...]] = tuple,
    ) -> None:
        super().__init__()
        self.options, self.policy, self.engine = options, policy, engine
        self._losses, self._draw_noise = losses, draw_noise
        self.normalization = Normalization.of(policy, options)
        self.replay = Sampler(self)
        self.optimizer = engine.optimizer(policy, **options.optimizer_settings)
        self.target = engine.target(policy.network)
        self.target_is_due = engine.every(options.target_every)
        if isinstance(policy.rule, Atoms):  # its outputs are logits over a fixed grid
            self.normalization.keep_within(*policy.rule.support[[0, -1]].tolist())
        else:
            self.normalization.preserve(policy.network, self.target)
        self.step = engine.update(self._step)

    def losses(self, batch: Batch, *noise: Tensor) -> dict[str, Tensor]:
        return self._losses(self, batch, *noise)

    def _step(self, batch: Batch, *noise: Tensor) -> dict[str, Tensor]:
        return descend(self.losses(batch, *noise), self.optimizer, self.target, self.options.tau)

    def update(self, buffer: ReplayBuffer) -> None:
        batch = self.replay.draw(buffer)
        if self.options.tau is None and self.target_is_due():
            self.target.follow()
        self.step(batch, *self._draw_noise())

    def value(self, obs: Any, mask: Any = None) -> float:
        return best_q_value(self, obs, mask)


class DQNLearner(QLearner):
    def __init__(self, options: DQN, spec: EnvSpec, engine: Engine) -> None:
        policy = make_q_policy(options, spec, engine)
        super().__init__(options, policy, engine, partial(losses, loss=options.loss))
