"""Offline learning on data from Canter's own agents, and its speed beside d3rlpy.

python benchmarks/offline.py learn FOLDER [--only iql ...]
python benchmarks/offline.py speed

A PPO agent is trained on HalfCheetah-v5 until it is middling. "medium" is what it then plays,
greedily. "mix" is what it played, exploring, at each stage of its training, like D4RL's
medium-replay sets. Networks and budgets are small, and targets move fast to suit.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import canter

ENV, SEEDS, UPDATES, MEDIUM = "HalfCheetah-v5", (0, 1, 2), 10_000, 1500
SMALL = {"hidden": (128, 128), "lr": 1e-3}
RUNS = {
    "bc-medium": (canter.BC(**SMALL), "medium"),
    "bc": (canter.BC(**SMALL), "mix"),
    "td3bc": (canter.TD3BC(tau=0.02, **SMALL), "mix"),
    "iql": (canter.IQL(tau=0.02, **SMALL), "mix"),
    "cql": (canter.CQL(tau=0.02, action_samples=3, **SMALL), "mix"),
}


class Recorder:
    def __init__(self) -> None:
        self.stages: list[canter.Dataset] = []

    def on_round(self, context) -> None:
        policy = context.learner.policy
        self.stages.append(
            canter.record(policy, ENV, steps=2000, deterministic=False, seed=context.step)
        )


def make_data(folder: Path) -> None:
    recorder = Recorder()
    settings = {"stop_at": MEDIUM, "eval_every": 8192, "workers": 0}
    ppo = canter.PPO(
        lr=canter.Linear(3e-4, 0),
        value_coef=0.25,
        recompute_advantage=True,
        normalize_advantage=False,
    )
    run = canter.train(
        ppo, ENV, steps=1_000_000, seed=100, callbacks=[recorder], progress=False, **settings
    )
    run.policy.save(folder / "medium.safetensors")
    canter.record(run.policy, ENV, out=folder / "medium", steps=100_000)
    canter.Dataset.concatenate(recorder.stages).save(folder / "mix")


def learn(folder: Path, only: list[str]) -> None:
    if not (folder / "mix").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make_data(folder)
    for name in ("medium", "mix"):
        data = canter.Dataset.load(folder / name)
        print(f"{name}: {len(data):,} transitions, mean return {np.mean(data.returns):.0f}")
    medium = canter.evaluate(canter.load(folder / "medium.safetensors"), ENV, 24)
    print(f"the medium policy, greedy: {medium.mean:.0f}")
    for label in only or RUNS:
        algorithm, name = RUNS[label]
        settings = {"steps": UPDATES, "eval_every": 0, "eval_episodes": 24, "threads": 1}
        scores = [
            canter.train(
                algorithm, ENV, data=folder / name, seed=seed, progress=False, **settings
            ).score.mean
            for seed in SEEDS
        ]
        shown = ", ".join(f"{score:.0f}" for score in scores)
        print(
            f"| {type(algorithm).__name__} | {name} | {shown} | {np.mean(scores):.0f} |", flush=True
        )


def speed() -> None:
    """IQL at both libraries' defaults: 256×256, batch 256, on HalfCheetah's sizes."""
    import d3rlpy
    import torch

    rng, rows, updates = np.random.default_rng(0), 100_000, 300
    obs, action = rng.normal(size=(rows, 17)).astype("f"), rng.uniform(-1, 1, (rows, 6)).astype("f")
    reward, ends = rng.normal(size=rows).astype("f"), np.arange(rows) % 1000 == 999
    data = canter.Dataset.from_arrays(obs, action, reward, np.roll(obs, -1, 0), ends)
    buffer = d3rlpy.dataset.MDPDataset(obs, action, reward, ends)
    peer = d3rlpy.algos.IQLConfig().create()
    peer.build_with_dataset(buffer)
    ours = {}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        ours[threads] = canter.IQL(normalize_obs=False).build(data.spec, compile=True)
        ours[threads].update(data)
    steps = {
        "canter": lambda threads: ours[threads].update(data),
        "d3rlpy": lambda threads: peer.update(buffer.sample_transition_batch(256)),
    }
    readings: dict[tuple[str, int], list[float]] = {}
    for _ in range(3):
        for threads in (1, 2):
            torch.set_num_threads(threads)
            for name, step in steps.items():
                began = time.perf_counter()
                for _ in range(updates):
                    step(threads)
                readings.setdefault((name, threads), []).append(
                    updates / (time.perf_counter() - began)
                )
    best = {name: max(statistics.median(readings[name, t]) for t in (1, 2)) for name in steps}
    print(", ".join(f"{name} {rate:.0f} updates/s" for name, rate in best.items()))
    print(
        f"{best['canter'] / best['d3rlpy']:.2f}× d3rlpy {d3rlpy.__version__}, at their best threads"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["learn", "speed"])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/offline"))
    parser.add_argument("--only", nargs="+", choices=RUNS)
    arguments = parser.parse_args()
    learn(arguments.folder, arguments.only) if arguments.part == "learn" else speed()
