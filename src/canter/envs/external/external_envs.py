"""A vector env that the user made: its stacks of frames, and how it is saved and restored."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.wrappers.vector import NormalizeReward

from canter.core.batches import Transition
from canter.core.protocols import State
from canter.core.spaces import Leaves
from canter.envs import masks
from canter.envs.config import EnvConfig
from canter.envs.external.stepper import VectorStepper, attempt
from canter.envs.faults import Fault, opening
from canter.envs.layers import layers
from canter.envs.restore.journal import NOT_REPLAYED, Begun, BegunRows, Journal
from canter.envs.restore.snapshots import Snapshotter, saves_itself
from canter.envs.wrappers.frame_stack import Stacker, require_unstacked

_ON_DEVICE = "a tensor env is only restored through a state_dict() of its own"


class ExternalEnvs:
    """A back end of ``JournaledEnvs``, over a ``VectorStepper``. Failures raise ``Fault``."""

    workers = 0

    def __init__(self, env: Any, config: EnvConfig, n_envs: int | None) -> None:
        self.config, source = config, config.source
        self._snapshot: tuple[int, Any] = (-1, None)
        self._progress: State | None = None
        """The adapter's, while the env is lent."""
        with opening(lambda: source.release(env)):
            self.stepper = stepper = VectorStepper(env, config, n_envs)
            self._adapter, self._size = stepper.adapter, stepper.size
            self.spec, self._arrays = stepper.spec, stepper.arrays
            self.actions = stepper.arrays
            self.apply, self.refresh_masks = stepper.apply, stepper.refresh_masks
            self._stacker: Stacker | None = None
            if (frames := source.frame_stack) > 1:
                require_unstacked(self._adapter.frames, source.name)
                self._stacker = Stacker(self.spec.obs, frames, 1, self._arrays.concatenate)
                self.spec = dataclasses.replace(self.spec, obs=self._stacker.space)
            self._show_first()
            seeds = stepper.first_seeds if self._adapter.seeds_each else [None] * self._size
            self.journal = Journal(self.spec, seeds, source.step_keys, config.info_keys)
            on_host = self._arrays.device is None
            self.replays = self._adapter.seeds_each and on_host and not source.is_real
            self._snapshotter = (
                Snapshotter(env, stepper.streams) if saves_itself(self._adapter.core) else None
            )
            learns = any(isinstance(layer, NormalizeReward) for layer in layers(env))
            self._statistics = Snapshotter(env) if learns and self._snapshotter is None else None

    @property
    def mask(self) -> Any:
        return self.stepper.mask

    def _show_first(self) -> None:
        obs = self.stepper.obs
        self.obs: Leaves = self._stacker.push(None, obs) if self._stacker else obs

    def _stack(self, stacker: Stacker, step: Transition) -> None:
        """An env starts a new stack after its end, and after a step in which it was only reset."""
        step.obs = self.obs
        step.next_obs = self.obs = stacker.push(self.obs, step.next_obs)
        new = self._arrays.host(step.terminated | step.truncated)
        if (new := new if step.alive is None else new | ~step.alive).any():
            self.obs = tuple(map(self._arrays.copy, self.obs))
            rows = self._arrays.put(new)
            firsts = stacker.push(None, [batch[rows] for batch in self.stepper.obs])
            for batch, first in zip(self.obs, firsts, strict=True):
                batch[rows] = first

    def step(self, action: Leaves) -> tuple[Transition, Any, BegunRows | None]:
        """The transition, its rewards on the host, and the episodes that began after it."""
        seed_of, origins = self.config.seed_of, self.journal.origins
        step, reward, begun = self.stepper.step(
            action, lambda e: seed_of(e, origins.episode.item(e) + 1)
        )
        if self._stacker:
            self._stack(self._stacker, step)
        else:
            self.obs = self.stepper.obs
        if self.config.source.step_keys:
            extras = self.journal.sums.add(self.stepper.numbers)
            step.extras = {name: self._arrays.put(column) for name, column in extras.items()}
        if step.alive is not None:
            origins.began[~step.alive] += 1
            step.alive = self._arrays.put(step.alive)
        return step, reward, begun

    def begin(self, seeds: Mapping[int, int | None]) -> list[Begun]:
        """An env that takes one seed in all gets the first."""
        self.stepper.reset([seeds[env] for env in range(self._size)])
        self._show_first()
        self._snapshot = (-1, None)
        return [Begun(env, seeds[env] if self._adapter.seeds_each else None) for env in seeds]

    def take_snapshots(self) -> None:
        if self._snapshotter is not None:
            self._snapshot = self.journal.step, attempt("state_dict()", self._snapshotter.save)

    def lend(self) -> None:
        self._progress = self._adapter.progress()

    def put_back(self) -> bool:
        """After a loan. Returns whether the episodes in progress can go on."""
        self._adapter.load_progress(self._progress or {})
        self._progress, (step, snapshot) = None, self._snapshot
        if self._snapshotter is None or step != self.journal.step or "refused" in snapshot:
            return False
        attempt("load_state_dict()", self._snapshotter.load, snapshot)
        return True

    def metrics(self) -> dict[str, float]:
        return self.stepper.log.take()

    def state_dict(self) -> State:
        step, snapshot = self._snapshot
        return {
            "obs": self._on_host(self.obs),
            "latest": self._stacker and self._on_host(self.stepper.obs),
            "mask": None if self.stepper.host_mask is None else self.stepper.host_mask.copy(),
            "pending": self.stepper.pending.copy(),
            "snapshot": snapshot if step == self.journal.step else None,
            "statistics": self._statistics and self._statistics.save(),
            "progress": self._adapter.progress() if self._progress is None else self._progress,
            "log": self.stepper.log.state_dict(),
        }

    def _on_host(self, obs: Leaves) -> list[Any]:
        return [self._arrays.host(batch).copy() for batch in obs]

    def restore(self, state: State) -> tuple[list[int], list[str]]:
        """Returns the envs that it could not restore, which are all or none, and the reason."""
        self.obs, obs = (
            tuple(self._arrays.put(np.array(batch)) for batch in saved)
            for saved in (state["obs"], state.get("latest") or state["obs"])
        )
        calls = list(self.journal.calls)
        self.stepper.log.load_state_dict(state.get("log", {}))
        try:
            problem = self._restore(state.get("snapshot"), obs, calls)
        except Fault as fault:
            problem = f"their replay failed ({fault})"
        if self._statistics:
            self._statistics.load(state.get("statistics"))
        if problem:
            with contextlib.suppress(Fault):
                self._repeat(calls, float("inf"))
            self._adapter.load_progress(state.get("progress", {}))
            return list(range(self._size)), [f"the envs began new episodes: {problem}"]
        self.stepper.pending = np.array(state.get("pending", self.stepper.pending))
        self.stepper.stand_at(obs, None if state["mask"] is None else np.array(state["mask"]))
        return [], []

    def _repeat(self, calls: list[Any], step: float, serial: float = float("inf")) -> None:
        """Make, and take off the list, the calls up to that step and before that serial number."""
        while calls and calls[0][1] <= step and calls[0][0] < serial:
            self.stepper.apply(calls.pop(0)[2])

    def _restore(self, snapshot: Any, obs: Leaves, calls: list[Any]) -> str | None:
        """Returns why it could not."""
        journal = self.journal
        if self._snapshotter is not None:
            if snapshot is None or "refused" in snapshot:
                return snapshot["refused"] if snapshot else "they had stopped in mid-step"
            self._repeat(calls, journal.step)
            attempt("load_state_dict()", self._snapshotter.load, snapshot)
            return None
        if self.config.source.is_real:
            return NOT_REPLAYED
        if not self.replays:
            on_device = self.spec.tensor_device and not self._adapter.is_simulator
            return _ON_DEVICE if on_device else self._adapter.unrestorable
        if None in journal.origins.seed:
            return "a vector env's unseeded episodes cannot be replayed"
        tape = journal.tape()
        began = journal.origins.step
        first = journal.step - len(tape[0])
        if began.min() < first:
            return "an episode is too long to replay"
        returns = self._replay(tape, first, began, calls)
        if not all(map(self._arrays.same, self.stepper.obs, obs)):
            return "their replay reached other observations"
        same = self._statistics or np.array_equal(returns, journal.returns)
        return None if same else "their replay earned other rewards"

    def _replay(self, tape: Leaves, first: int, began: Any, calls: list[Any]) -> Any:
        """Play the tape, resetting each env where its episode began. Until then it idles along."""
        origins = self.journal.origins
        seeds = origins.seed.tolist()
        self.stepper.reset(seeds)
        returns = np.zeros(self._size)
        for step in range(first, self.journal.step + 1):
            if (rows := began == step).any():
                self._repeat(calls, step, origins[int(rows.argmax())].calls)
                self.stepper.reset_rows(rows, seeds)
                returns[rows] = 0.0
            self._repeat(calls, step)
            if step < self.journal.step:
                action = masks.first_legal(self.spec.action, self.stepper.host_mask, self._size)
                for batch, taped in zip(action, tape, strict=True):
                    batch[began <= step] = taped[step - first, began <= step]
                returns += self.stepper.step(action, lambda _: None)[1]
        return returns

    def close(self) -> None:
        self.config.source.release(self._adapter.env)
