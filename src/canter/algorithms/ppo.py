"""Proximal policy optimisation (Schulman et al., 2017). Legend: T time, N envs, B batch."""

from typing import Annotated, Any, Literal

from torch import Tensor, nn

from canter.algorithms.actor_critic import (
    assess,
    estimate,
    lag_corrected,
    make_critic,
    make_policy,
    outputs,
    state_value,
    total_loss,
)
from canter.algorithms.advantages import AdvantageScale
from canter.algorithms.options import (
    BatchSize,
    Epochs,
    GaeLambda,
    MemoryCell,
    MemorySize,
    PolicyGradientOptions,
    SequenceLength,
    ShareEncoder,
    ValueCoef,
)
from canter.algorithms.sampling import read_round
from canter.buffers.minibatches import Minibatches
from canter.buffers.rollout import RolloutBuffer
from canter.core.batches import Window
from canter.core.options import Option, options
from canter.core.schedules import Rate
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.ops.losses import approximate_kl, clipped_squared_error, clipped_surrogate
from canter.policies.normalizers import Normalization


@options
class PPO(PolicyGradientOptions):
    """On-policy, for any action space. The first thing to try when env steps are cheap."""

    epochs: Epochs = 10
    batch_size: BatchSize = 64
    gae_lambda: GaeLambda = 0.95
    value_coef: ValueCoef = 0.5
    clip: Annotated[Rate, Option("How far the probability ratio may move.", above=0)] = 0.2
    dual_clip: Annotated[
        float | None, Option("Cap on the ratio where the advantage is negative.", above=1)
    ] = None
    value_clip: Annotated[
        float | None, Option("How far a value may move, in scaled reward units.", above=0)
    ] = None
    recompute_advantage: Annotated[bool, Option("Estimate advantages anew each epoch.")] = False
    standardize_over: Annotated[
        Literal["round", "batch"],
        Option("Whose mean and deviation standardise the advantages.", needs="normalize_advantage"),
    ] = "round"
    advantage_floor: Annotated[
        float,
        Option(
            "Where nothing happens, steps shrink with advantages below this, in scaled units.",
            low=0,
            needs="normalize_reward",
        ),
    ] = 0.2
    target_kl: Annotated[
        float | None, Option("End a round's updates once the KL passes 1.5 times this.", above=0)
    ] = None
    share_encoder: ShareEncoder = None
    memory: MemoryCell = None
    memory_size: MemorySize = 64
    sequence_length: SequenceLength = 16

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "PPOLearner":
        return Engine(seed, **setup).build(PPOLearner, self, spec)


class PPOLearner(nn.Module):
    def __init__(self, options: PPO, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = make_policy(
            options, spec, engine, memory=options.memory, memory_size=options.memory_size
        )
        self.critic = make_critic(options, self.policy, options.share_encoder)
        self.normalization = Normalization.of(self.policy, options)
        self.optimizer = engine.optimizer(
            self.policy, self.critic, eps=1e-5, **options.optimizer_settings
        )
        self.clip = engine.scalar("clip", options.clip)
        self.entropy_coef = engine.scalar("entropy_coef", options.entropy_coef)
        self.value_coef = engine.scalar("value_coef", options.value_coef)
        self.minibatches = Minibatches(options.batch_size, engine.stream("minibatches"))
        self.advantage_scale = AdvantageScale(options, self.normalization)
        self.normalization.preserve(self.critic)
        self.step = engine.update(self._step)

    def actor_loss(self, log_ratio: Tensor, advantage: Tensor) -> dict[str, Tensor]:
        """For each sample [B]. ``log_ratio`` is its new log-probability less the old."""
        ratio, dual_clip = log_ratio.exp(), self.options.dual_clip
        return {"loss/actor": clipped_surrogate(ratio, advantage, self.clip, dual_clip)}

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        options, weight, window = self.options, batch["weight"], None
        if options.memory:
            columns = batch["state"], batch["first"], weight > 0
            window = Window(*(x.unflatten(0, (options.sequence_length, -1)) for x in columns))
        output, value = outputs(self, self.policy.prepare(batch["obs"]), window)
        distribution = self.policy.rule.distribution(output, batch["mask"])
        log_ratio = distribution.log_prob(batch["action"]) - batch["log_prob"]
        log_ratio = log_ratio.where(weight > 0, 0)
        advantage = self.advantage_scale(batch["advantage"], weight)
        by_sample = {
            **self.actor_loss(log_ratio, lag_corrected(advantage, batch)),
            "loss/critic": clipped_squared_error(
                value, batch["target"], batch["value"], options.value_clip
            ),
            "policy/entropy": distribution.entropy(),
            "policy/kl": approximate_kl(log_ratio),
            "policy/clip_fraction": (log_ratio.exp() - 1).abs() > self.clip,
        }
        if "lag" in batch:
            by_sample["policy/lag_kl"] = approximate_kl(batch["lag"].where(weight > 0, 0))
        return {name: (weight * values).sum() for name, values in by_sample.items()}

    def _step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        losses, share = self.losses(batch), self.advantage_scale.step_share
        norm = self.optimizer.minimize(total_loss(self, losses), share)
        return {**losses, "grad_norm/all": norm, "policy/step_share": share.clone()}

    def update(self, buffer: RolloutBuffer) -> None:
        options, rollout = self.options, read_round(self, buffer)
        with self.engine.inference():
            estimates = assess(self, rollout)
            self.advantage_scale.measure(estimates["advantage"], rollout)
        value = estimates["target"] - estimates["advantage"]
        self.minibatches.load(**rollout.columns, **estimates, value=value)
        length = options.sequence_length if options.memory else 1
        for epoch in range(options.epochs):
            if epoch and options.recompute_advantage:
                with self.engine.inference():
                    self.minibatches.load(**(estimates := estimate(self, rollout)))
                    self.advantage_scale.measure(estimates["advantage"], rollout)
            for batch in self.minibatches.epoch(rollout.alive, length):
                self.step(batch)
                if options.target_kl and self.step.latest["policy/kl"] > 1.5 * options.target_kl:
                    return

    def value(self, obs: Any, mask: Any = None) -> float:
        return state_value(self, obs, mask)
