"""Stepping a vector env that the user made, in Canter's one transition format."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from canter.core.batches import Transition
from canter.core.errors import CanterError, UsageError, notice
from canter.core.gym_spaces import to_space
from canter.core.specs import MASK_KEY, EnvSpec, Leaves
from canter.envs import masks, values
from canter.envs.arrays import DeviceArrays, HostArrays, is_tensor
from canter.envs.dialects import Seeds, dialect_of
from canter.envs.faults import Fault, old_api, raised
from canter.envs.groups import Plan
from canter.envs.journal import Begun, Call
from canter.envs.slots import split_reset


def attempt(what: str, function: Callable[..., Any], *args: Any) -> Any:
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


class VectorStepper:
    """Makes every step a real transition wherever the env allows it. It keeps no history.

    An env that ends is reset at once with ``reset_mask``. Where a next-step env cannot do that, its
    resetting step is passed on as a row that is not ``alive``, and until then it is ``pending``.
    """

    def __init__(self, env: Any, plan: Plan, n_envs: int | None) -> None:
        self._plan = plan
        self._said: set[str] = set()
        self.sound = False
        """False from the start of a step or a reset until it has gone through."""
        self.dialect = dialect = dialect_of(env)
        self.size = size = dialect.size
        if n_envs not in (None, size):
            raise UsageError(
                f"n_envs is {n_envs}, but {self._plan.source.name} is a vector env of {size}. "
                "Leave n_envs out."
            )
        frames = dialect.frames
        obs = to_space(dialect.space("observation_space"), "single_observation_space", frames)
        action = to_space(dialect.space("action_space"), "single_action_space")
        if dialect.resets_rows and dialect.seeds_each and env is not dialect.core:
            dialect.resets_rows = dialect.seeds_each = self._wrappers_pass_masks(obs.flatten)
            dialect.resets_rows |= dialect.mode is AutoresetMode.DISABLED
        self.first_seeds = [plan.seeding.of(row, 0) for row in range(size)]
        first, info = split_reset(None, attempt("reset()", dialect.reset, self.first_seeds))
        sample = values.split(None, obs, first)[0]
        self.arrays = HostArrays(obs, action)
        if is_tensor(sample):
            self.arrays = DeviceArrays(obs, action, sample.device)
        source = masks.find_source(action, obs, dialect.has_masks(), info)
        self.spec = EnvSpec(obs, action, size, source, dialect.is_atari, self.arrays.device)
        self._reader = masks.MaskReader(action)
        self._arrive(first, info)

    def _wrappers_pass_masks(self, flatten: Callable[[Any], Leaves]) -> bool:
        """Whether a partial reset with a seed for each env gets through the wrappers."""
        first_only = np.arange(self.size) == 0
        seed = self._plan.seeding.of(0, 0) or 0
        try:
            before = flatten(self.dialect.reset([seed] * self.size)[0])
            others = [values.as_array(batch)[1:].copy() for batch in before]
            after = flatten(self.dialect.reset_rows(first_only, [seed + 1] * self.size)[0])
        except Exception:
            return False
        pairs = zip(others, after, strict=True)
        return all(np.array_equal(old, values.as_array(new)[1:]) for old, new in pairs)

    def reset(self, seeds: Seeds) -> None:
        self.sound = False
        self._arrive(*split_reset(None, attempt("reset()", self.dialect.reset, seeds)))

    def reset_rows(self, rows: Any, seeds: Seeds) -> None:
        self.stand_at(*self._reset_rows(self.obs, self.host_mask, rows, seeds))

    def apply(self, call: Call) -> list[tuple[Any, bool]]:
        """Each env's result, and whether the call may have changed it."""
        return attempt(repr(call.name), self.dialect.apply, call)

    def refresh_masks(self) -> None:
        """Ask ``action_masks()`` again, after a call that may have changed its answer."""
        if self.spec.mask == "method" and self.sound:
            mask = self._blank_mask()
            self._read_masks(mask, range(self.size), None, None, self.pending)
            self.stand_at(self.obs, mask)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notice(message)

    def _arrive(self, raw: Any, info: Any) -> None:
        """Take in what a full reset returned."""
        obs = self._leaves(raw)
        self.arrays.check(obs)
        mask = self._blank_mask()
        self._read_masks(mask, range(self.size), raw, info)
        self.pending = np.zeros(self.size, bool)
        self.stand_at(obs, mask)

    def stand_at(self, obs: Leaves, mask: Any) -> None:
        self.obs, self.host_mask = obs, mask
        self.mask = None if mask is None else self.arrays.put(mask)
        self.sound = True

    def _leaves(self, raw: Any, *, batched: bool = True) -> Leaves:
        space, leading = self.spec.obs, (self.size,) if batched else ()
        pairs = zip(space.named_leaves, values.split(None, space, raw), strict=True)
        return tuple(
            self.arrays.own(values.field("observation", path), x, leading + leaf.shape, leaf.dtype)
            for (path, leaf), x in pairs
        )

    def _blank_mask(self) -> Any:
        return np.ones((self.size, self.spec.mask_size), bool) if self.spec.mask else None

    def _read_masks(
        self, mask: Any, rows: Iterable[int], raw: Any, info: Any, ended: Any = None
    ) -> None:
        if mask is None:
            return
        if self.spec.mask == "method":
            info = {MASK_KEY: attempt("action_masks()", self.dialect.masks)}
        elif self.spec.mask == "obs":
            info = {MASK_KEY: raw[MASK_KEY]}
        if info and is_tensor(info.get(MASK_KEY)):
            info = {MASK_KEY: values.as_array(info[MASK_KEY])}
        for row in rows:
            live = ended is None or not ended[row]
            self._reader.write(row, _entry(info, MASK_KEY, row), mask[row], live)

    def _mode(self, info: Any) -> AutoresetMode:
        """The declared autoreset mode, or a guess that is made when the first episode ends."""
        if self.dialect.mode is None:
            gymnasium = isinstance(self.dialect.core, gym.vector.VectorEnv)
            next_step = gymnasium and not self.spec.tensor_device and self._finals(info) is None
            self.dialect.mode = AutoresetMode.NEXT_STEP if next_step else AutoresetMode.SAME_STEP
            if self._finals(info) is None:
                notice(
                    f"{self._plan.source.name} has no metadata['autoreset_mode'], so "
                    f"{self.dialect.mode} is assumed. Set it if that is wrong."
                )
        return self.dialect.mode

    @staticmethod
    def _finals(info: Any) -> Any:
        keys = ("final_obs", "final_observation") if isinstance(info, Mapping) else ()
        return next((info[key] for key in keys if info.get(key) is not None), None)

    def step(
        self, action: Leaves, seed_of: Callable[[int], int | None]
    ) -> tuple[Transition, Any, list[Begun]]:
        """The transition, its rewards on the host, and the episodes that began after it."""
        arrays, size = self.arrays, self.size
        self.sound = False
        handed = self.spec.action.unflatten([arrays.copy(batch) for batch in action])
        result = attempt("step()", self.dialect.step, handed)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise old_api(None, "step() did not return 5 values")
        raw, info = result[0], result[4]
        reward = values.conform(None, "reward", result[1], (size,), np.float64).copy()
        terminated = values.conform(None, "terminated", result[2], (size,), np.bool_).copy()
        truncated = values.conform(None, "truncated", result[3], (size,), np.bool_).copy()
        alive = ~self.pending if self.pending.any() else None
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
            if self.dialect.seeds_each:
                for row in rows:
                    seeds[row] = seed_of(row)
            if same_step:
                next_obs, next_mask = self._final(obs, mask, rows, info, truncated & ~terminated)
            # An env that has reset itself is reset again only in order to be given its seed.
            if self.dialect.resets_rows and (not same_step or seeds != [None] * size):
                self.dialect.cancel_autoreset(rows)
                obs, mask = self._reset_rows(obs, mask, ended, seeds)
        waits = not same_step and not self.dialect.resets_rows
        self.pending = ended & waits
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
        self.stand_at(obs, mask)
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
        dialect, arrays = self.dialect, self.arrays
        handed = rows.copy() if dialect.seeds_each else arrays.put(rows.copy())
        raw, info = split_reset(None, attempt("reset()", dialect.reset_rows, handed, seeds))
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
