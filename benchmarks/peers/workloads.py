"""The settings that every library is given, and the stopwatch that times them all alike."""

import time
from collections.abc import Callable
from dataclasses import dataclass

ENDLESS = 20_000_000
"""A step budget that no measurement reaches: the stopwatch ends it."""
LR = 3e-4
ROLLOUT_STEPS = 2048
EPOCHS = 10
MAX_GRAD_NORM = 0.5
BUFFER_SIZE = 200_000
LEARNING_STARTS = 300
EPSILON = 0.05
"""Constant, since a random action costs some libraries no forward pass."""
TARGET_PERIOD = 500
ACTION_NOISE = 0.1


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    batch_size: int
    hidden: tuple[int, int]
    target: float
    """The least that Canter's speed should be, as a multiple of Stable-Baselines3's."""

    @property
    def name(self) -> str:
        return f"{self.algorithm}-{self.env}"

    @property
    def n_envs(self) -> int:
        return 8 if self.algorithm == "ppo" else 1

    @property
    def updates_per_step(self) -> float:
        return EPOCHS / self.batch_size if self.algorithm == "ppo" else 1.0

    @property
    def warm_up(self) -> int:
        """The step by which every kind of update has run many times, and so been compiled."""
        return 2 * ROLLOUT_STEPS if self.algorithm == "ppo" else LEARNING_STARTS + 50


WORKLOADS = (
    Workload("ppo", "CartPole-v1", 64, (64, 64), target=5),
    Workload("ppo", "HalfCheetah-v5", 64, (64, 64), target=3.5),
    Workload("dqn", "CartPole-v1", 64, (64, 64), target=5),
    Workload("sac", "Pendulum-v1", 100, (64, 64), target=5),
    Workload("sac", "HalfCheetah-v5", 256, (256, 256), target=1.5),
    Workload("td3", "HalfCheetah-v5", 256, (256, 256), target=1.25),
)


class Stopwatch:
    """Times whole rounds: from the first boundary after the warm-up, for at least ``seconds``."""

    def __init__(self, warm_up: int, seconds: float) -> None:
        self._warm_up = warm_up
        self._seconds = seconds
        self._start: tuple[float, int, int] | None = None
        self.reading: dict[str, float] = {}

    def finished(self, step: int, count_updates: Callable[[], int]) -> bool:
        """Call between rounds. Updates are counted before the clock is read, since counting
        waits for any that are still running."""
        if self._start is None:
            if step >= self._warm_up:
                updates = count_updates()
                self._start = (time.perf_counter(), step, updates)
        elif not self.reading and time.perf_counter() - self._start[0] >= self._seconds:
            updates = count_updates() - self._start[2]
            seconds = time.perf_counter() - self._start[0]
            self.reading = {"seconds": seconds, "steps": step - self._start[1], "updates": updates}
        return bool(self.reading)
