"""Conservative Q-learning (Kumar et al., 2020): SAC or DQN, with unseen actions valued low.

Legend: B batch, S actions sampled from each of three proposals, A action dimensions.
"""

import math
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.algorithms.dqn import td_errors
from canter.algorithms.entropy import Temperature
from canter.algorithms.options import OfflineCriticOptions, refuse_actor
from canter.algorithms.sampling import Sampler, critic_mean
from canter.algorithms.soft_actor import actor_loss, improve_actor
from canter.algorithms.values import best_q_value, value_of_greedy_action
from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.engine import Engine
from canter.nets.architecture import Architecture
from canter.nets.distributions import masked
from canter.policies.heads import Greedy, Squashed
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class CQL(OfflineCriticOptions):
    """Offline, for bounded continuous actions or for discrete ones."""

    lr = 3e-4
    hidden = (256, 256)
    activation = "relu"
    optimizer = "adam"
    batch_size = 256
    gamma = 0.99
    tau = 0.005
    normalize_obs = True
    normalize_reward = True
    conservative_coef: Annotated[
        float | None,
        Option("Weight of the penalty on unseen actions. By default 5, or 1 if discrete.", low=0),
    ] = None
    action_samples: Annotated[int, Option("Actions drawn from each proposal.", low=1)] = 10
    initial_entropy_coef: Annotated[float, Option("Where the entropy weight starts.", above=0)] = (
        1.0
    )

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> nn.Module:
        if len(spec.action.choices) < spec.action.size:
            return Engine(seed, **setup).build(CQLLearner, self, spec)
        refuse_actor(self, "discrete ")
        return Engine(seed, **setup).build(DiscreteCQLLearner, self, spec)


class CQLLearner(nn.Module):
    def __init__(self, options: CQL, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.coef = 5.0 if options.conservative_coef is None else options.conservative_coef
        self.policy = Policy.for_learner(options, spec, engine, Squashed)
        self.critics = self.policy.make_q_functions(Architecture.of(options, "critic"), 2)
        self.entropy_coef = Temperature(engine, "auto", options.initial_entropy_coef, options.lr)
        self.target_entropy = -float(spec.action.size)
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self)
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        self.normalization.preserve(self.critics, self.target_critics, self.entropy_coef)
        self.step = engine.update(self._step)

    def critic_loss(
        self, obs: Leaves, batch: Batch, noise: Tensor, uniform: Tensor
    ) -> dict[str, Tensor]:
        """``noise`` is [1 + 2S, B, A], and ``uniform`` [S, B, A] in [-1, 1]."""
        policy, (samples, size, dimensions) = self.policy, uniform.shape
        with torch.no_grad():
            next_obs = policy.prepare(batch.next_obs)
            here, there = policy.network(obs), policy.network(next_obs)
            next_action = policy.rule.sample(there, noise[0])[0]
            next_value = self.target_critics(next_obs, next_action).amin(0)
            target = self.normalization.scale(batch.reward) + batch.discount * next_value
            proposals = torch.cat([here.repeat(samples, 1), there.repeat(samples, 1)])
            proposed, log_prob = policy.rule.sample(proposals, noise[1:].flatten(0, 1))
            actions = torch.cat([batch.action[None], proposed.view(-1, size, dimensions), uniform])
            flat = log_prob.new_full((samples, size), -dimensions * math.log(2))
            log_density = torch.cat([log_prob.view(-1, size), flat])  # [3S, B]
        every = self.critics.at_many(obs, actions)  # [2, 1 + 3S, B]
        q = every[:, 0]
        # The log of the integral of exp(Q) over actions, by importance sampling.
        soft_maximum = (every[:, 1:] - log_density).logsumexp(1) - math.log(3 * samples)
        return {
            "loss/critic": critic_mean(batch, (q - target).square(), q - target),
            "loss/conservative": batch.mean(soft_maximum - q).sum(),
            "critic/value": self.normalization.unscale(q.mean()),
        }

    def _step(self, batch: Batch, noise: Tensor, uniform: Tensor) -> dict[str, Tensor]:
        obs = self.policy.prepare(batch.obs)
        report = self.critic_loss(obs, batch, noise[1:], uniform)
        loss = report["loss/critic"] + self.coef * report["loss/conservative"]
        report["grad_norm/critic"] = self.critic_optimizer.minimize(loss)
        alpha = self.entropy_coef
        losses = actor_loss(self.policy, self.critics, alpha, obs, noise[0])
        report |= improve_actor(self.actor_optimizer, alpha, losses, self.target_entropy)
        self.target_critics.follow(self.options.tau)
        return report

    def update(self, data: Dataset) -> None:
        engine, samples, batch = self.engine, self.options.action_samples, self.replay.draw(data)
        shape = (self.replay.rows, self.policy.layout.size)
        uniform = 2 * engine.stream("noise").random((samples, *shape), np.float32) - 1
        self.step(batch, engine.noise(2 + 2 * samples, *shape), uniform)

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, self.critics, obs)


class DiscreteCQLLearner(nn.Module):
    def __init__(self, options: CQL, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.coef = 1.0 if options.conservative_coef is None else options.conservative_coef
        critic = Architecture.of(options, "critic")
        self.policy = Policy.for_learner(options, spec, engine, Greedy, critic, epsilon=0.05)
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self)
        self.optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target = engine.target(self.policy.network)
        self.normalization.preserve(self.policy.network, self.target)
        self.step = engine.update(self._step)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        q_values, q, error = td_errors(self, batch, double=True)
        soft_maximum = masked(q_values, self.policy.rule.legal(batch.mask)).logsumexp(1)
        return {
            "loss/critic": 0.5 * critic_mean(batch, error.square(), error),
            "loss/conservative": batch.mean(soft_maximum - q),
            "critic/value": self.normalization.unscale(q.mean()),
        }

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        loss = losses["loss/critic"] + self.coef * losses["loss/conservative"]
        norm = self.optimizer.minimize(loss)
        self.target.follow(self.options.tau)
        return {**losses, "grad_norm/critic": norm}

    def update(self, data: Dataset) -> None:
        self.step(self.replay.draw(data))

    def value(self, obs: Any, mask: Any = None) -> float:
        return best_q_value(self, obs, mask)
