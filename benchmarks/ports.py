"""Do policies that learn on Canter's ports score the same on Gymnasium's envs?

    python benchmarks/ports.py --json benchmarks/results/ports.json

Each port is trained with its preset, and each final policy plays both forms of the env. The two
draw different starts from a seed, so their difference is given with its standard error. Gymnasium's
is then played again from the port's starts, which leaves only the difference of the dynamics.
"""

import argparse
import math
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from peers.summary import keep, markdown

import canter
from canter.core.limits import cores
from canter.core.seeds import HELD_OUT_SEEDS
from canter.envs.registry import PORTS

SEEDS = (100, 101, 102)
FORMS = ("port", "Gymnasium")
PAIRED = "Gymnasium from the port's starts"


class PortsStarts(gymnasium.Wrapper):
    def __init__(self, port: str) -> None:
        super().__init__(gymnasium.make(PORTS[port]))
        self._port = gymnasium.make(port).unwrapped

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.env.reset(seed=seed)
        obs, info = self._port.reset(seed=seed)
        self.unwrapped.state = np.array([float(x) for x in self._port.state.values()])
        return obs, info


def reading(run: Any, episodes: int) -> dict[str, Any]:
    policy = canter.load(run.path)
    seeds = HELD_OUT_SEEDS[run.seed * episodes :][:episodes]  # so that errors are independent
    found = {"workload": f"{run.label}-{run.env}", "seed": run.seed, "steps": policy.clock.step}
    envs = run.env, PORTS[run.env], partial(PortsStarts, run.env)
    for form, env in zip((*FORMS, PAIRED), envs, strict=True):
        returns = [x.total_reward for x in canter.evaluate(policy, env, seeds=seeds).episodes]
        error = statistics.stdev(returns) / math.sqrt(episodes)
        found[form] = {"mean": statistics.mean(returns), "error": error}
    return found


def row(readings: list[dict[str, Any]]) -> dict[str, str]:
    algorithm, _, env = readings[0]["workload"].partition("-")
    cells = {"env": env, "algorithm": algorithm.upper(), "steps": f"{readings[0]['steps']:,}"}
    for form in FORMS:
        cells[f"{form}, by seed"] = ", ".join(f"{each[form]['mean']:.1f}" for each in readings)
    gap = statistics.mean(each["port"]["mean"] - each["Gymnasium"]["mean"] for each in readings)
    error = math.hypot(*(each[x]["error"] for each in readings for x in FORMS)) / len(readings)
    paired = statistics.mean(each["port"]["mean"] - each[PAIRED]["mean"] for each in readings)
    return cells | {
        "difference": f"{gap:+.1f} ± {error:.1f}",
        "from equal starts": f"{paired:+.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--envs", nargs="+", default=list(PORTS), choices=PORTS, metavar="ID")
    add("--algorithm", default="ppo", help="PPO has a preset for each")
    add("--seeds", nargs="+", type=int, default=SEEDS)
    add("--episodes", type=int, default=200, help="for each policy on each form")
    add("--jobs", type=int, default=cores())
    add("--json", type=Path, metavar="FILE", help="keep the readings here, beside other envs'")
    arguments = parser.parse_args()
    if arguments.episodes < 2:
        parser.error("--episodes must be at least 2")
    settings = {"seeds": arguments.seeds, "jobs": arguments.jobs, "compile": True}
    rows = []
    with tempfile.TemporaryDirectory() as out:
        swept = canter.sweep(
            arguments.algorithm, arguments.envs, out=out, eval_episodes=0, **settings
        )
        if swept.failed:
            sys.exit(str(swept))
        for env in arguments.envs:
            readings = [reading(run, arguments.episodes) for run in swept.runs if run.env == env]
            keep(arguments.json, readings)
            rows.append(row(readings))
    print(markdown(rows))


if __name__ == "__main__":
    main()
