"""How a learner takes its data: a whole round, or batches. Legend: B batch."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakMethod, WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from canter.algorithms.augmentation import RandomShift
from canter.algorithms.relabeling import Relabels, new_columns, signals_of
from canter.buffers.gathering import gathered, side_by_side
from canter.buffers.hindsight.goal_swapping import Hindsight, check_goal_spaces
from canter.buffers.priorities import FixedRows, Priorities, Rows
from canter.buffers.replay import ReplayBuffer
from canter.buffers.rollout import RolloutBuffer
from canter.buffers.rounds import Rollout
from canter.core.actions import ActionLayout
from canter.core.batches import Batch, Draw, Source, Window
from canter.core.errors import UsageError
from canter.core.schedules import Linear
from canter.datasets.dataset import Dataset
from canter.datasets.windows import chunk_rows, require_order, window_columns, window_rows
from canter.policies.protocols import Learner
from canter.storage.migrations import with_sampler_state

SWAPPED_IN_STATISTICS = 256
"""Transitions with hindsight goals that join the statistics at each refresh."""
_AS_GIVEN = Source({}, lambda tables, batch: batch)


def _require(options: Any, data: object, kind: type) -> None:
    if not isinstance(data, kind):
        name, given = type(options).__name__, type(data).__name__
        raise UsageError(f"{name} learns from a {kind.__name__}, not from a {given}.")


def read_round(learner: Learner, buffer: RolloutBuffer) -> Rollout:
    """An on-policy learner's round, on its device and relabeled."""
    _require(learner.options, buffer, RolloutBuffer)
    rollout = buffer.rollout(learner.engine.device)
    if isinstance(learner, Relabels):
        steps, n_envs = rollout.transitions(learner.options.gamma), buffer.spec.n_envs
        rollout = rollout.labeled(new_columns(learner.relabel, learner.engine, n_envs, steps))
    return signals.take_round(rollout) if (signals := signals_of(learner)) else rollout


def critic_mean(batch: Batch, loss: Tensor, error: Tensor) -> Tensor:
    """``loss`` [..., B], averaged under the batch's weights and summed over any members.

    The size of ``error`` [..., B] becomes each transition's priority, where replay has any.
    """
    if batch.error is not None:
        size = error.detach().abs().reshape(-1, error.shape[-1]).mean(0)
        batch.error.copy_(size * (batch.importance > 0))
    return batch.mean(loss).sum()


def batch_rows(options: Any) -> int:
    """The transitions in a batch. With a memory, that is a whole number of sequences."""
    return max(options.batch_size // options.unrolled, 1) * options.unrolled


class Sampler(nn.Module):
    """Draws the batches that a learner's options ask for, and keeps its normalisation current.

    They come from a replay or a dataset, are uniform or prioritised, and hold single steps or
    sequences. A replay's may have hindsight goals and a share of logged transitions, and their
    images may be shifted.
    """

    error: Tensor
    own_to_rank = True

    def __init__(self, learner: Any, _layout: ActionLayout | None = None, _chunk: int = 1) -> None:
        super().__init__()
        options, policy = learner.options, learner.policy
        if not options.needs.takes_data:
            raise UsageError(
                "a Sampler draws from a replay or a dataset. On-policy, use Minibatches."
            )
        self._parts = (learner.options, learner.engine, learner.normalization)  # not submodules
        self._relabel = WeakMethod(learner.relabel) if isinstance(learner, Relabels) else None
        self._layout, self._own_layout = _layout or policy.layout, policy.layout
        self.rows, self._chunk = batch_rows(options), _chunk
        self._length = options.sequence_length if options.memory else 0
        self._count = self.rows // options.unrolled
        # A transformer's burn-in is the whole of its state.
        self._looks_back = options.memory_window if options.memory == "transformer" else 0
        self._checked: WeakSet[Dataset] = WeakSet()
        if not learner.options.needs.offline and learner.options.hindsight:
            check_goal_spaces(policy.spec)
            if self._length:
                raise UsageError(
                    "a recurrent state follows from the goals that were seen, so hindsight cannot "
                    "swap them. Use frame_stack in place of memory."
                )
        self._hindsight: dict[ReplayBuffer, Hindsight] = {}
        pixels = 0 if learner.options.needs.offline else learner.options.random_shift
        if pixels and learner.options.needs.view == "team":
            raise UsageError("random_shift is for one agent's images, not a team's. Use DQN.")
        self._shift = RandomShift(policy.prepare, pixels) if pixels else None
        self._priorities = None
        if getattr(options, "prioritized", False):
            self._priorities = Priorities(options.priority_exponent)
        self._drawn: Any = None  # the positions whose errors the last update has left
        # Each refers back to this, so the step that reads it is left to keep it.
        self._derived: WeakValueDictionary[Any, Source] = WeakValueDictionary()
        if self._priorities:
            self.register_buffer("error", torch.full((self.rows,), -1.0))
        self.register_load_state_dict_pre_hook(with_sampler_state)

    def draw(self, data: ReplayBuffer | Dataset) -> Draw | Batch:
        """A batch to pass to an update, where it arrives as a ``Batch``."""
        options, engine, normalization = self._parts
        _require(options, data, Dataset if options.needs.offline else ReplayBuffer)
        if isinstance(data, Dataset):
            return self._from_dataset(data)
        rng = engine.stream("replay")
        self._label(data)
        if normalization.is_due(data):
            normalization.follow(data)
            if options.hindsight:  # swapped goals and their rewards may be all that ever varies
                draw = self._read(data, data.uniform(SWAPPED_IN_STATISTICS, rng), rng)
                normalization.include(gathered(draw, data.device))
        logged = (
            0 if data.kept is None else min(round(data.kept_share * self._count), self._count - 1)
        )
        if self._priorities is None:
            draw = self._read(data, data.uniform(self._count - logged, rng), rng)
        else:
            data.require_steps()
            importance = self._draw_by_priority(self._priorities, data, rng, logged)
            draw = self._then(self._weigh, importance, self._read(data, self._drawn, rng))
        if data.kept is not None and logged:
            draw = self._beside(draw, self._read(data.kept, data.kept.uniform(logged, rng), rng))
        return self._augmented(draw)

    def _label(self, data: ReplayBuffer) -> None:
        options, engine, _ = self._parts
        labelers = []
        if self._relabel and (relabel := self._relabel()):
            labelers.append(partial(new_columns, relabel, engine, data.spec.n_envs))
        if signals := signals_of(engine.root):
            signals.take_replay(data, *labelers)
        elif labelers:
            for replay in [data] if data.kept is None else [data.kept, data]:
                replay.label(options.gamma, *labelers)

    def _beside(self, first: Draw, second: Draw) -> Draw:
        if (both := self._derived.get(key := (first.source, second.source))) is None:
            both = self._derived[key] = side_by_side(*key, self._length or 1)
        return Draw(both, (first.arguments, second.arguments))

    def _from_dataset(self, data: Dataset) -> Draw | Batch:
        options, engine, normalization = self._parts
        normalization.fit(data)
        rng, gamma = engine.stream("dataset"), getattr(options, "gamma", None)
        if self._chunk > 1:
            return self._with_chunks(data.in_order, rng.integers(len(data), size=self._count))
        is_uniform = self._priorities is None or engine.is_rehearsing  # as a held-out loss is
        if is_uniform and not self._length:
            return data.sample(self._count, rng, gamma, layout=self._layout)
        data = data.in_order if gamma is None else data.complete
        if self._priorities is None or engine.is_rehearsing:
            return self._logged(data, rng.integers(len(data), size=self._count), gamma)
        importance = self._draw_by_priority(self._priorities, FixedRows(len(data)), rng)
        return self._then(self._weigh, importance, self._logged(data, self._drawn, gamma))

    def _with_chunks(self, data: Dataset, starts: Any) -> Batch:
        """Each row's action is those from it on, side by side."""
        self._require_order(data)
        rows = chunk_rows(data, starts, self._chunk).ravel()
        actions = data.actions_at(rows, self._layout)
        return data.batch(starts, self._layout).replace(action=actions.reshape(len(starts), -1))

    def _require_order(self, data: Dataset) -> None:
        if data not in self._checked:
            require_order(data, "a chunk of actions" if self._chunk > 1 else "a memory")
            self._checked.add(data)

    def _logged(self, data: Dataset, starts: Any, gamma: float | None) -> Draw:
        """Those rows of a dataset, or with a memory the sequences that begin there."""
        if not self._length:
            return Draw(_AS_GIVEN, (data.batch(starts, self._layout, gamma),))
        self._require_order(data)
        burn_in = max(self._parts[0].burn_in, self._looks_back)
        rows = window_rows(data, starts, self._length, burn_in)
        draw = Draw(_AS_GIVEN, (data.batch(rows[burn_in:].ravel(), self._layout, gamma),))
        return self._then(self._place, window_columns(data, rows, self._own_layout), draw)

    def _place(self, source: Source, tables: Any, columns: tuple[Any, ...], batch: Batch) -> Batch:
        obs, action, reward, first = columns
        live, last = torch.ones_like(first), torch.arange(self.rows, device=first.device)
        burn_in = len(first) - self._length
        return batch.within(Window(obs, action, reward, first, live, None, burn_in, last))

    def _draw_by_priority(
        self, priorities: Priorities, rows: Rows, rng: np.random.Generator, logged: int = 0
    ) -> Any:
        """Leaves the positions in ``_drawn``, and returns their importance weights."""
        (options, engine, _), count = self._parts, self._count - logged
        if self._drawn is not None:
            errors = self.error.cpu().numpy().reshape(-1, self._count)[:, :count]
            if errors[0, 0] < 0:
                raise UsageError("prioritized needs errors. Take the loss's mean with critic_mean.")
            priorities.update(self._drawn, errors.mean(0))
        correction = options.importance_exponent
        if isinstance(correction, Linear) and not (correction.steps or engine.clock.budget):
            correction = correction.start  # it spans the budget, and there is none
        correction = engine.clock.read(correction)
        self._drawn, importance = priorities.draw(rows, count, rng, correction)
        return importance

    def _augmented(self, draw: Draw) -> Draw:
        if self._shift is None:
            return draw
        offsets = self._shift.draw(self._parts[1].stream("augmentation"), self._count)
        return self._then(self._shift.read, offsets, draw)

    def _then(self, read: Callable[..., Batch], argument: Any, draw: Draw) -> Draw:
        """The draw that ``read(source, tables, argument, *its arguments)`` makes of this one."""
        source = draw.source
        if (derived := self._derived.get(key := (source, read.__name__))) is None:
            derived = self._derived[key] = Source(source.tables, partial(read, source))
        return Draw(derived, (argument, *draw.arguments))

    def get_extra_state(self) -> dict[str, Any]:
        if self._priorities is None:
            return {}
        return {"priorities": self._priorities.state_dict(), "drawn": self._drawn}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._hindsight = {}
        if self._priorities is not None and state:  # a load of the weights alone gives none
            self._priorities.load_state_dict(state["priorities"])
            self._drawn = state["drawn"]

    def _read(self, buffer: ReplayBuffer, positions: Any, rng: np.random.Generator) -> Draw:
        options = self._parts[0]
        returns = options.gamma, options.n_step
        if self._length:
            burn_in = max(options.burn_in, buffer.reader.reach(self._looks_back + 1) - 1)
            return buffer.sequences(positions, *returns, self._length, burn_in)
        if not options.hindsight:
            return buffer.at(positions, *returns)
        if buffer not in self._hindsight:
            self._hindsight[buffer] = Hindsight(buffer)
        return self._hindsight[buffer].draw(positions, rng, options.hindsight_share, *returns)

    def _weigh(self, source: Source, tables: Any, weight: Tensor, *arguments: Any) -> Batch:
        batch = source.read(tables, *arguments)
        if self._length:
            weight = weight.repeat(self._length)
            weight = weight if batch.importance is None else batch.importance * weight
        return batch.replace(importance=weight, error=self.error)
