"""Proximal policy optimisation (Schulman et al., 2017). Legend: T time, N envs, B batch."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any, Literal

from torch import Tensor, nn

from canter.algorithms import actor_critic
from canter.algorithms import hyperparameters as hp
from canter.algorithms.advantages import AdvantageScale, lag_metrics
from canter.algorithms.options import OnPolicyOptions
from canter.algorithms.sampling import read_round
from canter.algorithms.symmetry import Symmetry, mean_over_images
from canter.algorithms.values import critic_value, state_value
from canter.buffers.minibatches import Minibatches
from canter.buffers.rollout import RolloutBuffer
from canter.buffers.rounds import Rollout
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import ImportName, Option, options
from canter.core.rhythms import Scalable
from canter.core.schedules import Rate
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.nets.networks import Network
from canter.ops.losses import approximate_kl, clipped_squared_error, clipped_surrogate
from canter.policies.normalizers import Normalization


@options
class PPO(OnPolicyOptions):
    """On-policy, for any action space. The first thing to try when env steps are cheap."""

    lr = 3e-4
    hidden = (64, 64)
    activation = "tanh"
    optimizer = "adam"
    max_grad_norm = 0.5
    gamma = 0.99
    rollout_steps = Scalable(2048)
    normalize_obs = True
    normalize_reward = True
    epochs: hp.Epochs = 10
    batch_size: hp.MinibatchSize = Scalable(64)
    gae_lambda: hp.GaeLambda = 0.95
    value_coef: hp.ValueCoef = 0.5
    clip: Annotated[Rate, Option("How far the probability ratio may move.", above=0)] = 0.2
    normalize_advantage: hp.NormalizeAdvantage = True
    entropy_coef: hp.EntropyCoef = 0.0
    log_std: hp.LogStd = -0.5
    action_bound: hp.ActionBound = "clip"
    noise_process: hp.NoiseProcess = "gaussian"
    noise_theta: hp.NoiseTheta = 0.15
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
    desired_kl: Annotated[
        Rate | None, Option("Adapt the learning rate, so that a round moves by this KL.", above=0)
    ] = None
    critic_hidden: hp.CriticHidden = None
    critic_lr: hp.CriticLr = None
    separate_grad_norms: Annotated[
        bool, Option("Clip the actor's and the critic's gradient apart.", needs="max_grad_norm")
    ] = False
    optimizer_eps: Annotated[float, Option("The ε of Adam and RMSprop.", above=0)] = 1e-5
    orthogonal_init: Annotated[
        bool, Option("Start the default layers orthogonal, and not as PyTorch does.")
    ] = True
    symmetry: Annotated[
        Callable[..., Any] | ImportName | None,
        Option("Also learn from mirror images: symmetry(obs, action) -> (obs, action)."),
    ] = None
    share_encoder: hp.ShareEncoder = None

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "PPOLearner":
        return Engine(seed, **setup).build(PPOLearner, self, spec)


class PPOLearner(nn.Module):
    """``extra_critics`` names more critics like its own, which learn what ``losses`` adds."""

    def __init__(
        self, options: PPO, spec: EnvSpec, engine: Engine, extra_critics: Iterable[str] = ()
    ) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = actor_critic.make_policy(options, spec, engine)
        new_critic = partial(actor_critic.make_critic, options, self.policy, options.share_encoder)
        self.critic = new_critic()
        self.extra_critics = nn.ModuleDict({name: new_critic() for name in extra_critics})
        self.normalization = Normalization.of(self.policy, options)
        self.optimizer = actor_critic.make_optimizer(
            *(options, engine, self.policy, self.critic, self.extra_critics),
            clip_apart=options.separate_grad_norms,
            desired_kl=options.desired_kl,
            eps=options.optimizer_eps,
        )
        mirror = options.symmetry
        self.symmetry = None if mirror is None else Symmetry(mirror, self.policy, engine)
        self.clip = engine.scalar("clip", options.clip)
        self.entropy_coef = engine.scalar("entropy_coef", options.entropy_coef)
        self.value_coef = engine.scalar("value_coef", options.value_coef)
        self.minibatches = Minibatches(options.batch_size, engine.stream("minibatches"))
        self.advantage_scale = AdvantageScale(
            self.normalization,
            over=options.standardize_over if options.normalize_advantage else None,
            floor=options.advantage_floor if options.normalize_reward else 0,
        )
        self.normalization.preserve(self.critic, self.extra_critics)
        self.step = engine.update(self._step)

    def actor_loss(self, log_ratio: Tensor, advantage: Tensor) -> dict[str, Tensor]:
        """For each sample [B]. ``log_ratio`` is its new log-probability less the old."""
        ratio, dual_clip = log_ratio.exp(), self.options.dual_clip
        return {"loss/actor": clipped_surrogate(ratio, advantage, self.clip, dual_clip)}

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        batch = Batch(batch)
        output, value = actor_critic.outputs(self, self.policy.prepare(batch.obs))
        distribution = self.policy.rule.distribution(output, batch.mask)
        log_ratio = distribution.log_prob(batch.action) - batch["log_prob"]
        log_ratio = log_ratio.where(batch.weight > 0, 0)
        kl = approximate_kl(log_ratio)
        if "distribution" in batch:  # a rate should not follow the noise of that estimate
            kl = self.policy.rule.distribution(batch["distribution"], batch.mask).kl(distribution)
        by_sample = {
            **self.actor_loss(log_ratio, self.advantage_scale(batch)),
            "loss/critic": clipped_squared_error(
                value, batch["target"], batch["value"], self.options.value_clip
            ),
            "policy/entropy": distribution.entropy(),
            "policy/kl": kl,
            "policy/clip_fraction": (log_ratio.exp() - 1).abs() > self.clip,
        }
        return {name: batch.mean(values) for name, values in by_sample.items()}

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        losses = mean_over_images(self.losses, batch) | lag_metrics(batch)
        share = self.advantage_scale.step_share
        loss = actor_critic.total_loss(losses, self.value_coef, self.entropy_coef)
        norm = self.optimizer.minimize(loss, share, losses.get("policy/kl"))
        return {**losses, "grad_norm/all": norm, "policy/step_share": share.clone()}

    def estimate(self, rollout: Rollout, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        """Columns [T * N] to add to the round's batches, or to replace among PPO's ``columns``."""
        return {}

    def gae(self, critic: Network, rollout: Rollout, reward: Tensor) -> dict[str, Tensor]:
        """The ``advantage`` in ``reward`` [T, N], and that critic's ``target``, in scaled units."""
        value, options = actor_critic.value_pass(self, critic), self.options
        return actor_critic.gae(self, rollout, value, reward, options.gamma, options.gae_lambda)

    def predict(self, critic: Network, batch: dict[str, Any]) -> Tensor:
        """That critic's value [B] of each row."""
        return critic_value(self.policy, critic, self.policy.prepare(batch["obs"]))

    def update(self, buffer: RolloutBuffer) -> None:
        options, rollout = self.options, read_round(self, buffer)
        with self.engine.inference():
            rollout = self.symmetry(rollout) if self.symmetry else rollout
            columns = actor_critic.assess(self, rollout, options.gamma, options.gae_lambda)
            if options.desired_kl:  # under the new statistics, whose shift is not the rate's doing
                columns["distribution"] = actor_critic.distributions(self, rollout)
            columns["value"] = columns["target"] - columns["advantage"]
            self.minibatches.load(**rollout.columns, **self._estimated(rollout, columns))
        for epoch in range(options.epochs):
            if epoch and options.recompute_advantage:
                with self.engine.inference():
                    columns |= self.gae(self.critic, rollout, rollout.reward)
                    self.minibatches.load(**self._estimated(rollout, columns))
            batches = self.minibatches.epoch(rollout.alive, options.unrolled)
            if self.step.over(batches, until=self._moved_too_far if options.target_kl else None):
                return

    def _moved_too_far(self, latest: dict[str, float]) -> bool:
        return latest["policy/kl"] > 1.5 * (self.options.target_kl or math.inf)

    def _estimated(self, rollout: Rollout, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        added = self.estimate(rollout, columns)
        for name, column in added.items():
            if len(column) != len(rollout.action):
                raise UsageError(
                    f"estimate gave {name!r} as {list(column.shape)}, but the round has "
                    f"{len(rollout.action)} steps. Flatten [time, envs] to a row for each."
                )
        columns = {**columns, **added}
        self.advantage_scale.measure(columns["advantage"], rollout)
        return columns

    def value(self, obs: Any, mask: Any = None) -> float:
        return state_value(self, self.critic, obs, mask)
