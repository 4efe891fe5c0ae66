"""How each robot simulator resets, takes its seed and marks a time limit."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from canter.core.protocols import State
from canter.envs.external.adapters import Adapter, Seeds
from canter.envs.layers import layers, package
from canter.envs.simulators import rsl_rl
from canter.envs.simulators.ids import quietly
from canter.envs.simulators.maniskill import with_success
from canter.envs.values import as_array

_CURRICULUM = (
    "common_step_counter",
    *(f"scene.terrain.{name}" for name in ("terrain_levels", "terrain_types", "env_origins")),
)
"""Where mjlab and Isaac Lab keep how far training has come."""


class _Simulator(Adapter):
    is_simulator = True
    unrestorable = "a simulator's physics is not saved"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._task = getattr(self.core, "unwrapped", self.core)
        self._settings: Any = getattr(self._task, "cfg", object())
        if hasattr(self._settings, "compute_final_obs"):  # from Isaac Lab 3
            self._settings.compute_final_obs = True

    def _declared_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def reset(self, seeds: Seeds) -> Any:
        with quietly():
            return super().reset(seeds)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if getattr(self._settings, "is_finite_horizon", False):  # nothing comes after its limit
            terminated, truncated = terminated | truncated, truncated & False
        return obs, reward, terminated, truncated, info

    def _curriculum(self) -> Iterator[tuple[str, Any, str]]:
        for path in _CURRICULUM:
            *inner, name = path.split(".")
            holder = self._task
            for part in inner:
                holder = getattr(holder, part, None)
            if getattr(holder, name, None) is not None:
                yield path, holder, name

    def progress(self) -> State:
        return {path: as_array(getattr(x, name)).copy() for path, x, name in self._curriculum()}

    def load_progress(self, progress: State) -> None:
        for path, holder, name in self._curriculum():
            if path in progress and hasattr(now := getattr(holder, name), "copy_"):
                now.copy_(now.new_tensor(np.array(progress[path])))
            elif path in progress:
                setattr(holder, name, int(progress[path]))


class _Mjlab(_Simulator):
    """Its own resets are turned off while it steps, since they lose each final observation."""

    rows_by = "env_ids"

    def _declared_mode(self) -> AutoresetMode:
        return AutoresetMode.DISABLED

    def step(self, action: Any) -> Any:
        declared, self._settings.auto_reset = self._settings.auto_reset, False
        try:
            return super().step(action)
        finally:
            self._settings.auto_reset = declared


class _ManiSkill(_Simulator):
    """Its envs reset by themselves only in a ``ManiSkillVectorEnv``, whatever they declare."""

    rows_by = "env_idx"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.trusted = False

    def _declared_mode(self) -> AutoresetMode:
        resets = getattr(self.core, "auto_reset", False)
        return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        final = {"final_info": with_success(info["final_info"])} if "final_info" in info else {}
        return *outcome, with_success(info) | final


class _RslRl(_Simulator):
    def reset(self, seeds: Seeds) -> Any:
        env, seed = self.env, seeds[0]
        if seed is not None and callable(getattr(env, "seed", None)):
            with quietly():
                env.seed(seed)
        elif seed is not None and rsl_rl.is_playground(env) and (jax := sys.modules.get("jax")):
            # Or every reset, and so every evaluation, would begin where training's episodes do.
            keys = jax.random.split(jax.random.PRNGKey(seed), self.size)
            env.key_reset = jax.device_put(keys, env.key_reset.device)
        return rsl_rl.as_reset(env.reset())

    def step(self, action: Any) -> Any:
        obs, reward, done, extras = self.env.step(action)
        done = as_array(done) > 0
        truncated = done & (as_array(extras.get("time_outs", False)) > 0)
        return rsl_rl.groups(obs, extras), reward, done & ~truncated, truncated, extras


def is_isaac_lab(env: Any) -> bool:
    core = layers(env)[-1]
    return "isaaclab" in package(getattr(core, "unwrapped", core))


def simulator_adapter(env: Any) -> Adapter | None:
    core = layers(env)[-1]
    if rsl_rl.is_rsl_rl_env(core):
        return _RslRl(env)
    if "mani_skill" in package(core):
        return _ManiSkill(env)
    if "mjlab" in package(core):
        return _Mjlab(env)
    return _Simulator(env) if is_isaac_lab(env) else None
