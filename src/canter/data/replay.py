"""The replay buffer. Legend: T time, N envs, B batch, K steps of an n-step return."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.batches import Batch, Draw, Source, Transition
from canter.core.errors import UsageError
from canter.core.protocols import History, State
from canter.core.specs import EnvSpec, Leaves
from canter.data.columns import Ring, free_memory, size_in_bytes, stored_dtype
from canter.data.frames import Frames
from canter.ops.returns import n_step_return


class ReplayBuffer:
    """The last ``size`` transitions of all envs, preallocated on ``device``.

    With ``compact``, each observation or stacked frame is stored once; by default images are.
    """

    def __init__(
        self,
        spec: EnvSpec,
        size: int = 1_000_000,
        *,
        device: str | torch.device = "cpu",
        compact: bool | None = None,
    ) -> None:
        if size < 1:
            raise UsageError(f"a replay buffer's size must be at least 1, not {size}.")
        self.spec, self.device = spec, torch.device(device)
        rows = math.ceil(size / spec.n_envs) * spec.n_envs
        self._frames = {
            i: Frames(leaf, spec.n_envs, rows)
            for i, leaf in enumerate(spec.obs.leaves)
            if (leaf.is_image and not spec.tensor_device if compact is None else compact)
        }
        layout: dict[str, tuple[tuple[int, ...], str]] = {}
        for name in ("obs", "next_obs"):
            for i, leaf in enumerate(spec.obs.leaves):
                numbered = ((leaf.frames,), "int64")
                layout[f"{name}{i}"] = (
                    numbered if i in self._frames else (leaf.shape, stored_dtype(leaf))
                )
        layout["action"] = ((spec.action.size,), "float32")
        layout["reward"] = ((), "float32")
        layout["terminated"] = layout["first"] = layout["idle"] = ((), "bool")
        if spec.mask:
            layout["mask"] = layout["next_mask"] = ((spec.mask_size,), "bool")
        self.nbytes = size_in_bytes(layout, rows)
        self.nbytes += sum(size_in_bytes(f.layout, f.rows) for f in self._frames.values())
        if self.nbytes > (free := free_memory(self.device)):
            raise UsageError(
                f"a replay buffer of {size:,} transitions takes {self.nbytes / 1e9:,.1f} GB, but "
                f"{free / 1e9:,.1f} GB are free. Set buffer_size below "
                f"{size * free // self.nbytes:,}."
            )
        self._ring = Ring(layout, rows, self.device)
        for frames in self._frames.values():
            frames.allocate(self.device)
        self._first = np.ones(spec.n_envs, bool)  # whether each env's next row begins an episode
        self._nobody = np.zeros(spec.n_envs, bool)
        self._gaps = False  # whether any row was idle: a step that an env spent on resetting
        self._sources: dict[tuple[float, int], Source] = {}

    def __len__(self) -> int:
        start, stop = self._ring.span
        return (
            stop - start - (int(self._is_idle(np.arange(start, stop)).sum()) if self._gaps else 0)
        )

    @property
    def added(self) -> int:
        """How many transitions were ever added."""
        return self._ring.stop

    def add(self, transition: Transition, action: Any) -> None:
        """One step of every env, with ``action`` [N, A] in the policy's units."""
        obs, next_obs = list(transition.obs), list(transition.next_obs)
        idle = self._nobody
        if transition.alive is not None:
            idle, self._gaps = ~torch.as_tensor(transition.alive).cpu().numpy(), True
            self._first |= idle
        for i, frames in self._frames.items():
            obs[i], next_obs[i] = frames.add(obs[i], next_obs[i], self._first)
        values = [
            *obs,
            *next_obs,
            action,
            transition.reward,
            transition.terminated,
            self._first,
            idle,
        ]
        if self.spec.mask:
            values += [transition.mask, transition.next_mask]
        self._ring.append(len(self._first), values)
        self._first[...] = idle
        for episode in transition.episodes:
            self._first[episode.env] = True
        if self._frames:
            self._forget_overwritten_frames()

    def cut(self) -> None:
        """The episodes in progress were abandoned: no n-step return may run on from them."""
        self._first.fill(True)

    def draw(
        self, batch_size: int, rng: np.random.Generator, gamma: float, n_step: int = 1
    ) -> Draw:
        """A uniform batch, for an update to gather. It arrives there as a ``Batch``."""
        start, stop = self._ring.span
        if start == stop or (self._gaps and stop - start <= 2 * len(self._first) and not len(self)):
            raise UsageError("the replay buffer is empty. Collect some steps before updating.")
        if (gamma, n_step) not in self._sources:
            self._sources[gamma, n_step] = Source(
                self._tables(), partial(self._read, gamma, n_step)
            )
        # Raw bits cost a fifth of rng.integers. The remainder's bias is below one in 10 ** 9.
        positions = (rng.bit_generator.random_raw(batch_size) % (stop - start)).view(np.int64)
        if start:
            positions += start
        while self._gaps and (idle := self._is_idle(positions)).any():
            positions[idle] = rng.integers(start, stop, idle.sum())
        if n_step == 1:
            return Draw(
                self._sources[gamma, n_step], (positions % self._ring.rows if start else positions,)
            )
        return Draw(self._sources[gamma, n_step], (positions, stop))

    def sample(
        self, batch_size: int, rng: np.random.Generator, gamma: float, n_step: int = 1
    ) -> Batch:
        """The same as ``draw``, gathered at once."""
        source, arguments = self.draw(batch_size, rng, gamma, n_step)
        return Draw(source, tuple(torch.tensor(a, device=self.device) for a in arguments)).gather()

    def since(self, position: int) -> Iterator[tuple[Leaves, Tensor, Tensor]]:
        """The steps added from ``position`` on: obs [T * N, ...], reward and first [T, N]."""
        n_envs, tables = self.spec.n_envs, self._tables()
        chunk = max(4096 // n_envs, 1) * n_envs
        for start in range(max(position, self._ring.start), self.added, chunk):
            stop = min(start + chunk, self.added)
            slots = torch.arange(start, stop, device=self.device) % self._ring.rows
            reward, first = (tables[name][slots].view(-1, n_envs) for name in ("reward", "first"))
            yield self._read_obs(tables, "obs", slots), reward, first

    @property
    def histories(self) -> dict[str, History]:
        """The contents, which a checkpoint saves incrementally beside ``state_dict``."""
        return {"replay": self._ring, **{f"frames{i}": f.pool for i, f in self._frames.items()}}

    def state_dict(self) -> State:
        return {
            "spans": {name: list(history.span) for name, history in self.histories.items()},
            "first": self._first,
            "gaps": self._gaps,
            "latest": [frames.latest for frames in self._frames.values()],
        }

    def load_state_dict(self, state: State) -> None:
        for name, ring in self.histories.items():
            assert isinstance(ring, Ring)
            ring.start, ring.stop = state["spans"][name]
        self._first[...], self._gaps = state["first"], state["gaps"]
        for frames, latest in zip(self._frames.values(), state["latest"], strict=True):
            frames.latest[...] = latest

    def _is_idle(self, positions: Any) -> Any:
        return self._ring.tensors["idle"][positions % self._ring.rows].cpu().numpy()

    def _forget_overwritten_frames(self) -> None:
        ring, n_envs = self._ring, self.spec.n_envs
        for i, frames in self._frames.items():
            while frames.pool.start:
                slot = ring.start % ring.rows
                if ring.tensors[f"obs{i}"][slot : slot + n_envs].min() >= frames.pool.start:
                    break
                ring.start += n_envs

    def _tables(self) -> dict[str, Tensor]:
        pools = {f"frames{i}": f.pool.tensors["frame"] for i, f in self._frames.items()}
        return {**self._ring.tensors, **pools}

    def _read_obs(self, tables: dict[str, Tensor], name: str, slots: Tensor) -> Leaves:
        leaves = [
            tables[f"{name}{i}"].index_select(0, slots) for i in range(len(self.spec.obs.leaves))
        ]
        for i, frames in self._frames.items():
            leaves[i] = frames.gather(tables[f"frames{i}"], leaves[i])
        return tuple(leaves)

    def _read(
        self,
        gamma: float,
        n_step: int,
        tables: dict[str, Tensor],
        positions: Tensor,
        stop: Tensor | None = None,
    ) -> Batch:
        discount: Any = gamma
        if stop is None:
            slots = last = positions
            reward = tables["reward"].index_select(0, slots)
        else:
            ahead = self.spec.n_envs * torch.arange(n_step, device=positions.device)
            chain = positions[:, None] + ahead  # [B, K]
            chain_slots = chain % self._ring.rows
            follows = ((chain < stop) & ~tables["first"][chain_slots])[:, 1:]
            reward, steps = n_step_return(tables["reward"][chain_slots], follows, gamma)
            slots, last = chain_slots[:, 0], chain_slots.gather(1, steps[:, None] - 1)[:, 0]
            discount = gamma ** steps.float()
        return Batch(
            obs=self._read_obs(tables, "obs", slots),
            action=tables["action"].index_select(0, slots),
            reward=reward,
            next_obs=self._read_obs(tables, "next_obs", last),
            discount=discount * ~tables["terminated"].index_select(0, last),
            mask=tables["mask"].index_select(0, slots) if self.spec.mask else None,
            next_mask=tables["next_mask"].index_select(0, last) if self.spec.mask else None,
        )
