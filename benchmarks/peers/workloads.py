"""The settings that every library is given, and the stopwatch that times them all alike."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import psutil

ENDLESS = 1_000_000_000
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
    rollout_steps: int = 2048
    epochs: int = 10
    update_every: int = 1
    buffer_size: int = 200_000
    envs: int = 8
    activation: str = "tanh"
    """PPO's, as are the next two. The other algorithms have ReLU."""
    entropy_coef: float = 0.0
    value_clip: float | None = None
    threads: int | None = None
    """For every library, where it is not each one's best."""

    @property
    def name(self) -> str:
        return f"{self.algorithm}-{self.env}"

    @property
    def original(self) -> str:
        """The id that the peers get."""
        return self.env.removeprefix("canter/")

    @property
    def is_port(self) -> bool:
        return self.env != self.original

    @property
    def is_wide(self) -> bool:
        return max(self.hidden, default=0) >= 256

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

    @property
    def report_every(self) -> int:
        """Steps between a fast library's looks at the stopwatch: some tens of milliseconds."""
        if self.algorithm == "ppo":
            return self.rollout_steps * (
                max(32_768 // self.rollout_steps, 1) if self.is_port else 1
            )
        return 32 if self.is_wide or self.is_atari else 512

    def make_env(self) -> Any:
        """The env that ``canter.train`` makes of the original id, without importing Canter."""
        import gymnasium

        if not self.is_atari:
            return gymnasium.make(self.original)
        game = gymnasium.make(f"ale_py:{self.env}", frameskip=1, obs_type="grayscale")
        return gymnasium.wrappers.FrameStackObservation(
            gymnasium.wrappers.AtariPreprocessing(game), 4
        )


_RLTOOLS = Workload("ppo", "Pendulum-v1", 256, (64, 64), 4096, epochs=2, envs=4, activation="relu")
"""The recipe of RLtools' own benchmark, as is SAC's on Pendulum."""
_SAC = Workload("sac", "Pendulum-v1", 100, (64, 64))
_PONG = Workload("ppo", "ALE/Pong-v5", 256, (), rollout_steps=1024, epochs=4)
WORKLOADS = (
    replace(_RLTOOLS, env="canter/Pendulum-v1", threads=1),
    replace(_SAC, env="canter/Pendulum-v1", threads=1),
    _RLTOOLS,
    Workload("ppo", "CartPole-v1", 64, (64, 64)),
    Workload("ppo", "HalfCheetah-v5", 64, (64, 64)),
    Workload("dqn", "CartPole-v1", 64, (64, 64)),
    _SAC,
    Workload("sac", "HalfCheetah-v5", 256, (256, 256)),
    Workload("td3", "HalfCheetah-v5", 256, (256, 256)),
    _PONG,
    replace(_PONG, algorithm="dqn", batch_size=32, update_every=4, buffer_size=50_000),
)
BY_NAME = {workload.name: workload for workload in WORKLOADS}


def confine_jax(threads: int | None) -> None:
    """JAX has no setting for its thread count, and uses the cores that it finds as it starts."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ["JAX_PLATFORMS"] = "cpu"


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
