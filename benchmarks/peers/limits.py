"""The speed that a library would have if only the env and BLAS's matrix products took time.

It is no strict bound: on some processors, Canter's own products are faster than BLAS's.
"""

import functools
import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import gymnasium

from peers.workloads import Workload

NATURE_CNN = [
    20 * 20 * 32 * 8 * 8 * 4,
    9 * 9 * 64 * 4 * 4 * 32,
    7 * 7 * 64 * 3 * 3 * 64,
    3136 * 512,
]
"""Multiply-adds in each layer, for one observation."""


@functools.cache
def product_rate(threads: int | None = None) -> float:
    """Multiply-adds a second: the best of large square products, by default on all the cores."""
    env = {name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")}
    env |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    here = os.path.dirname(os.path.dirname(__file__))
    return float(subprocess.check_output([sys.executable, "-m", __name__], env=env, cwd=here))


def _product_rate_here(size: int = 1024) -> float:
    """PyTorch's BLAS or NumPy's, whichever suits this processor."""
    import numpy as np
    import torch

    best, tensors = math.inf, torch.randn(3, size, size)
    for multiply, (a, b, out) in ((np.matmul, tensors.numpy()), (torch.mm, tensors)):
        for _ in range(30):
            start = time.perf_counter()
            multiply(a, b, out=out)
            best = min(best, time.perf_counter() - start)
    return size**3 / best


def env_seconds(env: Any, steps: int = 200, repeats: int = 5) -> float:
    """For one step of one env, in this process: the best of some stretches of random actions."""
    is_vector, best = isinstance(env, gymnasium.vector.VectorEnv), math.inf
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(repeats):
        actions, spent = [env.action_space.sample() for _ in range(steps)], 0.0
        for action in actions:
            start = time.perf_counter()
            _, _, terminated, truncated, _ = env.step(action)
            spent += time.perf_counter() - start
            if not is_vector and (terminated or truncated):
                env.reset()
        best = min(best, spent / steps)
    return best / (env.num_envs if is_vector else 1)


def multiply_adds(workload: Workload, obs: int, actions: int) -> float:
    """The fewest that one env step takes, with its share of the updates."""

    def layers(inputs: int, outputs: int) -> list[int]:
        if workload.is_atari:
            return [*NATURE_CNN, 512 * outputs]
        return [a * b for a, b in pairwise([inputs, *workload.hidden, outputs])]

    def trained(network: Sequence[int]) -> int:  # the first layer's input needs no gradient
        return 3 * sum(network) - network[0]

    rows = workload.batch_size * workload.updates_per_step
    if workload.algorithm == "ppo":
        apart = [layers(obs, actions), layers(obs, 1)]
        networks = [layers(obs, actions + 1)] if workload.is_atari else apart
        return sum(sum(network) + rows * trained(network) for network in networks)
    actor = layers(obs, 2 * actions if workload.algorithm == "sac" else actions)
    if workload.algorithm == "dqn":
        return sum(actor) + rows * (sum(actor) + trained(actor))
    critic = layers(obs + actions, 1)
    for_critics = sum(actor) + 2 * sum(critic) + 2 * trained(critic)
    if workload.algorithm == "sac":
        return sum(actor) + rows * (for_critics + trained(actor) + 4 * sum(critic))
    return sum(actor) + rows * (for_critics + (trained(actor) + 2 * sum(critic)) / 2)


def limit(workload: Workload, env: Any) -> dict[str, float]:
    """Steps a second, with the two times that make it up. A compiled env counts as free."""
    obs, action = (
        getattr(env, f"single_{name}", getattr(env, name))
        for name in ("observation_space", "action_space")
    )
    actions = int(action.n) if hasattr(action, "n") else action.shape[0]
    rate, stepping = product_rate(workload.threads), 0.0 if workload.is_port else env_seconds(env)
    products = multiply_adds(workload, math.prod(obs.shape), actions) / rate
    parts = {"env_seconds": stepping, "product_seconds": products, "gflops": 2e-9 * rate}
    return {"speed": 1 / (stepping + products), **parts}


if __name__ == "__main__":
    print(_product_rate_here())
