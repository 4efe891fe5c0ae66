"""Behaviour cloning: supervised learning of the logged actions."""

from typing import Any

from torch import Tensor, nn

from canter.algorithms.options import OfflineOptions
from canter.algorithms.sampling import Sampler
from canter.core.actions import ActionLayout
from canter.core.batches import Batch
from canter.core.errors import UsageError
from canter.core.options import options
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.engine import Engine
from canter.nets.distributions import Gaussian, categoricals
from canter.policies.heads import Stochastic
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


@options
class BC(OfflineOptions):
    """Offline, for any action space: squared error where continuous, else cross-entropy."""

    lr = 1e-3
    hidden = (256, 256)
    activation = "relu"
    optimizer = "adam"
    batch_size = 256
    normalize_obs = True

    def __post_init__(self) -> None:
        if self.critic is not None or self.critic_keys is not None:
            raise UsageError("BC has no critic. Its network takes actor= and actor_keys=.")

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "BCLearner":
        return Engine(seed, **setup).build(BCLearner, self, spec)


class BCLearner(nn.Module):
    def __init__(self, options: BC, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        self.policy = Policy.for_learner(
            options, spec, engine, Stochastic, bound="tanh", log_std=-0.5
        )
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self, ActionLayout(spec.action))  # actions as they are, with no tanh
        self.optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.step = engine.update(self._step)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, split = self.policy, self.policy.layout.continuous
        output = policy.network(policy.prepare(batch.obs))
        losses = {}
        if split:
            mean, action = policy.layout.bounded(output[:, :split]), batch.action[:, :split]
            losses["loss/actor"] = (mean - action).square().mean()
            # The deviation is fitted apart, so that it cannot weigh down the error of the mean.
            spread = Gaussian(mean.detach(), policy.rule.log_std.clamp(min=-5))
            losses["loss/deviation"] = -spread.log_prob(action).mean()
        if policy.layout.choices:
            choices = categoricals(output[:, split:], policy.layout.choices, batch.mask)
            error = -choices.log_prob(batch.action[:, split:]).mean()
            losses["loss/actor"] = error + losses.get("loss/actor", 0)
        return losses

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        loss = losses["loss/actor"] + losses.get("loss/deviation", 0)
        return {**losses, "grad_norm/actor": self.optimizer.minimize(loss)}

    def update(self, data: Dataset) -> None:
        self.step(self.replay.draw(data))

    def value(self, obs: Any, mask: Any = None) -> float:
        raise UsageError("BC has no critic, so it has no value to give.")
