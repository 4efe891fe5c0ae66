"""The steps of one on-policy round. Legend: T time, N envs, F ended episodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.batches import Transition
from canter.core.errors import UsageError
from canter.core.protocols import History, State
from canter.core.specs import EnvSpec, Leaves
from canter.data.columns import Columns, stored_dtype
from canter.ops.returns import generalized_advantages

_CHUNK_SCALARS = 2**23


@dataclass(frozen=True)
class Rollout:
    """A round as tensors."""

    obs: Leaves  # [T * N, ...]
    action: Tensor  # [T * N, A]
    mask: Tensor | None  # [T * N, M]
    reward: Tensor  # [T, N]
    terminated: Tensor  # [T, N]
    truncated: Tensor  # [T, N]
    first: Tensor  # [T, N] whether the step began an episode
    alive: Tensor  # [T, N] false where an env spent the step on resetting
    final_obs: Leaves  # [N + F, ...] what followed the last row, then each episode's end
    final_at: Tensor  # [F] the steps, in T * N, at which those episodes ended

    def map(self, function: Callable[..., Tensor], obs: Leaves, *others: Tensor | None) -> Tensor:
        """``function(obs, *others)`` over many rows, in chunks that bound the memory taken."""
        chunk = max(_CHUNK_SCALARS // max(sum(leaf[0].numel() for leaf in obs), 256), 1)
        results = []
        for start in range(0, len(obs[0]), chunk):
            rows = slice(start, start + chunk)
            rest = [None if other is None else other[rows] for other in others]
            results.append(function(tuple(leaf[rows].clone() for leaf in obs), *rest))
        return torch.cat(results)

    def values(self, critic: Callable[[Leaves], Tensor]) -> tuple[Tensor, Tensor]:
        """The critic at each obs and each next_obs, both [T, N], with one pass over each."""
        n_envs = self.reward.shape[1]
        value, final = self.map(critic, self.obs), self.map(critic, self.final_obs)
        next_value = torch.cat([value[n_envs:], final[:n_envs]])
        next_value[self.final_at] = final[n_envs:]
        return value.view_as(self.reward), next_value.view_as(self.reward)

    def advantages(
        self, reward: Tensor, value: Tensor, next_value: Tensor, gamma: float, gae_lambda: float
    ) -> Tensor:
        """GAE over [T, N]. A row that is not alive has none, and passes none on."""
        reward, terminated = reward.where(self.alive, value), self.terminated | ~self.alive
        return generalized_advantages(
            reward, value, next_value, terminated, self.truncated, gamma, gae_lambda
        )


class RolloutBuffer:
    """Holds what a collector adds until it is cleared, and grows as needed."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec
        self._device = torch.device(spec.tensor_device or "cpu")
        n = spec.n_envs
        self._obs_layout = {
            f"obs{i}": (leaf.shape, stored_dtype(leaf)) for i, leaf in enumerate(spec.obs.leaves)
        }
        self._layout = {
            **self._obs_layout,
            "action": ((spec.action.size,), "float32"),
            "reward": ((), "float32"),
            **dict.fromkeys(("terminated", "truncated", "first", "alive"), ((), "bool")),
            **({"mask": ((spec.mask_size,), "bool")} if spec.mask else {}),
        }
        self._steps = Columns(self._layout, 16 * n, self._device)
        self._finals = Columns(self._obs_layout, 2 * n, self._device)
        self._final_at: list[int] = []
        self._first = np.ones(n, bool)
        self._count = 0

    def __len__(self) -> int:
        return int(self._steps.tensors["alive"][: self._count].sum())

    @property
    def steps(self) -> int:
        """The env steps held: ``len``, plus any that an env spent on resetting."""
        return self._count

    def add(self, transition: Transition, action: Any) -> None:
        """One step of every env, with ``action`` [N, A] in the policy's units."""
        start, n, t = self._count, len(self._first), transition
        if start + n > self._steps.rows:
            self._steps = self._filled(self._steps.tensors, self._layout, 2 * start)
        alive = True if t.alive is None else t.alive
        values = [*t.obs, action, t.reward, t.terminated, t.truncated, self._first, alive]
        self._steps.put(slice(start, start + n), [*values, t.mask] if self.spec.mask else values)
        self._finals.put(slice(0, n), t.next_obs)
        self._first.fill(False)
        for episode in t.episodes:
            self._end(episode.env, start, t.next_obs)
        self._count += n

    def cut(self) -> None:
        """The episodes in progress were abandoned: their last steps count as truncated."""
        if self._count:
            last_row = self._count - len(self._first)
            for env in np.flatnonzero(~self._first).tolist():
                self._steps.tensors["truncated"][last_row + env] = True
                self._end(env, last_row, tuple(self._finals.tensors.values()))
        self._first.fill(True)

    def clear(self) -> None:
        self._count = 0
        self._final_at.clear()

    def rollout(self, device: torch.device | str = "cpu") -> Rollout:
        """The contents. On the buffer's own device they are views, valid until it is cleared."""
        if not self._count:
            raise UsageError("the rollout buffer is empty. Collect some steps before updating.")
        steps, finals = (
            {name: x.to(device) for name, x in part.items()} for part in self._contents()
        )
        by_time = ("reward", "terminated", "truncated", "first", "alive")
        return Rollout(
            obs=tuple(steps[name] for name in self._obs_layout),
            action=steps["action"],
            mask=steps.get("mask"),
            **{name: steps[name].view(-1, len(self._first)) for name in by_time},
            final_obs=tuple(finals.values()),
            final_at=torch.tensor(self._final_at, dtype=torch.int64, device=device),
        )

    @property
    def histories(self) -> dict[str, History]:
        return {}

    def state_dict(self) -> State:
        steps, finals = self._contents()
        return {"steps": steps, "finals": finals, "final_at": self._final_at, "first": self._first}

    def load_state_dict(self, state: State) -> None:
        self._count, self._final_at = len(state["steps"]["reward"]), list(state["final_at"])
        self._first[...] = state["first"]
        self._steps = self._filled(state["steps"], self._layout, self._steps.rows)
        self._finals = self._filled(state["finals"], self._obs_layout, self._finals.rows)

    def _contents(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        finals = len(self._first) + len(self._final_at)
        return (
            {name: x[: self._count] for name, x in self._steps.tensors.items()},
            {name: x[:finals] for name, x in self._finals.tensors.items()},
        )

    def _end(self, env: int, row_start: int, next_obs: Leaves) -> None:
        slot = len(self._first) + len(self._final_at)
        if slot == self._finals.rows:
            self._finals = self._filled(self._finals.tensors, self._obs_layout, 2 * slot)
        self._finals.put(slot, [leaf[env] for leaf in next_obs])
        self._final_at.append(row_start + env)
        self._first[env] = True

    def _filled(self, contents: dict[str, Any], layout: Any, rows: int) -> Columns:
        values = [contents[name] for name in layout]
        columns = Columns(layout, max(rows, len(values[0])), self._device)
        columns.put(slice(0, len(values[0])), values)
        return columns
