"""Five envs as users write them: plain Gymnasium, in raw units. Each has a simple ``rule``."""

import math
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


def unbounded(*shape: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float64)


class Inventory(gym.Env):
    """Order pallets of 50 for a shop with a weekly rhythm. They take two days. Reward is euros."""

    DEMAND: ClassVar = (180, 160, 170, 210, 330, 420, 90)
    observation_space = spaces.Dict(units=unbounded(3), weekday=spaces.Discrete(7))
    action_space = spaces.Discrete(12)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.day, self.stock, self.coming = 0, int(self.np_random.integers(200, 600)), [200, 200]
        return self._obs(), {}

    def step(self, pallets: int) -> Step:
        self.stock = min(self.stock + self.coming.pop(0), 1500)
        self.coming.append(50 * int(pallets))
        demand = self.np_random.poisson(self.DEMAND[self.day % 7] * self.np_random.gamma(25, 0.04))
        sold = min(demand, self.stock)
        self.stock, self.day = self.stock - sold, self.day + 1
        costs = 7.0 * self.coming[1] + 120.0 * bool(pallets) + 0.5 * self.stock
        return self._obs(), 12.0 * sold - 2.0 * (demand - sold) - costs, False, self.day == 91, {}

    def _obs(self) -> dict[str, Any]:
        return {"units": np.array([self.stock, *self.coming], float), "weekday": self.day % 7}

    @classmethod
    def rule(cls, obs: dict[str, Any]) -> int:
        """Order up to three days' expected demand, and 100 more."""
        wanted = 100 + sum(cls.DEMAND[(obs["weekday"] + ahead) % 7] for ahead in range(3))
        return int(np.clip(round((wanted - obs["units"].sum()) / 50), 0, 11))


class Trading(gym.Env):
    """Be short, flat or long 1,000 shares that drift back to a fair price. Reward is dollars."""

    observation_space, action_space = unbounded(4), spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.fair, self.gap = self.np_random.uniform(95, 105), self.np_random.normal(0, 0.9)
        self.shares = self.minute = 0
        return self._obs(), {}

    def step(self, side: int) -> Step:
        fees, self.shares = 0.04 * abs(1000 * side - self.shares), 1000 * int(side)
        drift, jolt = self.np_random.normal(0, 0.05), self.np_random.normal(-0.1 * self.gap, 0.4)
        self.fair, self.gap, self.minute = self.fair + drift, self.gap + jolt, self.minute + 1
        return self._obs(), self.shares * (drift + jolt) - fees, False, self.minute == 390, {}

    def _obs(self) -> Any:
        return np.array([self.fair + self.gap, self.gap, self.shares, self.minute])

    @staticmethod
    def rule(obs: Any) -> int:
        """Bet against a gap of over 50 cents, and otherwise hold."""
        return int(-np.sign(obs[1]) if abs(obs[1]) > 0.5 else obs[2] / 1000)


class Scheduling(gym.Env):
    """Pick one of up to five waiting jobs, and the spindle's speed. Lateness and power cost euros.

    A job is its revolutions, its minutes until due, and its cost for each minute late.
    """

    SLOTS, JOBS = 5, 40
    observation_space = unbounded(SLOTS, 3)
    action_space = spaces.Dict(job=spaces.Discrete(SLOTS), rpm=spaces.Box(1000, 6000, (1,)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.jobs, self.done = np.zeros((self.SLOTS, 3)), 0
        self._arrive(3)
        return self.jobs.copy(), {}

    def action_masks(self) -> Any:
        return self.jobs[:, 0] > 0

    def step(self, action: dict[str, Any]) -> Step:
        job, rpm = int(action["job"]), float(action["rpm"][0])
        if not self.jobs[job, 0]:  # for a library that knows no masks
            job = int(self.action_masks().argmax())
        minutes, waiting = self.jobs[job, 0] / rpm, self.action_masks()
        late = np.clip(minutes - self.jobs[waiting, 1], 0, minutes)
        cost = late @ self.jobs[waiting, 2] + 0.4 * minutes * (rpm / 2000) ** 3
        self.jobs[waiting, 1] -= minutes
        self.jobs[job], self.done = 0, self.done + 1
        self._arrive(max(self.np_random.poisson(minutes / 18), not self.jobs.any()))
        return self.jobs.copy(), -float(cost), False, self.done == self.JOBS, {}

    def _arrive(self, count: int) -> None:
        for slot in np.flatnonzero(~self.action_masks())[:count]:
            self.jobs[slot] = self.np_random.uniform((10_000, 10, 0.5), (90_000, 60, 5))

    @staticmethod
    def rule(obs: Any) -> dict[str, Any]:
        """The most cost for each revolution first, at the middle speed."""
        return {"job": (obs[:, 2] / np.maximum(obs[:, 0], 1)).argmax(), "rpm": np.float32([3500])}


class Heater(gym.Env):
    """Watts for a room, each quarter of an hour for two days. Power and discomfort cost euros.

    It shows the air, the radiator and the outdoors in kelvin, the hour, and the price of a kWh.
    """

    observation_space, action_space = unbounded(5), spaces.Box(0, 4000, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.air = self.radiator = self.np_random.uniform(289, 295)
        self.weather, self.hours = self.np_random.uniform(268, 283), 0.0
        return self._obs(), {}

    def step(self, watts: Any) -> Step:
        _, _, outdoors, hour, price = self._obs()
        given = 120 * (self.radiator - self.air)
        self.radiator += 900 * (float(watts[0]) - given) / 3e5
        self.air += 900 * (given - 90 * (self.air - outdoors)) / 2e6
        self.weather, self.hours = self.weather + self.np_random.normal(0, 0.1), self.hours + 0.25
        discomfort = (0.1 if 6 <= hour < 23 else 0.01) * (self.air - 294) ** 2
        cost = price * float(watts[0]) / 4000 + discomfort
        return self._obs(), -float(cost), False, self.hours == 48, {}

    def _obs(self) -> Any:
        hour = self.hours % 24
        outdoors = self.weather - 4 * math.cos(2 * math.pi * (hour - 3) / 24)
        price = 0.6 if 16 <= hour < 20 else 0.25
        return np.array([self.air, self.radiator, outdoors, hour, price])

    @staticmethod
    def rule(obs: Any) -> Any:
        """A proportional thermostat."""
        return np.float32([np.clip(1600 + 1500 * (294 - obs[0]), 0, 4000)])


class Navigation(gym.Env):
    """Drive a cart past a pillar to a dock, in mm and degrees. It pays for each metre gained.

    It shows the dock and the pillar as seen from the cart: ahead, and to the left.
    """

    observation_space = unbounded(4)
    action_space = spaces.Box(np.float32([0, -90]), np.float32([800, 90]))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        uniform = self.np_random.uniform
        self.dock = uniform(4000, 8000) * np.exp(1j * uniform(-math.pi, math.pi))
        self.pillar, self.steps = self.dock * complex(uniform(0.4, 0.6), uniform(-0.15, 0.15)), 0
        return self._obs(), {}

    def step(self, action: Any) -> Step:
        ahead, turn = 0.25 * float(action[0]), np.exp(-0.25j * math.radians(action[1]))
        before, self.steps = abs(self.dock), self.steps + 1
        self.dock, self.pillar = self.dock * turn - ahead, self.pillar * turn - ahead
        docked, crashed = bool(abs(self.dock) < 300), bool(abs(self.pillar) < 700)
        reward = (before - abs(self.dock)) / 1000 - 0.02 + 10 * docked - 10 * crashed
        return self._obs(), float(reward), docked or crashed, self.steps == 120, {}

    def _obs(self) -> Any:
        return np.array([self.dock.real, self.dock.imag, self.pillar.real, self.pillar.imag])

    @staticmethod
    def rule(obs: Any) -> Any:
        """Steer for the dock, or away from a pillar that lies close ahead."""
        degrees = math.degrees(math.atan2(obs[1], obs[0]))
        if 0 < obs[2] < 1800 and abs(obs[3]) < 850:
            degrees = -math.copysign(45, obs[3])
        return np.float32([800 if abs(degrees) < 60 else 100, np.clip(4 * degrees, -90, 90)])


TASKS = (Inventory, Trading, Scheduling, Heater, Navigation)
