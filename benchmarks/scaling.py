"""What overlap and a second rank bring, on an idle machine with two cores.

python benchmarks/scaling.py overlap|ranks|learning|exchange [--seeds 0 1 2] [--epochs 20]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

import canter
from canter.engine.distributed.ranks import Ranks

QUIET = {"eval_every": 0, "progress": False, "threads": 1}


class Speed:
    """Steps per second from ``start`` on, when all has been compiled."""

    def __init__(self, start: int) -> None:
        self.start, self.first = start, None

    def on_round(self, context: Any) -> None:
        self.last = time.perf_counter(), context.step
        if self.first is None and context.step >= self.start:
            self.first = self.last

    @property
    def rate(self) -> float:
        return (self.last[1] - self.first[1]) / (self.last[0] - self.first[0])


def overlap(seeds: list[int], epochs: int) -> None:
    """PPO on HalfCheetah. With 20 epochs, a round's updates take about as long as its steps."""
    ways = {"in line": {"workers": 0}, "2 workers": {"workers": 2}, "overlap": {"overlap": True}}
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for seed in seeds:
        for name, settings in ways.items():
            speed = Speed(8192)
            steps = 40_960 if name == "2 workers" else 204_800  # workers change no score
            run = canter.train(
                canter.PPO(
                    lr=canter.Linear(3e-4, 0),
                    epochs=epochs,
                    value_coef=0.25,
                    recompute_advantage=True,
                    normalize_advantage=False,
                ),
                "HalfCheetah-v5",
                steps=steps,
                seed=seed,
                compile=True,
                callbacks=[speed],
                eval_episodes=0 if name == "2 workers" else 16,
                **QUIET,
                **settings,
            )
            rates[name].append(speed.rate)
            spent = {x: run.metrics[f"time/{x}"][-1][1] for x in ("env", "acting", "update")}
            score = f"{run.score.mean:.0f}" if run.score else "as in line"
            print(f"seed {seed}, {name}: {speed.rate:,.0f} steps/s, score {score},", end=" ")
            print(
                ", ".join(f"{part} {seconds:.1f} s" for part, seconds in spent.items()), flush=True
            )
    for name, own in rates.items():
        ratio = statistics.median(a / b for a, b in zip(own, rates["in line"], strict=True))
        print(f"{name}: {statistics.median(own):,.0f} steps/s, {ratio:.2f} times in line")


def sac_speed(seeds: list[int]) -> Any:
    size = Ranks.join(300).size
    speed, sac = Speed(1000 + 100 * size), canter.SAC(buffer_size=10_000)
    settings = {"steps": 1000 + 900 * size, "compile": True, "eval_episodes": 0, "workers": 0}
    canter.train(sac, "HalfCheetah-v5", callbacks=[speed], **QUIET, **settings)
    return speed.rate


def scores(seeds: list[int]) -> Any:
    tasks = (("ppo", "CartPole-v1", 100_000), ("sac", "Pendulum-v1", 12_000))
    settings = {"eval_episodes": 50, "workers": 0, **QUIET}
    return {
        name: [
            round(canter.train(name, env, steps=steps, seed=seed, **settings).score.mean)
            for seed in seeds
        ]
        for name, env, steps in tasks
    }


def halved_scores(seeds: list[int]) -> Any:
    """PPO's preset shared out between two ranks, so that each update is the same as on one."""
    ppo = canter.preset("ppo", "CartPole-v1", rollout_steps=128, batch_size=128)
    settings = {"steps": 100_000, "n_envs": 4, "eval_episodes": 50, "workers": 0, **QUIET}
    return [round(canter.train(ppo, "CartPole-v1", seed=x, **settings).score.mean) for x in seeds]


def exchange_times(seeds: list[int]) -> Any:
    ranks, times = Ranks.join(300), {}
    for size in (1, 10_000, 100_000, 1_000_000):
        vector, readings = torch.zeros(size), []
        for _ in range(200):
            began = time.perf_counter()
            ranks.mean_(vector)
            readings.append(1e3 * (time.perf_counter() - began))
        times[f"{size:,} floats"] = (
            f"{statistics.median(readings):.2f} ms (mean {statistics.mean(readings):.2f})"
        )
    return times


def on(ranks: int, task: Any, seeds: list[int]) -> Any:
    """What ``task`` returns on rank 0 of that many."""
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1".split()
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command = [sys.executable, *launcher, __file__, task.__name__, "--seeds", *map(str, seeds)]
    settings = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def ranks(seeds: list[int]) -> None:
    """SAC with 256×256 networks, a batch of 256 on each rank, and one thread each."""
    ratios = []
    for _ in seeds:
        one, two = on(1, sac_speed, seeds), on(2, sac_speed, seeds)
        with ThreadPoolExecutor(2) as pool:  # what two cores give here, with nothing exchanged
            apart = sum(pool.map(lambda _: on(1, sac_speed, seeds), range(2)))
        ratios.append(two / one)
        print(f"one rank {one:.0f} steps/s, two {two:.0f}: {two / one:.2f} times;", end=" ")
        print(f"two separate runs {apart / one:.2f} times", flush=True)
    print(f"median: {statistics.median(ratios):.2f} times")


def learning(seeds: list[int]) -> None:
    for count in (1, 2):
        print(f"{count} ranks: {on(count, scores, seeds)}", flush=True)
    print(f"2 ranks, PPO with half of each batch: {on(2, halved_scores, seeds)}")


def exchange(seeds: list[int]) -> None:
    print(on(2, exchange_times, seeds))


if __name__ == "__main__":
    inner = {task.__name__: task for task in (sac_speed, scores, halved_scores, exchange_times)}
    tasks = {**{task.__name__: task for task in (overlap, ranks, learning, exchange)}, **inner}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=20, help="PPO's, for overlap")
    arguments = parser.parse_args()
    tasks["overlap"] = partial(overlap, epochs=arguments.epochs)
    result = tasks[arguments.task](arguments.seeds)
    if arguments.task in inner and os.environ.get("RANK", "0") == "0":
        print(json.dumps(result))
