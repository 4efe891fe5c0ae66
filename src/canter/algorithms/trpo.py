"""Trust region policy optimisation (Schulman et al., 2015). Legend: B batch, P actor weights."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from canter.algorithms import hyperparameters as hp
from canter.algorithms.actor_critic import assess, make_critic, make_policy
from canter.algorithms.advantages import batch_advantage
from canter.algorithms.options import OnPolicyOptions
from canter.algorithms.sampling import read_round
from canter.algorithms.values import state_value
from canter.buffers.minibatches import Minibatches
from canter.buffers.rollout import RolloutBuffer
from canter.core.batches import Batch, Draw
from canter.core.options import Option, options
from canter.core.protocols import Needs
from canter.core.rhythms import Scalable
from canter.core.schedules import Rate
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.ops.solvers import conjugate_gradient
from canter.policies.normalizers import Normalization

BACKTRACKS, SHRINK = 10, 0.8


@options
class TRPO(OnPolicyOptions):
    """On-policy, for any action space. Each round moves the policy by a set KL divergence."""

    needs: ClassVar[Needs] = replace(OnPolicyOptions.needs, imitates=False)

    hidden = (64, 64)
    activation = "tanh"
    optimizer = "adam"
    max_grad_norm = 0.5
    gamma = 0.99
    rollout_steps = Scalable(2048)
    normalize_obs = True
    normalize_reward = True
    target_kl: Annotated[Rate, Option("The mean KL by which a round moves.", above=0)] = 0.01
    line_search: Annotated[
        bool, Option("Shrink the step until it is safe. Without, the natural policy gradient.")
    ] = True
    cg_iterations: Annotated[int, Option("Conjugate gradient iterations.", low=1)] = 10
    damping: Annotated[float, Option("Added to the Fisher matrix's diagonal.", above=0)] = 0.1
    gae_lambda: hp.GaeLambda = 0.95
    lr: Annotated[Rate, Option("The critic's learning rate.", low=0)] = 1e-3
    critic_hidden: hp.CriticHidden = None
    epochs: Annotated[int, Option("The critic's passes over each round.", low=1)] = 10
    batch_size: hp.MinibatchSize = Scalable(128)
    normalize_advantage: hp.NormalizeAdvantage = True
    entropy_coef: hp.EntropyCoef = 0.0
    log_std: hp.LogStd = -0.5
    action_bound: hp.ActionBound = "clip"
    noise_process: hp.NoiseProcess = "gaussian"
    noise_theta: hp.NoiseTheta = 0.15

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "TRPOLearner":
        return Engine(seed, **setup).build(TRPOLearner, self, spec)


class TRPOLearner(nn.Module):
    def __init__(self, options: TRPO, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = make_policy(options, spec, engine)
        self.critic = make_critic(options, self.policy, share=False)
        self.normalization = Normalization.of(self.policy, options)
        self.normalization.preserve(self.critic)
        self.critic_optimizer = engine.optimizer(self.critic, **options.optimizer_settings)
        self.actor_weights = engine.optimizer(self.policy, lr=0)  # for its vector and gradients
        self.target_kl = engine.scalar("target_kl", options.target_kl)
        self.entropy_coef = engine.scalar("entropy_coef", options.entropy_coef)
        self.minibatches = Minibatches(options.batch_size, engine.stream("minibatches"))
        self.measure = engine.estimate(self._measure)
        self.gradient = engine.estimate(self._gradient)
        self.fisher_product = engine.estimate(self._fisher_product)
        self.critic_step = engine.update(self._critic_step)
        self.outputs = engine.function(self._outputs)

    def _outputs(self, batch: Batch) -> Tensor:
        return self.policy.rule.frozen(self.policy.output(batch.obs)[0])

    def _measure(self, batch: Batch, old: Tensor) -> Tensor:
        """The surrogate loss, the KL from the round's first outputs, and the entropy."""
        head, advantage = self.policy.rule, batch_advantage(batch, self.options.normalize_advantage)
        new = head.distribution(self.policy.output(batch.obs)[0], batch.mask)
        ratio = (new.log_prob(batch.action) - batch["log_prob"]).where(batch.weight > 0, 0).exp()
        entropy, kl = new.entropy(), head.distribution(old, batch.mask).kl(new)
        loss = -ratio * advantage - self.entropy_coef * entropy
        return torch.stack([batch.mean(values) for values in (loss, kl, entropy)])

    def _gradient(self, batch: Batch, old: Tensor) -> Tensor:
        return self.actor_weights.gradient(self._measure(batch, old)[0])

    def _fisher_product(self, batch: Batch, old: Tensor, vector: Tensor) -> Tensor:
        """(F + damping) vector, [P]. F is the KL's Hessian at the round's first policy."""
        slope = self.actor_weights.gradient(self._measure(batch, old)[1], create_graph=True)
        return self.actor_weights.gradient(slope @ vector) + self.options.damping * vector

    def move_actor(self, batch: Draw) -> dict[str, Tensor]:
        weights, old = self.actor_weights.flat, self.outputs(batch)
        before, downhill, start = (
            self.measure(batch, old),
            -self.gradient(batch, old),
            weights.clone(),
        )
        fisher_product = partial(self.fisher_product, batch, old)
        direction = conjugate_gradient(fisher_product, downhill, self.options.cg_iterations)
        # As far as takes the KL's quadratic model, s F s / 2, to the target.
        curvature = direction @ fisher_product(direction)
        step = direction * (2 * self.target_kl / curvature.clamp(min=1e-20)).sqrt()
        step = self.actor_weights.gated(step)
        for share in [SHRINK**tries for tries in range(BACKTRACKS)] + [0.0]:
            weights.copy_(start + share * step)
            loss, kl, entropy = self.measure(batch, old)
            if not self.options.line_search or (kl <= self.target_kl and loss < before[0]):
                break
        report = {"loss/actor": loss, "policy/kl": kl, "policy/entropy": entropy}
        report["policy/step_share"] = loss.new_tensor(share)
        return {**report, "grad_norm/actor": downhill.norm()}

    def _critic_step(self, batch: Batch) -> dict[str, Tensor]:
        obs, actor = self.policy.prepare(batch.obs), self.policy.network
        with torch.no_grad():  # any batch statistics of the actor move here alone
            features, recalled, _ = actor.torso(obs)
            actor.from_features(features, recalled)
        loss = batch.mean((self.critic(obs, recalled).squeeze(1) - batch["target"]).square())
        return {"loss/critic": loss, "grad_norm/critic": self.critic_optimizer.minimize(loss)}

    def update(self, buffer: RolloutBuffer) -> None:
        options, rollout = self.options, read_round(self, buffer)
        with self.engine.inference():
            columns = assess(self, rollout, options.gamma, options.gae_lambda)
        self.minibatches.load(**rollout.columns, **columns)
        self.engine.log(self.move_actor(self.minibatches.whole(rollout.alive, options.unrolled)))
        for _ in range(options.epochs):
            self.critic_step.over(self.minibatches.epoch(rollout.alive, options.unrolled))

    def value(self, obs: Any, mask: Any = None) -> float:
        return state_value(self, self.critic, obs, mask)
