"""A round in which many agents see the same state, which is kept once and gathered when read.

With no ``state()``, the state is every agent's observation, so a copy for each agent would grow
with the square of their number. Legend: N envs, G agents, C = N * G columns, R rows.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.buffers.minibatches import Minibatches
from canter.buffers.rollout import RolloutBuffer
from canter.buffers.rounds import Rollout
from canter.buffers.table import Table
from canter.core.batches import Batch, Draw, Draws, Source
from canter.core.protocols import State
from canter.core.spaces import Leaves, Space
from canter.core.specs import EnvSpec

_CHUNK_SCALARS = 2**17
_GPU_CHUNK_SCALARS = 2**26
_CHUNK_ROWS = 128
"""At least, since each chunk reads all the weights of a first layer that is as wide as a state."""


@dataclass(frozen=True)
class Shared:
    """Stands for the tensor ``table[index]``, of which it only ever makes a chunk."""

    table: Tensor
    index: Tensor  # [R]

    @property
    def chunk(self) -> int:
        scalars = _GPU_CHUNK_SCALARS if self.table.is_cuda else _CHUNK_SCALARS
        return max(scalars // self.table[0].numel(), _CHUNK_ROWS)

    def __getitem__(self, rows: Any) -> "Shared":
        return Shared(self.table, self.index[rows])

    def gather(self) -> Tensor:
        return self.table.index_select(0, self.index)

    def split(self, rows: int) -> Iterator[Tensor]:
        return (self.table.index_select(0, x) for x in self.index.split(min(rows, self.chunk)))


class SharedRollout(Rollout):
    """Some leaves of its observations are ``Shared``."""

    def map(self, function: Callable[..., Tensor], obs: Leaves, *others: Tensor | None) -> Tensor:
        chunk, results = min(x.chunk for x in obs if isinstance(x, Shared)), []
        for start in range(0, len(obs[0]), chunk):
            rows = slice(start, start + chunk)
            part = tuple(x[rows].gather() if isinstance(x, Shared) else x[rows] for x in obs)
            rest = [None if other is None else other[rows] for other in others]
            results.append(super().map(function, part, *rest))
        return torch.cat(results)


class SharedStateBuffer(RolloutBuffer):
    """In place of the leaves under ``key``, it takes the numbers that ``share`` gave for them."""

    def __init__(self, spec: EnvSpec, key: str) -> None:
        paths = [path for path, _ in spec.obs.named_leaves]
        self.places = [i for i, path in enumerate(paths) if path.partition(".")[0] == key]
        """Which leaves those are."""
        number, leaves = Space("box", (), "int64"), spec.obs.leaves
        obs = spec.obs.with_leaves(
            [number if i in self.places else x for i, x in enumerate(leaves)]
        )
        assert obs is not None
        super().__init__(dataclasses.replace(spec, obs=obs))
        self._state_layout = {
            f"obs{i}": (leaves[i].shape, leaves[i].stored_dtype) for i in self.places
        }
        self._states = Table(self._state_layout, 16, torch.device("cpu"))
        self._used = 0
        self._latest: Any = None  # [N] the number of each env's last state

    def share(self, state: Leaves) -> Any:
        """Keep each env's state [N, ...], unless it is the one before. Returns their numbers."""
        count = len(state[0])
        if self._latest is None:
            self._latest, new = np.zeros(count, np.int64), np.ones(count, bool)
        else:
            pairs = zip(self._states.host.values(), state, strict=True)
            new = np.any([(x[self._latest] != y).reshape(count, -1).any(1) for x, y in pairs], 0)
        start, stop = self._used, self._used + int(new.sum())
        if stop > self._states.rows:
            self._set_states(self._held_states(), 2 * stop)
        self._states.put(slice(start, stop), [leaf[new] for leaf in state])
        self._latest[new], self._used = np.arange(start, stop), stop
        return self._latest.copy()

    def keep_only(self, numbers: Any) -> Any:
        """After ``clear``, forget all states but these. Returns their new numbers."""
        kept, numbers = np.unique(numbers, return_inverse=True)
        self._set_states({name: x[kept] for name, x in self._states.host.items()})
        self._latest = None
        return numbers

    def rollout(self, device: torch.device | str = "cpu") -> Rollout:
        rollout = super().rollout(device)
        tables = (x[: self._used].to(device) for x in self._states.tensors.values())
        by_place = dict(zip(self.places, tables, strict=True))

        def shared(obs: Leaves) -> Leaves:
            return tuple(Shared(by_place[i], x) if i in by_place else x for i, x in enumerate(obs))

        changes: Any = {"obs": shared(rollout.obs), "final_obs": shared(rollout.final_obs)}
        return SharedRollout(**{**vars(rollout), **changes})

    def checkpoint_state(self) -> State:
        return {**super().checkpoint_state(), "states": self._held_states()}

    def load_checkpoint_state(self, state: State) -> None:
        super().load_checkpoint_state(state)
        self._set_states(state["states"])
        self._latest = None

    def _held_states(self) -> dict[str, Any]:
        return {name: x[: self._used] for name, x in self._states.host.items()}

    def _set_states(self, states: dict[str, Any], rows: int = 0) -> None:
        values = [states[name] for name in self._state_layout]
        self._used = len(values[0])
        if (rows := max(rows, self._used)) > self._states.rows:
            self._states = Table(self._state_layout, rows, torch.device("cpu"))
        self._states.put(slice(0, self._used), values)


class SharedMinibatches(Minibatches):
    """Holds the numbers of ``Shared`` leaves, and gathers their states for one batch at a time."""

    def __init__(self, batch_size: int | None, rng: np.random.Generator) -> None:
        super().__init__(batch_size, rng)
        self._states_on_device: dict[int, Tensor] = {}
        self._gathering: dict[Source, Source] = {}

    def load(self, **columns: Any) -> None:
        if obs := columns.get("obs"):
            for place, leaf in enumerate(obs):
                if isinstance(leaf, Shared):
                    self._hold(place, leaf.table)
            columns["obs"] = tuple(x.index if isinstance(x, Shared) else x for x in obs)
        super().load(**columns)

    def epoch(self, alive: Tensor, length: int = 1) -> Draws:
        draws = super().epoch(alive, length)
        return Draws(self._with_states(draws.source), draws.arguments)

    def whole(self, alive: Tensor, length: int = 1) -> Draw:
        draw = super().whole(alive, length)
        return Draw(self._with_states(draw.source), draw.arguments)

    def _hold(self, place: int, states: Tensor) -> None:
        if len(states) > len(self._states_on_device.get(place, ())):
            # With room to spare, since a table that moves has the update captured again.
            self._states_on_device[place] = states.new_zeros((2 * len(states), *states.shape[1:]))
            self._gathering = {}
        self._states_on_device[place][: len(states)] = states

    def _with_states(self, source: Source) -> Source:
        if source not in self._gathering:
            tables = {"rows": source.tables, "states": tuple(self._states_on_device.values())}
            self._gathering = {
                source: Source(tables, partial(_read, source, list(self._states_on_device)))
            }
        return self._gathering[source]


def _read(source: Source, places: list[int], tables: Any, *arguments: Tensor) -> Batch:
    batch = source.read(tables["rows"], *arguments)
    obs = list(batch["obs"])
    for place, table in zip(places, tables["states"], strict=True):
        obs[place] = table.index_select(0, obs[place])
    batch = batch.replace(obs=tuple(obs))
    return batch.within(batch.window._replace(obs=batch.obs)) if batch.window else batch
