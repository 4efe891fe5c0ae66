"""A quadrotor as a `canter.TorchEnv`: thrown into gusty air, it learns to right itself and hover.

python examples/quadrotor.py [--steps 1500000] [--out runs/quadrotor]

Units are SI, z points up, and every tensor has a leading axis of N envs.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box

import canter


def cross(a, b):
    (ax, ay, az), (bx, by, bz) = a.unbind(1), b.unbind(1)
    return torch.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], 1)


def dot(a, b):
    return (a * b).sum(1, keepdim=True)


def length(vector):
    return dot(vector, vector).sqrt()


def into_body(attitude, vector):
    """A vector of the world, as a body sees it that the unit quaternion (w, x, y, z) has turned."""
    w, axis = attitude[:, :1], attitude[:, 1:]
    twice = 2 * cross(vector, axis)
    return vector + w * twice + cross(twice, axis)


def body_up(attitude):
    """Where in the world the rotors push."""
    w, x, y, z = attitude.unbind(1)
    return torch.stack([2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)], 1)


def turned(attitude, turn):
    """The attitude after a small rotation vector, given in the body's frame."""
    w, axis, half = attitude[:, :1], attitude[:, 1:], turn / 2
    product = torch.cat([w - dot(axis, half), axis + w * half + cross(axis, half)], 1)
    return product / length(product)


class Quadrotor(canter.TorchEnv):
    """A rigid body with rotors at its front, left, back and right. The goal is the origin."""

    observation_space = Box(-np.inf, np.inf, (12,))
    action_space = Box(-1, 1, (4,))  # each rotor's thrust: none at -1, and at 0 enough to hover
    max_steps = 250

    dt, gravity, mass, arm = 0.02, 9.81, 0.5, 0.17
    twist = 0.016  # a rotor's torque about its own axis, for each newton of thrust

    def __init__(self, gusts=0.3):
        self.gusts = gusts  # the deviation of the wind's force
        self.inertia = torch.tensor([0.007, 0.007, 0.012])
        self.up = torch.tensor([0.0, 0.0, 1.0])

    def reset(self, rng):
        tilt = 0.2 * rng.normal(3)
        attitude = torch.cat([torch.ones_like(tilt[:, :1]), tilt], 1)
        return {
            "position": 2 * rng.uniform(3) - 1,
            "velocity": 0.5 * rng.normal(3),
            "attitude": attitude / length(attitude),
            "spin": rng.normal(3),  # in the body's frame
        }

    def observe(self, state):
        """All in the body's frame, so that the heading does not matter."""
        vectors = state["position"], state["velocity"], self.up.expand_as(state["position"])
        return torch.cat([*(into_body(state["attitude"], x) for x in vectors), state["spin"]], 1)

    def step(self, state, action, rng):
        thrusts = (action + 1) * self.mass * self.gravity / 4
        front, left, back, right = thrusts.unbind(1)
        roll, pitch = self.arm * (left - right), self.arm * (back - front)
        torque = torch.stack([roll, pitch, self.twist * (front - left + back - right)], 1)

        # Euler's equations for the spin and Newton's for the velocity, which then move the body.
        spin = state["spin"]
        spin = spin + self.dt * (torque - cross(spin, self.inertia * spin)) / self.inertia
        up = body_up(state["attitude"])
        force = thrusts.sum(1, keepdim=True) * up + self.gusts * rng.normal(3)
        velocity = state["velocity"] + self.dt * (force / self.mass - self.gravity * self.up)
        position = state["position"] + self.dt * velocity
        attitude = turned(state["attitude"], self.dt * spin)

        distance = length(position)[:, 0]
        reward = 1 - distance / 3 - (0.02 * length(spin) + 0.02 * dot(action, action))[:, 0]
        lost = (distance > 3) | (up[:, 2] < 0)  # it has flown away, or turned over
        state = {"position": position, "velocity": velocity, "attitude": attitude, "spin": spin}
        return state, reward, lost, {"distance": distance, "on_target": (distance < 0.1).float()}


PPO = canter.PPO(
    lr=canter.Linear(2e-3, 0), log_std=-1.0, rollout_steps=4096, batch_size=512, epochs=4
)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_500_000)
    parser.add_argument("--out", type=Path, default=Path("runs/quadrotor"))
    settings = {"n_envs": 64, "step_keys": ["distance", "on_target"], "compile": True}
    run = canter.train(
        PPO, Quadrotor, if_exists="resume", **settings, **vars(parser.parse_args(argv))
    )
    print(run.score)
    return run


if __name__ == "__main__":
    main()
