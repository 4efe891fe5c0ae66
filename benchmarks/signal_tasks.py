"""Envs and rules for learning from demonstrations, teachers, curiosity and limits."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict]


class Obstacle(gym.Env):
    """Drive from below a disc to the goal above it. Reaching that pays 1, and a touch ends it.

    The action is the heading, from hard left to hard right. The speed is fixed.
    """

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1)
    RADIUS, SPEED, GOAL = 0.3, 0.05, np.array([0.0, 0.8])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.place = np.array([0, -0.45]) + self.np_random.uniform(-0.01, 0.01, 2)
        return np.float32(self.place), {}

    def step(self, action: Any) -> Step:
        self.place = self.place + self.SPEED * np.array([np.sin(action[0]), np.cos(action[0])])
        is_there = np.linalg.norm(self.place - self.GOAL) < 0.15
        is_over = is_there or np.linalg.norm(self.place) < self.RADIUS or self.place[1] > 1
        return np.float32(self.place), float(is_there), bool(is_over), False, {}


class EitherSide:
    """It passes the disc on a side that it picks by a coin, with a slightly unsteady hand."""

    def __init__(self) -> None:
        self.rng, self.side, self.height = np.random.default_rng(0), 1.0, np.inf

    def __call__(self, obs: Any) -> Any:
        if obs[1] < self.height:  # a new episode
            self.side = self.rng.choice([-1.0, 1.0])
        self.height = obs[1]
        aim = Obstacle.GOAL if obs[1] > 0.1 else (0.42 * self.side, max(obs[1] + 0.15, -0.15))
        return np.float32([np.clip(np.arctan2(*(aim - obs)) + self.rng.normal(0, 0.05), -1, 1)])


class Rooms(gym.Env):
    """A point in four rooms with doors between them. It starts in one corner, and is never paid."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-0.55, -0.45, 2), 0
        return np.float32(self.place), {}

    def step(self, action: Any) -> Step:
        for axis in (0, 1):
            moved = np.clip(self.place[axis] + 0.1 * action[axis], -1, 1)
            if moved * self.place[axis] > 0 or abs(abs(self.place[1 - axis]) - 0.5) < 0.2:
                self.place[axis] = moved
        self.steps += 1
        return np.float32(self.place), 0.0, False, self.steps == 50, {}


class Budget(gym.Env):
    """One step, which pays ``x + 2 y`` at the cost ``x² + y²``. Within d, ``√(5 d)`` is best."""

    observation_space, action_space = spaces.Box(-1, 1), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> Step:
        return self.reset()[0], float(action @ (1, 2)), True, False, {"cost": action @ action}


class SpeedCost(gym.Wrapper):
    """A cost of 1 for each step that is faster than Safety-Gymnasium allows its HalfCheetah."""

    def step(self, action: Any) -> Step:
        *rest, info = self.env.step(action)
        return *rest, {**info, "cost": float(info["x_velocity"] > 3.2096)}


def cheetah_with_speed_cost() -> gym.Env:
    return SpeedCost(gym.make("HalfCheetah-v5"))


def pendulum_in_parts() -> gym.Env:
    """Its angle is a sensor's, and its speed is known only to the simulator."""
    space = spaces.Dict(angle=spaces.Box(-1, 1, (2,)), speed=spaces.Box(-8, 8))
    return gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"), lambda obs: {"angle": obs[:2], "speed": obs[2:]}, space
    )
