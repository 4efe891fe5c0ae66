"""Gymnasium's classic control tasks as ``TorchEnv``s, in float32. Units are SI."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from canter.core.errors import UsageError
from canter.envs.tensor.env import State, TorchEnv
from canter.envs.tensor.rng import Rng

Step = tuple[State, Tensor, Tensor]


def _within(*limits: float) -> Box:
    high = np.array(limits, np.float32)
    return Box(-high, high)


def _around_zero(reach: float, rng: Rng, *shape: int) -> Tensor:
    return 2 * reach * rng.uniform(*shape) - reach


def _wrapped(angle: Tensor) -> Tensor:
    """The same direction, from -π to π. An angle that is there already keeps its bits."""
    return angle - math.tau * torch.floor(angle / math.tau + 0.5)


class _Port(TorchEnv):
    def __init__(self, **kwargs: object) -> None:
        if kwargs:
            raise UsageError(
                f"a port takes no env_kwargs. For {', '.join(kwargs)}, use Gymnasium's env, whose "
                "id has no canter/."
            )


class CartPole(_Port):
    """Push a cart left or right to keep its pole up (Barto, Sutton and Anderson, 1983)."""

    gravity, cart_mass, pole_mass, half_length, force, dt = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
    max_position, max_angle = 2.4, math.radians(12)

    observation_space = _within(2 * max_position, math.inf, 2 * max_angle, math.inf)
    action_space = Discrete(2)
    max_steps = 500

    def reset(self, rng: Rng) -> State:
        position, speed, angle, spin = _around_zero(0.05, rng, 4).unbind(1)
        return {"position": position, "speed": speed, "angle": angle, "spin": spin}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["position"], state["speed"], state["angle"], state["spin"]], 1)

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        sin, cos, spin = state["angle"].sin(), state["angle"].cos(), state["spin"]
        mass = self.cart_mass + self.pole_mass
        lever = self.half_length * self.pole_mass / mass
        # What the cart's acceleration would be, did the pole's spin stay as it is.
        push = (2.0 * action - 1.0) * (self.force / mass) + lever * spin * spin * sin
        spin_rate = (self.gravity * sin - push * cos) / (4 / 3 * self.half_length - lever * cos**2)
        position = state["position"] + self.dt * state["speed"]
        speed = state["speed"] + self.dt * (push - lever * spin_rate * cos)
        angle, spin = state["angle"] + self.dt * spin, spin + self.dt * spin_rate
        fallen = (position.abs() > self.max_position) | (angle.abs() > self.max_angle)
        state = {"position": position, "speed": speed, "angle": angle, "spin": spin}
        return state, torch.ones_like(angle), fallen


class Pendulum(_Port):
    """Swing a rod up with a weak motor. Its angle is 0 at the top."""

    gravity, mass, length, dt = 10.0, 1.0, 1.0, 0.05
    max_spin, max_torque = 8.0, 2.0

    observation_space = _within(1, 1, max_spin)
    action_space = _within(max_torque)
    max_steps = 200

    def reset(self, rng: Rng) -> State:
        return {"angle": _around_zero(math.pi, rng), "spin": _around_zero(1.0, rng)}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["spin"]], 1)

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        angle, spin = state["angle"], state["spin"]
        torque = action[:, 0].clamp(-self.max_torque, self.max_torque)
        reward = -(angle**2 + 0.1 * spin**2 + 0.001 * torque**2)
        weight = self.mass * self.gravity * self.length / 2 * angle.sin()
        inertia = self.mass * self.length**2 / 3
        spin = (spin + self.dt / inertia * (weight + torque)).clamp(-self.max_spin, self.max_spin)
        state = {"angle": _wrapped(angle + self.dt * spin), "spin": spin}
        return state, reward, torch.zeros_like(angle, dtype=torch.bool)


class Acrobot(_Port):
    """Lift the tip of two hanging links with a motor at the elbow (Sutton and Barto, 1998).

    Each link has a length, a mass and a moment of inertia of 1, and its centre half way along.
    """

    gravity, dt = 9.8, 0.2
    max_shoulder_spin, max_elbow_spin = 4 * math.pi, 9 * math.pi

    observation_space = _within(1, 1, 1, 1, max_shoulder_spin, max_elbow_spin)
    action_space = Discrete(3)
    max_steps = 500

    _NAMES = ("shoulder", "elbow", "shoulder_spin", "elbow_spin")

    def reset(self, rng: Rng) -> State:
        return dict(zip(self._NAMES, _around_zero(0.1, rng, 4).unbind(1), strict=True))

    def observe(self, state: State) -> Tensor:
        shoulder, elbow, *spins = (state[name] for name in self._NAMES)
        return torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins], 1)

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        start, torque = torch.stack([state[name] for name in self._NAMES]), action - 1.0
        # The classic Runge-Kutta method.
        k1 = self._rates(start, torque)
        k2 = self._rates(start + self.dt / 2 * k1, torque)
        k3 = self._rates(start + self.dt / 2 * k2, torque)
        k4 = self._rates(start + self.dt * k3, torque)
        shoulder, elbow, shoulder_spin, elbow_spin = start + self.dt / 6 * (k1 + 2 * (k2 + k3) + k4)
        state = {
            "shoulder": _wrapped(shoulder),
            "elbow": _wrapped(elbow),
            "shoulder_spin": shoulder_spin.clamp(-self.max_shoulder_spin, self.max_shoulder_spin),
            "elbow_spin": elbow_spin.clamp(-self.max_elbow_spin, self.max_elbow_spin),
        }
        lifted = shoulder.cos() + (shoulder + elbow).cos() < -1.0
        return state, lifted.float() - 1.0, lifted

    def _rates(self, point: Tensor, torque: Tensor) -> Tensor:
        """Of the angles and spins [4, N]: Lagrange's two equations, solved by Cramer's rule."""
        shoulder, elbow, shoulder_spin, elbow_spin = point
        bend, coupling = 0.5 * elbow.cos(), 0.5 * elbow.sin()
        whole, mixed, lower = 3.5 + 2 * bend, 1.25 + bend, 1.25  # the mass matrix
        lower_weight = 0.5 * self.gravity * (shoulder + elbow).sin()
        weight = 1.5 * self.gravity * shoulder.sin() + lower_weight
        at_shoulder = coupling * elbow_spin * (elbow_spin + 2 * shoulder_spin) - weight
        at_elbow = torque - coupling * shoulder_spin**2 - lower_weight
        determinant = whole * lower - mixed**2
        shoulder_rate = (lower * at_shoulder - mixed * at_elbow) / determinant
        elbow_rate = (whole * at_elbow - mixed * at_shoulder) / determinant
        return torch.stack([shoulder_spin, elbow_spin, shoulder_rate, elbow_rate])


class _Valley(_Port):
    """A car too weak to climb out without swinging (Moore, 1990). Time is in steps."""

    gravity, max_speed, left_wall, right_wall = 0.0025, 0.07, -1.2, 0.6
    goal: float

    observation_space = Box(
        np.array([left_wall, -max_speed], np.float32), np.array([right_wall, max_speed], np.float32)
    )

    def reset(self, rng: Rng) -> State:
        position = _around_zero(0.1, rng) - 0.5
        return {"position": position, "speed": torch.zeros_like(position)}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["position"], state["speed"]], 1)

    def _drive(self, state: State, push: Tensor) -> tuple[State, Tensor]:
        """The next state, and whether it is at the goal."""
        speed = state["speed"] + (push - self.gravity * (3 * state["position"]).cos())
        speed = speed.clamp(-self.max_speed, self.max_speed)
        position = (state["position"] + speed).clamp(self.left_wall, self.right_wall)
        speed = torch.where(position <= self.left_wall, speed.clamp(min=0.0), speed)
        return {"position": position, "speed": speed}, (position >= self.goal) & (speed >= 0.0)


class MountainCar(_Valley):
    """Drive left, coast or drive right, at a cost of 1 a step."""

    power, goal = 0.001, 0.5

    action_space = Discrete(3)
    max_steps = 200

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        state, arrived = self._drive(state, self.power * (action - 1.0))
        return state, torch.full_like(state["speed"], -1.0), arrived


class MountainCarContinuous(_Valley):
    """Any throttle, at a cost that grows with its square, and 100 for arriving."""

    power, goal = 0.0015, 0.45

    action_space = _within(1)
    max_steps = 999

    def step(self, state: State, action: Tensor, rng: Rng) -> Step:
        throttle = action[:, 0]
        state, arrived = self._drive(state, self.power * throttle.clamp(-1.0, 1.0))
        return state, 100.0 * arrived.float() - 0.1 * throttle**2, arrived


# The entry points of their ids, which ``gymnasium.make`` can open too.
cart_pole, pendulum, acrobot = CartPole.as_gymnasium, Pendulum.as_gymnasium, Acrobot.as_gymnasium
mountain_car, mountain_car_continuous = MountainCar.as_gymnasium, MountainCarContinuous.as_gymnasium
