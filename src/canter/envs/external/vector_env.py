"""A vector env that the user made, with the journal that restores it."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from gymnasium.wrappers.vector import NormalizeReward

from canter.core.batches import Transition
from canter.core.errors import EnvError, UsageError
from canter.core.protocols import State
from canter.core.spaces import Leaves
from canter.envs import masks
from canter.envs.external.adapters import Seeds
from canter.envs.external.stepping import VectorStepper, attempt
from canter.envs.faults import Fault
from canter.envs.layers import layers
from canter.envs.restore.journal import TIDY_EVERY, Begun, Call, Journal, private
from canter.envs.restore.snapshots import Snapshotter, saves_itself
from canter.envs.single.local import EnvConfig
from canter.envs.single.vector_env import require_same_layout
from canter.envs.wrappers.frame_stack import Stacker, require_unstacked


class ExternalEnvs:
    """A ``VectorEnv`` over a ``VectorStepper``: it records episodes and calls, to replay them."""

    workers = 0

    def __init__(self, env: Any, config: EnvConfig, n_envs: int | None) -> None:
        self.restarted: list[int] = []
        """The envs in which the latest ``load_state_dict`` had to begin new episodes."""
        self._config, self.source = config, config.source
        self._closed = False
        self._snapshot: tuple[int, Any] = (-1, None)
        try:
            self._stepper = stepper = VectorStepper(env, config, n_envs)
            self._adapter, self._size = stepper.adapter, stepper.size
            self.spec, self.arrays = stepper.spec, stepper.arrays
            self._stacker: Stacker | None = None
            if (frames := config.source.frame_stack) > 1:
                require_unstacked(self._adapter.frames, config.source.name)
                self._stacker = Stacker(self.spec.obs, frames, 1, self.arrays.concatenate)
                self.spec = dataclasses.replace(self.spec, obs=self._stacker.space)
            self._show_first()
            self._journal = Journal(
                self.spec, self._as_given(stepper.first_seeds), config.sums(self.spec)
            )
            self._replays = self._adapter.seeds_each and self.arrays.device is None
            self._snapshotter = (
                Snapshotter(env, stepper.streams) if saves_itself(self._adapter.core) else None
            )
            learns = any(isinstance(layer, NormalizeReward) for layer in layers(env))
            self._statistics = Snapshotter(env) if learns and self._snapshotter is None else None
        except BaseException as error:
            config.source.release(env)
            if isinstance(error, Fault):
                raise error.error("at its first reset") from error.__cause__
            raise

    @property
    def env(self) -> Any:
        return self._adapter.env

    @property
    def mask(self) -> Any:
        return self._stepper.mask

    def numbers(self, row: int) -> dict[str, Any]:
        """The step keys that the latest step gave, in one env."""
        return {name: column[row] for name, column in self._stepper.numbers.items()}

    def summary(self, row: int) -> dict[str, float]:
        """What is recorded of one env's info at the latest step."""
        return self._stepper.summary(row)

    def _show_first(self) -> None:
        obs = self._stepper.obs
        self.obs: Leaves = self._stacker.push(None, obs) if self._stacker else obs

    def _stack(self, stacker: Stacker, step: Transition, begun: list[Begun]) -> None:
        """An env starts a new stack after its end, and after a step in which it was only reset."""
        step.obs = self.obs
        step.next_obs = self.obs = stacker.push(self.obs, step.next_obs)
        idle = [] if step.alive is None else np.flatnonzero(~step.alive).tolist()
        if rows := [each.env for each in begun] + idle:
            self.obs = tuple(map(self.arrays.copy, self.obs))
            firsts = stacker.push(None, [batch[rows] for batch in self._stepper.obs])
            for batch, first in zip(self.obs, firsts, strict=True):
                batch[rows] = first

    def _as_given(self, seeds: Seeds) -> Seeds:
        return seeds if self._adapter.seeds_each else [None] * self._size

    def step(self, action: Leaves) -> Transition:
        self._require_usable()
        action = self.arrays.clean(action, self._size)
        journal = self._journal
        seeding, origins = self._config.seeding, journal.origins
        try:
            step, reward, begun = self._stepper.step(
                action, lambda e: seeding.of(e, origins[e].episode + 1)
            )
        except Fault as fault:
            raise fault.error(journal.when(fault.env)) from fault.__cause__
        if self._stacker:
            self._stack(self._stacker, step, begun)
        else:
            self.obs = self._stepper.obs
        if self._replays:
            journal.actions.append(action)
        journal.step += 1
        journal.returns += reward
        if self.source.step_keys:
            extras = journal.sums.add(self._stepper.numbers)
            step.extras = {name: self.arrays.put(column) for name, column in extras.items()}
        if step.alive is not None:
            for env in np.flatnonzero(~step.alive):
                origins[env].began += 1
            step.alive = self.arrays.put(step.alive)
        step.episodes = [journal.turn(each) for each in begun]
        if journal.step % TIDY_EVERY == 0:
            journal.tidy()
        return step

    def _require_usable(self, even_unsound: bool = False) -> None:
        if self._closed:
            raise UsageError("the envs are closed. Make new ones.")
        if not (self._stepper.sound or even_unsound):
            raise EnvError("the envs stopped in mid-step. Call reset() or load_state_dict() first.")

    def reset(self) -> None:
        origins = enumerate(self._journal.origins)
        self.begin([self._config.seeding.of(env, origin.episode + 1) for env, origin in origins])

    def begin(self, seeds: Seeds) -> None:
        """Begin an episode in every env. An env that takes one seed in all gets the first."""
        self._require_usable(even_unsound=True)
        try:
            self._stepper.reset(seeds)
        except Fault as fault:
            raise fault.error(f"after step {self._journal.step}") from fault.__cause__
        self._show_first()
        for env, seed in enumerate(self._as_given(seeds)):
            self._journal.turn(Begun(env, seed))
        self._snapshot = (-1, None)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._apply(Call(name, args, kwargs))

    def set_attr(self, name: str, value: Any) -> None:
        self._apply(Call(name, (value,), None))

    def _apply(self, call: Call) -> list[Any]:
        self._require_usable(even_unsound=True)
        try:
            results = self._stepper.apply(call)
            if any(changed for _, changed in results):
                self._journal.record(private(call))
                self._stepper.refresh_masks()
        except Fault as fault:
            raise fault.error(f"after step {self._journal.step}") from fault.__cause__
        return [result for result, _ in results]

    def seeds_used(self, seeds: Iterable[int]) -> list[int]:
        """Those of ``seeds`` that a training episode could start from."""
        return self._config.seeding.used(seeds, self._size)

    def _take_snapshot(self) -> None:
        if self._snapshotter is not None and self._stepper.sound:
            with contextlib.suppress(Fault):
                self._snapshot = (
                    self._journal.step,
                    attempt("state_dict()", self._snapshotter.save),
                )

    def state_dict(self) -> State:
        self._take_snapshot()
        step, snapshot = self._snapshot
        return {
            "journal": self._journal.state_dict(),
            "obs": self._on_host(self.obs),
            "latest": self._stacker and self._on_host(self._stepper.obs),
            "mask": None if self._stepper.host_mask is None else self._stepper.host_mask.copy(),
            "pending": self._stepper.pending.copy(),
            "snapshot": snapshot if step == self._journal.step else None,
            "statistics": self._statistics and self._statistics.save(),
        }

    def _on_host(self, obs: Leaves) -> list[Any]:
        return [self.arrays.host(batch).copy() for batch in obs]

    def load_state_dict(self, state: State) -> list[str]:
        self._require_usable(even_unsound=True)
        require_same_layout(state, self.obs)
        self._journal.load_state_dict(state["journal"])
        self.obs, obs = (
            tuple(self.arrays.put(np.array(batch)) for batch in saved)
            for saved in (state["obs"], state.get("latest") or state["obs"])
        )
        calls = self._journal.calls()
        try:
            problem = self._restore(state.get("snapshot"), obs, calls)
        except Fault as fault:
            problem = f"their replay failed ({fault})"
        if self._statistics:
            self._statistics.load(state.get("statistics"))
        self.restarted = list(range(self._size)) if problem else []
        if problem:
            with contextlib.suppress(Fault):
                self._repeat(calls, float("inf"))
            self.reset()
            return [f"the envs began new episodes: {problem}", *self._journal.gaps]
        self._stepper.pending = np.array(state.get("pending", self._stepper.pending))
        self._stepper.stand_at(obs, None if state["mask"] is None else np.array(state["mask"]))
        return list(self._journal.gaps)

    def _repeat(self, calls: list[Any], step: float, serial: float = float("inf")) -> None:
        """Make, and take off the list, the calls up to that step and before that serial number."""
        while calls and calls[0][1] <= step and calls[0][0] < serial:
            self._stepper.apply(calls.pop(0)[2])

    def _restore(self, snapshot: Any, obs: Leaves, calls: list[Any]) -> str | None:
        """Returns why it could not."""
        journal = self._journal
        if self._snapshotter is not None:
            if snapshot is None or "refused" in snapshot:
                return snapshot["refused"] if snapshot else "they had stopped in mid-step"
            self._repeat(calls, journal.step)
            attempt("load_state_dict()", self._snapshotter.load, snapshot)
            return None
        if not self._replays:
            on_device = "a tensor env is only restored through a state_dict() of its own"
            return on_device if self.spec.tensor_device else self._adapter.unrestorable
        if any(origin.seed is None for origin in journal.origins):
            return "a vector env's unseeded episodes cannot be replayed"
        tape = journal.tape()
        began = np.array([origin.step for origin in journal.origins])
        first = journal.step - len(tape[0])
        if began.min() < first:
            return "an episode is too long to replay"
        returns = self._replay(tape, first, began, calls)
        if not all(map(self.arrays.same, self._stepper.obs, obs)):
            return "their replay reached other observations"
        same = self._statistics or np.array_equal(returns, journal.returns)
        return None if same else "their replay earned other rewards"

    def _replay(self, tape: Leaves, first: int, began: Any, calls: list[Any]) -> Any:
        """Play the tape, resetting each env where its episode began. Until then it idles along."""
        origins = self._journal.origins
        seeds = [origin.seed for origin in origins]
        self._stepper.reset(seeds)
        returns = np.zeros(self._size)
        for step in range(first, self._journal.step + 1):
            if (rows := began == step).any():
                self._repeat(calls, step, origins[int(rows.argmax())].calls)
                self._stepper.reset_rows(rows, seeds)
                returns[rows] = 0.0
            self._repeat(calls, step)
            if step < self._journal.step:
                action = masks.first_legal(self.spec.action, self._stepper.host_mask, self._size)
                for batch, taped in zip(action, tape, strict=True):
                    batch[began <= step] = taped[step - first, began <= step]
                returns += self._stepper.step(action, lambda _: None)[1]
        return returns

    def close(self) -> None:
        if not self._closed:
            self._take_snapshot()
            self._closed, self._stepper.sound = True, False
            self._config.source.release(self.env)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
