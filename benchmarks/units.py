"""Do the defaults learn alike in any units, and stay good?

python benchmarks/units.py [--parts units long] [--only sac:Pendulum-v1 ...] [--results FOLDER]

Trains the runs that the files in --results lack, and prints each part's table. To make them all
again, name an empty folder there. Several processes can fill the files, each with its own --only.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, variance
from typing import Any

import gymnasium as gym
import numpy as np
from published_cells import THREE
from published_tables import STUDENT, number, table
from records import RESULTS, Records, Row

import canter
from canter.core.options import declared
from canter.testing.probes import InUnits

OWN = "own units"
POWERS = 10.0 ** np.array([6, -6, 3, -3, 0])
UNITS: dict[str, dict[str, Any]] = {
    OWN: {},
    "obs × 100 + 1000": {"scale": 100, "shift": 1000},
    "all × 1e-6": {"scale": 1e-6, "reward": 1e-6},
    "all × 1e6": {"scale": 1e6, "reward": 1e6},
    "mixed": {"scale": POWERS, "shift": POWERS[::-1], "reward": 1e-3},
}
SMALL = {"hidden": (64, 64), "critic_hidden": (64, 64), "action_samples": 3}
QUIET = {"threads": 1, "workers": 0, "progress": False, "compile": True}
EPISODES, POINTS = 30, 10
POLE, ACROBOT, PENDULUM, REACHER = "CartPole-v1", "Acrobot-v1", "Pendulum-v1", "Reacher-v5"


@dataclass(frozen=True)
class Case:
    name: str
    env: str
    steps: int

    def __str__(self) -> str:
        return f"{self.name}:{self.env}"

    def algorithm(self, **changes: Any) -> Any:
        fields = declared(type(canter.preset(self.name)))
        return canter.preset(self.name, **{k: x for k, x in changes.items() if k in fields})


CASES = {
    "units": [
        *(Case(name, PENDULUM, 10_000) for name in ("sac", "td3", "tqc", "crossq")),
        *(Case(name, REACHER, 6000) for name in ("sac", "td3", "tqc", "crossq")),
        *(Case(name, POLE, 20_000) for name in ("dqn", "discretesac")),
        Case("rainbow", POLE, 12_000),
        Case("dqn", ACROBOT, 40_000),
        *(Case(name, ACROBOT, 20_000) for name in ("discretesac", "rainbow")),
        Case("discretesac", "LunarLander-v3", 20_000),  # since it seldom finds Acrobot's goal
        Case("ppo", POLE, 30_000),
        Case("ppo", REACHER, 40_000),
        *(Case(name, PENDULUM, 4000) for name in ("iql", "cql")),
    ],
    "long": [
        Case("ppo", "InvertedDoublePendulum-v5", 400_000),
        Case("ppo", "InvertedPendulum-v5", 200_000),
        Case("ppo", POLE, 150_000),
        Case("dqn", POLE, 150_000),
        Case("dqn", ACROBOT, 150_000),
        Case("dqn", "CliffWalking-v1", 50_000),
        Case("sac", PENDULUM, 30_000),
        Case("sac", "InvertedPendulum-v5", 40_000),
        Case("sac", REACHER, 50_000),
    ],
}


def make(env: str, units: dict[str, Any]) -> gym.Env:
    made = gym.make(env)
    size = made.observation_space.shape
    sized = {k: x if k == "reward" else np.resize(x, size) for k, x in units.items()}
    return InUnits(made, **sized) if units else made


def logged(units: dict[str, Any]) -> canter.Dataset:
    """Pendulum, swung up by a rule that half of the time gives way to a random torque."""
    rng = np.random.default_rng(0)
    scale, shift = np.resize(units.get("scale", 1), 3), np.resize(units.get("shift", 0), 3)

    def act(obs: Any) -> Any:
        cos, sin, speed = (obs - shift) / scale
        energy = speed**2 / 2 + 15 * (cos - 1)
        torque = -10 * sin - 2 * speed if cos > 0.9 else -energy * speed
        return np.clip([torque if rng.random() < 0.5 else rng.uniform(-2, 2)], -2, 2).astype("f")

    return canter.record(act, partial(make, PENDULUM, units), steps=20_000)


def train_in_units(case: Case, records: Records) -> Iterator[list[Row]]:
    algorithm = case.algorithm(**SMALL)
    for label, units in UNITS.items():
        env, name = partial(make, case.env, units), f"{case.name} {label}"
        seeds, settings = records.missing(name, case.env, THREE), {"n_envs": 4}
        if algorithm.family != "off_policy":
            settings = {"data": logged(units)} if algorithm.family == "offline" and seeds else {}
        for seed in seeds:
            settings |= {"steps": case.steps, "eval_every": 0, "eval_episodes": EPISODES}
            score = canter.train(algorithm, env, seed=seed, **settings, **QUIET).score.mean
            yield [Row(name, case.env, seed, "final", case.steps, score / units.get("reward", 1))]


def train_long(case: Case, records: Records) -> Iterator[list[Row]]:
    """The best of ten evaluations is scored again, on the same held-out episodes as the last."""
    settings = {"steps": case.steps, "eval_every": case.steps // POINTS, "eval_max_steps": 1000}
    for seed in records.missing(case.name, case.env, THREE):
        algorithm = case.algorithm(**SMALL if case.name == "sac" else {})
        run = canter.train(algorithm, case.env, seed=seed, eval_episodes=20, **settings, **QUIET)
        points = [("curve", x.step, x.mean) for x in run.evaluations]
        points += [("best", run.steps, run.best_score.mean), ("final", run.steps, run.score.mean)]
        yield [Row(case.name, case.env, seed, *point) for point in points]


def is_worse(scores: Sequence[float], others: Sequence[float]) -> bool:
    """By more than the 95% interval of the difference of their means."""
    error = math.sqrt((variance(scores) + variance(others)) / len(scores))
    return mean(others) - mean(scores) > STUDENT[2 * len(scores) - 1] * error


def units_table(records: Records, cases: Sequence[Case]) -> str:
    lines = []
    for case in cases:
        found = {x: records.scores(f"{case.name} {x}", case.env) for x in UNITS}
        if any(len(scores) < len(THREE) for scores in found.values()):
            continue
        cells = []
        for scores in found.values():
            worse = is_worse(scores, found[OWN])
            spread = number(math.sqrt(variance(scores)), 1)
            cells.append(f"{number(mean(scores), 1)} ({spread}){' †' * worse}")
        lines.append([type(case.algorithm()).__name__, case.env, f"{case.steps:,}", *cells])
    return table(["algorithm", "env", "steps", *UNITS], lines)


def long_table(records: Records, cases: Sequence[Case]) -> str:
    lines = []
    for case in cases:
        best, last = (records.scores(case.name, case.env, kind) for kind in ("best", "final"))
        if len(last) == len(THREE):
            listed = ["; ".join(number(x, 1) for x in scores) for scores in (best, last)]
            lines.append([case.name.upper(), case.env, f"{case.steps:,}", *listed])
    return table(["algorithm", "env", "steps", "best", "last"], lines)


PARTS = {"units": (train_in_units, units_table), "long": (train_long, long_table)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = sorted({str(case) for cases in CASES.values() for case in cases})
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="ALGORITHM:ENV")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--show", action="store_true", help="train nothing")
    arguments = parser.parse_args()
    for part in arguments.parts:
        (train, show), records = PARTS[part], Records(arguments.results / f"defaults_{part}.csv")
        cases = [case for case in CASES[part] if str(case) in arguments.only]
        for case in () if arguments.show else cases:
            for rows in train(case, records):
                records.add(rows)
        print(f"{part}:\n\n{show(records, cases)}\n")


if __name__ == "__main__":
    main()
