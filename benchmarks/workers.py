"""How fast 8 HalfCheetah-v5 envs step in Canter, in Gymnasium and in Stable-Baselines3.

    python benchmarks/workers.py [--workers 2] [--steps 2000] [--rounds 7] [--pause 0]

The contenders take turns, so that a drift in the machine's speed falls on all alike. Start-up is
not timed. Needs the ``mujoco`` extra and Stable-Baselines3.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from canter.core.limits import cores
from canter.envs import make_envs

IN_PROCESS = "Canter, in process"


def contenders(
    stack: contextlib.ExitStack, env: str, n_envs: int, workers: int
) -> dict[str, Callable[[Any], Any]]:
    """For each, the function that steps every env once."""
    factories: list[Any] = [partial(gym.make, env)] * n_envs
    asynchronous = stack.enter_context(contextlib.closing(gym.vector.AsyncVectorEnv(factories)))
    asynchronous.reset(seed=0)
    # Imported only now, so that Gymnasium's forked workers do not carry PyTorch.
    from stable_baselines3.common.vec_env import SubprocVecEnv

    subprocesses = stack.enter_context(contextlib.closing(SubprocVecEnv(factories)))
    subprocesses.reset()
    local = stack.enter_context(make_envs(env, n_envs, workers=0))
    pooled = stack.enter_context(make_envs(env, n_envs, workers=workers))
    return {
        IN_PROCESS: lambda action: local.step((action,)),
        f"Canter, {workers} workers": lambda action: pooled.step((action,)),
        "Gymnasium AsyncVectorEnv": asynchronous.step,
        "SB3 SubprocVecEnv": subprocesses.step,
    }


def rate(step: Callable[[Any], Any], actions: Any, pause: float) -> float:
    """Env steps per second."""
    start = time.perf_counter()
    for action in actions:
        step(action)
        until = time.perf_counter() + pause
        while time.perf_counter() < until:
            pass
    return float(actions.shape[0] * actions.shape[1] / (time.perf_counter() - start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--n-envs", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2000, help="vector steps in each turn")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--pause", type=float, default=0, help="µs of work between steps")
    options = parser.parse_args()

    with gym.make(options.env) as one:
        space = gym.vector.utils.batch_space(one.action_space, options.n_envs)
    space.seed(0)
    actions = np.array([space.sample() for _ in range(options.steps)])
    with contextlib.ExitStack() as stack:
        steps = contenders(stack, options.env, options.n_envs, options.workers)
        rates: dict[str, list[float]] = {name: [] for name in steps}
        for step in steps.values():
            rate(step, actions[:50], 0)
        for _ in range(options.rounds):
            for name, step in steps.items():
                rates[name].append(rate(step, actions, options.pause / 1e6))

    print(f"{options.n_envs} {options.env} envs, {cores()} cores, median of {options.rounds} turns")
    print(f"{'':26}{'steps/s':>9}{'slowest':>9}{'fastest':>9}{'ratio':>7}")
    for name, found in rates.items():
        median = statistics.median(found)
        ratio = median / statistics.median(rates[IN_PROCESS])
        print(f"{name:26}{median:9,.0f}{min(found):9,.0f}{max(found):9,.0f}{ratio:7.2f}")


if __name__ == "__main__":
    main()
