"""One env, writing what it returns into its row of the step arrays."""

import inspect
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np
from numpy import ndarray

from canter.core.errors import UsageError
from canter.core.gym_spaces import to_space
from canter.core.spaces import MASK_KEY
from canter.core.specs import EnvSpec, MaskSource
from canter.envs import masks, values
from canter.envs.faults import Fault, old_api, raised
from canter.envs.layers import layers, observation_space, owner
from canter.envs.quirks import quirks_of
from canter.envs.restore.unseeded import Unseeded
from canter.envs.single.step_arrays import FINAL, StepArrays
from canter.envs.sources import EnvSource
from canter.envs.values import PLAIN_NUMBERS
from canter.envs.wrappers.action_repeat import with_repeat
from canter.envs.wrappers.atari import is_preprocessed_atari
from canter.envs.wrappers.joint import JointEnv
from canter.envs.wrappers.normalizing import passes_observations
from canter.usercode.generators import Unlent

_FLAGS = frozenset({bool, np.bool_})


def _takes_seed(env: Any) -> bool:
    try:
        parameters = inspect.signature(env.reset).parameters
    except ValueError:
        return True
    return "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _past_defaults(env: Any) -> tuple[Any, Any]:
    """The layer inside the wrappers that ``gymnasium.make`` adds, and its ``TimeLimit``, if any.

    Their steps take a tenth as long as a small env's. A slot keeps the order and counts the steps.
    """
    limit = None
    if type(env) is gym.wrappers.TimeLimit and "step" not in vars(env):
        limit, env = env, env.env
    if type(env) is gym.wrappers.OrderEnforcing and "step" not in vars(env):
        env = env.env
    return env, limit


class Slot:
    """Use in this order: ``reset``, ``describe``, ``attach``, ``show``, and then ``step``."""

    def __init__(self, env: Any, index: int, source: EnvSource, keys: Sequence[str] = ()) -> None:
        for name in ("observation_space", "action_space"):
            if getattr(env, name, None) is None:
                raise UsageError(f"the env has no {name}. Set it to a space in __init__.")
        self.env = env
        self.index = index
        self.takes_seed = _takes_seed(env)
        self._source, self._info_keys = source, keys
        self._core = layers(env)[-1]
        self._before_reset = quirks_of(self._core).before_reset
        self._obs_space = observation_space(env)
        self._action_space = to_space(env.action_space, "action_space")
        self._mask_owner = owner(env, masks.METHOD)
        self.streams = source.streams_for(env)
        self._borrows = not isinstance(self.streams, Unlent)
        self._inner, self._limit = _past_defaults(env)
        self._unseeded = Unseeded(env, source.reach(env).names, self.takes_seed)

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        """Begin an episode. Returns the observation and info for ``show``."""
        if self._before_reset:
            self._before_reset(self._core)
        if seed is not None:
            self.streams.seed(seed)
            self._unseeded.seed(seed)
        try:
            result = self.streams.run(self.env.reset, **{"seed": seed} if self.takes_seed else {})
        except Exception as error:
            raise raised(self.index, "reset()", error) from error
        return values.split_reset(self.index, result)

    def describe(self, obs: Any, info: Any, n_envs: int) -> EnvSpec:
        if isinstance(self.env, JointEnv):
            return self.env.game.spec(n_envs)
        has_method, action = self._mask_owner is not None, self._action_space
        mask = masks.find_source(action, self._obs_space, has_method, info)
        is_dependent = False
        if mask and action.choices[1:] and (mask != "obs" or MASK_KEY in obs):
            given = self._read_mask(mask, obs, info, True)
            is_dependent = masks.is_dependent(given, action)
            if not self.index:
                masks.say_if_ambiguous(given, action, self._source.said)
        clips = self._source.clip_reward or is_preprocessed_atari(self.env)
        facts = {"raw_obs": passes_observations(self.env), "dependent_mask": is_dependent}
        facts["skills"] = self._source.skills  # type: ignore[assignment]
        spec = EnvSpec(self._obs_space, action, n_envs, mask, clips, **facts)  # type: ignore[arg-type]
        return with_repeat(spec.with_entities(self._source.entities), self._source.action_repeat)

    def attach(self, arrays: StepArrays) -> None:
        index, space = self.index, arrays.spec.obs
        self._obs_space = space  # with the room that entities ask for
        self._rows = [[leaf[index, ...] for leaf in side] for side in arrays.obs]
        self._names = [values.field("observation", path) for path, _ in space.named_leaves]
        self._shape = space.shape if space.is_leaf else None
        self._dtype = np.dtype(space.dtype)
        self._mask_source = arrays.spec.mask
        self._lacks_masks = not arrays.spec.has_own_mask and bool(arrays.spec.action.choices)
        if self._mask_source:
            self._mask_rows = [side[index] for side in arrays.mask]
            self._mask_reader = masks.MaskReader(arrays.spec)
        # Writing to a memoryview takes half the time that NumPy takes.
        is_vector = space.is_leaf and len(space.shape) == 1 and not self._mask_source
        self._vectors = [rows[0].view("B").data for rows in self._rows] if is_vector else []
        self._reward = arrays.reward.data
        self._terminated = arrays.terminated.data
        self._truncated = arrays.truncated.data

    def step(self, action: Any, side: int, before: int) -> dict[str, float] | None:
        """Step from ``before`` into ``side``. An end goes to ``FINAL``, and returns its info."""
        index = self.index
        try:
            if self._borrows:
                result = self.streams.run(self._inner.step, action)
            else:
                result = self._inner.step(action)
        except Exception as error:
            raise raised(index, "step()", error) from error
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            found = f"{len(result)} values" if isinstance(result, tuple) else values.brief(result)
            raise old_api(index, f"step() returned {found}") from None
        if (limit := self._limit) is not None:
            limit._elapsed_steps = elapsed = limit._elapsed_steps + 1
            if elapsed >= limit._max_episode_steps:
                truncated = True
        self.info = info
        if (
            terminated is False
            and truncated is False
            and type(reward) in PLAIN_NUMBERS
            and isfinite(reward)
            and type(obs) is ndarray
            and obs.dtype is self._dtype
            and obs.shape == self._shape
            and self._vectors
            and not (info and self._lacks_masks and (type(info) is not dict or MASK_KEY in info))
        ):
            self._vectors[side][:], self._reward[index] = obs.tobytes(), reward
            self._terminated[index] = self._truncated[index] = False
            return None
        return self._take(obs, reward, terminated, truncated, side, before)

    def _take(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, side: int, before: int
    ) -> dict[str, float] | None:
        """The rest of a step that has anything to convert, to refuse or to end."""
        index, info = self.index, self.info
        if type(reward) not in PLAIN_NUMBERS:
            reward = values.scalar(index, "reward", reward)
        if not isfinite(reward):
            raise values.not_finite(index, "reward", reward)
        if type(terminated) not in _FLAGS:
            terminated = values.scalar(index, "terminated", terminated)
        if type(truncated) not in _FLAGS:
            truncated = truncated is not None and values.scalar(index, "truncated", truncated)
        self._reward[index] = reward
        self._terminated[index] = terminated
        self._truncated[index] = truncated
        if info and self._lacks_masks and isinstance(info, dict) and info.get(MASK_KEY) is not None:
            raise Fault(
                index, f"step() gave info[{MASK_KEY!r}], but reset() did not. Give it in both."
            )
        if terminated or truncated:
            if terminated and not isinstance(self.env, JointEnv):
                obs = values.standing_in(index, self._obs_space, obs, tuple(self._rows[before]))
            self.show(obs, info, FINAL)
            return self.summary()
        self.show(obs, info, side)
        return None

    def numbers(self) -> dict[str, Any]:
        """The step keys that the latest step gave: floats, or in a game one for each agent."""
        if isinstance(self.env, JointEnv):
            return self.env.numbers
        return self._source.step_keys.read(self.index, self.info)

    def summary(self) -> dict[str, float]:
        """What is recorded of the latest step's info."""
        if isinstance(self.env, JointEnv):
            return self.env.summary(self.index, self._info_keys)
        return values.numbers(self.index, self.info, self._info_keys)

    def show(self, obs: Any, info: Any, side: int) -> None:
        """Copy an observation and its mask to the arrays."""
        if type(obs) is ndarray and obs.shape == self._shape and obs.dtype == self._dtype:
            self._rows[side][0][...] = obs
        else:
            leaves = values.split(self.index, self._obs_space, obs)
            for name, row, leaf in zip(self._names, self._rows[side], leaves, strict=True):
                row[...] = values.conform(self.index, name, leaf, row.shape, row.dtype)
        if self._mask_source:
            self.show_mask(obs, info, side)

    def show_mask(self, obs: Any, info: Any, side: int) -> None:
        live = side != FINAL
        mask, shown = self._read_mask(self._mask_source, obs, info, live), tuple(self._rows[side])
        self._mask_reader.write(self.index, mask, self._mask_rows[side], live, shown)

    def _read_mask(self, source: MaskSource | None, obs: Any, info: Any, live: bool) -> Any:
        if source == "obs":
            return obs[MASK_KEY]
        if source != "method":
            return info.get(MASK_KEY) if isinstance(info, Mapping) else None
        try:
            found = getattr(self._mask_owner, masks.METHOD)
            return found() if callable(found) else found
        except Exception as error:
            if not live:
                return None  # Many envs cannot say what is legal in a state past the end.
            raise raised(self.index, "action_masks()", error) from error


def require_alike(index: int, spec: EnvSpec, first: EnvSpec) -> None:
    for name in ("game", "obs", "action", "mask", "dependent_mask"):
        if getattr(spec, name) != getattr(first, name):
            raise Fault(
                index,
                f"its {name} is {getattr(spec, name)}, but the first env's is "
                f"{getattr(first, name)}. Every copy must have the same spaces.",
                usage=True,
            )
