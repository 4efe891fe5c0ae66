"""Does default PPO learn in robot simulators, given nothing but an id and a number of envs?

python benchmarks/simulators.py mjlab|maniskill|playground [--seeds 100 101 102]

Each needs its package, and runs on one thread of a CPU.
"""

import argparse
import time
from typing import Any

import canter

TASKS: dict[str, dict[str, Any]] = {
    "mjlab": {"env": "Mjlab-Cartpole-Balance", "n_envs": 64, "steps": 200_000},
    "maniskill": {"env": "MS-CartpoleBalance-v1", "n_envs": 4, "steps": 20_000},
    "playground": {
        "env": "mujoco_playground:CartpoleBalance",
        "env_kwargs": {"impl": "jax"},
        "n_envs": 64,
        "steps": 200_000,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulator", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    given = parser.parse_args()
    task = TASKS[given.simulator]
    for seed in given.seeds:
        began = time.process_time()
        quiet = {"threads": 1, "workers": 0, "progress": False}
        run = canter.train("ppo", **task, seed=seed, eval_every=task["steps"], **quiet)
        first, last = run.evaluations[0], run.score
        print(
            f"{task['env']}, seed {seed}: return {first.mean:.1f} to {last.mean:.1f}, length "
            f"{first.lengths.mean():.0f} to {last.lengths.mean():.0f}, "
            f"{time.process_time() - began:.0f} s of CPU time",
            flush=True,
        )


if __name__ == "__main__":
    main()
