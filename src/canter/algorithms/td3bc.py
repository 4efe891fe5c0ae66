"""TD3 with a cloning term, for logged data (Fujimoto and Gu, 2021)."""

from typing import Annotated, Any

from torch import Tensor, nn

from canter.algorithms.options import (
    ActorDelay,
    OfflineCriticOptions,
    TargetNoise,
    TargetNoiseClip,
)
from canter.algorithms.td3 import critic_loss
from canter.algorithms.values import value_of_greedy_action
from canter.core.batches import Batch
from canter.core.options import Option, options
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.engine import Engine
from canter.nets.networks import Architecture
from canter.policies.heads import Deterministic
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class TD3BC(OfflineCriticOptions):
    """Offline, for bounded continuous actions. Simple, and indifferent to the rewards' scale."""

    q_coef: Annotated[float, Option("Weight of the Q-value against cloning: α.", low=0)] = 2.5
    actor_delay: ActorDelay = 2
    target_noise: TargetNoise = 0.2
    target_noise_clip: TargetNoiseClip = 0.5

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "TD3BCLearner":
        return Engine(seed, **setup).build(TD3BCLearner, self, spec)


class TD3BCLearner(nn.Module):
    def __init__(self, options: TD3BC, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = Policy.for_learner(options, spec, engine, Deterministic)
        self.critics = self.policy.make_q_functions(Architecture.of(options, "critic"), 2)
        self.normalization = Normalization.of(self.policy, options)
        self.critic_optimizer = engine.optimizer(self.critics, **options.optimizer_settings)
        self.actor_optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.target_critics = engine.target(self.critics)
        self.target_actor = engine.target(self.policy.network)
        self.normalization.preserve(self.critics, self.target_critics)
        self.step = engine.update(self._step)

    def actor_loss(self, obs: Leaves, logged: Tensor) -> dict[str, Tensor]:
        action = self.policy.network(obs).tanh()
        q = self.critics[0](obs, action)
        cloning = (action - logged).square().mean()
        weight = self.options.q_coef / (q.detach().abs().mean() + 1e-8)
        return {"loss/actor": cloning - weight * q.mean(), "loss/cloning": cloning}

    def _step(self, batch: Batch, noise: Tensor, *, with_actor: bool) -> dict[str, Tensor]:
        obs = self.policy.prepare(batch.obs)
        report = critic_loss(self, obs, batch, noise)
        report["grad_norm/critic"] = self.critic_optimizer.minimize(report["loss/critic"])
        if with_actor:
            report |= self.actor_loss(obs, batch.action)
            report["grad_norm/actor"] = self.actor_optimizer.minimize(report["loss/actor"])
            self.target_critics.follow(self.options.tau)
            self.target_actor.follow(self.options.tau)
        return report

    def update(self, data: Dataset) -> None:
        options, engine, layout = self.options, self.engine, self.policy.layout
        self.normalization.fit(data)
        rng = engine.stream("dataset")
        batch = data.sample(options.batch_size, rng, options.gamma, layout=layout)
        noise = engine.noise(options.batch_size, layout.size)
        self.step(batch, noise, with_actor=engine.is_turn(options.actor_delay))

    def value(self, obs: Any, mask: Any = None) -> float:
        return value_of_greedy_action(self, obs)
