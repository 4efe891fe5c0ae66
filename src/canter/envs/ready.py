"""A vector env that the user made, behind Canter's one transition format."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from canter.core.batches import Transition
from canter.core.errors import CanterError, EnvError, UsageError, notice
from canter.core.gym_spaces import to_space
from canter.core.protocols import State
from canter.core.specs import MASK_KEY, EnvSpec, Leaves
from canter.envs import masks, values
from canter.envs.arrays import DeviceArrays, HostArrays, is_tensor
from canter.envs.dialects import Seeds, dialect_of
from canter.envs.faults import Fault, old_api, raised
from canter.envs.groups import Plan
from canter.envs.journal import TIDY_EVERY, Begun, Call, Journal, private
from canter.envs.lockstep import require_same_layout
from canter.envs.memory import Memory, saves_itself
from canter.envs.slots import split_reset


def _attempt(what: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except CanterError:
        raise
    except Exception as error:
        raise raised(None, what, error) from error


def _row(batch: Any, row: int) -> Any:
    """One env's part of a batch, or of a dict of batches."""
    if isinstance(batch, Mapping):
        return {key: _row(part, row) for key, part in batch.items() if key[:1] != "_"}
    has_rows = isinstance(batch, tuple | list) or getattr(batch, "ndim", 0) > 0
    return batch[row] if has_rows else batch


def _entry(info: Any, key: str, row: int) -> Any:
    """One env's entry in a vector env's info, or ``None``."""
    if isinstance(info, tuple | list | np.ndarray):
        return (info[row] or {}).get(key)
    if not info or info.get(key) is None or (f"_{key}" in info and not info[f"_{key}"][row]):
        return None
    return _row(info[key], row)


class Ready:
    """A ``VectorEnv`` that makes every step a real transition wherever the env allows it.

    An env that ends is reset at once with ``reset_mask``. Where a next-step env cannot do that, its
    resetting step is passed on as a row that is not ``alive``.
    """

    workers = 0

    def __init__(self, env: Any, plan: Plan, n_envs: int | None) -> None:
        self.env = env
        self.restarted: list[int] = []
        """The envs in which the latest ``load_state_dict`` had to begin new episodes."""
        self._plan = plan
        self._said: set[str] = set()
        self._sound = self._closed = False
        self._snapshot: tuple[int, Any] = (-1, None)
        try:
            self._open(n_envs)
        except BaseException as error:
            plan.source.release(env)
            if isinstance(error, Fault):
                raise error.error("at its first reset") from error.__cause__
            raise

    def _open(self, n_envs: int | None) -> None:
        self._dialect = dialect = dialect_of(self.env)
        self._size = size = dialect.size
        if n_envs not in (None, size):
            raise UsageError(
                f"n_envs is {n_envs}, but {self._plan.source.name} is a vector env of {size}. "
                "Leave n_envs out."
            )
        frames = dialect.frames
        obs = to_space(dialect.space("observation_space"), "single_observation_space", frames)
        action = to_space(dialect.space("action_space"), "single_action_space")
        if dialect.resets_rows and dialect.seeds_each and self.env is not dialect.core:
            dialect.resets_rows = dialect.seeds_each = self._wrappers_pass_masks(obs.flatten)
            dialect.resets_rows |= dialect.mode is AutoresetMode.DISABLED
        seeds = [self._plan.seeding.of(env, 0) for env in range(size)]
        first, info = split_reset(None, _attempt("reset()", dialect.reset, seeds))
        sample = values.split(None, obs, first)[0]
        self.arrays = HostArrays(obs, action)
        if is_tensor(sample):
            self.arrays = DeviceArrays(obs, action, sample.device)
        source = masks.find_source(action, obs, dialect.has_masks(), info)
        self.spec = EnvSpec(obs, action, size, source, dialect.is_atari, self.arrays.device)
        self._reader = masks.MaskReader(action)
        self._journal = Journal(self.spec, self._as_given(seeds))
        self._replays = dialect.seeds_each and self.arrays.device is None
        self._memory = Memory(self.env) if saves_itself(dialect.core) else None
        self._arrive(first, info)

    def _wrappers_pass_masks(self, flatten: Callable[[Any], Leaves]) -> bool:
        """Whether a partial reset with a seed for each env gets through the wrappers."""
        first_only = np.arange(self._size) == 0
        seed = self._plan.seeding.of(0, 0) or 0
        try:
            before = flatten(self._dialect.reset([seed] * self._size)[0])
            others = [values.as_array(batch)[1:].copy() for batch in before]
            after = flatten(self._dialect.reset_rows(first_only, [seed + 1] * self._size)[0])
        except Exception:
            return False
        pairs = zip(others, after, strict=True)
        return all(np.array_equal(old, values.as_array(new)[1:]) for old, new in pairs)

    def _as_given(self, seeds: Seeds) -> Seeds:
        return seeds if self._dialect.seeds_each else [None] * self._size

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notice(message)

    def _arrive(self, raw: Any, info: Any) -> None:
        """Take in what a full reset returned."""
        obs = self._leaves(raw)
        self.arrays.check(obs)
        mask = self._blank_mask()
        self._read_masks(mask, range(self._size), raw, info)
        self._pending = np.zeros(self._size, bool)
        self._stand_at(obs, mask)

    def _stand_at(self, obs: Leaves, mask: Any) -> None:
        self.obs, self._host_mask = obs, mask
        self.mask = None if mask is None else self.arrays.put(mask)
        self._sound = True

    def _leaves(self, raw: Any, *, batched: bool = True) -> Leaves:
        space, leading = self.spec.obs, (self._size,) if batched else ()
        pairs = zip(space.named_leaves, values.split(None, space, raw), strict=True)
        return tuple(
            self.arrays.own(values.field("observation", path), x, leading + leaf.shape, leaf.dtype)
            for (path, leaf), x in pairs
        )

    def _blank_mask(self) -> Any:
        return np.ones((self._size, self.spec.mask_size), bool) if self.spec.mask else None

    def _read_masks(
        self, mask: Any, rows: Iterable[int], raw: Any, info: Any, ended: Any = None
    ) -> None:
        if mask is None:
            return
        if self.spec.mask == "method":
            info = {MASK_KEY: _attempt("action_masks()", self._dialect.masks)}
        elif self.spec.mask == "obs":
            info = {MASK_KEY: raw[MASK_KEY]}
        if info and is_tensor(info.get(MASK_KEY)):
            info = {MASK_KEY: values.as_array(info[MASK_KEY])}
        for row in rows:
            live = ended is None or not ended[row]
            self._reader.write(row, _entry(info, MASK_KEY, row), mask[row], live)

    def _mode(self, info: Any) -> AutoresetMode:
        """The declared autoreset mode, or a guess that is made when the first episode ends."""
        if self._dialect.mode is None:
            gymnasium = isinstance(self._dialect.core, gym.vector.VectorEnv)
            next_step = gymnasium and not self.spec.tensor_device and self._finals(info) is None
            self._dialect.mode = AutoresetMode.NEXT_STEP if next_step else AutoresetMode.SAME_STEP
            if self._finals(info) is None:
                notice(
                    f"{self._plan.source.name} has no metadata['autoreset_mode'], so "
                    f"{self._dialect.mode} is assumed. Set it if that is wrong."
                )
        return self._dialect.mode

    @staticmethod
    def _finals(info: Any) -> Any:
        keys = ("final_obs", "final_observation") if isinstance(info, Mapping) else ()
        return next((info[key] for key in keys if info.get(key) is not None), None)

    def step(self, action: Leaves) -> Transition:
        self._require_usable()
        action = self.arrays.clean(action, self._size)
        journal = self._journal
        seeding, origins = self._plan.seeding, journal.origins
        try:
            step, reward, begun = self._step(
                action, lambda e: seeding.of(e, origins[e].episode + 1)
            )
        except Fault as fault:
            raise fault.error(journal.when(fault.env)) from fault.__cause__
        if self._replays:
            journal.actions.append(action)
        journal.step += 1
        journal.returns += reward
        if step.alive is not None:
            for env in np.flatnonzero(~step.alive):
                origins[env].began += 1
            step.alive = self.arrays.put(step.alive)
        step.episodes = [journal.turn(each) for each in begun]
        if journal.step % TIDY_EVERY == 0:
            journal.tidy()
        return step

    def _step(
        self, action: Leaves, seed_of: Callable[[int], int | None]
    ) -> tuple[Transition, Any, list[Begun]]:
        arrays, size = self.arrays, self._size
        self._sound = False
        handed = self.spec.action.unflatten([arrays.copy(batch) for batch in action])
        result = _attempt("step()", self._dialect.step, handed)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise old_api(None, "step() did not return 5 values")
        raw, info = result[0], result[4]
        reward = values.conform(None, "reward", result[1], (size,), np.float64).copy()
        terminated = values.conform(None, "terminated", result[2], (size,), np.bool_).copy()
        truncated = values.conform(None, "truncated", result[3], (size,), np.bool_).copy()
        alive = ~self._pending if self._pending.any() else None
        if alive is not None:
            reward[~alive], terminated[~alive], truncated[~alive] = 0.0, False, False
        for env in np.flatnonzero(~np.isfinite(reward)):
            raise values.not_finite(int(env), "reward", reward[env])
        ended = terminated | truncated
        rows = np.flatnonzero(ended).tolist()
        same_step = bool(rows) and self._mode(info) is AutoresetMode.SAME_STEP
        obs = next_obs = self._leaves(raw)
        arrays.check(obs)
        mask = next_mask = self._blank_mask()
        self._read_masks(mask, range(size), raw, info, None if same_step else ended)
        self._info, self._ended_at_once = info, ended & same_step
        summaries = [self.summary(row) for row in rows]
        seeds: list[int | None] = [None] * size
        if rows:
            if self._dialect.seeds_each:
                for row in rows:
                    seeds[row] = seed_of(row)
            if same_step:
                next_obs, next_mask = self._final(obs, mask, rows, info, truncated & ~terminated)
            # An env that has reset itself is reset again only in order to be given its seed.
            if self._dialect.resets_rows and (not same_step or seeds != [None] * size):
                self._dialect.cancel_autoreset(rows)
                obs, mask = self._reset_rows(obs, mask, ended, seeds)
        waits = not same_step and not self._dialect.resets_rows
        self._pending = ended & waits
        step = Transition(
            self.obs,
            action,
            arrays.put(reward),
            next_obs,
            arrays.put(terminated),
            arrays.put(truncated),
            self.mask,
            None if next_mask is None else arrays.put(next_mask),
            alive=alive,
        )
        self._stand_at(obs, mask)
        pairs = zip(rows, summaries, strict=True)
        return step, reward, [Begun(row, seeds[row], None, summary) for row, summary in pairs]

    def summary(self, row: int) -> dict[str, float]:
        """What is recorded of one env's info at the latest step."""
        info = self._info
        if self._ended_at_once[row] and isinstance(info, Mapping):
            info = info.get("final_info", info)
        keys = self._plan.info_keys
        return values.numbers(row, {k: _entry(info, k, row) for k in ("is_success", *keys)}, keys)

    def _final(
        self, obs: Leaves, mask: Any, rows: list[int], info: Any, cut_off: Any
    ) -> tuple[Leaves, Any]:
        """The observations and masks at which episodes ended, where ``obs`` is already past it."""
        finals, where = self._finals(info), self.arrays.put(np.array(rows))
        next_obs = tuple(self.arrays.copy(batch) for batch in obs)
        if isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype == object):
            for row in rows:
                leaves = self._leaves(finals[row], batched=False)
                for batch, leaf in zip(next_obs, leaves, strict=True):
                    batch[row] = leaf
        else:
            if finals is None and cut_off.any():
                self._say_once(
                    f"{self._plan.source.name} gives no info['final_obs'], so a truncated episode "
                    "is bootstrapped from the observation before its last step."
                )
            source = self.obs if finals is None else self._leaves(finals)
            for batch, final in zip(next_obs, source, strict=True):
                batch[where] = final[where]
        self.arrays.check(next_obs)
        if mask is None:
            return next_obs, None
        next_mask, last = mask.copy(), info.get("final_info") if info else None
        if self.spec.mask == "obs":
            last = {MASK_KEY: self.spec.obs.unflatten(next_obs)[MASK_KEY]}
        for row in rows:
            found = None if self.spec.mask == "method" else _entry(last, MASK_KEY, row)
            self._reader.write(row, found, next_mask[row], live=False)
        return next_obs, next_mask

    def _reset_rows(self, obs: Leaves, mask: Any, rows: Any, seeds: Seeds) -> tuple[Leaves, Any]:
        dialect, arrays = self._dialect, self.arrays
        handed = rows.copy() if dialect.seeds_each else arrays.put(rows.copy())
        raw, info = split_reset(None, _attempt("reset()", dialect.reset_rows, handed, seeds))
        fresh, others = self._leaves(raw), arrays.put(~rows)
        for new, old in zip(fresh, obs, strict=True):
            if not dialect.trusted and not arrays.same(new[others], old[others]):
                raise Fault(
                    None,
                    "reset(options={'reset_mask': ...}) also changed envs outside the mask. Make "
                    "the env and its wrappers honour it, or use same-step autoreset.",
                )
            new[others] = old[others]
        arrays.check(fresh)
        if mask is not None:
            mask = mask.copy()
            self._read_masks(mask, np.flatnonzero(rows).tolist(), raw, info)
        return fresh, mask

    def _require_usable(self, even_unsound: bool = False) -> None:
        if self._closed:
            raise UsageError("the envs are closed. Make new ones.")
        if not (self._sound or even_unsound):
            raise EnvError("the envs stopped in mid-step. Call reset() or load_state_dict() first.")

    def reset(self) -> None:
        origins = enumerate(self._journal.origins)
        self.begin([self._plan.seeding.of(env, origin.episode + 1) for env, origin in origins])

    def begin(self, seeds: Seeds) -> None:
        """Begin an episode in every env. An env that takes one seed in all gets the first."""
        self._require_usable(even_unsound=True)
        self._sound = False
        try:
            self._arrive(*split_reset(None, _attempt("reset()", self._dialect.reset, seeds)))
        except Fault as fault:
            raise fault.error(f"after step {self._journal.step}") from fault.__cause__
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
            results = _attempt(repr(call.name), self._dialect.apply, call)
            if any(changed for _, changed in results):
                self._journal.record(private(call))
                if self.spec.mask == "method" and self._sound:
                    mask = self._blank_mask()
                    self._read_masks(mask, range(self._size), None, None, self._pending)
                    self._stand_at(self.obs, mask)
        except Fault as fault:
            raise fault.error(f"after step {self._journal.step}") from fault.__cause__
        return [result for result, _ in results]

    def seeds_used(self, seeds: Iterable[int]) -> list[int]:
        """Those of ``seeds`` that a training episode could start from."""
        return self._plan.seeding.used(seeds, self._size)

    def _take_snapshot(self) -> None:
        if self._memory is not None and self._sound:
            with contextlib.suppress(Fault):
                self._snapshot = (self._journal.step, _attempt("state_dict()", self._memory.save))

    def state_dict(self) -> State:
        self._take_snapshot()
        step, snapshot = self._snapshot
        return {
            "journal": self._journal.state_dict(),
            "obs": [self.arrays.host(batch).copy() for batch in self.obs],
            "mask": None if self._host_mask is None else self._host_mask.copy(),
            "pending": self._pending.copy(),
            "snapshot": snapshot if step == self._journal.step else None,
        }

    def load_state_dict(self, state: State) -> list[str]:
        self._require_usable(even_unsound=True)
        require_same_layout(state, self.obs)
        self._journal.load_state_dict(state["journal"])
        obs = tuple(self.arrays.put(np.array(batch)) for batch in state["obs"])
        calls = self._journal.calls()
        try:
            problem = self._restore(state.get("snapshot"), obs, calls)
        except Fault as fault:
            problem = f"their replay failed ({fault})"
        self.restarted = list(range(self._size)) if problem else []
        if problem:
            with contextlib.suppress(Fault):
                self._repeat(calls, float("inf"))
            self.reset()
            return [f"the envs began new episodes: {problem}", *self._journal.gaps]
        self._pending = np.array(state.get("pending", self._pending))
        self._stand_at(obs, None if state["mask"] is None else np.array(state["mask"]))
        return list(self._journal.gaps)

    def _repeat(self, calls: list[Any], step: float, serial: float = float("inf")) -> None:
        """Make, and take off the list, the calls up to that step and before that serial number."""
        while calls and calls[0][1] <= step and calls[0][0] < serial:
            call = calls.pop(0)[2]
            _attempt(repr(call.name), self._dialect.apply, call)

    def _restore(self, snapshot: Any, obs: Leaves, calls: list[Any]) -> str | None:
        """Returns why it could not."""
        journal = self._journal
        if self._memory is not None:
            if snapshot is None or "refused" in snapshot:
                return snapshot["refused"] if snapshot else "they had stopped in mid-step"
            self._repeat(calls, journal.step)
            _attempt("load_state_dict()", self._memory.load, snapshot)
            return None
        if not self._replays:
            on_device = "a tensor env is only restored through a state_dict() of its own"
            return on_device if self.spec.tensor_device else self._dialect.unrestorable
        if any(origin.seed is None for origin in journal.origins):
            return "a vector env's unseeded episodes cannot be replayed"
        tape = journal.tape()
        began = np.array([origin.step for origin in journal.origins])
        first = journal.step - len(tape[0])
        if began.min() < first:
            return "an episode is too long to replay"
        returns = self._replay(tape, first, began, calls)
        if not all(map(self.arrays.same, self.obs, obs)):
            return "their replay reached other observations"
        same = np.array_equal(returns, journal.returns)
        return None if same else "their replay earned other rewards"

    def _replay(self, tape: Leaves, first: int, began: Any, calls: list[Any]) -> Any:
        """Play the tape, resetting each env where its episode began. Until then it idles along."""
        origins = self._journal.origins
        seeds = [origin.seed for origin in origins]
        self._arrive(*split_reset(None, _attempt("reset()", self._dialect.reset, seeds)))
        returns = np.zeros(self._size)
        for step in range(first, self._journal.step + 1):
            if (rows := began == step).any():
                self._repeat(calls, step, origins[int(rows.argmax())].calls)
                self._stand_at(*self._reset_rows(self.obs, self._host_mask, rows, seeds))
                returns[rows] = 0.0
            self._repeat(calls, step)
            if step < self._journal.step:
                action = masks.first_legal(self.spec.action, self._host_mask, self._size)
                for batch, taped in zip(action, tape, strict=True):
                    batch[began <= step] = taped[step - first, began <= step]
                returns += self._step(action, lambda _: None)[1]
        return returns

    def close(self) -> None:
        if not self._closed:
            self._take_snapshot()
            self._closed, self._sound = True, False
            self._plan.source.release(self.env)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
