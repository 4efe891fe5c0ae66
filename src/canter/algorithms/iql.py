"""Implicit Q-learning (Kostrikov et al., 2022), which never values an action outside the data."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from canter.algorithms.options import OfflineCriticOptions
from canter.algorithms.sampling import Sampler
from canter.algorithms.values import critic_report, state_value
from canter.core.actions import ActionLayout
from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.engine import Engine
from canter.nets.architecture import Architecture
from canter.nets.distributions import Gaussian
from canter.ops.losses import expectile
from canter.policies.heads import Squashed, Stochastic, check_fit
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class IQL(OfflineCriticOptions):
    """Offline, for bounded continuous actions. The first thing to try on mixed data."""

    lr = 3e-4
    hidden = (256, 256)
    activation = "relu"
    optimizer = "adam"
    batch_size = 256
    gamma = 0.99
    tau = 0.005
    normalize_obs = True
    normalize_reward = True
    expectile: Annotated[float, Option("The expectile of Q that V learns.", above=0, high=1)] = 0.7
    advantage_coef: Annotated[
        float, Option("How sharply good actions are preferred: β.", low=0)
    ] = 3.0
    max_weight: Annotated[float, Option("Cap on one action's weight.", above=0)] = 100.0

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "IQLLearner":
        return Engine(seed, **setup).build(IQLLearner, self, spec)


class IQLLearner(nn.Module):
    def __init__(self, options: IQL, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        layout = ActionLayout(spec.action)  # logged actions as they are, not before a tanh
        check_fit(options, Squashed, layout)
        self.policy = Policy.for_learner(options, spec, engine, Stochastic, bound="tanh")
        critic = Architecture.of(options, "critic")
        self.critics = self.policy.make_q_functions(critic, 2)
        self.critic = self.policy.make_network(critic.with_memory_of(options), 1)  # V
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self, layout)
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.value_optimizer = engine.optimizer(self.critic, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        self.normalization.preserve(self.critic, self.critics, self.target_critics)
        self.step = engine.update(self._step)

    def value_loss(self, obs: Leaves, batch: Batch, q: Tensor) -> Tensor:
        return batch.mean(expectile(q - self.critic(obs).squeeze(1), self.options.expectile))

    def actor_loss(self, obs: Leaves, batch: Batch, q: Tensor) -> Tensor:
        with torch.no_grad():
            exponent = self.options.advantage_coef * (q - self.critic(obs).squeeze(1))
            weight = exponent.exp().clamp(max=self.options.max_weight)
        gaussian = Gaussian(self.policy.network(obs).tanh(), self.policy.rule.log_std.clamp(-5, 2))
        return -batch.mean(weight * gaussian.log_prob(batch.action))

    def critic_loss(self, obs: Leaves, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            next_value = self.critic(self.policy.prepare(batch.next_obs)).squeeze(1)
            target = self.normalization.scale(batch.reward) + batch.discount * next_value
        q = self.critics(obs, batch.action)  # [2, B]
        return critic_report(self, batch, (q - target).square(), q - target, q)

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        obs = self.policy.prepare(batch.obs)
        with torch.no_grad():
            q = self.target_critics(obs, batch.action).amin(0)
        report = {"loss/value": self.value_loss(obs, batch, q)}
        report["grad_norm/value"] = self.value_optimizer.minimize(report["loss/value"])
        report["loss/actor"] = self.actor_loss(obs, batch, q)
        report["grad_norm/actor"] = self.actor_optimizer.minimize(report["loss/actor"])
        report |= self.critic_loss(obs, batch)
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        self.target_critics.follow(self.options.tau)
        return report

    def update(self, data: Dataset) -> None:
        self.step(self.replay.draw(data))

    def value(self, obs: Any, mask: Any = None) -> float:
        return state_value(self, self.critic, obs, mask)
