"""Kill runs with SIGKILL at random moments, and check that each ends with an unbroken run's bits.

python benchmarks/crash.py [--kills 100] [--worker-kills 20]

Each attempt is a fork of a process that has only imported Canter, which saves start-up time.
Checkpoints are frequent, and every other kill waits until one is being written.
"""

import argparse
import logging
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import canter

SMALL = {"hidden": (32, 32), "normalize_obs": True, "lr": canter.Linear(1e-3, 1e-4)}
REPLAY = {
    **SMALL,
    "batch_size": 32,
    "buffer_size": 1500,
    "random_steps": 200,
    "learning_starts": 200,
}
TASKS = {
    "ppo": (canter.PPO(rollout_steps=128, epochs=4, **SMALL), "CartPole-v1", 20_000, 128),
    "dqn": (canter.DQN(n_step=3, **REPLAY), "CartPole-v1", 6_000, 50),
    "sac": (canter.SAC(**REPLAY), "Pendulum-v1", 3_000, 30),
}
COMPARED = (
    "policy.safetensors",
    "best.safetensors",
    "evaluations.csv",
    "episodes.csv",
    "scores.csv",
)


def train(name: str, out: Path, workers: int) -> None:
    logging.getLogger("canter").addFilter(lambda record: "restart" not in record.getMessage())
    algorithm, env, steps, period = TASKS[name]
    settings = {"steps": steps, "n_envs": 2, "eval_episodes": 2, "eval_max_steps": 500}
    canter.train(
        algorithm,
        env,
        out=out,
        if_exists="resume",
        workers=workers,
        checkpoint_every=period,
        progress=False,
        **settings,
    )


def start(name: str, out: Path, workers: int = 0) -> multiprocessing.process.BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=train, args=(name, out, workers))
    process.start()
    return process


def is_writing(out: Path) -> bool:
    return any((out / "checkpoints").rglob(".*"))


def kill_runs(name: str, out: Path, kills: int, rng: random.Random, tally: Counter) -> None:
    """Kill and resume until the run is done. After ``kills``, let it finish."""
    while True:
        process = start(name, out)
        in_a_write = rng.random() < 0.5
        process.join(rng.uniform(0.05, 1.2) if tally["run"] < kills else None)
        while in_a_write and process.is_alive() and not is_writing(out):
            time.sleep(0.0002)
        process.kill()
        process.join()
        if process.exitcode == 0:
            return
        if process.exitcode != -9:
            sys.exit(f"{name} failed by itself, with exit code {process.exitcode}")
        tally["run"] += 1
        tally["during a write"] += is_writing(out)


def kill_workers(name: str, out: Path, kills: int, rng: random.Random, tally: Counter) -> None:
    process = start(name, out, workers=2)
    while process.is_alive() and not (out / "policy.safetensors").exists():
        time.sleep(0.01)
    while tally["worker"] < kills:
        process.join(rng.uniform(0.8, 1.6))
        if not process.is_alive():
            break
        try:
            rng.choice(psutil.Process(process.pid).children()).kill()
        except (IndexError, psutil.NoSuchProcess):
            continue  # the run is closing its workers
        tally["worker"] += 1
    process.join()
    if process.exitcode:
        sys.exit(f"{name} did not survive the death of a worker")


def contents(out: Path) -> list[object]:
    untimed = [row for row in (out / "metrics.csv").read_text().split() if ",time/" not in row]
    return [untimed, *((out / file).read_bytes() for file in COMPARED)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--worker-kills", type=int, default=20)
    arguments, rng, failures = parser.parse_args(), random.Random(0), 0
    print("| algorithm | runs | kills | of those, in a write | workers killed | runs that differ |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for index, name in enumerate(TASKS):
            start(name, Path(scratch, name)).join()
            unbroken, tally = contents(Path(scratch, name)), Counter[str]()
            plans = (
                (kill_runs, "run", arguments.kills),
                (kill_workers, "worker", arguments.worker_kills),
            )
            for attack, kind, total in plans:
                share = len(range(index, total, len(TASKS)))
                while tally[kind] < share:
                    tally["runs"] += 1
                    out = Path(scratch, f"{name}-{tally['runs']}")
                    attack(name, out, share, rng, tally)
                    tally["different"] += contents(out) != unbroken
            row = [tally[key] for key in ("runs", "run", "during a write", "worker", "different")]
            print("|", name, "|", " | ".join(map(str, row)), "|", flush=True)
            failures += tally["different"]
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
