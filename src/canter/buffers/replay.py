"""The replay buffer. Legend: T time, N envs, B batch, S recurrent state.

A position counts rows from the first that was ever added, and lies in the slot ``position % rows``.
"""

import copy
import fnmatch
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import NDArray
from torch import Tensor

from canter.buffers.frames import Frames
from canter.buffers.gathering import Reader, gathered
from canter.buffers.table import (
    EXTRA,
    Layout,
    Ring,
    extra_layout,
    firsts,
    free_memory,
    size_in_bytes,
)
from canter.core.batches import TEACHER, Batch, Block, Decision, Draw, Source, Transition
from canter.core.errors import UsageError
from canter.core.protocols import State
from canter.core.seeds import check_generator
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec

Positions = NDArray[np.int64]

_MISFIT = (
    "the saved state does not fit this replay buffer. Make it with the envs, the size and the "
    "options that it had."
)


class Chunk(NamedTuple):
    """Consecutive steps of N envs."""

    obs: Leaves  # [T * N, ...]
    reward: Tensor  # [T, N], as are the rest
    first: Tensor
    alive: Tensor
    terminated: Tensor
    env_reward: Tensor


def _row_shapes(rows: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: x.shape[1:] for name, x in rows.items() if not name.startswith(EXTRA)}


class ReplayBuffer:
    """The last ``size`` transitions of all envs, preallocated on ``device``.

    With ``compact``, each observation or stacked frame is stored once; by default images are.
    ``_spacing`` says that only about one row in that many is alive, as where agents take turns.
    ``_goals`` is an env whose ``compute_reward`` hindsight replay may call.
    Without ``_keeps_state``, it holds no recurrent state, and each sequence starts from zero.
    """

    def __init__(
        self,
        spec: EnvSpec,
        size: int = 1_000_000,
        *,
        device: str | torch.device = "cpu",
        compact: bool | None = None,
        _spacing: int = 1,
        _goals: Any = None,
        _keeps_state: bool = True,
    ) -> None:
        if size < 1:
            raise UsageError(f"a replay buffer's size must be at least 1, not {size}.")
        self.spec, self.device, self.goals = spec, torch.device(device), _goals
        self.notes: dict[str, float] = {}
        """What hindsight has found out about the env, also from rows that are gone by now."""
        self.withheld: list[str] = []
        """Step keys or patterns that some rows lack, as after prefilling, so that no batch has."""
        self.kept: ReplayBuffer | None = None
        """Logged transitions that are never forgotten, and make up ``kept_share`` of each batch."""
        self.kept_share = 0.0
        self._size, self._keeps_state, self._compact = size, _keeps_state, compact
        self.rows = math.ceil(size * _spacing / spec.n_envs) * spec.n_envs
        self._frames = {
            i: Frames(leaf, spec.n_envs, self.rows)
            for i, leaf in enumerate(spec.obs.leaves)
            if (leaf.is_grid and not spec.tensor_device if compact is None else compact)
        }
        self.reader = Reader(spec, self.rows, self._frames, _spacing)
        self._layout: dict[str, tuple[tuple[int, ...], str]] = {}
        layout = self._layout
        for name in ("obs", "next_obs"):
            for i, leaf in enumerate(spec.obs.leaves):
                numbered = ((leaf.frames,), "int64")
                layout[f"{name}{i}"] = (
                    numbered if i in self._frames else (leaf.shape, leaf.stored_dtype)
                )
        layout["action"] = ((spec.action.size,), "float32")
        layout["reward"] = ((), "float32")
        layout["terminated"] = layout["first"] = layout["idle"] = ((), "bool")
        if spec.mask:
            layout["mask"] = layout["next_mask"] = ((spec.mask_size,), "bool")
        self._allocate()
        for frames in self._frames.values():
            frames.allocate(self.device)
        self._first = np.ones(spec.n_envs, bool)  # whether each env's next step begins an episode
        self._nobody = np.zeros(spec.n_envs, bool)
        self._was_idle = self._nobody
        self._gaps = False  # whether any row was idle
        self._sources: dict[Any, Source] = {}
        # Apart from the rest, since a checkpoint writes a row once, and it may not have them yet.
        self._labels = Ring({}, self.rows, self.device)

    def _allocate(self) -> None:
        self.nbytes = size_in_bytes(self._layout, self.rows)
        self.nbytes += sum(size_in_bytes(f.layout, f.rows) for f in self._frames.values())
        if self.nbytes > (free := free_memory(self.device)):
            raise UsageError(
                f"a replay buffer of {self._size:,} transitions takes {self.nbytes / 1e9:,.1f} GB, "
                f"but {free / 1e9:,.1f} GB are free. Set buffer_size below "
                f"{self._size * free // self.nbytes:,}."
            )
        consulted = ["first", "idle", *(f"obs{i}" for i in self._frames)]  # with no wait for a GPU
        self._ring = Ring(self._layout, self.rows, self.device, consulted, n_envs=self.spec.n_envs)

    def reserve_state(self, size: int) -> None:
        """Keep a recurrent policy's state with each step. A collector calls this."""
        if size and self._keeps_state and self._layout.get("state") != ((size,), "float32"):
            if self.added:
                raise UsageError(
                    "this replay holds steps without this policy's state. Use a new one."
                )
            self._layout["state"] = ((size,), "float32")
            del self._ring
            self._allocate()

    def keep(self, size: int, share: float) -> "ReplayBuffer":
        """Make ``kept``, empty."""
        like = {"_goals": self.goals, "_keeps_state": self._keeps_state, "compact": self._compact}
        self.kept, self.kept_share = (
            ReplayBuffer(self.spec, size, device=self.device, **like),
            share,
        )
        self.kept.reserve_state(self._layout.get("state", ((0,), ""))[0][0])
        return self.kept

    def __len__(self) -> int:
        start, stop = self.span
        return stop - start - (int(self.is_idle(np.arange(start, stop)).sum()) if self._gaps else 0)

    @property
    def added(self) -> int:
        """How many rows were ever added."""
        return self._ring.stop

    @property
    def span(self) -> tuple[int, int]:
        """The positions held."""
        return self._ring.span

    @property
    def vector_steps(self) -> int:
        return (self._ring.stop - self._ring.start) // self.spec.n_envs

    def add(self, transition: Transition, decision: Decision) -> None:
        """One step of every env."""
        t, ring, first, idle = transition, self._ring, self._first, self._nobody
        if t.alive is not None:
            idle, self._gaps = ~torch.as_tensor(t.alive).cpu().numpy(), True
        if len(ring.by_step) == 7 and type(t.reward) is ndarray and not (t.extras or self._frames):
            # Most envs have just these columns. Spelled out, they take half the time.
            obs, next_obs, action, reward, terminated, begins, idles = ring.by_step
            at = ring.stop % ring.rows // len(idle)
            obs[at], next_obs[at], action[at] = t.obs[0], t.next_obs[0], decision.action
            reward[at], terminated[at], begins[at], idles[at] = t.reward, t.terminated, first, idle
            ring.advance(len(idle))
        else:
            ring.append(len(idle), self._values(t, decision, idle))
            if self._frames:
                self._forget_overwritten_frames()
        first[...] = idle if t.alive is None else first & idle
        self._was_idle = idle
        for episode in t.episodes:
            first[episode.env] = True

    def _values(self, t: Transition, decision: Decision, idle: Any) -> list[Any]:
        """One for each column. Frames go into their pools, and new step keys get columns."""
        values = [*t.obs, *t.next_obs, decision.action, t.reward, t.terminated, self._first, idle]
        for i, frames in self._frames.items():
            unrelated = self._first | idle | self._was_idle
            values[i], values[len(t.obs) + i] = frames.add(t.obs[i], t.next_obs[i], unrelated)
        if self.spec.mask:
            values += [t.mask, t.next_mask]
        if "state" in self._layout:
            values.append(
                decision.state[0] if decision.state else np.zeros((len(idle), 1), np.float32)
            )
        if t.extras or self._ring.extras:
            known = self._ring.extras
            values += self._ring.extra_values(t.extras)
            if self._ring.extras is not known:
                self._sources = {}
        return values

    def add_block(self, block: Block, decision: Decision) -> None:
        """Many steps of every env."""
        if self._frames or ("state" in self._layout and not decision.state):
            for step, (decided,) in block.steps([decision]):
                self.add(step, decided)
            return
        ring, count = self._ring, block.count
        first = firsts(block, self._first)
        idle = np.zeros(first.shape, bool)
        values = [*block.obs, *block.next_obs, decision.action, block.reward, block.terminated]
        values += [first, idle]
        if self.spec.mask:
            values += [block.mask, block.next_mask]
        if "state" in self._layout:
            values.append(decision.state[0])
        if block.extras or ring.extras:
            known = ring.extras
            values += ring.extra_values(block.extras, idle)
            if ring.extras is not known:
                self._sources = {}
        ring.append_steps(count, values)
        self._first[...], self._was_idle = first[count], self._nobody

    def cut(self) -> None:
        """The episodes in progress were abandoned: no n-step return may run on from them."""
        self._first.fill(True)

    def clear(self) -> None:
        self._ring.start = self._ring.stop

    def require_steps(self) -> None:
        start, stop = self._ring.span
        recent = max(start, stop - 64)  # counting them all would take too long for each draw
        if start == stop or (
            self._gaps and self.is_idle(np.arange(recent, stop)).all() and not len(self)
        ):
            raise UsageError("the replay buffer is empty. Collect some steps before updating.")

    def uniform(self, count: int, rng: np.random.Generator) -> Positions:
        """The positions of ``count`` transitions."""
        self.require_steps()
        start, stop = self._ring.span
        # Raw bits cost a fifth of rng.integers. The remainder's bias is below one in 10 ** 9.
        positions = (rng.bit_generator.random_raw(count) % (stop - start)).view(np.int64)
        if start:
            positions += start
        while self._gaps and (idle := self.is_idle(positions)).any():
            positions[idle] = rng.integers(start, stop, idle.sum())
        return positions

    def source(self, read: Callable[..., Batch], *settings: Any) -> Source:
        """``read(*settings, tables, *arguments)``, as the same object each time."""
        if (key := (read, *settings)) not in self._sources:
            self._sources[key] = Source(self.tables(), partial(read, *settings))
        return self._sources[key]

    def at(self, positions: Positions, gamma: float, n_step: int = 1) -> Draw:
        """Those transitions, for an update to gather. They arrive there as a ``Batch``."""
        start, stop = self._ring.span
        if n_step == 1:
            slots = positions % self.rows if start else positions
            return Draw(self.source(self.reader.steps, gamma), (slots,))
        return Draw(self.source(self.reader.returns, gamma, n_step), (positions, stop))

    def sequences(
        self, positions: Positions, gamma: float, n_step: int, length: int, burn_in: int
    ) -> Draw:
        """``length`` transitions from each position on, with ``burn_in`` steps before them."""
        source = self.source(self.reader.sequences, gamma, n_step, length, burn_in)
        return Draw(source, (positions, *self.span))

    def draw(
        self, batch_size: int, rng: np.random.Generator, gamma: float, n_step: int = 1
    ) -> Draw:
        """A uniform batch, for an update to gather."""
        return self.at(self.uniform(batch_size, rng), gamma, n_step)

    def sample(
        self, batch_size: int, rng: np.random.Generator, gamma: float, n_step: int = 1
    ) -> Batch:
        """The same as ``draw``, gathered at once."""
        check_generator(rng)
        return gathered(self.draw(batch_size, rng, gamma, n_step), self.device)

    def since(self, position: int) -> Iterator[Chunk]:
        """The steps from ``position`` on."""
        tables = self.tables()
        for slots in self._slots_from(position):
            reward, first, idle, *rest = (
                tables[name][slots].view(-1, self.spec.n_envs)
                for name in ("reward", "first", "idle", "terminated", "env_reward")
            )
            yield Chunk(self.reader.obs(tables, "obs", slots), reward, first, ~idle, *rest)

    def label(self, gamma: float, labeler: Callable[[Batch], Mapping[str, Tensor]]) -> None:
        """Keep the columns that ``labeler`` gives for the rows that it has not yet seen.

        They become extras, or under that name the reward that batches hold.
        """
        labels, own = self._labels, self.tables(labeled=False)
        if labels.stop < self._ring.start:
            labels.start = labels.stop = self._ring.start
        for slots in self._slots_from(labels.stop):
            steps = self.reader.as_stored(gamma, own, slots)
            given = labeler(steps.replace(first=own["first"][slots], alive=~own["idle"][slots]))
            columns = {k if k in ("reward", TEACHER) else EXTRA + k: x for k, x in given.items()}
            if new := [name for name in columns if name not in labels.layout]:
                if labels.layout:
                    raise UsageError(f"relabel gave {new[0]!r} late. Give the same columns always.")
                if "reward" in new and self.goals is not None:
                    raise UsageError(
                        "relabel's reward is for the goal that the env set, and hindsight swaps "
                        "that. Return a bonus under another name, and add it in your loss."
                    )
                labels.add_columns(self._label_layout(new))
                self._sources = {}
            zeros = torch.zeros_like(steps.reward)
            labels.append(len(slots), [columns.get(name, zeros) for name in labels.layout])

    def _label_layout(self, names: Iterable[str]) -> Layout:
        return {x: ((self.spec.action.size,) if x == TEACHER else (), "float32") for x in names}

    def steps_since(self, position: int, gamma: float) -> Iterator[Batch]:
        """The transitions from ``position`` on, in their order, with their ``first``."""
        tables = self.tables()
        for slots in self._slots_from(position):
            yield self.reader.as_stored(gamma, tables, slots).replace(first=tables["first"][slots])

    def _slots_from(self, position: int) -> Iterator[Tensor]:
        chunk = max(4096 // self.spec.n_envs, 1) * self.spec.n_envs
        for start in range(max(position, self._ring.start), self.added, chunk):
            yield (
                torch.arange(start, min(start + chunk, self.added), device=self.device) % self.rows
            )

    def column(self, name: str, positions: Positions) -> Any:
        """Those rows of one column, on the host."""
        ring, slots = self._ring, positions % self.rows
        return (
            ring.host[name][slots] if name in ring.host else ring.tensors[name][slots].cpu().numpy()
        )

    def is_idle(self, positions: Positions) -> Any:
        return self.column("idle", positions)

    def tables(self, labeled: bool = True) -> dict[str, Tensor]:
        pools = {f"frames{i}": f.pool.tensors["frame"] for i, f in self._frames.items()}
        hidden = {
            x for key in self.withheld for x in fnmatch.filter(self._ring.layout, EXTRA + key)
        }
        known = {name: x for name, x in self._ring.tensors.items() if name not in hidden}
        known["env_reward"] = known["reward"]
        return {**known, **pools, **(self._labels.tensors if labeled else {})}

    @property
    def histories(self) -> dict[str, Ring]:
        """The contents, which a checkpoint saves incrementally beside ``checkpoint_state``."""
        frames = {f"frames{i}": f.pool for i, f in self._frames.items()}
        labels = {"labels": self._labels} if self._labels.layout else {}
        kept = (
            {f"kept-{k}": x for k, x in self.kept.histories.items()}
            if self.kept is not None
            else {}
        )
        return {"replay": self._ring, **frames, **labels, **kept}

    def state_dict(self) -> State:
        """A copy of all that it holds."""
        rows = {name: each.read(*each.span) for name, each in self.histories.items()}
        return {**copy.deepcopy(self.checkpoint_state()), "rows": rows}

    def load_state_dict(self, state: State) -> None:
        self._take_columns(state)
        shapes = {name: _row_shapes(each.read(0, 0)) for name, each in self.histories.items()}
        if shapes != {name: _row_shapes(rows) for name, rows in state.get("rows", {}).items()}:
            raise UsageError(_MISFIT)
        self.load_checkpoint_state(state)
        for name, history in self.histories.items():
            history.write(history.span[0], state["rows"][name])

    def checkpoint_state(self) -> State:
        """All but the rows."""
        return {
            "spans": {name: list(history.span) for name, history in self.histories.items()},
            "first": self._first,
            "was_idle": self._was_idle,
            "gaps": self._gaps,
            "latest": [frames.latest for frames in self._frames.values()],
            "notes": dict(self.notes),
            "extras": list(self._ring.extras),
            "withheld": list(self.withheld),
            "labels": list(self._labels.layout),
        } | self._kept_state()

    def _kept_state(self) -> State:
        if self.kept is None:
            return {}
        return {"kept": [self.kept._size, self.kept_share, self.kept.checkpoint_state()]}

    def load_checkpoint_state(self, state: State) -> None:
        self._take_columns(state)
        rings, spans = self.histories, state.get("spans", {})
        if (
            spans.keys() != rings.keys()
            or len(state["first"]) != len(self._first)
            or any(stop - start > rings[name].rows for name, (start, stop) in spans.items())
        ):
            raise UsageError(_MISFIT)
        for name, ring in rings.items():
            ring.start, ring.stop = spans[name]
        self._first[...], self._gaps = state["first"], state["gaps"]
        self._was_idle = np.array(state["was_idle"])
        self.notes.clear()
        self.notes.update(state.get("notes", {}))
        for frames, latest in zip(self._frames.values(), state["latest"], strict=True):
            frames.latest[...] = latest

    def _take_columns(self, state: State) -> None:
        """Those that came during the saved run."""
        if "kept" in state:
            size, share, own = state["kept"]
            self.keep(size, share).load_checkpoint_state(own)
        self._ring.add_columns(extra_layout(state.get("extras", ())))
        self.withheld = list(state.get("withheld", ()))
        labels = self._label_layout(state.get("labels", ()))
        self._labels, self._sources = Ring(labels, self.rows, self.device), {}

    def _forget_overwritten_frames(self) -> None:
        ring, n_envs = self._ring, self.spec.n_envs
        for i, frames in self._frames.items():
            while frames.pool.start:
                slot = ring.start % ring.rows
                if ring.host[f"obs{i}"][slot : slot + n_envs].min() >= frames.pool.start:
                    break
                ring.start += n_envs
