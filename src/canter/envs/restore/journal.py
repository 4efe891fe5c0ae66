"""How each episode in progress began and all that was done to it since: enough to replay it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.core.batches import Episode
from canter.core.episode_rows import EpisodeRows
from canter.core.errors import UsageError, unknown
from canter.core.protocols import State
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.envs.layers import layers, owner
from canter.envs.restore.origins import Origin, Origins
from canter.envs.restore.packing import pack, unpack
from canter.envs.step_keys import StepKeys, StepSums

MAX_STEPS = 100_000
MAX_BYTES = 64 * 2**20
MAX_CALLS = 2_000
TIDY_EVERY = 1_024
NOT_REPLAYED = "a real system takes no step twice"


class Call(NamedTuple):
    """A method call, or with ``kwargs=None`` the setting of an attribute to ``args[0]``."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None


class Begun(NamedTuple):
    """An env has begun an episode."""

    env: int
    seed: int | None
    state: Any = None
    info: dict[str, float] | None = None
    """Of the episode that has just ended; ``None`` where that was abandoned."""


class BegunRows(NamedTuple):
    """The same for E envs of a vector env, whose episodes have all just ended."""

    envs: Any  # [E]
    seeds: Sequence[int | None] | None
    info: Mapping[str, Any]  # [E] each, masked where an episode lacks it


class Script(NamedTuple):
    """All that is needed to bring a new env to where an old one was."""

    origin: Origin
    earlier: list[Call]
    during: list[tuple[int, Call]]
    """Each with the number of ``actions`` that precede it."""
    actions: Leaves | None
    """[T, ...] or ``None`` where the episode has outgrown the journal."""

    @property
    def is_empty(self) -> bool:
        return self.actions is not None and not len(self.actions[0])


class Journal:
    def __init__(
        self, spec: EnvSpec, seeds: Sequence[int | None], keys: StepKeys, info_keys: Sequence[str]
    ) -> None:
        self._spec, self.sums = spec, StepSums(keys, spec, spec.n_envs, info_keys)
        row = sum(batch.nbytes for batch in spec.action.zeros(spec.n_envs))
        self.limit = min(MAX_STEPS, max(TIDY_EVERY, MAX_BYTES // max(row, 1)))
        """The most steps of one episode that can be replayed."""
        self.step = 0
        self.origins = Origins([Origin(0, seed, 0, 0, 0) for seed in seeds])
        self.returns = np.zeros(spec.n_envs)
        self.actions: list[Leaves] = []
        """Of the latest steps, up to ``step``."""
        self.gaps: list[str] = []
        """Why the record of calls is incomplete."""
        self.calls: list[tuple[int, int, Call]] = []
        """Each with its serial number and the step after which it was made, oldest first."""
        self._count = 0

    def turn(self, begun: Begun) -> Episode:
        """Note that an episode begins now, and return the one before it."""
        env, step = begun.env, self.step
        old, total = self.origins[env], float(self.returns[env])
        self.origins[env] = Origin(
            old.episode + 1, begun.seed, step, step, self._count, begun.state
        )
        self.returns[env] = 0.0
        sums, summed = self.sums.end(env)
        if begun.info is None and self._spec.game:  # it has no agent's return either
            sums, summed = {}, ()
        info = {**(begun.info or {}), **sums}
        return Episode(env, total, step - old.began, old.seed, info, summed=summed)

    def turn_rows(self, begun: BegunRows) -> EpisodeRows:
        envs, step, origins = begun.envs, self.step, self.origins
        sums, summed = self.sums.end_rows(envs)
        ends = self.returns[envs], step - origins.began[envs], origins.seed[envs]
        seeds: Any = begun.seeds
        origins[envs] = Origin(origins.episode[envs] + 1, seeds, step, step, self._count)
        self.returns[envs] = 0.0
        return EpisodeRows(envs, *ends, {**begun.info, **sums}, summed)

    def when(self, env: int | None) -> str:
        """The step that is being taken, for an error message."""
        step = self.step + 1
        if env is None:
            return f"step {step}"
        origin = self.origins[env]
        episode = "its episode" if origin.seed is None else f"the episode with seed {origin.seed}"
        return f"step {step} (step {step - origin.began} of {episode})"

    def anchor(self, env: int, snapshot: Any) -> None:
        """Replay this env from a snapshot taken now."""
        old = self.origins[env]
        self.origins[env] = Origin(
            old.episode, old.seed, old.began, self.step, self._count, snapshot, True
        )

    def record(self, call: Call) -> None:
        self.calls.append((self._count, self.step, call))
        self._count += 1
        if self._count % 64 == 0:
            self._forget_calls()

    def tidy(self) -> None:
        del self.actions[: len(self.actions) - self._needed()]

    def _needed(self) -> int:
        ages = self.step - self.origins.step
        return int(ages.max(initial=0, where=ages <= self._reach()))

    def _reach(self) -> int:
        return min(self.limit, len(self.actions))

    def _forget_calls(self) -> None:
        """Drop each setting, from before every replay, that was overwritten before any call."""
        reachable = self.step - self.origins.step <= self._reach()
        horizon = self.origins.calls.min(initial=self._count, where=reachable)
        old = [entry for entry in self.calls if entry[0] < horizon]
        kept = []
        overwritten: set[str] = set()
        for entry in reversed(old):
            call = entry[2]
            if call.kwargs is not None:
                overwritten.clear()
            elif call.name in overwritten:
                continue
            else:
                overwritten.add(call.name)
            kept.append(entry)
        if len(kept) > MAX_CALLS:
            latest = {(entry[2].name, entry[2].kwargs is None): entry for entry in reversed(kept)}
            kept = list(latest.values())
            gap = (
                f"over {MAX_CALLS:,} calls were made on the envs, and only the latest are replayed"
            )
            self.gaps = list(dict.fromkeys([*self.gaps, gap]))
        self.calls[: len(old)] = sorted(kept, key=lambda entry: entry[0])

    def tape(self) -> Leaves:
        """[T, N, ...] The actions of as many of the latest steps as any replay needs."""
        steps = self.actions[len(self.actions) - self._needed() :]
        if not steps:
            return self._spec.action.zeros(0, self._spec.n_envs)
        return tuple(np.array(column) for column in zip(*steps, strict=True))

    def scripts(self, envs: range) -> list[Script]:
        tape, scripts = self.tape(), []
        for env in envs:
            origin = self.origins[env]
            skipped = len(tape[0]) - (self.step - origin.step)
            if skipped < 0:
                scripts.append(Script(origin, [call for _, _, call in self.calls], [], None))
                continue
            earlier = [call for serial, _, call in self.calls if serial < origin.calls]
            during = [(t - origin.step, call) for n, t, call in self.calls if n >= origin.calls]
            scripts.append(Script(origin, earlier, during, tuple(x[skipped:, env] for x in tape)))
        return scripts

    def state_dict(self) -> State:
        self._forget_calls()
        calls, gaps = [], list(self.gaps)
        for serial, step, call in self.calls:
            try:
                calls.append([serial, step, call.name, pack(list(call.args)), pack(call.kwargs)])
            except TypeError as error:
                gaps.append(f"{call.name!r} is not replayed on the envs, since {error}")
        return {
            "step": self.step,
            "returns": self.returns.copy(),
            "sums": self.sums.state_dict(),
            "origins": copy.deepcopy(self.origins.rows()),
            "actions": list(self.tape()),
            "calls": calls,
            "count": self._count,
            "gaps": list(dict.fromkeys(gaps)),
        }

    def load_state_dict(self, state: State) -> None:
        self.step, self._count, self.gaps = state["step"], state["count"], list(state["gaps"])
        self.returns = np.array(state["returns"], np.float64)
        self.sums.load_state_dict(state.get("sums", {}))
        self.origins = Origins([Origin(*fields) for fields in state["origins"]])
        self.actions = list(zip(*(np.array(column) for column in state["actions"]), strict=True))
        self.calls = [
            (serial, step, Call(name, tuple(unpack(args)), unpack(kwargs)))
            for serial, step, name, args, kwargs in state["calls"]
        ]


def private(call: Call) -> Call:
    """A call with its own copy of the arguments, as it would have in a worker."""
    try:
        return copy.deepcopy(call)
    except Exception:
        return call


def apply(env: Any, call: Call) -> tuple[Any, bool]:
    """The result of a call, and whether it may have changed the env."""
    name, args, kwargs = private(call)
    if (holder := owner(env, name)) is None:
        public = {known for layer in layers(env) for known in dir(layer) if known[0] != "_"}
        raise UsageError(str(unknown("env attribute", name, sorted(public))))
    if kwargs is None:
        setattr(holder, name, args[0])
        return None, True
    found = getattr(holder, name)
    if callable(found):
        return found(*args, **kwargs), True
    if args or kwargs:
        raise UsageError(f"the env's {name!r} is not a method. To change it, use set_attr.")
    return found, False
