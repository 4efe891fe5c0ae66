"""Proximal policy optimisation (Schulman et al., 2017). Legend: T time, N envs, B batch."""

from typing import Annotated, Any

from torch import Tensor, nn

from canter.algorithms.options import BatchSize, OnPolicyOptions
from canter.algorithms.values import state_value
from canter.core.errors import UsageError
from canter.core.options import Option, options
from canter.core.schedules import Rate
from canter.core.specs import EnvSpec, Leaves
from canter.data.minibatches import Minibatches
from canter.data.rollout import Rollout, RolloutBuffer
from canter.engine import Engine
from canter.nets.networks import Architecture
from canter.ops.losses import approximate_kl, clipped_squared_error, clipped_surrogate, standardize
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy
from canter.policies.rules import Stochastic


@options
class PPO(OnPolicyOptions):
    """On-policy, for any action space. The first thing to try when env steps are cheap."""

    epochs: Annotated[int, Option("Passes over each round.", low=1)] = 10
    batch_size: BatchSize = 64
    gae_lambda: Annotated[float, Option("GAE's trace decay.", low=0, high=1)] = 0.95
    clip: Annotated[Rate, Option("How far the probability ratio may move.", above=0)] = 0.2
    dual_clip: Annotated[
        float | None, Option("Cap on the ratio where the advantage is negative.", above=1)
    ] = None
    value_clip: Annotated[
        float | None, Option("How far a value may move, in scaled reward units.", above=0)
    ] = None
    recompute_advantage: Annotated[bool, Option("Estimate advantages anew each epoch.")] = False
    target_kl: Annotated[
        float | None, Option("End a round's updates once the KL passes 1.5 times this.", above=0)
    ] = None
    share_encoder: Annotated[
        bool | None, Option("One encoder for actor and critic. By default, where there are images.")
    ] = None

    def __post_init__(self) -> None:
        if self.share_encoder and self.actor_keys != self.critic_keys:
            raise UsageError("share_encoder needs equal actor_keys and critic_keys. Turn it off.")

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "PPOLearner":
        return Engine(seed, **setup).build(PPOLearner, self, spec)


class PPOLearner(nn.Module):
    def __init__(self, options: PPO, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        actor = Architecture.of(options, "actor", last_gain=0.01)
        self.policy = Policy.for_learner(
            options, spec, engine, Stochastic, actor, options.action_bound, log_std=options.log_std
        )
        share = options.share_encoder
        if share is None:
            images = any(leaf.is_image for leaf in spec.obs.leaves)
            share = images and options.actor_keys == options.critic_keys
        critic = Architecture.of(options, "critic", last_gain=1.0)
        self.critic = self.policy.make_network(critic, 1, share_encoder=share)
        self.normalization = Normalization(
            self.policy.prepare, options.normalize_reward, options.gamma
        )
        self.optimizer = engine.optimizer(
            self.policy, self.critic, eps=1e-5, **options.optimizer_settings
        )
        self.clip = engine.scalar("clip", options.clip)
        self.entropy_coef = engine.scalar("entropy_coef", options.entropy_coef)
        self.value_coef = engine.scalar("value_coef", options.value_coef)
        self.minibatches = Minibatches(options.batch_size, engine.stream("minibatches"))
        self.step = engine.update(self._step)

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        options, actor, weight = self.options, self.policy.network, batch["weight"]
        obs = self.policy.prepare(batch["obs"])
        features = actor.encoding(obs)
        distribution = self.policy.rule.distribution(actor.body(features), batch["mask"])
        if self.critic.encoding is not actor.encoding:
            features = self.critic.encoding(obs)
        value = self.critic.body(features).squeeze(1)

        log_ratio = distribution.log_prob(batch["action"]) - batch["log_prob"]
        ratio, advantage = log_ratio.exp(), batch["advantage"]
        if options.normalize_advantage:
            advantage = standardize(advantage, weight)
        by_sample = {
            "loss/actor": clipped_surrogate(ratio, advantage, self.clip, options.dual_clip),
            "loss/critic": clipped_squared_error(
                value, batch["target"], batch["value"], options.value_clip
            ),
            "policy/entropy": distribution.entropy(),
            "policy/kl": approximate_kl(log_ratio),
            "policy/clip_fraction": (ratio - 1).abs() > self.clip,
        }
        return {name: (weight * values).sum() for name, values in by_sample.items()}

    def _step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        losses = self.losses(batch)
        bonus = self.entropy_coef * losses["policy/entropy"]
        loss = losses["loss/actor"] + self.value_coef * losses["loss/critic"] - bonus
        return {**losses, "grad_norm/all": self.optimizer.minimize(loss)}

    def update(self, buffer: RolloutBuffer) -> None:
        options, rollout = self.options, buffer.rollout(self.engine.device)
        with self.engine.inference():
            # Before the statistics move, so that these are the probabilities that acted.
            log_prob = rollout.map(self._log_prob, rollout.obs, rollout.action, rollout.mask)
            self.normalization.observe(rollout.obs, rollout.reward, rollout.first)
            value, advantage = self._estimate(rollout)
        self.minibatches.load(
            obs=rollout.obs,
            action=rollout.action,
            mask=rollout.mask,
            log_prob=log_prob,
            value=value,
        )
        for epoch in range(options.epochs):
            if epoch and options.recompute_advantage:
                with self.engine.inference():
                    value, advantage = self._estimate(rollout)
            if not epoch or options.recompute_advantage:
                self.minibatches.load(advantage=advantage, target=value + advantage)
            for batch in self.minibatches.epoch(rollout.alive):
                self.step(batch)
                if options.target_kl and self.step.latest["policy/kl"] > 1.5 * options.target_kl:
                    return

    def value(self, obs: Any, mask: Any = None) -> float:
        return state_value(self, obs, mask)

    def _log_prob(self, obs: Leaves, action: Tensor, mask: Tensor | None) -> Tensor:
        output = self.policy.network(self.policy.prepare(obs))
        return self.policy.rule.distribution(output, mask).log_prob(action)

    def _estimate(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Values and advantages, both [T * N]."""
        value, next_value = rollout.values(lambda obs: self.critic(self.policy.prepare(obs))[:, 0])
        reward, options = self.normalization.scale(rollout.reward), self.options
        advantage = rollout.advantages(reward, value, next_value, options.gamma, options.gae_lambda)
        return value.flatten(), advantage.flatten()
