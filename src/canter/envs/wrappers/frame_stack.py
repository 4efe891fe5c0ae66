"""Showing the last few observations at once, which is the cheap way to give a policy a memory."""

from typing import Any

import gymnasium as gym
import numpy as np

from canter.core.errors import UsageError
from canter.core.frames import is_mask, stacked_space
from canter.core.gym_spaces import to_gymnasium, to_space
from canter.envs import values
from canter.envs.layers import layers, stacked_frames
from canter.envs.restore.snapshots import saves_itself


class FrameStack(gym.Wrapper[Any, Any, Any, Any]):
    """Oldest frame first. An episode begins with its first observation in every place."""

    def __init__(self, env: Any, frames: int) -> None:
        super().__init__(env)
        self._single = to_space(env.observation_space, "observation_space")
        self.stacked_space = stacked_space(self._single, frames)
        self.observation_space = to_gymnasium(self.stacked_space)
        self._stacks = self.stacked_space.zeros()
        self._latest = self._single.zeros()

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
        stacks, given = [], values.split(None, self._single, obs)
        self._latest = tuple(np.array(leaf) for leaf in given)
        for (path, leaf), old, new in zip(
            self._single.named_leaves, self._stacks, given, strict=True
        ):
            new = values.conform(
                None, values.field("observation", path), new, leaf.shape, old.dtype
            )
            if new.shape != old.shape[1:] and not is_mask(path):
                new = np.moveaxis(new, 0, -1)
            stacks.append(stack := np.empty_like(old))
            if first or is_mask(path):
                stack[...] = new
            else:
                stack[:-1], stack[-1] = old[1:], new
        self._stacks = tuple(stacks)
        return self._single.unflatten(stacks)


class _SavedFrameStack(FrameStack):
    """For an env that saves itself, which then still needs no replay."""

    def state_dict(self) -> dict[str, Any]:
        return {"stacks": self._stacks, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stacks, self._latest = state["stacks"], state.get("latest", self._latest)


def stack_frames(env: Any, frames: int, name: str) -> FrameStack:
    if not isinstance(env, gym.Env):
        raise UsageError(f"frame_stack needs a gymnasium.Env, and {name} is not one. Subclass it.")
    if (already := stacked_frames(env)) > 1:
        raise UsageError(f"{name} stacks {already} frames already. Leave frame_stack out.")
    return (_SavedFrameStack if saves_itself(layers(env)[-1]) else FrameStack)(env, frames)
