"""How a learner takes its data: a whole round, or batches from a replay. Legend: B batch."""

from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from canter.buffers.gathering import gathered
from canter.buffers.hindsight.relabeling import Hindsight, check_goal_spaces
from canter.buffers.priorities import Priorities
from canter.buffers.replay import ReplayBuffer
from canter.buffers.rollout import Rollout, RolloutBuffer
from canter.core.batches import Batch, Draw, Source
from canter.core.errors import UsageError
from canter.core.schedules import Linear

RELABELLED = 256
"""Transitions with hindsight goals that join the statistics at each refresh."""


def _require(options: Any, data: object, kind: type) -> None:
    if not isinstance(data, kind):
        name, given = type(options).__name__, type(data).__name__
        raise UsageError(f"{name} learns from a {kind.__name__}, not from a {given}.")


def read_round(learner: Any, buffer: RolloutBuffer) -> Rollout:
    """An on-policy learner's round, on its device."""
    _require(learner.options, buffer, RolloutBuffer)
    return buffer.rollout(learner.engine.device)


def critic_mean(batch: Batch, loss: Tensor, error: Tensor) -> Tensor:
    """``loss`` [..., B], averaged under the batch's weights and summed over any members.

    The size of ``error`` [..., B] becomes each transition's priority, where replay has any.
    """
    if batch.error is not None:
        size = error.detach().abs().reshape(-1, error.shape[-1]).mean(0)
        batch.error.copy_(size * (batch.importance > 0))
    return batch.mean(loss).sum()


class Sampler(nn.Module):
    """Draws the batches that a learner's options ask for, and keeps its normalisation current.

    They are uniform or prioritised, and single steps, sequences, or steps with hindsight goals.
    """

    error: Tensor
    own_to_rank = True

    def __init__(self, learner: Any) -> None:
        super().__init__()
        options, policy = learner.options, learner.policy
        if options.family != "off_policy":
            raise UsageError(
                "a Sampler draws from a replay, so it is for off-policy learners. Offline, use "
                "data.sample, and on-policy, Minibatches."
            )
        self._parts = (options, learner.engine, learner.normalization)  # not submodules
        self._length = options.sequence_length if policy.state_size else 0
        self._count = max(options.batch_size // (self._length or 1), 1)
        if options.hindsight:
            check_goal_spaces(policy.spec)
            if self._length:
                raise UsageError("hindsight changes what a memory would have seen. Use only one.")
        self._hindsight: Hindsight | None = None
        self._priorities = Priorities(options.priority_exponent) if options.prioritized else None
        self._drawn: Any = None  # the positions whose errors the last update has left
        # Each refers back to this, so the step that reads it is left to keep it.
        self._weighed: WeakValueDictionary[Source, Source] = WeakValueDictionary()
        if self._priorities:
            self.register_buffer("error", torch.full((self._count * (self._length or 1),), -1.0))

    def draw(self, buffer: ReplayBuffer) -> Draw:
        """A batch to pass to an update, where it arrives as a ``Batch``."""
        options, engine, normalization = self._parts
        _require(options, buffer, ReplayBuffer)
        rng = engine.stream("replay")
        if normalization.is_due(buffer):
            normalization.follow(buffer)
            if options.hindsight:  # swapped goals and their rewards may be all that ever varies
                batch = gathered(
                    self._read(buffer, buffer.uniform(RELABELLED, rng), rng), buffer.device
                )
                normalization.include(batch)
        if self._priorities is None:
            return self._read(buffer, buffer.uniform(self._count, rng), rng)
        if self._drawn is not None:
            errors = self.error.cpu().numpy().reshape(-1, self._count)
            if errors[0, 0] < 0:
                raise UsageError("prioritized needs errors. Take the loss's mean with critic_mean.")
            self._priorities.update(self._drawn, errors.mean(0))
        correction = options.importance_exponent
        if isinstance(correction, Linear) and not (correction.steps or engine.clock.budget):
            correction = correction.start  # the default spans the budget, and there is none
        correction = engine.clock.read(correction)
        self._drawn, weight = self._priorities.draw(buffer, self._count, rng, correction)
        source, arguments = self._read(buffer, self._drawn, rng)
        if (weighed := self._weighed.get(source)) is None:
            weighed = self._weighed[source] = Source(source.tables, partial(self._weigh, source))
        return Draw(weighed, (weight, *arguments))

    def get_extra_state(self) -> dict[str, Any]:
        if self._priorities is None:
            return {}
        return {"priorities": self._priorities.state_dict(), "drawn": self._drawn}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._hindsight = None
        if self._priorities is not None:
            self._priorities.load_state_dict(state["priorities"])
            self._drawn = state["drawn"]

    def _read(self, buffer: ReplayBuffer, positions: Any, rng: np.random.Generator) -> Draw:
        options = self._parts[0]
        returns = options.gamma, options.n_step
        if self._length:
            return buffer.sequences(positions, *returns, self._length, options.burn_in)
        if not options.hindsight:
            return buffer.at(positions, *returns)
        if self._hindsight is None or self._hindsight.replay is not buffer:
            self._hindsight = Hindsight(buffer)
        return self._hindsight.draw(positions, rng, options.hindsight_share, *returns)

    def _weigh(self, source: Source, tables: Any, weight: Tensor, *arguments: Any) -> Batch:
        batch = source.read(tables, *arguments)
        if self._length:
            weight = batch.importance * weight.repeat(self._length)
        return batch.replace(importance=weight, error=self.error)
