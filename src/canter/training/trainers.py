"""What one round is, for each family of algorithms."""

import math
from functools import partial
from time import perf_counter
from typing import Any

from canter.buffers.replay import ReplayBuffer
from canter.buffers.rollout import RolloutBuffer
from canter.core.errors import UsageError
from canter.core.protocols import State
from canter.core.seeds import stream
from canter.datasets.dataset import Dataset
from canter.policies.protocols import Learner
from canter.training.background.overlap import Overlap
from canter.training.collector import Collector
from canter.training.trainer import Trainer

HOLDOUT = 0.1
HELD_OUT_BATCHES = 16


def _require(learner: Learner, family: str, data: object, kind: type) -> None:
    name, own = type(learner.options).__name__, learner.options.family
    if own != family:
        raise UsageError(f"{name} is {own.replace('_', '-')}. Use {TRAINERS[own].__name__}.")
    if not isinstance(data, kind):
        raise UsageError(f"{name} learns from a {kind.__name__}, not from a {type(data).__name__}.")


def _require_own_policy(learner: Learner, collector: Collector) -> None:
    if collector.policy is not learner.policy:
        raise UsageError(
            "the collector plays another policy than the one that learns. Give it learner.policy "
            "itself, and not a copy."
        )


def earned_updates(options: Any, step: int, ranks: int = 1) -> int:
    """How many updates an off-policy learner should have taken by ``step``."""
    return int(max(step - options.learning_starts, 0) * options.updates_per_step / ranks + 1e-6)


def _round(trainer: "OnPolicyTrainer | OffPolicyTrainer", ends: list[tuple[int, bool]]) -> bool:
    """Collect up to each of ``ends``, some at random, and learn. False if paused on the way."""
    collector = trainer.collector
    if isinstance(collector, Overlap):
        collector.start(ends)
        trainer._learn()  # from the round before
        with trainer.meter.timing("waiting"):
            collector.finish()
        if trainer.step < trainer.budget:
            return True
    else:
        for end, random in ends:
            if trainer.step < end:
                collector.collect(end - trainer.step, random=random)
        if trainer.step < ends[-1][0]:
            return False
    trainer._learn()
    return True


class OnPolicyTrainer(Trainer):
    """Collects ``rollout_steps``, updates on them, and forgets them."""

    collector: Any

    def __init__(self, learner: Learner, collector: Collector, **settings: Any) -> None:
        _require(learner, "on_policy", collector.buffer, RolloutBuffer)
        _require_own_policy(learner, collector)
        super().__init__(learner, collector, **settings)

    def _round(self) -> bool:
        held = 0 if isinstance(self.collector, Overlap) else self.collector.buffer.steps
        wanted = (self.learner.options.rollout_steps - held) * self.ranks.size
        return _round(self, [(min(self.step + wanted, self.budget), False)])

    def _learn(self) -> None:
        buffer = self.collector.buffer
        if buffer.steps:
            with self.meter.timing("update"):
                self.learner.update(buffer)
            buffer.clear()


class OffPolicyTrainer(Trainer):
    """Collects ``update_every`` steps into the replay, then takes the updates that they earn."""

    collector: Any

    def __init__(self, learner: Learner, collector: Collector, **settings: Any) -> None:
        _require(learner, "off_policy", collector.buffer, ReplayBuffer)
        _require_own_policy(learner, collector)
        super().__init__(learner, collector, **settings)
        vector_steps = math.ceil(learner.options.update_every / collector.envs.spec.n_envs)
        self._round_steps = vector_steps * collector.stride
        self._updates = self._earned()

    def _earned(self) -> int:
        return earned_updates(self.learner.options, self.step, self.ranks.size)

    def _round(self) -> bool:
        step = self.step
        end = min(step - step % self._round_steps + self._round_steps, self.budget)
        return _round(self, [(min(self.learner.options.random_steps, end), True), (end, False)])

    def _learn(self) -> None:
        began, earned = perf_counter(), self._earned()
        for _ in range(earned - self._updates):
            self.learner.update(self.collector.buffer)
        self._updates = earned
        self.meter.seconds["update"] += perf_counter() - began

    def state_dict(self) -> State:
        return {**super().state_dict(), "updates": self._updates}

    def load_state_dict(self, state: State) -> list[str]:
        self._updates = state["updates"]
        return super().load_state_dict(state)


class OfflineTrainer(Trainer):
    """A round is one update on a dataset, and a step is an update."""

    unit = "updates"

    def __init__(
        self, learner: Learner, data: Dataset, *, holdout: float | None = None, **settings: Any
    ) -> None:
        _require(learner, "offline", data, Dataset)
        super().__init__(learner, None, **settings)
        if holdout is None:
            holdout = HOLDOUT if self.scoreboard is None and len(data) >= 100 else 0.0
        self.data, self.held_out = data, None
        if holdout:
            self.data, self.held_out = data.split(holdout, stream(0, "holdout"))

    def _describe(self) -> dict[str, str]:
        return {**super()._describe(), "the dataset": self.data.fingerprint()}

    def _evaluate(self) -> None:
        if self.held_out is not None and self.learner.engine.updates:
            with self.meter.timing("evaluation"):
                update = partial(self.learner.update, self.held_out)
                means = self.learner.engine.rehearse(update, HELD_OUT_BATCHES)
            self._log(
                self.step, {f"holdout/{k}": x for k, x in means.items() if k.startswith("loss/")}
            )
        super()._evaluate()

    def _round(self) -> bool:
        with self.meter.timing("update"):
            self.learner.update(self.data)
        self.learner.engine.clock.step += 1
        return True


TRAINERS: dict[str, Any] = {
    "on_policy": OnPolicyTrainer,
    "off_policy": OffPolicyTrainer,
    "offline": OfflineTrainer,
}
