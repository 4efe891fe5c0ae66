"""What does a step cost at which every env of a simulator ends, beside one at which none does?

python benchmarks/episode_ends.py [--envs 4096]

The env does next to nothing, so the times are Canter's own. `keeping` adds what training then does
with the episodes: their rows in episodes.csv, and their part in the metrics.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

import canter

LENGTH = 10


class Simulator:
    single_observation_space = Box(-np.inf, np.inf, (48,))
    single_action_space = Box(-np.inf, np.inf, (12,))

    def __init__(self, count: int, terminates: bool) -> None:
        self.metadata = {"autoreset_mode": "same_step"}
        self.num_envs, self._terminates = count, terminates
        self._obs, self._ones = torch.zeros(count, 48), torch.ones(count)

    def reset(self, seed: int | None = None) -> Any:
        self._steps = 0
        return self._obs, {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        ends = self._ones * (self._steps % LENGTH == 0) > 0
        info = {"final_obs": self._obs, "is_success": ends, "cost": self._ones}
        return self._obs, self._ones, ends & self._terminates, ends & (not self._terminates), info


def medians(seconds: list[float]) -> str:
    ends = statistics.median(seconds[LENGTH - 1 :: LENGTH])
    other = statistics.median(x for k, x in enumerate(seconds, 1) if k % LENGTH)
    return f"{1e3 * ends:6.2f} ms against {1e3 * other:.2f} ms, {ends / other:.1f} times"


def stepping(count: int, terminates: bool) -> list[float]:
    action, seconds = (torch.zeros(count, 12),), []
    with canter.make_envs(Simulator(count, terminates), step_keys=["cost"]) as envs:
        for _ in range(20 * LENGTH):
            began = time.perf_counter()
            envs.step(action)
            seconds.append(time.perf_counter() - began)
    return seconds


def keeping(count: int) -> list[float]:
    """From one of the env's steps to the next, in a run that takes no update before its end."""
    env, times, steps = Simulator(count, True), [], (20 * LENGTH + 1) * count
    step = env.step
    env.step = lambda action: (times.append(time.perf_counter()), step(action))[1]
    with tempfile.TemporaryDirectory() as folder:
        algorithm = canter.PPO(rollout_steps=steps, batch_size=steps // 64, epochs=1)
        settings = {"eval_episodes": 0, "checkpoint_every": 0, "progress": False}
        canter.train(algorithm, env, steps=steps, out=Path(folder, "run"), **settings)
    return np.diff(times).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=4096)
    count = parser.parse_args().envs
    torch.set_num_threads(1)
    print("terminated", medians(stepping(count, True)))
    print("truncated ", medians(stepping(count, False)))
    print("keeping   ", medians(keeping(count)))
