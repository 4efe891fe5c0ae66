"""Batches out of a replay buffer's tables, as pure tensor code that runs inside an update.

Legend: N envs, B batch, K rows of an n-step return, L steps of a sequence, W steps of a window.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.buffers.frames import Frames
from canter.buffers.table import extras_in
from canter.core.batches import TEACHER, Batch, Draw, Source, Window, each_array
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.ops.returns import n_step_return, n_step_rows

Tables = dict[str, Tensor]


class Reader:
    def __init__(
        self, spec: EnvSpec, rows: int, frames: Mapping[int, Frames], spacing: int
    ) -> None:
        self._spec, self._rows, self._frames, self._spacing = spec, rows, frames, spacing
        self.pay: Callable[[Batch], Tensor] | None = None
        """Gives the reward to learn from, for single steps, each time that they are drawn."""

    def reach(self, n_step: int) -> int:
        """K: the rows in which to look for ``n_step`` live ones."""
        return 1 + (n_step - 1) * self._spacing

    def leaf(self, tables: Tables, name: str, index: int, slots: Tensor) -> Tensor:
        values = tables[f"{name}{index}"].index_select(0, slots)
        if index in self._frames:
            return self._frames[index].gather(tables[f"frames{index}"], values)
        return values

    def obs(self, tables: Tables, name: str, slots: Tensor) -> Leaves:
        return tuple(self.leaf(tables, name, i, slots) for i in range(len(self._spec.obs.leaves)))

    def steps(self, gamma: float, tables: Tables, slots: Tensor) -> Batch:
        """One-step transitions."""
        batch = self.as_stored(gamma, tables, slots)
        return batch.replace(reward=self.pay(batch)) if self.pay else batch

    def as_stored(self, gamma: float, tables: Tables, slots: Tensor) -> Batch:
        reward, terminated = (tables[x].index_select(0, slots) for x in ("reward", "terminated"))
        extras = {name: x.index_select(0, slots) for name, x in extras_in(tables).items()}
        return self._batch(tables, slots, slots, reward, gamma * ~terminated, extras)

    def returns(
        self,
        gamma: float,
        n_step: int,
        tables: Tables,
        positions: Tensor,
        stop: Tensor,
        outcomes: tuple[Tensor, Tensor] | None = None,
    ) -> Batch:
        """``outcomes`` are rewards and terminations [B, K] to use in place of the stored ones."""
        return self._returns(gamma, n_step, tables, positions, stop, outcomes)[0]

    def sequences(
        self,
        gamma: float,
        n_step: int,
        length: int,
        burn_in: int,
        tables: Tables,
        positions: Tensor,
        start: Tensor,
        stop: Tensor,
    ) -> Batch:
        """L transitions from each position, step by step. They run on across episode ends."""
        count, device = len(positions), positions.device
        steps = torch.arange(-burn_in, length + self.reach(n_step) - 1, device=device)
        rows = positions + self._spec.n_envs * steps[:, None]  # [W, count]
        held = (rows >= start) & (rows < stop)
        rows = rows.where(held, positions)
        slots, trained = rows % self._rows, slice(burn_in, burn_in + length)
        live = held & ~tables["idle"][slots]
        batch, ahead = self._returns(gamma, n_step, tables, rows[trained].flatten(), stop)
        state = None
        if "state" in tables:
            earliest = slots.gather(0, live.float().argmax(0, True))[0]
            state = tables["state"].index_select(0, earliest)
        window = Window(
            obs=self.obs(tables, "obs", slots.flatten()),
            action=tables["action"].index_select(0, slots.flatten()),
            reward=tables["env_reward"].index_select(0, slots.flatten()),
            first=tables["first"][slots] & held,
            live=live,
            state=state,
            burn_in=burn_in,
            last=torch.arange(length * count, device=device) + ahead * count,
        )
        weight = live[trained].flatten().float()
        return batch.replace(importance=weight / weight.mean()).within(window)

    def _returns(
        self,
        gamma: float,
        n_step: int,
        tables: Tables,
        positions: Tensor,
        stop: Tensor,
        outcomes: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Batch, Tensor]:
        """The batch, and how many rows ahead [B] each return ends."""
        ahead = self._spec.n_envs * torch.arange(self.reach(n_step), device=positions.device)
        chain = positions[:, None] + ahead  # [B, K]
        slots = chain % self._rows
        reward, terminated = outcomes or (tables["reward"][slots], tables["terminated"][slots])
        if self.pay:
            each = self.as_stored(gamma, tables, slots.flatten()).replace(reward=reward.flatten())
            reward = self.pay(each).view_as(reward)
        alive = ~tables["idle"][slots]
        follows = ((chain < stop) & ~tables["first"][slots])[:, 1:] & ~(terminated & alive)[:, :-1]
        counted = n_step_rows(follows, alive, n_step)
        total, discount, last = n_step_return(reward, counted, gamma)
        extras = {
            k: n_step_return(x[slots], counted, gamma)[0] for k, x in extras_in(tables).items()
        }
        ended, last_slot = (x.gather(1, last[:, None])[:, 0] for x in (terminated, slots))
        return self._batch(tables, slots[:, 0], last_slot, total, discount * ~ended, extras), last

    def _batch(
        self,
        tables: Tables,
        slots: Tensor,
        last: Tensor,
        reward: Tensor,
        discount: Tensor,
        extras: Tables,
    ) -> Batch:
        masked = self._spec.mask
        return Batch(
            obs=self.obs(tables, "obs", slots),
            action=tables["action"].index_select(0, slots),
            reward=reward,
            next_obs=self.obs(tables, "next_obs", last),
            discount=discount,
            extras=extras,
            mask=tables["mask"].index_select(0, slots) if masked else None,
            next_mask=tables["next_mask"].index_select(0, last) if masked else None,
            **({TEACHER: tables[TEACHER].index_select(0, slots)} if TEACHER in tables else {}),
        )


def side_by_side(first: Source, second: Source, length: int) -> Source:
    """Its draws take a tuple of arguments for each, and give one batch of sequences that long."""

    def read(tables: tuple[Any, Any], own: Any, other: Any) -> Batch:
        return _joined(first.read(tables[0], *own), second.read(tables[1], *other), length)

    return Source((first.tables, second.tables), read)


def _joined(first: Batch, second: Batch, length: int) -> Batch:
    if first.importance is not None and second.importance is None:
        second = second.replace(importance=torch.ones_like(second.reward))
    shared = first.extras.keys() & second.extras.keys()
    columns = [
        {
            **{k: tuple(x[k]) if k.endswith("obs") else x[k] for k in second if k != "window"},
            "extras": {key: x.extras[key] for key in sorted(shared)},
        }
        for x in (first, second)
    ]
    batch = first.replace(**each_array(partial(_beside, length), *columns))
    if (one := first.window) is None:
        return batch
    other, counts = second.window, (one.live.shape[1], second.window.live.shape[1])
    lasts = [
        x.last // n * sum(counts) + x.last % n for x, n in zip((one, other), counts, strict=True)
    ]
    obs, action, reward = each_array(partial(_beside, len(one.live)), one[:3], other[:3])
    window = Window(
        obs,
        action,
        reward,
        first=torch.cat([one.first, other.first], 1),
        live=torch.cat([one.live, other.live], 1),
        state=None if one.state is None else torch.cat([one.state, other.state]),
        burn_in=one.burn_in,
        last=_beside(length, lasts[0], lasts[1] + counts[0]),
    )
    return batch.within(window)


def _beside(steps: int, first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([x.unflatten(0, (steps, -1)) for x in (first, second)], 1).flatten(0, 1)


def gathered(draw: Draw, device: torch.device | str = "cpu") -> Batch:
    """A draw's batch, outside an update."""

    def as_tensors(tree: Any) -> Any:
        if isinstance(tree, tuple):
            return tuple(as_tensors(part) for part in tree)
        return torch.tensor(tree, device=device)

    return Draw(draw.source, as_tensors(draw.arguments)).gather()
