"""PPO on the quadruped of `examples/`, beside rsl_rl with equal settings.

python benchmarks/legged.py learning   # seeds 100 to 102, into results/legged.json
python benchmarks/legged.py speed      # a few rounds of each, into results/legged_speed.json

Each run has a process of its own. Time outside the simulator is all that is not `env.step`.
"""

import argparse
import dataclasses
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from records import RESULTS, cpu_seconds

import canter

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import quadruped

LIBRARIES, SEEDS, DEPTH, WARM_UP = ("canter", "rsl_rl"), (100, 101, 102), 24, 2
LARGE = {"hidden": (512, 256, 128), "rollout_steps": DEPTH * 1024, "batch_size": DEPTH * 256}
CASES = {  # changes to the example's options, and the rounds that are timed
    "the example": ({}, 6),
    "no symmetry": ({"symmetry": None}, 6),
    "1,024 envs, 512x256x128": ({**LARGE, "symmetry": None}, 1),
}


def clocks():
    return np.array([time.process_time(), time.perf_counter()])


class Timed(quadruped.Quadruped):
    """It notes, at each step, the CPU and wall seconds so far that were spent outside `step`."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.inside, self.outside, self.rewards = np.zeros(2), [], []

    def step(self, action):
        self.outside.append((start := clocks()) - self.inside)
        result = super().step(action)
        self.rewards.append(result[1].mean())
        self.inside = self.inside + clocks() - start
        return result


def train(library, ppo, env, seed, rounds, threads):
    """Returns the greedy policy. Neither library writes or evaluates anything."""
    if library == "canter":
        settings = {"eval_episodes": 0, "progress": False, "compile": True, "threads": threads}
        steps = rounds * ppo.rollout_steps
        return canter.train(ppo, env, steps=steps, seed=seed, **settings).policy.act
    from peers.with_rsl_rl import as_tensors, runner_like

    torch.set_num_threads(threads)
    runner = runner_like(ppo, env, seed)
    runner.learn(rounds)
    policy = runner.get_inference_policy()
    return lambda obs: policy(as_tensors(obs)).detach().numpy()


def learning_run(library, seed, threads):
    """All of the time counts, with imports, building and any compiling."""
    ppo = quadruped.PPO
    env, rounds = Timed(ppo.rollout_steps // DEPTH), quadruped.STEPS // ppo.rollout_steps
    start = np.array([cpu_seconds(), time.perf_counter()])
    act = train(library, ppo, env, seed, rounds, threads)
    outside = np.array([cpu_seconds(), time.perf_counter()]) - start - env.inside
    assert len(env.rewards) == rounds * DEPTH
    tenths = [quadruped.EPISODE * x.mean() for x in np.array_split(np.array(env.rewards), 10)]
    return {
        "library": library,
        "seed": seed,
        "steps": rounds * ppo.rollout_steps,
        **quadruped.tracking(act),
        **dict(zip(("outside_cpu", "outside_wall"), outside, strict=True)),
        **dict(zip(("simulator_cpu", "simulator_wall"), env.inside, strict=True)),
        "training_return_by_tenth": [round(x, 2) for x in tenths],
    }


def speed_run(library, case, threads):
    """Microseconds outside the simulator for each env step, over whole rounds after a warm-up."""
    changes, rounds = CASES[case]
    ppo, warm_up = dataclasses.replace(quadruped.PPO, **changes), min(WARM_UP, rounds)
    env = Timed(ppo.rollout_steps // DEPTH)
    train(library, ppo, env, 0, warm_up + rounds + 1, threads)
    spent = env.outside[(warm_up + rounds) * DEPTH] - env.outside[warm_up * DEPTH]
    return (1e6 * spent / (rounds * ppo.rollout_steps)).tolist()


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def learning(path, threads):
    """It adds the runs that the file lacks."""
    rows = json.loads(path.read_text()) if path.exists() else []
    for library in reversed(LIBRARIES):
        for seed in SEEDS:
            if not any((row["library"], row["seed"]) == (library, seed) for row in rows):
                rows.append(apart(learning_run, library, seed, threads))
                path.write_text(json.dumps(rows, indent=1) + "\n")
    print("standing still", quadruped.tracking(quadruped.stand_still))
    for name in [*rows[0]][3:]:
        for library in LIBRARIES:
            values = np.array([row[name] for row in rows if row["library"] == library])
            each = values.round(3) if values.ndim == 1 else ""
            print(f"{name:25}{library:8}", values.mean(0).round(3), each)


def speed(path, threads, repeats):
    """The libraries take turns, and the medians count."""
    table = {}
    for case in CASES:
        runs = [[apart(speed_run, x, case, threads) for x in LIBRARIES] for _ in range(repeats)]
        for column, clock in enumerate(("cpu", "wall")):
            ours, theirs = (statistics.median(run[x][column] for run in runs) for x in (0, 1))
            found = {"canter_us": ours, "rsl_rl_us": theirs, "ratio": theirs / ours}
            table[f"{case}, {clock}"] = found = {k: round(x, 2) for k, x in found.items()}
            print(f"{case}, {clock}: {found}", flush=True)
    path.write_text(json.dumps({"threads": threads, **table}, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["learning", "speed"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    if given.mode == "learning":
        learning(given.results / "legged.json", given.threads)
    else:
        speed(given.results / "legged_speed.json", given.threads, given.repeats)
