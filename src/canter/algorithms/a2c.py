"""Advantage actor-critic: A3C (Mnih et al., 2016) with its envs stepped together."""

from typing import Any, ClassVar

from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.actor_critic import (
    gae,
    make_critic,
    make_optimizer,
    make_policy,
    offer_fit,
    outputs,
    total_loss,
    value_pass,
)
from canter.algorithms.advantages import batch_advantage
from canter.algorithms.options import OnPolicyOptions
from canter.algorithms.sampling import read_round
from canter.algorithms.values import state_value
from canter.buffers.minibatches import Minibatches
from canter.buffers.rollout import RolloutBuffer
from canter.core.batches import Batch
from canter.core.options import options
from canter.core.rhythms import Scalable
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.policies.normalizers import Normalization


@options
class A2C(OnPolicyOptions):
    """On-policy, for any action space. One gradient step on each short round."""

    least_depth: ClassVar[int] = 5

    lr = 7e-4
    hidden = (64, 64)
    activation = "tanh"
    optimizer = "rmsprop"
    max_grad_norm = 0.5
    gamma = 0.99
    rollout_steps = Scalable(40)
    normalize_obs = True
    normalize_reward = True
    gae_lambda: hp.GaeLambda = 1.0
    value_coef: hp.ValueCoef = 0.5
    normalize_advantage: hp.NormalizeAdvantage = False
    entropy_coef: hp.EntropyCoef = 0.0
    log_std: hp.LogStd = -0.5
    action_bound: hp.ActionBound = "clip"
    noise_process: hp.NoiseProcess = "gaussian"
    noise_theta: hp.NoiseTheta = 0.15
    critic_hidden: hp.CriticHidden = None
    critic_lr: hp.CriticLr = None
    share_encoder: hp.ShareEncoder = None

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "A2CLearner":
        return Engine(seed, **setup).build(A2CLearner, self, spec)


class A2CLearner(nn.Module):
    def __init__(self, options: A2C, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = make_policy(options, spec, engine)
        self.critic = make_critic(options, self.policy, options.share_encoder)
        self.normalization = Normalization.of(self.policy, options)
        self.optimizer = make_optimizer(options, engine, self.policy, self.critic, eps=1e-5)
        self.entropy_coef = engine.scalar("entropy_coef", options.entropy_coef)
        self.value_coef = engine.scalar("value_coef", options.value_coef)
        self.batches = Minibatches(None, engine.stream("minibatches"))
        self.normalization.preserve(self.critic)
        self.step = engine.update(self._step)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        output, value = outputs(self, self.policy.prepare(batch.obs))
        distribution = self.policy.rule.distribution(output, batch.mask)
        advantage = batch_advantage(batch, self.options.normalize_advantage)
        by_sample = {
            "loss/actor": -advantage * distribution.log_prob(batch.action),
            "loss/critic": (value - batch["target"]).square(),
            "policy/entropy": distribution.entropy(),
        }
        return {name: batch.mean(values) for name, values in by_sample.items()}

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        loss = total_loss(losses, self.value_coef, self.entropy_coef)
        return {**losses, "grad_norm/all": self.optimizer.minimize(loss)}

    def update(self, buffer: RolloutBuffer) -> None:
        options, rollout = self.options, read_round(self, buffer)
        with self.engine.inference():
            self.normalization.follow(rollout)
            critic = value_pass(self, self.critic)
            columns = gae(self, rollout, critic, rollout.reward, options.gamma, options.gae_lambda)
        offer_fit(self, rollout, columns)
        self.batches.load(**rollout.columns, **columns)
        self.step(self.batches.whole(rollout.alive, options.unrolled))

    def value(self, obs: Any, mask: Any = None) -> float:
        return state_value(self, self.critic, obs, mask)
