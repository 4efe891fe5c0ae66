"""Holding each action for several of the env's steps, which then count as one."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from canter.core.errors import UsageError
from canter.core.specs import EnvSpec
from canter.envs import values
from canter.envs.step_keys import HELD, StepKeys
from canter.envs.wrappers.atari import is_preprocessed_atari


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any]):
    """Rewards and step keys are summed. The rest is that of the last step, which may be an end."""

    def __init__(self, env: Any, times: int, keys: StepKeys) -> None:
        super().__init__(env)
        self.times, self._keys = times, keys

    def step(self, action: Any) -> Any:
        total, sums = 0.0, Counter[str]()
        for _ in range(self.times):
            result = self.env.step(copy.deepcopy(action))  # which it may scale in place
            if not isinstance(result, tuple | list) or len(result) != 5:
                return result  # for the slot to say what is wrong with it
            obs, reward, terminated, truncated, info = result
            total += values.scalar(None, "reward", reward)
            sums.update(self._keys.read(None, info) if self._keys else ())
            if terminated or truncated:
                break
        if sums:
            info = {**(info if isinstance(info, Mapping) else {}), HELD: dict(sums)}
        return obs, total, terminated, truncated, info


def repeat_actions(env: Any, times: int, keys: StepKeys, name: str, is_batch: bool) -> ActionRepeat:
    if is_preprocessed_atari(env):
        raise UsageError(f"{name} holds each action for 4 frames already. Leave action_repeat out.")
    if is_batch or not isinstance(env, gym.Env):
        raise UsageError(
            f"action_repeat needs a single gymnasium.Env or a TorchEnv, and {name} is neither. "
            "Pass a function that makes one, or use the env's own frame skip."
        )
    return ActionRepeat(env, times, keys)


def with_repeat(spec: EnvSpec, times: int | None) -> EnvSpec:
    if spec.mask and (times or 1) > 1:
        raise UsageError(
            "this env has action masks, and an action that is held may cease to be legal. Leave "
            "action_repeat out."
        )
    return dataclasses.replace(spec, action_repeat=times or 1)
