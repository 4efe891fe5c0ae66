"""REINFORCE (Williams, 1992): one gradient step on each round's Monte Carlo returns."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.actor_critic import (
    make_critic,
    make_optimizer,
    make_policy,
    offer_fit,
    total_loss,
)
from canter.algorithms.options import OnPolicyOptions
from canter.algorithms.sampling import read_round
from canter.algorithms.values import critic_value, state_value
from canter.buffers.minibatches import Minibatches
from canter.buffers.rollout import RolloutBuffer
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.rhythms import Scalable
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.ops.losses import standardize
from canter.policies.normalizers import Normalization


@options
class REINFORCE(OnPolicyOptions):
    """The plain policy gradient, for any action space. For teaching, and as a baseline."""

    lr = 3e-3
    hidden = (64, 64)
    activation = "tanh"
    optimizer = "adam"
    max_grad_norm = 0.5
    gamma = 0.99
    rollout_steps = Scalable(2048)
    normalize_obs = True
    normalize_reward = True
    baseline: Annotated[bool, Option("Subtract a learned state value from the returns.")] = True
    critic_hidden: hp.CriticHidden = None
    critic_lr: hp.CriticLr = None
    value_coef: hp.ValueCoef = 0.5
    normalize_advantage: hp.NormalizeAdvantage = True
    entropy_coef: hp.EntropyCoef = 0.0
    log_std: hp.LogStd = -0.5
    action_bound: hp.ActionBound = "clip"
    noise_process: hp.NoiseProcess = "gaussian"
    noise_theta: hp.NoiseTheta = 0.15

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "REINFORCELearner":
        return Engine(seed, **setup).build(REINFORCELearner, self, spec)


class REINFORCELearner(nn.Module):
    mean_return: Tensor

    def __init__(self, options: REINFORCE, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = make_policy(options, spec, engine)
        self.critic = make_critic(options, self.policy, share=False) if options.baseline else None
        # With no critic, the last round's mean return stands in for the rest of a cut episode.
        self.register_buffer("mean_return", torch.zeros(()))
        self.normalization = Normalization.of(self.policy, options)
        critics = [] if self.critic is None else [self.critic]
        self.optimizer = make_optimizer(options, engine, self.policy, *critics)
        self.entropy_coef = engine.scalar("entropy_coef", options.entropy_coef)
        self.value_coef = engine.scalar("value_coef", options.value_coef)
        self.batches = Minibatches(None, engine.stream("minibatches"))
        if self.critic is not None:
            self.normalization.preserve(self.critic)
        self.step = engine.update(self._step)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        obs = self.policy.prepare(batch.obs)
        features, recalled, _ = self.policy.network.torso(obs)
        output = self.policy.network.from_features(features, recalled)
        distribution = self.policy.rule.distribution(output, batch.mask)
        by_sample, advantage = {}, batch["returns"]
        if self.critic is not None:
            error = batch["returns"] - self.critic(obs, recalled).squeeze(1)
            by_sample["loss/critic"], advantage = error.square(), error.detach()
        if self.options.normalize_advantage:
            advantage = standardize(advantage, batch.weight)
        by_sample["loss/actor"] = -advantage * distribution.log_prob(batch.action)
        by_sample["policy/entropy"] = distribution.entropy()
        return {name: batch.mean(values) for name, values in by_sample.items()}

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        loss = total_loss(losses, self.value_coef, self.entropy_coef)
        return {**losses, "grad_norm/all": self.optimizer.minimize(loss)}

    def update(self, buffer: RolloutBuffer) -> None:
        rollout = read_round(self, buffer)
        with self.engine.inference():
            self.normalization.follow(rollout)
            value, next_value = rollout.values(self._value)
            reward = self.normalization.scale(rollout.reward)
            # With λ = 1 the values cancel, but for the one after a cut episode's last step.
            returns = value + rollout.advantages(reward, value, next_value, self.options.gamma, 1)
            self.mean_return.copy_(returns[rollout.alive].mean())
        if self.critic is not None:
            offer_fit(self, rollout, {"advantage": returns - value, "target": returns})
        self.batches.load(**rollout.columns, returns=returns.flatten())
        self.step(self.batches.whole(rollout.alive, self.options.unrolled))

    def value(self, obs: Any, mask: Any = None) -> float:
        if self.critic is None:
            raise UsageError("REINFORCE has no critic without its baseline. Set baseline=True.")
        return state_value(self, self.critic, obs, mask)

    def _value(self, obs: Leaves, mask: Tensor | None, state: Tensor | None) -> Tensor:
        if self.critic is None:
            return self.mean_return.expand(len(obs[0]))
        return critic_value(self.policy, self.critic, self.policy.prepare(obs, state))
