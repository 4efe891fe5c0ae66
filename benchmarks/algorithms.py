"""Does each algorithm learn, does each feature earn its place, and how do the peers compare?

python benchmarks/algorithms.py [--only a2c ...] [--seeds 0 1 2] [--no-peers] [--out results.csv]

Each run is one row of --out, and runs that are there already are not repeated. Both sides get one
thread. Time is the CPU time of training alone, with any compiling.
"""

import argparse
import csv
import os
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tasks import BitFlipping, cartpole_without_velocities, fetch_reach

import canter
from canter import Linear, preset
from canter.config.presets import run_defaults

POLE, PENDULUM, CAR = "CartPole-v1", "Pendulum-v1", "MountainCarContinuous-v0"
EPISODES = 50
COLUMNS = ("case", "library", "seed", "steps", "score", "seconds")


@dataclass
class Case:
    algorithm: Any
    env: Any
    settings: dict[str, Any]
    peer: bool = False
    score: str = "return"


def tuned(name: str, env: str, peer: bool = False, **changes: Any) -> Case:
    settings = {k: x for k, x in run_defaults(name, env).items() if k in ("steps", "n_envs")}
    return Case(preset(name, env, **changes), env, settings, peer)


def brief(**changes: Any) -> Case:
    algorithm = preset("sac", PENDULUM, lr=2e-3, tau=0.02, batch_size=128, **changes)
    return Case(algorithm, PENDULUM, {"steps": 7000})


def race(name: str) -> Case:
    """Stopped at the first evaluation, of one every 250 steps, that reaches -200."""
    shared = {"hidden": (64, 64), "lr": 1e-3, "gamma": 0.98, "batch_size": 128}
    shared |= {"random_steps": 500, "learning_starts": 500, "critic_hidden": (64, 64)}
    settings = {"steps": 20_000, "eval_every": 250, "eval_episodes": 24, "stop_at": -200}
    return Case(preset(name, **shared), PENDULUM, settings)


def remembering(name: str, memory: str | None) -> Case:
    shared = {"memory": memory, "memory_size": 32, "hidden": (64,), "gamma": 0.98}
    if name == "ppo":
        shared |= {"rollout_steps": 256, "batch_size": 128, "epochs": 6, "lr": Linear(4e-3, 0)}
        # The peer's LSTM runs through all 32 steps that an env takes in a round.
        length = 32 if memory == "lstm" else 8
        algorithm: Any = canter.PPO(**shared, gae_lambda=0.9, sequence_length=length)
    else:
        algorithm = preset("dqn", POLE, **shared, n_step=4)
    settings = {"steps": 80_000, "n_envs": 8}
    return Case(algorithm, cartpole_without_velocities, settings, (name, memory) == ("ppo", "lstm"))


def flipping(hindsight: bool) -> Case:
    algorithm = canter.DQN(
        hidden=(256,),
        lr=2e-3,
        gamma=0.9,
        batch_size=128,
        double=False,
        updates_per_step=0.125,
        target_every=1000,
        epsilon=Linear(1, 0.1, steps=5000),
        hindsight=hindsight,
    )
    return Case(algorithm, BitFlipping, {"steps": 60_000, "n_envs": 8}, hindsight, "is_success")


def reaching(hindsight: bool, steps: int) -> Case:
    algorithm = canter.SAC(
        hidden=(64, 64),
        lr=2e-3,
        gamma=0.95,
        tau=0.02,
        batch_size=128,
        initial_entropy_coef=0.1,
        normalize_obs=True,
        hindsight=hindsight,
    )
    return Case(algorithm, fetch_reach, {"steps": steps}, hindsight, "is_success")


CASES = {
    "a2c": tuned("a2c", POLE, peer=True),
    "trpo": tuned("trpo", POLE, peer=True),
    "natural-gradient": tuned("trpo", POLE, line_search=False),
    "pqn": tuned("pqn", POLE),
    "rainbow": tuned("rainbow", POLE),
    "qrdqn": tuned("qrdqn", POLE, peer=True),
    "iqn": tuned("iqn", POLE),
    "discretesac": tuned("discretesac", POLE),
    "ddpg": tuned("ddpg", PENDULUM, peer=True),
    "tqc": tuned("tqc", PENDULUM, peer=True),
    "crossq": tuned("crossq", PENDULUM, peer=True),
    "redq": tuned("redq", PENDULUM),
    "droq": tuned("droq", PENDULUM),
    "sac-simba": brief(network="simba", hidden=(32,), normalize_obs=True),
    "sac-prioritized": brief(prioritized=True),
    **{f"race-{name}": race(name) for name in ("sac", "crossq", "droq")},
    **{
        f"memory-{name}-{memory or 'none'}": remembering(name, memory)
        for name in ("ppo", "dqn")
        for memory in ("gru", "lstm", None)
    },
    "flipping-hindsight": flipping(True),
    "flipping-plain": flipping(False),
    "fetch-hindsight": reaching(True, 5000),
    "fetch-plain": reaching(False, 5000),
    "fetch-hindsight-early": reaching(True, 2000),
    "fetch-plain-early": reaching(False, 2000),
    **{f"car-{name}": tuned(name, CAR) for name in ("ppo", "sac")},
    **{f"car-{name}-white": tuned(name, CAR, noise_process="gaussian") for name in ("ppo", "sac")},
}


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def ours(case: Case, seed: int) -> tuple[int, float, float]:
    quiet = {"eval_every": 0, "eval_episodes": 0, "progress": False, "workers": 0, "threads": 1}
    began = cpu_seconds()
    run = canter.train(case.algorithm, case.env, seed=seed, **{**quiet, **case.settings})
    seconds = cpu_seconds() - began
    return run.steps, canter.evaluate(run.policy, case.env, EPISODES).value(case.score), seconds


def peer(case: Case, seed: int) -> tuple[int, float, float]:
    from peers.equivalents import Acting, equivalent

    steps, began = case.settings["steps"], cpu_seconds()
    model = equivalent(case.algorithm, case.env, case.settings.get("n_envs", 1), steps, seed)
    acting, seconds = Acting(model.learn(steps)), cpu_seconds() - began
    score = canter.evaluate(acting, case.env, EPISODES, wrappers=[acting.watch])
    return model.num_timesteps, score.value(case.score), seconds


def read(path: Path) -> dict[tuple[str, str, int], dict[str, str]]:
    rows = csv.DictReader(path.read_text().splitlines())
    return {(row["case"], row["library"], int(row["seed"])): row for row in rows}


def show(path: Path, names: list[str], seeds: list[int]) -> None:
    print("| case | steps | scores | seconds | the peer's scores | its seconds |")
    print("|---|---|---|---:|---|---:|")
    done = read(path)
    for name in names:
        cells = []
        for library in ("canter", "sb3"):
            rows = [done[key] for seed in seeds if (key := (name, library, seed)) in done]
            steps = [f"{int(row['steps']):,}" for row in rows]
            if library == "canter":
                cells.append(", ".join(steps if len(set(steps)) > 1 else steps[:1]))
            seconds = [float(row["seconds"]) for row in rows]
            cells.append(", ".join(f"{float(row['score']):.3g}" for row in rows))
            cells.append(f"{statistics.mean(seconds):.0f}" if rows else "")
        print("|", " | ".join([name, *cells]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/algorithms.csv"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if not arguments.out.exists():
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.write_text(",".join(COLUMNS) + "\n")
    for name in arguments.only:
        case = CASES[name]
        sides = {"canter": ours, **({"sb3": peer} if case.peer and not arguments.no_peers else {})}
        for seed in arguments.seeds:
            for library, train in sides.items():
                if (name, library, seed) not in read(arguments.out):
                    steps, score, seconds = train(case, seed)
                    row = f"{name},{library},{seed},{steps},{score:.2f},{seconds:.1f}"
                    print(row, file=sys.stderr, flush=True)
                    with arguments.out.open("a") as file:
                        file.write(row + "\n")
    show(arguments.out, arguments.only, arguments.seeds)


if __name__ == "__main__":
    main()
