"""PPO on Gymnasium's native vector CartPole with 1,024 envs, against the machine's limit.

    python benchmarks/vector_env.py [--seeds 0 1 2] [--hidden 64 64]

Each run is timed from the end of its second round to its last, and then plays 100 episodes.
"""

import argparse
import statistics
import time
from dataclasses import replace
from typing import Any

import gymnasium
from peers import limits, with_canter
from peers.workloads import Workload

import canter

N_ENVS, STEPS = 1024, 2_000_000
WORKLOAD = Workload(
    "ppo", "CartPole-v1", 2048, (64, 64), rollout_steps=16 * N_ENVS, epochs=8, envs=N_ENVS
)


def make_env() -> Any:
    return gymnasium.make_vec(WORKLOAD.env, N_ENVS, vectorization_mode="vector_entry_point")


def train(workload: Workload, seed: int) -> tuple[float, float]:
    """Steps a second, and the score."""
    marks = []

    class Timing:
        def on_round(self, context: Any) -> None:
            marks.append((time.perf_counter(), context.step))

    algorithm = replace(with_canter.algorithm(workload), lr=canter.Linear(2e-3, 0), gamma=0.98)
    settings = {"steps": STEPS, "seed": seed, "compile": True, "callbacks": [Timing()]}
    run = canter.train(algorithm, make_env, **with_canter.UNWATCHED, **settings)
    (start, first), (end, last) = marks[1], marks[-2]  # the last round is a short one
    return (last - first) / (end - start), canter.evaluate(run.policy, WORKLOAD.env, 100).mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--hidden", nargs="+", type=int, default=WORKLOAD.hidden)
    arguments = parser.parse_args()
    workload = replace(WORKLOAD, hidden=tuple(arguments.hidden))
    speeds, scores = zip(*(train(workload, seed) for seed in arguments.seeds), strict=True)
    limit = limits.limit(workload, make_env())
    share = statistics.median(speeds) / limit["speed"]
    for speed, score in zip(speeds, scores, strict=True):
        print(f"{speed:,.0f} steps/s, score {score:.1f}")
    print(
        f"The limit is {limit['speed']:,.0f} steps/s: {1e6 * limit['env_seconds']:.2f} µs of env "
        f"and {1e6 * limit['product_seconds']:.2f} µs of products at {limit['gflops']:.0f} GFLOP/s."
        f"\nThe median run reaches {share:.0%} of it."
    )


if __name__ == "__main__":
    main()
