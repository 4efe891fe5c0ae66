"""Stepping a vector env that the user made, in Canter's one transition format."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from canter.core.batches import Transition
from canter.core.entity_tables import padded_for
from canter.core.errors import CanterError, UsageError, notice
from canter.core.gym_spaces import to_space
from canter.core.seeds import stream
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import EnvSpec
from canter.envs import masks, values
from canter.envs.config import EnvConfig
from canter.envs.external import autoreset, infos
from canter.envs.external.adapters import ROW_ARGUMENTS, Seeds, adapter_of
from canter.envs.external.arrays import DeviceArrays, HostArrays, is_tensor
from canter.envs.faults import Fault, old_api, raised
from canter.envs.layers import single_space, vector_observation_space
from canter.envs.restore.journal import BegunRows, Call
from canter.envs.simulators.adapters import simulator_adapter
from canter.envs.simulators.logs import EnvLog
from canter.envs.wrappers.normalizing import passes_observations


def attempt(what: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except CanterError:
        raise
    except Exception as error:
        raise raised(None, what, error) from error


class VectorStepper:
    """Makes every step a real transition wherever the env allows it. It keeps no history.

    An env that ends is reset at once with ``reset_mask``. Where a next-step env cannot do that, its
    resetting step is passed on as a row that is not ``alive``, and until then it is ``pending``.
    """

    def __init__(self, env: Any, config: EnvConfig, n_envs: int | None) -> None:
        self._config = config
        self._noted_no_finals = False
        self.numbers: dict[str, Any] = {}
        """The step keys that the latest step gave, [N] each, on the host."""
        self.log = EnvLog()
        self.streams = config.source.streams_for(env)
        self.adapter = adapter = simulator_adapter(env) or adapter_of(env)
        self.size = size = adapter.size
        if n_envs not in (None, size):
            raise UsageError(
                f"n_envs is {n_envs}, but {self._config.source.name} is a vector env of {size}. "
                "Leave n_envs out."
            )
        action = to_space(single_space(env, "action_space"), "single_action_space")
        entities = config.source.entities
        obs = padded_for(vector_observation_space(env, adapter.frames), action, entities)
        if adapter.resets_rows and adapter.seeds_each and env is not adapter.core:
            adapter.resets_rows = adapter.seeds_each = self._wrappers_pass_masks(obs)
            adapter.resets_rows |= adapter.mode is AutoresetMode.DISABLED
        self.first_seeds = [config.seed_of(row, 0) for row in range(size)]
        first, info = self._reset(self.first_seeds)
        sample = values.split(None, obs, first, batched=True)[0]
        self.arrays = HostArrays(obs, action)
        if is_tensor(sample):
            self.arrays = DeviceArrays(obs, action, sample.device)
        source = masks.find_source(action, obs, adapter.has_masks(), info)
        raw_obs = passes_observations(env)
        self.spec = EnvSpec(
            obs, action, size, source, adapter.is_atari, self.arrays.device, raw_obs=raw_obs
        )
        if source and action.choices[1:]:
            given = infos.entry(self._given_masks(first, info), MASK_KEY, 0)
            masks.say_if_ambiguous(given, action, config.source.said)
            self.spec = replace(self.spec, dependent_mask=masks.is_dependent(given, action))
        self.spec = self.spec.with_entities(entities)
        self._reader = masks.MaskReader(self.spec)
        self._arrive(first, info)
        if adapter.is_doubtful:
            self._find_mode()
            self.reset(self.first_seeds)

    def _call(self, what: str, function: Callable[..., Any], *args: Any) -> Any:
        return attempt(what, self.streams.run, function, *args)

    def _reset(self, seeds: Seeds) -> tuple[Any, Any]:
        if seeds[0] is not None:
            self.streams.seed(seeds[0])
        return self._split(self._call("reset()", self.adapter.reset, seeds))

    def _split(self, result: Any) -> tuple[Any, Any]:
        raw, info = values.split_reset(None, result, Mapping | list | tuple)
        return raw, infos.by_key(info, self.size)

    def _take_step(self, action: Leaves) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        size, handed = (self.size,), [self.arrays.copy(batch) for batch in action]
        result = self._call("step()", self.adapter.step, self.spec.action.unflatten(handed))
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise old_api(None, "step() did not return 5 values")
        reward = values.conform(None, "reward", result[1], size, np.float64).copy()
        terminated = values.conform(None, "terminated", result[2], size, np.bool_).copy()
        truncated = values.conform(None, "truncated", result[3], size, np.bool_).copy()
        return result[0], reward, terminated, truncated, infos.by_key(result[4], self.size)

    def _find_mode(self) -> None:
        adapter, rng = self.adapter, stream(0, "autoreset")

        def flat(obs: Leaves) -> Any:
            return np.hstack([self.arrays.host(leaf).reshape(self.size, -1) for leaf in obs])

        def reset(seed: int) -> Any:
            self.reset([seed] * self.size)
            return flat(self.obs)

        def step() -> autoreset.Outcome:
            action = masks.random_legal(self.spec.action, self.host_mask, self.size, rng)
            raw, reward, terminated, truncated, info = self._take_step(
                self.arrays.clean(action, self.size)
            )
            obs = self._leaves(raw)
            self.stand_at(obs, self._read_masks(obs, raw, info, np.ones(self.size, bool)))
            ended = terminated | truncated
            return autoreset.Outcome(flat(self.obs), reward, ended, infos.finals(info) is not None)

        def resets_one_row() -> bool:
            start, row = reset(0), np.arange(self.size) == 0
            try:
                moved = step().obs
                after = adapter.reset_rows(self.arrays.put(row), [None] * self.size)
                now = flat(self._leaves(self._split(after)[0]))
            except Exception:
                return False
            spared = np.array_equal(now[1:], moved[1:]) and (moved[1:] != start[1:]).any()
            return bool(spared and (now[0] != moved[0]).any())

        found, has_ended = autoreset.find_mode(reset, step)
        adapter.mode = found or adapter.mode
        if adapter.mode is None and has_ended:
            raise autoreset.undeclared(self._config.source.name)
        if found is AutoresetMode.DISABLED and self.size > 1:
            for adapter.rows_by in ROW_ARGUMENTS:
                with self.streams.lent():
                    adapter.resets_rows = resets_one_row()
                if adapter.resets_rows:
                    break

    def _wrappers_pass_masks(self, space: Space) -> bool:
        """Whether a partial reset with a seed for each env gets through the wrappers."""
        first_only = np.arange(self.size) == 0
        seed = self._config.seed_of(0, 0) or 0
        try:
            before = space.flatten(self._reset([seed] * self.size)[0], batched=True)
            others = [values.as_array(batch)[1:].copy() for batch in before]
            after = self.streams.run(self.adapter.reset_rows, first_only, [seed + 1] * self.size)
            after = space.flatten(after[0], batched=True)
        except Exception:
            return False
        pairs = zip(others, after, strict=True)
        return all(np.array_equal(old, values.as_array(new)[1:]) for old, new in pairs)

    def reset(self, seeds: Seeds) -> None:
        self._arrive(*self._reset(seeds))

    def reset_rows(self, rows: Any, seeds: Seeds) -> None:
        self.stand_at(*self._reset_rows(self.obs, self.host_mask, rows, seeds))

    def apply(self, call: Call) -> list[tuple[Any, bool]]:
        """Each env's result, and whether the call may have changed it."""
        return self._call(repr(call.name), self.adapter.apply, call)

    def refresh_masks(self) -> None:
        self.stand_at(self.obs, self._read_masks(self.obs, None, None, self.pending))

    def _arrive(self, raw: Any, info: Any) -> None:
        """Take in what a full reset returned."""
        obs = self._leaves(raw)
        self.arrays.check(obs)
        self.stand_at(obs, self._read_masks(obs, raw, info))
        self.pending = np.zeros(self.size, bool)
        self.log.pass_over(info)

    def stand_at(self, obs: Leaves, mask: Any) -> None:
        self.obs, self.host_mask = obs, mask
        self.mask = None if mask is None else self.arrays.put(mask)

    def _leaves(self, raw: Any, *, batched: bool = True) -> Leaves:
        space, leading = self.spec.obs, (self.size,) if batched else ()
        pairs = zip(space.named_leaves, values.split(None, space, raw, batched), strict=True)
        return tuple(
            self.arrays.own(values.field("observation", path), x, leading + leaf.shape, leaf.dtype)
            for (path, leaf), x in pairs
        )

    def _given_masks(self, raw: Any, info: Any) -> Any:
        """An info that holds them, wherever the env has them."""
        if self.spec.mask == "method":
            info = {MASK_KEY: attempt("action_masks()", self.adapter.masks)}
        elif self.spec.mask == "obs":
            info = {MASK_KEY: raw[MASK_KEY]}
        if info and is_tensor(info.get(MASK_KEY)):
            info = {MASK_KEY: values.as_array(info[MASK_KEY])}
        return info

    def _read_masks(
        self, obs: Leaves, raw: Any, info: Any, ended: Any = None, rows: Any = None
    ) -> Any:
        """[N, M] or ``None``. With ``rows`` [N], the others allow everything."""
        if not self.spec.mask:
            return None
        info, shown = self._given_masks(raw, info), self._presence(obs)
        mask = np.ones((self.size, self.spec.mask_size), bool)
        for row in range(self.size) if rows is None else np.flatnonzero(rows).tolist():
            live = ended is None or not ended[row]
            given = infos.entry(info, MASK_KEY, row)
            self._reader.write(row, given, mask[row], live, tuple(x[row] for x in shown))
        return mask

    def _presence(self, obs: Leaves) -> Leaves:
        """The leaves on the host, if they bear on the masks."""
        return tuple(map(self.arrays.host, obs)) if self.spec.mask_layout.reads_obs else ()

    def step(
        self, action: Leaves, seed_of: Callable[[int], int | None]
    ) -> tuple[Transition, Any, BegunRows | None]:
        """The transition, its rewards on the host, and the episodes that began after it."""
        arrays, size, adapter = self.arrays, self.size, self.adapter
        raw, reward, terminated, truncated, info = self._take_step(action)
        alive = ~self.pending if self.pending.any() else None
        if alive is not None:
            reward[~alive], terminated[~alive], truncated[~alive] = 0.0, False, False
        for env in np.flatnonzero(~np.isfinite(reward)):
            raise values.not_finite(int(env), "reward", reward[env])
        ended = terminated | truncated
        rows = np.flatnonzero(ended)
        if len(rows) and adapter.mode is None:  # no episode ended while it was tried
            if infos.finals(info) is None:
                raise Fault(None, str(autoreset.undeclared(self._config.source.name)))
            adapter.mode = AutoresetMode.SAME_STEP
        same_step = len(rows) > 0 and adapter.mode is AutoresetMode.SAME_STEP
        # An env that can only be reset as a whole waits for its last episode to end.
        idle = self.pending & (adapter.mode is AutoresetMode.DISABLED)
        obs = next_obs = self._leaves(raw)
        self._check(obs, idle if same_step else idle | terminated)
        mask = next_mask = self._read_masks(obs, raw, info, None if same_step else ended | idle)
        self._info, self._ended_at_once = info, ended & same_step
        summaries = self._summaries(rows) if len(rows) else {}
        self.log.add(info, 0 if adapter.resets_rows and not same_step else len(rows))
        if self._config.source.step_keys:
            self._read_numbers()
        begun = None
        if len(rows):
            seeds: list[int | None] = [None] * size
            for row in rows.tolist() if adapter.seeds_each else ():
                seeds[row] = seed_of(row)
            chosen = [seeds[row] for row in rows] if adapter.seeds_each else None
            begun = BegunRows(rows, chosen, summaries)
            if same_step:
                next_obs, next_mask = self._final(obs, mask, info, terminated, truncated)
            # An env that has reset itself is reset again only in order to be given its seed.
            if adapter.resets_rows and (not same_step or any(x is not None for x in chosen or ())):
                adapter.cancel_autoreset(rows)
                obs, mask = self._reset_rows(obs, mask, ended, seeds)
        waits = not same_step and not adapter.resets_rows
        self.pending = idle | (ended & waits)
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
        if adapter.mode is AutoresetMode.DISABLED and self.pending.all():
            self.reset([None] * size)
        return step, reward, begun

    def _check(self, obs: Leaves, spared: Any) -> None:
        """In rows where no value rests on it, the observation before replaces one that is void."""
        if not self.arrays.is_sound(obs):
            for new, old in zip(obs, self.obs, strict=True):
                self.arrays.fill(new, spared & self.arrays.void_rows(new), old)
            self.arrays.check(obs)

    def _read_numbers(self) -> None:
        """Where an env has reset itself, the step's info is ``final_info``, if there is one."""
        keys, rows, self.numbers = self._config.source.step_keys, ~self.pending, {}
        if self._ended_at_once.any() and (final := self._info.get("final_info")) is not None:
            keys.read_batch(infos.by_key(final, self.size), self._ended_at_once, self.numbers)
            rows &= ~self._ended_at_once
        keys.read_batch(self._info, rows, self.numbers)

    def _summaries(self, rows: Any) -> dict[str, Any]:
        info = self._info
        if self._ended_at_once[rows[0]]:
            info = info.get("final_info", info)
        return infos.columns(info, self._config.info_keys, rows, self.size)

    def summary(self, row: int) -> dict[str, float]:
        """What is recorded of one env's info at the latest step."""
        found = self._summaries(np.array([row]))
        return {name: float(column[0]) for name, column in found.items() if column.count()}

    def _final(
        self, obs: Leaves, mask: Any, info: Any, terminated: Any, truncated: Any
    ) -> tuple[Leaves, Any]:
        """The observations and masks at which episodes ended, where ``obs`` is already past it."""
        finals, ended = infos.finals(info), terminated | truncated
        if isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype == object):
            next_obs = tuple(map(self.arrays.copy, obs))
            for row in np.flatnonzero(ended).tolist():
                final = finals[row]
                if terminated[row]:
                    before = tuple(batch[row] for batch in self.obs)
                    final = values.standing_in(row, self.spec.obs, final, before)
                leaves = self._leaves(final, batched=False)
                for batch, leaf in zip(next_obs, leaves, strict=True):
                    batch[row] = leaf
        else:
            if finals is None and (truncated & ~terminated).any():
                self._say_no_finals()
            copies = map(self.arrays.copy, self.obs)
            next_obs = tuple(copies) if finals is None else self._leaves(finals)
            for batch, going_on in zip(next_obs, obs, strict=True):
                self.arrays.fill(batch, ~ended, going_on)
        self._check(next_obs, terminated)
        if mask is None:
            return next_obs, None
        next_mask, last = mask.copy(), info.get("final_info") if info else None
        if self.spec.mask == "obs":
            last = {MASK_KEY: self.spec.obs.unflatten(next_obs)[MASK_KEY]}
        shown = self._presence(next_obs)
        for row in np.flatnonzero(ended).tolist():
            found = None if self.spec.mask == "method" else infos.entry(last, MASK_KEY, row)
            self._reader.write(row, found, next_mask[row], False, tuple(x[row] for x in shown))
        return next_obs, next_mask

    def _say_no_finals(self) -> None:
        source = self._config.source
        if not (source.scoring or self._noted_no_finals):
            self._noted_no_finals = True
            notice(
                f"{source.name} gives no info['final_obs'], so a truncated episode is bootstrapped "
                "from the observation before its last step."
            )

    def _reset_rows(self, obs: Leaves, mask: Any, rows: Any, seeds: Seeds) -> tuple[Leaves, Any]:
        adapter, arrays = self.adapter, self.arrays
        handed = rows.copy() if adapter.seeds_each else arrays.put(rows.copy())
        with adapter.sparing(rows):
            raw, info = self._split(self._call("reset()", adapter.reset_rows, handed, seeds))
        self.log.add(info, int(rows.sum()))
        fresh, others = self._leaves(raw), arrays.put(~rows)
        for new, old in zip(fresh, obs, strict=True):
            if not adapter.trusted and not arrays.same(new[others], old[others]):
                raise Fault(
                    None,
                    "reset(options={'reset_mask': ...}) also changed envs outside the mask. Make "
                    "the env and its wrappers honour it, or use same-step autoreset.",
                )
            arrays.fill(new, ~rows, old)
        arrays.check(fresh)
        if mask is not None:
            mask = np.where(rows[:, None], self._read_masks(fresh, raw, info, rows=rows), mask)
        return fresh, mask
