"""CrossQ (Bhatt et al., 2024): SAC with batch norm in place of target networks."""

from typing import Any

import torch
from torch import Tensor, nn

from canter.algorithms.entropy import EntropyCoef
from canter.algorithms.options import ActorDelay, CriticHidden, LearningRate, NetworkStyle
from canter.algorithms.sac import (
    SquashedOptions,
    actor_loss,
    improve_actor,
    make_networks,
    soft_next_action,
    squared_errors,
    target_entropy,
)
from canter.algorithms.sampling import Sampler
from canter.algorithms.values import least, value_of_greedy_action
from canter.buffers.replay import ReplayBuffer
from canter.core.batches import Batch
from canter.core.options import options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.nets.layers import evaluating
from canter.policies.normalizers import Normalization


@options
class CrossQ(SquashedOptions):
    """Off-policy, for bounded continuous actions. Few env steps, at one update for each."""

    lr: LearningRate = 1e-3
    network: NetworkStyle = "batch_norm"
    critic_hidden: CriticHidden = (1024, 1024)
    actor_delay: ActorDelay = 3

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "CrossQLearner":
        return Engine(seed, **setup).build(CrossQLearner, self, spec)


class CrossQLearner(nn.Module):
    def __init__(self, options: CrossQ, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy, self.critics = make_networks(options, spec, engine)
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self)
        settings = {**options.optimizer_settings, "betas": (0.5, 0.999)}
        self.critic_optimizer = engine.optimizer(self.critics, **settings)
        self.actor_optimizer = engine.optimizer(self.policy, **settings)
        self.entropy_coef = EntropyCoef.of(options, engine)
        self.target_entropy = target_entropy(options, spec)
        self.normalization.preserve(self.critics, self.entropy_coef)
        self.step = engine.update(self._step)

    def critic_loss(self, obs: Leaves, batch: Batch, noise: Tensor) -> dict[str, Tensor]:
        next_obs = self.policy.prepare(batch.next_obs)
        with torch.no_grad(), evaluating(self.policy):
            next_action, bonus = soft_next_action(self, next_obs, noise)
        # One pass over both, so that replayed actions and the policy's share their statistics.
        both = tuple(torch.cat(pair) for pair in zip(obs, next_obs, strict=True))
        q, next_q = self.critics(both, torch.cat([batch.action, next_action])).chunk(2, 1)
        return squared_errors(self, batch, q, least(next_q.detach()) + bonus)

    def _step(self, batch: Batch, noise: Tensor, *, with_actor: bool) -> dict[str, Tensor]:
        obs = self.policy.prepare(batch.obs)
        report = self.critic_loss(obs, batch, noise[0])
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        if with_actor:
            with evaluating(self.critics):
                report |= improve_actor(self, actor_loss(self, obs, noise[1]))
        return report

    def update(self, buffer: ReplayBuffer) -> None:
        options, engine, batch = self.options, self.engine, self.replay.draw(buffer)
        noise = engine.noise(2, options.batch_size, self.policy.layout.size)
        self.step(batch, noise, with_actor=engine.is_turn(options.actor_delay))

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, obs)
