"""Soft actor-critic (Haarnoja et al., 2018), with a learned or a fixed entropy weight."""

import math
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from canter.algorithms.options import OffPolicyOptions, Tau
from canter.algorithms.values import value_of_greedy_action
from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.core.schedules import Rate
from canter.core.specs import EnvSpec, Leaves
from canter.data.replay import ReplayBuffer
from canter.engine import Engine
from canter.nets.networks import Architecture
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy
from canter.policies.rules import Squashed


@options
class SAC(OffPolicyOptions):
    """Off-policy, for bounded continuous actions. The first thing to try when steps are dear."""

    tau: Tau = 0.005
    entropy_coef: Annotated[
        Literal["auto"] | Rate, Option("Weight of the entropy bonus; auto learns it.", low=0)
    ] = "auto"
    initial_entropy_coef: Annotated[float, Option("Where a learned weight starts.", above=0)] = 1.0
    target_entropy: Annotated[
        float | None, Option("What a learned weight aims at. By default, minus the action's size.")
    ] = None

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "SACLearner":
        return Engine(seed, **setup).build(SACLearner, self, spec)


class SACLearner(nn.Module):
    def __init__(self, options: SAC, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = Policy.for_learner(options, spec, engine, Squashed)
        self.critics = self.policy.make_q_functions(Architecture.of(options, "critic"), 2)
        self.normalization = Normalization(
            self.policy.prepare, options.normalize_reward, options.gamma
        )
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        given = options.target_entropy
        self.target_entropy = -float(spec.action.size) if given is None else given
        if options.entropy_coef == "auto":
            self.log_entropy_coef = nn.Parameter(
                torch.tensor(math.log(options.initial_entropy_coef))
            )
            self.entropy_optimizer = engine.optimizer(self.log_entropy_coef, lr=options.lr)
        else:
            self.fixed_entropy_coef = engine.scalar("entropy_coef", options.entropy_coef)
        self.step = engine.update(self._step)

    def entropy_coef(self) -> Tensor:
        learned = self.options.entropy_coef == "auto"
        return self.log_entropy_coef.detach().exp() if learned else self.fixed_entropy_coef

    def critic_loss(self, obs: Leaves, batch: Batch, noise: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            next_obs = self.policy.prepare(batch.next_obs)
            next_action, log_prob = self.policy.rule.sample(self.policy.network(next_obs), noise)
            next_q = self.target_critics(next_obs, next_action).amin(0)
            next_value = next_q - self.entropy_coef() * log_prob
            target = self.normalization.scale(batch.reward) + batch.discount * next_value
        q = self.critics(obs, batch.action)  # [2, B]
        return {"loss/critic": 0.5 * (q - target).square().mean(1).sum(), "critic/value": q.mean()}

    def actor_loss(self, obs: Leaves, noise: Tensor) -> dict[str, Tensor]:
        action, log_prob = self.policy.rule.sample(self.policy.network(obs), noise)
        loss = self.entropy_coef() * log_prob - self.critics(obs, action).amin(0)
        return {"loss/actor": loss.mean(), "policy/entropy": -log_prob.detach().mean()}

    def _step(self, batch: Batch, noise: Tensor) -> dict[str, Tensor]:
        obs = self.policy.prepare(batch.obs)
        report = self.critic_loss(obs, batch, noise[0])
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        report |= self.actor_loss(obs, noise[1])
        report["grad_norm/actor"] = self.actor_optimizer.minimize(report["loss/actor"])
        report["policy/entropy_coef"] = self.entropy_coef()
        if self.options.entropy_coef == "auto":
            surplus = report["policy/entropy"] - self.target_entropy
            self.entropy_optimizer.minimize(self.log_entropy_coef * surplus)
        self.target_critics.follow(self.options.tau)
        return report

    def update(self, buffer: ReplayBuffer) -> None:
        options, engine = self.options, self.engine
        self.normalization.follow(buffer)
        batch = buffer.draw(
            options.batch_size, engine.stream("replay"), options.gamma, options.n_step
        )
        self.step(batch, engine.noise(2, options.batch_size, self.policy.layout.size))

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, obs)
