"""Whether worker processes would pay."""

import contextlib
import pickle
import time

from canter.core.limits import cores
from canter.envs.config import EnvConfig
from canter.envs.masks import first_legal, joint_action
from canter.envs.single.local import LocalEnvs
from canter.envs.single.step_arrays import StepArrays

CHEAP_STEP = 50e-6
"""Seconds. Envs that step faster stay in this process, however many there are."""
ROUND_TRIP = 120e-6
"""Seconds that each worker adds to a step."""
START = 4.0
"""Seconds that workers must save over a run. They take that long to start if they load PyTorch."""


def suitable_workers(step_seconds: float, n_envs: int, steps: int | None = None) -> int:
    """The number of workers that takes these envs through ``steps`` soonest, or 0."""
    if step_seconds < CHEAP_STEP:
        return 0

    def seconds(workers: int) -> float:
        start = START * n_envs / steps if workers and steps else 0.0
        return -(-n_envs // max(workers, 1)) * step_seconds + ROUND_TRIP * workers**0.5 + start

    return min([0, *range(2, min(cores(), n_envs) + 1)], key=seconds)


def _fastest_step(local: LocalEnvs, arrays: StepArrays) -> float:
    """The least of a few timings, which is the one that other programs disturbed least."""
    fastest, deadline = float("inf"), time.perf_counter() + 0.05
    for _ in range(12):
        action = first_legal(arrays.spec.action, arrays.mask[0], 1)
        if arrays.spec.game:
            action = joint_action(arrays.spec.game, arrays.obs[0], first_legal)
        start = time.perf_counter()
        local.step(action, 0)
        fastest = min(fastest, time.perf_counter() - start)
        if fastest < CHEAP_STEP or time.perf_counter() > deadline:
            break
    return fastest


def choose_workers(config: EnvConfig, steps: int | None) -> int:
    """Time a spare env, made as a worker would make it. Any doubt means no workers."""
    try:
        spare: EnvConfig = pickle.loads(config.source.send(config))
        with contextlib.closing(LocalEnvs(spare._replace(n_envs=1), range(1))) as local:
            spare.source.lender.stop_watching()  # which takes longer than a cheap step
            seconds = _fastest_step(local, local.open()[1])
    except Exception:
        return 0  # The real envs will run into the same thing, and report it with its step.
    return suitable_workers(seconds, config.n_envs, steps)
