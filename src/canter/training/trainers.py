"""The trainers that are made by hand, each from one learner and what it learns from."""

from typing import Any

from canter.buffers.replay import ReplayBuffer
from canter.buffers.rollout import RolloutBuffer
from canter.core.errors import UsageError
from canter.datasets.dataset import Dataset
from canter.policies.protocols import Learner
from canter.training.collector import Collector
from canter.training.loop import Loop, Trainee
from canter.training.native.collector import NativeCollector, collector_for
from canter.training.offline import NoCollector
from canter.training.trainer import Trainer

_TRAINERS = {
    "on_policy": "OnPolicyTrainer",
    "off_policy": "OffPolicyTrainer",
    "offline": "OfflineTrainer",
}


def _require(learner: Learner, family: str, data: object, kind: type) -> None:
    name, own = type(learner.options).__name__, learner.options.family
    if own != family:
        raise UsageError(f"{name} is {own.replace('_', '-')}. Use {_TRAINERS[own]}.")
    if not isinstance(data, kind):
        raise UsageError(f"{name} learns from a {kind.__name__}, not from a {type(data).__name__}.")


def _loop(learner: Learner, collector: Collector) -> Loop:
    if collector.policy is not learner.policy:
        raise UsageError(
            "the collector plays another policy than the one that learns. Give it learner.policy "
            "itself, and not a copy."
        )
    buffer = collector.buffer
    assert buffer is not None
    trainee = Trainee(learner, buffer, buffer, collector.envs.spec.n_envs)
    if type(collector) is Collector:  # a subclass may do more in its steps
        chosen = collector_for(collector.actor, collector.envs, collector.router)
        collector = chosen if isinstance(chosen, NativeCollector) else collector
    return Loop(collector, [trainee])


class _ByHand(Trainer):
    def __init__(self, learner: Learner, loop: Loop, **settings: Any) -> None:
        if settings.get("limits"):
            raise UsageError("a learner that is built by hand heeds no limits. Use canter.train.")
        super().__init__(learner, loop, **settings)


class OnPolicyTrainer(_ByHand):
    """Collects ``rollout_steps``, updates on them, and forgets them."""

    def __init__(self, learner: Learner, collector: Collector, **settings: Any) -> None:
        _require(learner, "on_policy", collector.buffer, RolloutBuffer)
        super().__init__(learner, _loop(learner, collector), **settings)


class OffPolicyTrainer(_ByHand):
    """Collects ``update_every`` steps into the replay, then takes the updates that they earn."""

    def __init__(self, learner: Learner, collector: Collector, **settings: Any) -> None:
        _require(learner, "off_policy", collector.buffer, ReplayBuffer)
        super().__init__(learner, _loop(learner, collector), **settings)


class OfflineTrainer(_ByHand):
    """A round is one update on a dataset, and a step is an update."""

    def __init__(
        self, learner: Learner, data: Dataset, *, holdout: float | None = None, **settings: Any
    ) -> None:
        _require(learner, "offline", data, Dataset)
        loop = Loop(NoCollector(learner.engine.clock), [Trainee(learner, data)])
        super().__init__(learner, loop, holdout=holdout, **settings)
