"""Several envs in one process, be it the main one or a worker."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from canter.core.errors import CanterError, UsageError
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.envs.config import EnvConfig
from canter.envs.faults import Fault, raised
from canter.envs.kinds import is_batchable, is_vector
from canter.envs.restore.journal import NOT_REPLAYED, Begun, Call, Script, apply, private
from canter.envs.restore.snapshots import Snapshotter
from canter.envs.single.slots import Slot, require_alike
from canter.envs.single.step_arrays import FINAL, StepArrays
from canter.envs.values import ActionGuard


class Given(NamedTuple):
    """The step keys of one env's step."""

    env: int
    numbers: dict[str, Any]


class FoundVector(CanterError):
    """The source turns out to make a vector env, which has to step itself."""


class Description(NamedTuple):
    spec: EnvSpec
    saves_itself: bool


class Replayed(NamedTuple):
    problem: str | None = None
    total_reward: float | None = None
    """Of the whole episode, where all of it was replayed."""


class LocalEnvs:
    """Use in this order: ``start``, ``attach``, and then the rest. Failures raise ``Fault``."""

    workers = 0
    pids: Sequence[int] = ()

    def __init__(self, config: EnvConfig, envs: range, made: Sequence[Any] = ()) -> None:
        self._config, self._keys = config, config.source.step_keys
        self._envs = envs
        self._made = list(made)
        self._slots: list[Slot] = []
        self._episodes = dict.fromkeys(envs, 0)
        self._first: list[Any] = []
        self._abandoned: set[int] = set()
        self._untouched = True
        self.watch: Callable[[int], None] | None = None
        """Told which env is about to run, so that a crash or a hang can be traced to it."""

    def start(self) -> Description:
        """Make the envs and begin their first episodes."""
        config, specs = self._config, []
        for position, index in enumerate(self._envs):
            self._enter(index)
            if position == len(self._made):
                self._made.append(config.make(index))
            env = self._made[position]
            if is_vector(env) or is_batchable(env):
                raise FoundVector(f"{config.source.name} makes both single and vector envs.")
            slot = Slot(env, index, config.source, config.info_keys)
            obs, info = slot.reset(config.seed_of(index, 0))
            specs.append(slot.describe(obs, info, config.n_envs))
            require_alike(index, specs[-1], specs[0])
            self._slots.append(slot)
            # Envs may share one observation array, which the next reset would overwrite.
            self._first.append(private(Call("reset", (obs, info), None)).args)
        self._snapshotters = {
            slot.index: Snapshotter(slot.env, slot.streams) for slot in self._slots
        }
        self._numbered = list(enumerate(self._slots))
        self._actions = ActionGuard(specs[0].action)
        return Description(specs[0], self._snapshotters[self._envs[0]].complete)

    def attach(self, arrays: StepArrays, side: int | None = 0) -> None:
        """Write to these arrays from now on, beginning with the first observations."""
        self._arrays = arrays
        for slot, (obs, info) in zip(self._slots, self._first, strict=True):
            slot.attach(arrays)
            if side is not None:
                slot.show(obs, info, side)

    def open(self) -> tuple[Description, StepArrays]:
        description = self.start()
        self.attach(StepArrays(description.spec))
        return description, self._arrays

    def _enter(self, index: int) -> None:
        if self.watch:
            self.watch(index)

    def step(self, action: Leaves, side: int) -> list[Any]:
        """Step each env, and reset one that ends. Returns ``Given`` and ``Begun``."""
        self._untouched = False
        events: list[Given | Begun] = []
        rows, watch, keys = self._actions.rows(action), self.watch, self._keys
        before, abandoned = 1 - side, self._abandoned
        for position, slot in self._numbered:
            if watch is not None:
                watch(slot.index)
            if abandoned and slot.index in abandoned:
                events.append(self._cut_off(slot, side))
                continue
            info = slot.step(rows[position], side, before)
            if keys and (numbers := slot.numbers()):
                events.append(Given(slot.index, numbers))
            if info is not None:
                events.append(self._begin_next(slot, side, info))
        return events

    def abandon(self, envs: Sequence[int]) -> None:
        """These envs could not be replayed, so their next step only ends their episodes."""
        self._abandoned.update(envs)

    def _cut_off(self, slot: Slot, side: int) -> Begun:
        arrays, index = self._arrays, slot.index
        arrays.copy_rows(index, 1 - side, FINAL)
        arrays.reward[index], arrays.terminated[index], arrays.truncated[index] = 0.0, False, True
        return self._begin_next(slot, side, None)

    def begin(self, starts: dict[int, tuple[int, int | None]], side: int) -> list[Begun]:
        """Begin the episode with the given number and seed in each env that is listed."""
        self._untouched = False
        slots = [slot for slot in self._slots if slot.index in starts]
        return [self._begin(slot, *starts[slot.index], side, None) for slot in slots]

    def _begin_next(self, slot: Slot, side: int, info: Any) -> Begun:
        episode = self._episodes[slot.index] + 1
        return self._begin(slot, episode, self._config.seed_of(slot.index, episode), side, info)

    def _begin(self, slot: Slot, episode: int, seed: int | None, side: int, info: Any) -> Begun:
        self._enter(slot.index)
        state = self._remember(slot.index, before_seeding=seed is not None)
        slot.show(*slot.reset(seed), side)
        self._episodes[slot.index] = episode
        self._abandoned.discard(slot.index)
        return Begun(slot.index, seed, state, info)

    def _remember(self, index: int, before_seeding: bool = False) -> Any:
        try:
            return self._snapshotters[index].save(before_seeding)
        except Exception as error:
            raise raised(index, "state_dict()", error) from error

    def snapshots(self) -> list[Any]:
        if self._abandoned:
            raise Fault(min(self._abandoned), "it is not where its episode had got to")
        return [self._remember(index) for index in self._envs]

    def apply(self, call: Call) -> list[tuple[Any, bool]]:
        self._untouched = False
        results = []
        for slot in self._slots:
            self._enter(slot.index)
            try:
                results.append(slot.streams.run(apply, slot.env, call))
            except UsageError:
                raise
            except Exception as error:
                raise raised(slot.index, repr(call.name), error) from error
        return results

    def show_masks(self, side: int) -> None:
        for slot in self._slots:
            if slot.index not in self._abandoned:
                slot.show_mask(None, None, side)

    def replay(self, scripts: Sequence[Script], side: int) -> list[Replayed]:
        outcomes = []
        self._abandoned.clear()
        for position, script in enumerate(scripts):
            self._enter(self._envs[position])
            try:
                outcomes.append(self._replay(position, script, side))
            except Exception as error:
                text = error if isinstance(error, Fault) else raised(None, "it", error)
                outcomes.append(Replayed(f"its replay failed ({text})"))
        self._untouched = False
        return outcomes

    def _replay(self, position: int, script: Script, side: int) -> Replayed:
        slot, origin = self._slots[position], script.origin
        self._episodes[slot.index] = origin.episode
        for call in script.earlier:
            slot.streams.run(apply, slot.env, call)
        if self._config.source.is_real and not (origin.snapshot and script.is_empty):
            return Replayed(NOT_REPLAYED)
        if script.actions is None:
            return Replayed("its episode is too long to replay")
        if origin.episode == 0 and not origin.snapshot and self._untouched:
            # The env stands at that very start, and a second reset could leave a trace in it.
            obs, info = self._first[position]
            slot.show(obs, info, side)
        else:
            self._snapshotters[slot.index].load(origin.state)
            if not origin.snapshot:
                slot.show(*slot.reset(origin.seed), side)
        total, calls = 0.0, list(reversed(script.during))
        for step, action in enumerate([*self._actions.rows(script.actions), None]):
            while calls and calls[-1][0] == step:
                slot.streams.run(apply, slot.env, calls.pop()[1])
            if action is None:
                break
            self._enter(slot.index)
            if slot.step(action, side, side) is not None:
                for _, call in reversed(calls):
                    slot.streams.run(apply, slot.env, call)
                return Replayed("its episode ended early when it was replayed")
            total += self._arrays.reward[slot.index]
        return Replayed(None, None if origin.snapshot else float(total))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # One env that fails to close spares no other.
            while self._made:
                stack.callback(self._config.source.release, self._made.pop())
