"""The settings that every library is given, and the stopwatch that times them all alike."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import psutil

ENDLESS = 20_000_000
"""A step budget that no measurement reaches: the stopwatch ends it."""
LR = 3e-4
MAX_GRAD_NORM = 0.5
LEARNING_STARTS = 300
EPSILON = 0.05
"""Constant, since a random action costs some libraries no forward pass."""
TARGET_EVERY = 500
ACTION_NOISE = 0.1


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    batch_size: int
    hidden: tuple[int, ...]
    targets: tuple[float, float]
    """The least that Canter's speed should be: × Stable-Baselines3's, and × the fastest peer's."""
    rollout_steps: int = 2048
    epochs: int = 10
    update_every: int = 1
    buffer_size: int = 200_000
    envs: int = 8

    @property
    def name(self) -> str:
        return f"{self.algorithm}-{self.env}"

    @property
    def is_atari(self) -> bool:
        return self.env.startswith("ALE/")

    @property
    def n_envs(self) -> int:
        return self.envs if self.algorithm == "ppo" else 1

    @property
    def updates_per_step(self) -> float:
        return self.epochs / self.batch_size if self.algorithm == "ppo" else 1 / self.update_every

    @property
    def warm_up(self) -> int:
        """The step by which every kind of update has run many times, and so been compiled."""
        if self.algorithm != "ppo":
            return LEARNING_STARTS + 52
        return self.rollout_steps * (1 if self.is_atari else 2)

    def make_env(self) -> Any:
        """The env that ``canter.train`` makes of this id, without importing Canter."""
        import gymnasium

        if not self.is_atari:
            return gymnasium.make(self.env)
        game = gymnasium.make(f"ale_py:{self.env}", frameskip=1, obs_type="grayscale")
        return gymnasium.wrappers.FrameStackObservation(
            gymnasium.wrappers.AtariPreprocessing(game), 4
        )


_PONG = Workload("ppo", "ALE/Pong-v5", 256, (), (1.3, 1.1), rollout_steps=1024, epochs=4)
WORKLOADS = (
    Workload("ppo", "CartPole-v1", 64, (64, 64), (9, 4)),
    Workload("ppo", "HalfCheetah-v5", 64, (64, 64), (6, 3)),
    Workload("dqn", "CartPole-v1", 64, (64, 64), (9, 9)),
    Workload("sac", "Pendulum-v1", 100, (64, 64), (8, 2)),
    Workload("sac", "HalfCheetah-v5", 256, (256, 256), (2.5, 1.2)),
    Workload("td3", "HalfCheetah-v5", 256, (256, 256), (1.6, 1.2)),
    _PONG,
    replace(_PONG, algorithm="dqn", batch_size=32, update_every=4, buffer_size=50_000),
)


def peak_memory() -> int:
    """Bytes: this process's largest resident size, plus what each child now holds alone."""
    children = psutil.Process().children(recursive=True)
    with open("/proc/self/status") as status:
        own = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return 1024 * own + sum(child.memory_full_info().uss for child in children)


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
            self.reading["memory"] = peak_memory()
        return bool(self.reading)
