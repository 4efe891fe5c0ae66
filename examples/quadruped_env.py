"""A quadruped that is told how fast to walk and turn: a Gymnasium vector env on batched MuJoCo.

Units are SI, and every array has a leading axis of N robots. The legs are front left, front right,
rear left and rear right, each with a hip, a thigh and a calf.
"""

from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector.utils import batch_space
from mujoco import rollout

POSE, HEIGHT = np.tile([0.0, 0.85, -1.5], 4), 0.3  # standing
FASTEST = np.array([1.0, 0.5, 1.0])  # commands: forward and left in m/s, and turning in rad/s
DT, EPISODE, COMMAND_STEPS, STRIDE_STEPS = 0.02, 400, 200, 20
TROT = np.array([1, -1, -1, 1])  # diagonal legs swing together
FOOT, LIFT = 0.022, 0.06  # a foot's radius, and how high it should swing

# The columns of MuJoCo's state, after the time.
PLACE, ATTITUDE, JOINTS = slice(1, 4), slice(4, 8), slice(8, 20)
VELOCITY, SPIN, SPEEDS = slice(20, 23), slice(23, 26), slice(26, 38)

# Each part of an observation: its sensor's noise, and in a mirror, its columns' order and signs.
LEGS = [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8], [-1, 1, 1] * 4
SENSED = {
    "spin": (0.1, [0, 1, 2], [-1, 1, -1]),
    "up": (0.03, [0, 1, 2], [1, -1, 1]),
    "command": (0, [0, 1, 2], [1, -1, -1]),
    "joints": (0.01, *LEGS),
    "speeds": (0.5, *LEGS),
    "action": (0, *LEGS),
    "clock": (0, [0, 1], [-1, -1]),  # half a stride on
}
PRIVILEGED = {
    "velocity": (0, [0, 1, 2], [1, -1, 1]),
    "height": (0, [0], [1]),
    "feet": (0, [1, 0, 3, 2], [1] * 4),
}
PARTS = [*SENSED.values(), *PRIVILEGED.values()]
STARTS = np.cumsum([0, *(len(order) for _, order, _ in PARTS)])
ORDER = [int(at + i) for at, (_, order, _) in zip(STARTS, PARTS, strict=False) for i in order]
SIGNS = [sign for *_, signs in PARTS for sign in signs]
NOISE = np.array([noise for noise, order, _ in SENSED.values() for _ in order], np.float32)


def mirror(obs, action):
    """Left for right, of batches of tensors."""

    def flipped(x, order, signs):
        return x[:, order[: x.shape[1]]] * x.new_tensor(signs[: x.shape[1]])

    return {group: flipped(x, ORDER, SIGNS) for group, x in obs.items()}, flipped(action, *LEGS)


def into_body(attitude, vector):
    """A vector of the world, as a body sees it that the unit quaternion (w, x, y, z) has turned."""
    w, axis = attitude[:, :1], attitude[:, 1:]
    twice = 2 * np.cross(vector, axis)
    return vector + w * twice + np.cross(twice, axis)


class Quadruped(gym.vector.VectorEnv):
    """The ``policy`` group has what a robot's sensors give, and the ``critic`` group the truth.

    An action moves each joint's target from the standing pose, by a quarter of a radian a unit.
    """

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs=256, threads=1):
        self.num_envs = num_envs
        sizes = {"policy": len(NOISE), "critic": len(ORDER)}
        self.single_observation_space = Dict(
            {k: Box(-np.inf, np.inf, (n,)) for k, n in sizes.items()}
        )
        self.single_action_space = Box(-np.inf, np.inf, (12,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("quadruped.xml")))
        self._data = [mujoco.MjData(self.model) for _ in range(threads)]
        self._pool = rollout.Rollout(nthread=threads if threads > 1 else 0)
        widths = {"physics": 38, "command": 3, "action": 12, "feet": 4, "age": 1}
        self.state = {name: np.zeros((num_envs, width)) for name, width in widths.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._begin(np.ones(self.num_envs, bool))
        return self._observe(self._measure()), {}

    def _begin(self, rows):
        for column in self.state.values():
            column[rows] = 0
        physics, count = self.state["physics"], rows.sum()
        physics[rows, PLACE], physics[rows, ATTITUDE] = (0, 0, HEIGHT + 0.04), (1, 0, 0, 0)
        physics[rows, JOINTS] = POSE + self.np_random.uniform(-0.1, 0.1, (count, 12))
        physics[rows, VELOCITY] = self.np_random.uniform(-0.3, 0.3, (count, 3))
        self._command(rows)

    def _command(self, rows):
        """One in ten is to trot in place."""
        command = self.np_random.uniform(-FASTEST, FASTEST, (rows.sum(), 3))
        self.state["command"][rows] = command * (self.np_random.random((len(command), 1)) > 0.1)

    def _measure(self):
        state, physics = self.state, self.state["physics"]
        attitude, phase = physics[:, ATTITUDE], 2 * np.pi * state["age"] / STRIDE_STEPS
        return {
            **{name: state[name].copy() for name in ("command", "action", "feet")},
            "spin": physics[:, SPIN],
            "up": into_body(attitude, np.array([0.0, 0.0, 1.0])),
            "joints": physics[:, JOINTS] - POSE,
            "speeds": physics[:, SPEEDS],
            "clock": np.hstack([np.sin(phase), np.cos(phase)]),
            "velocity": into_body(attitude, physics[:, VELOCITY]),
            "height": physics[:, PLACE][:, 2:] - HEIGHT,
        }

    def _observe(self, now):
        truth = np.hstack([now[name] for name in SENSED | PRIVILEGED], dtype=np.float32)
        noise = NOISE * (2 * self.np_random.random((self.num_envs, len(NOISE)), np.float32) - 1)
        return {"policy": truth[:, : len(NOISE)] + noise, "critic": truth}

    def step(self, action):
        state, substeps = self.state, round(DT / self.model.opt.timestep)
        jerk = action - state["action"]
        targets = (POSE + 0.25 * action)[:, None].repeat(substeps, 1)
        physics, feet = self._pool.rollout(self.model, self._data, state["physics"], targets)
        state["physics"][:], state["feet"][:] = physics[:, -1], feet[:, -1, 2::3] - FOOT
        state["action"][:] = action
        state["age"] += 1

        now = self._measure()
        speed_error = np.linalg.norm(now["velocity"][:, :2] - now["command"][:, :2], axis=1)
        turn_error = np.abs(now["spin"][:, 2] - now["command"][:, 2])
        swing = LIFT * np.maximum(TROT * now["clock"][:, :1], 0)
        costs = [
            (2.0, now["velocity"][:, 2:]),  # bouncing
            (0.05, now["spin"][:, :2]),  # rocking
            (5.0, now["up"][:, :2]),  # leaning
            (50.0, now["height"]),
            (300.0, now["feet"] - swing),  # out of step
            (0.5, now["joints"][:, ::3]),  # splaying
            (0.01, jerk),
        ]
        cost = sum(weight * np.square(x).sum(1) for weight, x in costs)
        tracking = np.exp(-2 * speed_error) + 0.4 * np.exp(-2 * turn_error)
        # Never negative, so that falling is no way out.
        reward = DT * (3 * tracking + 1) * np.exp(-cost / 4)

        fallen = (now["up"][:, 2] < 0.5) | (now["height"][:, 0] < -0.15)
        age = state["age"][:, 0]
        truncated = (age >= EPISODE) & ~fallen
        self._command(age % COMMAND_STEPS == 0)
        # An episode that is cut off is valued under the command that it had.
        now["command"] = np.where(truncated[:, None], now["command"], state["command"])
        obs, info = self._observe(now), {"speed_error": speed_error, "turn_error": turn_error}
        if (ended := fallen | truncated).any():
            info |= {"final_obs": obs, "_final_obs": ended}
            self._begin(ended)
            obs = self._observe(self._measure())
        return obs, reward, fallen, truncated, info

    def state_dict(self):
        """With this, a run resumes exactly."""
        return {**self.state, "rng": self.np_random}

    def load_state_dict(self, state):
        self.state, self.np_random = {k: np.array(state[k]) for k in self.state}, state["rng"]

    def close_extras(self, **_):
        self._pool.close()
