"""Showing the last few observations at once, which is a cheap stand-in for a recurrent policy."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from canter.core.errors import UsageError
from canter.core.frames import has_channels_first, is_stacked, stacked_space
from canter.core.gym_spaces import to_gymnasium
from canter.core.spaces import Leaves, Space
from canter.envs import values
from canter.envs.layers import layers, observation_space, stacked_frames
from canter.envs.restore.snapshots import saves_itself


def concatenate(parts: Sequence[Any], axis: int) -> Any:
    return np.ascontiguousarray(np.concatenate(parts, axis))


class Stacker:
    """Stacks observations, oldest frame first, along a new ``axis``: 0, or 1 in a batch."""

    def __init__(
        self, space: Space, frames: int, axis: int = 0, join: Callable[..., Any] = concatenate
    ) -> None:
        self.space = stacked_space(space, frames)
        self._frames, self._axis, self._join = frames, axis, join
        batch = (slice(None),) * axis
        self._as_frame, self._kept = (*batch, None), (*batch, slice(1, None))
        self._stacked = [
            (position, has_channels_first(leaf))
            for position, (path, leaf) in enumerate(space.named_leaves)
            if is_stacked(path, leaf)
        ]

    def push(self, stacks: Sequence[Any] | None, obs: Sequence[Any]) -> Leaves:
        """New stacks. With no ``stacks``, an episode's first observation takes every place."""
        pushed = list(obs)
        for position, moves_channels in self._stacked:
            frame = obs[position][self._as_frame]
            if moves_channels:
                frame = frame.swapaxes(-3, -2).swapaxes(-2, -1)
            parts = [stacks[position][self._kept], frame] if stacks else [frame] * self._frames
            pushed[position] = self._join(parts, self._axis)
        return tuple(pushed)


class FrameStack(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, frames: int) -> None:
        super().__init__(env)
        self._single = observation_space(env)
        self._stacker = Stacker(self._single, frames)
        self.stacked_space = self._stacker.space
        self.observation_space = to_gymnasium(self.stacked_space)
        self._stacks = self.stacked_space.zeros()
        self._latest = self._single.zeros()
        self._layout = [
            (values.field("observation", path), leaf.shape, np.dtype(leaf.dtype))
            for path, leaf in self._single.named_leaves
        ]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        more = {} if options is None else {"options": options}
        obs, info = values.split_reset(None, self.env.reset(seed=seed, **more))
        return self._push(obs, first=True), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        if len(rest) == 4 and rest[1]:
            obs = values.standing_in(None, self._single, obs, self._latest)
        return self._push(obs, first=False), *rest

    def _push(self, obs: Any, first: bool) -> Any:
        pairs = zip(self._layout, values.split(None, self._single, obs), strict=True)
        self._latest = tuple(
            values.conform(None, name, leaf, shape, dtype).copy()
            for (name, shape, dtype), leaf in pairs
        )
        self._stacks = self._stacker.push(None if first else self._stacks, self._latest)
        return self._single.unflatten(self._stacks)


class _SavedFrameStack(FrameStack):
    """For an env that saves itself, which then still needs no replay."""

    def state_dict(self) -> dict[str, Any]:
        return {"stacks": self._stacks, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stacks, self._latest = state["stacks"], state.get("latest", self._latest)


def require_unstacked(frames: int, name: str) -> None:
    if frames > 1:
        raise UsageError(f"{name} stacks {frames} frames already. Leave frame_stack out.")


def stack_frames(env: Any, frames: int, name: str) -> FrameStack:
    if not isinstance(env, gym.Env):
        raise UsageError(f"frame_stack needs a gymnasium.Env, and {name} is not one. Subclass it.")
    require_unstacked(stacked_frames(env), name)
    return (_SavedFrameStack if saves_itself(layers(env)[-1]) else FrameStack)(env, frames)
