"""Behaviour cloning: supervised learning of the logged actions."""

from typing import Annotated, Any

from torch import Tensor, nn

from canter.algorithms.flow_matching import FlowLearner
from canter.algorithms.options import OfflineOptions
from canter.algorithms.sampling import Sampler
from canter.core.actions import ActionLayout
from canter.core.batches import TEACHER, Batch
from canter.core.errors import UsageError
from canter.core.options import Option, options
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
    flow: Annotated[
        bool, Option("Learn all the ways in which the data acts, by flow matching, not their mean.")
    ] = False
    action_chunk: Annotated[
        int,
        Option(
            "Actions that are planned together, and played in turn.", low=1, high=256, needs="flow"
        ),
    ] = 8
    flow_steps: Annotated[
        int, Option("Steps from noise to actions.", low=1, high=100, needs="flow")
    ] = 10
    updates_per_step: Annotated[
        float, Option("With a teacher, gradient steps for each env step.", above=0)
    ] = 0.5
    buffer_size: Annotated[int, Option("With a teacher, the steps that are kept.", low=1)] = (
        1_000_000
    )

    def __post_init__(self) -> None:
        if self.critic is not None or self.critic_keys is not None:
            raise UsageError("BC has no critic. Its network takes actor= and actor_keys=.")
        if self.flow and self.action_chunk > 1 and (self.memory or not self.needs.offline):
            beside = "memory" if self.memory else "a teacher, who labels one step at a time,"
            raise UsageError(f"{beside} does not go with chunks of actions. Set action_chunk=1.")

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "BCLearner | FlowLearner":
        learner: Any = FlowLearner if self.flow else BCLearner
        return Engine(seed, **setup).build(learner, self, spec)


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
        losses = self.losses(batch.replace(action=batch[TEACHER]) if TEACHER in batch else batch)
        loss = losses["loss/actor"] + losses.get("loss/deviation", 0)
        return {**losses, "grad_norm/actor": self.optimizer.minimize(loss)}

    def update(self, data: Dataset) -> None:
        self.step(self.replay.draw(data))

    def value(self, obs: Any, mask: Any = None) -> float:
        raise UsageError("BC has no critic, so it has no value to give.")
