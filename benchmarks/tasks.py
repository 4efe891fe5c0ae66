"""Envs for the benchmarks that no package supplies."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def cartpole_without_velocities() -> gym.Env:
    """Only the cart's place and the pole's angle are shown, so balancing takes a memory."""
    env, scale = gym.make("CartPole-v1"), np.float32([2.4, 0.21])
    space = spaces.Box(-2, 2, (2,))
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2] / scale, space)


class BitFlipping(gym.Env):
    """Flip one bit a step until all equal a random goal (Andrychowicz et al., 2017)."""

    def __init__(self, bits: int = 15) -> None:
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.Box(-1, 1, (bits,)) for key in keys})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.choice(np.float32([-1, 1]), (2, self.bits))
        self.steps = 0
        return self._obs(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.state[action] *= -1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self._obs(), reward, not reward, self.steps == self.bits, {"is_success": not reward}

    def compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        return -(achieved != desired).any(-1).astype(np.float32)

    def compute_terminated(self, achieved: Any, desired: Any, info: Any) -> Any:
        return (achieved == desired).all(-1)

    def _obs(self) -> dict[str, Any]:
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal}


def fetch_reach() -> gym.Env:
    """gymnasium-robotics 1.4.2 cannot make this with MuJoCo 4.2. It can with 3.3.7."""
    import gymnasium_robotics

    gym.register_envs(gymnasium_robotics)
    return gym.make("FetchReach-v4")


def control_from_pixels(task: str = "cartpole-swingup", repeat: int = 8) -> gym.Env:
    """48×48 and grey, drawn once for each decision. Set MUJOCO_GL=osmesa where there is no screen.

    Shadows, reflections and smoothing are off, since a CPU draws several times as fast without.
    """
    import shimmy

    gym.register_envs(shimmy)
    camera = {"height": 48, "width": 48, "camera_id": 0}
    env = gym.make(f"dm_control/{task}-v0", render_mode="rgb_array", render_kwargs=camera)
    model = env.unwrapped.physics.model
    model.light_castshadow[:] = model.mat_reflectance[:] = model.vis.quality.offsamples = 0
    env = gym.wrappers.AddRenderObservation(gym.wrappers.RepeatAction(env, repeat))
    return gym.wrappers.GrayscaleObservation(env)


def pendulum_without_velocity() -> gym.Env:
    space = spaces.Box(-1, 1, (2,))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: obs[:2], space)


class LateQuestion(gym.Env):
    """A cue, ``delay`` steps of noise, and then a question: 1 for naming the cue, or else -1."""

    observation_space, action_space = spaces.Box(-5, 5, (3,)), spaces.Discrete(2)

    def __init__(self, delay: int = 200) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self._obs(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        asked, self.steps = self.steps == self.delay, self.steps + 1
        return self._obs(), asked * (2.0 * (action == self.cue) - 1), asked, False, {}

    def _obs(self) -> Any:
        cue, noise = (2 * self.cue - 1) * (self.steps == 0), self.np_random.uniform(-1, 1)
        return np.float32([cue, self.steps == self.delay, noise])
