"""Advantage actor-critic: A3C (Mnih et al., 2016) with its envs stepped together."""

from typing import Any

from torch import Tensor, nn

from canter.algorithms.actor_critic import (
    estimate,
    make_critic,
    make_policy,
    outputs,
    state_value,
    total_loss,
)
from canter.algorithms.options import (
    GaeLambda,
    LearningRate,
    NormalizeAdvantage,
    Optimizer,
    PolicyGradientOptions,
    RolloutSteps,
    ShareEncoder,
    ValueCoef,
)
from canter.algorithms.sampling import read_round
from canter.buffers.minibatches import Minibatches
from canter.buffers.rollout import RolloutBuffer
from canter.core.options import options
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.ops.losses import standardize
from canter.policies.normalizers import Normalization


@options
class A2C(PolicyGradientOptions):
    """On-policy, for any action space. One gradient step on each short round."""

    lr: LearningRate = 7e-4
    optimizer: Optimizer = "rmsprop"
    rollout_steps: RolloutSteps = 40
    normalize_advantage: NormalizeAdvantage = False
    gae_lambda: GaeLambda = 1.0
    value_coef: ValueCoef = 0.5
    share_encoder: ShareEncoder = None

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "A2CLearner":
        return Engine(seed, **setup).build(A2CLearner, self, spec)


class A2CLearner(nn.Module):
    def __init__(self, options: A2C, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = make_policy(options, spec, engine)
        self.critic = make_critic(options, self.policy, options.share_encoder)
        self.normalization = Normalization.of(self.policy, options)
        self.optimizer = engine.optimizer(self, eps=1e-5, **options.optimizer_settings)
        self.entropy_coef = engine.scalar("entropy_coef", options.entropy_coef)
        self.value_coef = engine.scalar("value_coef", options.value_coef)
        self.batches = Minibatches(None, engine.stream("minibatches"))
        self.normalization.preserve(self.critic)
        self.step = engine.update(self._step)

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        output, value = outputs(self, self.policy.prepare(batch["obs"]))
        distribution = self.policy.rule.distribution(output, batch["mask"])
        advantage, weight = batch["advantage"], batch["weight"]
        if self.options.normalize_advantage:
            advantage = standardize(advantage, weight)
        by_sample = {
            "loss/actor": -advantage * distribution.log_prob(batch["action"]),
            "loss/critic": (value - batch["target"]).square(),
            "policy/entropy": distribution.entropy(),
        }
        return {name: (weight * values).sum() for name, values in by_sample.items()}

    def _step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        losses = self.losses(batch)
        return {**losses, "grad_norm/all": self.optimizer.minimize(total_loss(self, losses))}

    def update(self, buffer: RolloutBuffer) -> None:
        rollout = read_round(self, buffer)
        with self.engine.inference():
            self.normalization.follow(rollout)
            self.batches.load(**rollout.columns, **estimate(self, rollout))
        self.step(self.batches.whole(rollout.alive))

    def value(self, obs: Any, mask: Any = None) -> float:
        return state_value(self, obs, mask)
