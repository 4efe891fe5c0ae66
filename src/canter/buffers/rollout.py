"""The steps of one on-policy round. Legend: T time, N envs, F breaks, S recurrent state."""

import copy
import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from canter.buffers.rounds import Rollout
from canter.buffers.table import Table, extra_layout, extras_in, firsts
from canter.core.batches import Block, Decision, Extras, Transition
from canter.core.errors import UsageError
from canter.core.protocols import History, State
from canter.core.specs import EnvSpec


class RolloutBuffer:
    """Holds what a collector adds until it is cleared, and grows as needed."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec
        self._device = torch.device(spec.tensor_device or "cpu")
        n = spec.n_envs
        self._obs_layout = {
            f"obs{i}": (leaf.shape, leaf.stored_dtype) for i, leaf in enumerate(spec.obs.leaves)
        }
        self._final_layout = {
            **self._obs_layout,
            **({"mask": ((spec.mask_size,), "bool")} if spec.mask else {}),
        }
        self._first = np.ones(n, bool)  # whether each env's next step begins an episode
        self._open = np.zeros(n, bool)  # whether its last row still needs a next_obs
        self._everybody, self._nobody = np.ones(n, bool), np.zeros(n, bool)
        self._usual = bytes(3 * n) + self._everybody.tobytes()
        self._final_at: list[int] = []
        self._count = 0
        self.log_probs: list[Any] = []
        """Where an older policy acted, its log-probabilities: an [N] for each step added."""
        self._allocate()

    def _allocate(self) -> None:
        self._pinned = False  # until a GPU first asks for a round
        self._blank_until = 0
        self._layout = {
            "action": ((self.spec.action.size,), "float32"),
            "reward": ((), "float32"),
            **dict.fromkeys(("terminated", "truncated", "first", "alive"), ((), "bool")),
            **self._final_layout,
        }
        n = self.spec.n_envs
        self._steps = Table(self._layout, 16 * n, self._device, n_envs=n)
        self._finals = Table(self._final_layout, 2 * n, self._device, n_envs=n)

    def reserve_state(self, size: int) -> None:
        """Keep a recurrent policy's state with each step. A collector calls this."""
        if size and self._final_layout.get("state") != ((size,), "float32"):
            if self._count:
                raise UsageError("this buffer holds steps without this policy's state. Clear it.")
            self._final_layout["state"] = ((size,), "float32")
            self._allocate()

    def __len__(self) -> int:
        return int(self._steps.tensors["alive"][: self._count].count_nonzero())

    @property
    def steps(self) -> int:
        """The env steps held: ``len``, plus the rows in which nothing acted."""
        return self._count

    @property
    def vector_steps(self) -> int:
        return self._count // self.spec.n_envs

    def add(self, transition: Transition, decision: Decision) -> None:
        """One step of every env."""
        start, n, t = self._count, len(self._first), transition
        if start + n > self._blank_until:
            self._make_room()
        alive = self._everybody
        if t.alive is not None:
            alive = torch.as_tensor(t.alive).cpu().numpy()
            for env in np.flatnonzero(self._open & ~alive).tolist():
                self._keep_final(env, start - n)
        if decision.log_prob is not None:
            self.log_probs.append(decision.log_prob.copy())
        if len(self._steps.by_step) == 7 and type(t.reward) is ndarray and not t.extras:
            # Most envs have just these columns. Spelled out, they take half the time.
            action, reward, terminated, truncated, first, acted, obs = self._steps.by_step
            at = start // n
            action[at], reward[at], obs[at] = decision.action, t.reward, t.obs[0]
            self._finals.by_step[0][0] = t.next_obs[0]
            flags = t.terminated.tobytes() + t.truncated.tobytes() + self._first.tobytes()
            if flags + self._open.tobytes() == self._usual and t.alive is None and not t.episodes:
                self._count += n  # the rows to come have those flags already
                return
            terminated[at], truncated[at] = t.terminated, t.truncated
            first[at], acted[at] = self._first, alive
        else:
            self._put(t, decision, alive)
        self._open[...] = alive
        self._first[...] = self._nobody if t.alive is None else self._first & ~alive
        for episode in t.episodes:
            self._keep_final(episode.env, start)
            self._first[episode.env] = True
        self._count += n

    def _make_room(self) -> None:
        """For more steps. Their rows get the flags of a step in the middle of an episode."""
        if self._count == self._steps.rows:
            self._steps = self._filled(self._steps.tensors, self._steps.layout, 2 * self._count)
        for name in self._steps.host.keys() & {"terminated", "truncated", "first", "alive"}:
            self._steps.host[name][self._count :] = name == "alive"
        self._blank_until = self._steps.rows

    def _put(self, t: Transition, decision: Decision, alive: Any) -> None:
        seen, next_seen = t.obs, t.next_obs
        if self.spec.mask:
            seen, next_seen = (*seen, t.mask), (*next_seen, t.next_mask)
        if "state" in self._layout:
            seen, next_seen = (*seen, decision.state[0]), (*next_seen, decision.state[1])
        values = [decision.action, t.reward, t.terminated, t.truncated, self._first, alive, *seen]
        if t.extras or self._steps.extras:
            values += self._steps.extra_values(t.extras)
        self._steps.put(slice(self._count, self._count + len(alive)), values)
        self._finals.put(slice(0, len(alive)), next_seen)

    def add_block(self, block: Block, decision: Decision) -> None:
        """Many steps of every env."""
        start, n, count = self._count, len(self._first), block.count
        if (stop := start + count * n) > self._steps.rows:
            size = max(2 * self._steps.rows, stop)
            self._steps = self._filled(self._steps.tensors, self._steps.layout, size)
        seen, next_seen = [*block.obs], [*block.next_obs]
        if self.spec.mask:
            seen, next_seen = [*seen, block.mask], [*next_seen, block.next_mask]
        if "state" in self._layout:
            seen, next_seen = [*seen, decision.state[0]], [*next_seen, decision.state[1]]
        if decision.log_prob is not None:
            self.log_probs += list(decision.log_prob[:count].copy())
        first, alive = firsts(block, self._first), np.ones((count, n), bool)
        values = [decision.action, block.reward, block.terminated, block.truncated, first, alive]
        values += seen
        if block.extras or self._steps.extras:
            values += self._steps.extra_values(block.extras, ~alive)
        self._steps.put_steps(start, values, 0, count)
        self._finals.put(slice(0, n), [x[count - 1] for x in next_seen])
        if block.episodes:
            rows, envs = first[1:].nonzero()
            slot = n + len(self._final_at)
            if (end := slot + len(rows)) > self._finals.rows:
                self._finals = self._filled(self._finals.tensors, self._final_layout, 2 * end)
            self._finals.put(slice(slot, end), [x[rows, envs] for x in next_seen])
            self._final_at += (start + rows * n + envs).tolist()
        self._first[...], self._open[...], self._count = first[count], ~first[count], stop

    def cut(self) -> None:
        """The episodes in progress were abandoned: their last steps count as truncated."""
        last_row = self._count - len(self._first)
        for env in np.flatnonzero(self._open).tolist():
            self._steps.tensors["truncated"][last_row + env] = True
            self._keep_final(env, last_row)
        self._first.fill(True)

    def clear(self) -> None:
        self._count = self._blank_until = 0
        self._final_at.clear()
        self.log_probs.clear()
        self._open.fill(False)

    def rollout(self, device: torch.device | str = "cpu") -> Rollout:
        """The contents. On the buffer's own device they are views, valid until it is cleared."""
        if not self._count:
            raise UsageError("the rollout buffer is empty. Collect some steps before updating.")
        steps, finals = self._contents_on(torch.device(device))
        by_time = ("reward", "terminated", "truncated", "first", "alive")
        return Rollout(
            obs=tuple(steps[name] for name in self._obs_layout),
            action=steps["action"],
            mask=steps.get("mask"),
            **{name: steps[name].view(-1, len(self._first)) for name in by_time},
            env_reward=steps["reward"].view(-1, len(self._first)),
            state=steps.get("state"),
            final_obs=tuple(finals[name] for name in self._obs_layout),
            final_mask=finals.get("mask"),
            final_state=finals.get("state"),
            final_at=torch.tensor(self._final_at, dtype=torch.int64, device=device),
            extras=Extras({k: x.view(-1, len(self._first)) for k, x in extras_in(steps).items()}),
            log_prob=self._log_prob(device),
            added={},
            mirrors=(),
        )

    @property
    def histories(self) -> dict[str, History]:
        return {}

    def state_dict(self) -> State:
        return copy.deepcopy(self.checkpoint_state())

    def load_state_dict(self, state: State) -> None:
        self.load_checkpoint_state(state)

    def checkpoint_state(self) -> State:
        steps, finals = self._contents()
        flags = {"first": self._first, "open": self._open, "log_probs": np.array(self.log_probs)}
        return {"steps": steps, "finals": finals, "final_at": self._final_at, **flags}

    def load_checkpoint_state(self, state: State) -> None:
        layout = {**self._layout, **extra_layout(extras_in(state.get("steps", {})))}
        if (
            state.get("steps", {}).keys() != layout.keys()
            or len(state["first"]) != self.spec.n_envs
        ):
            raise UsageError(
                "the saved state does not fit this rollout buffer. Make it with the envs that "
                "it had."
            )
        self._count, self._final_at = len(state["steps"]["reward"]), list(state["final_at"])
        self._first[...], self._open[...] = state["first"], state["open"]
        self.log_probs, self._blank_until = list(state["log_probs"]), 0
        self._steps = self._filled(state["steps"], layout, self._steps.rows)
        self._finals = self._filled(state["finals"], self._final_layout, self._finals.rows)

    def _log_prob(self, device: torch.device | str) -> Tensor | None:
        if not self.log_probs:
            return None
        if len(self.log_probs) * len(self._first) != self._count:
            raise UsageError(
                "this round mixes an actor's steps with others. Keep to one collector."
            )
        return torch.tensor(np.concatenate(self.log_probs), device=device)

    def _contents(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        finals = len(self._first) + len(self._final_at)
        return (
            {name: x[: self._count] for name, x in self._steps.tensors.items()},
            {name: x[:finals] for name, x in self._finals.tensors.items()},
        )

    def _contents_on(self, device: torch.device) -> list[dict[str, Tensor]]:
        uploads = self._device.type == "cpu" and device.type == "cuda"
        if uploads and not self._pinned:
            self._pinned = True
            self._steps = self._filled(self._steps.tensors, self._steps.layout, 0)
            self._finals = self._filled(self._finals.tensors, self._final_layout, 0)
        parts = [
            {name: x.to(device, non_blocking=uploads) for name, x in part.items()}
            for part in self._contents()
        ]
        if uploads:  # the next step that is added overwrites what is being read
            torch.cuda.current_stream(device).synchronize()
        return parts

    def _keep_final(self, env: int, row_start: int) -> None:
        """Keep what followed that env's latest row, since the next row will not show it."""
        slot = len(self._first) + len(self._final_at)
        if slot == self._finals.rows:
            self._finals = self._filled(self._finals.tensors, self._final_layout, 2 * slot)
        self._finals.copy_row(env, slot)
        self._final_at.append(row_start + env)
        self._open[env] = False

    def _filled(self, contents: dict[str, Any], layout: Any, rows: int) -> Table:
        values = [contents[name] for name in layout]
        n = len(self._first)
        rows = math.ceil(max(rows, len(values[0])) / n) * n
        columns = Table(layout, rows, self._device, pinned=self._pinned, n_envs=n)
        columns.put(slice(0, len(values[0])), values)
        return columns
