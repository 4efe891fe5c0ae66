"""What is trained for each table of docs/learning.md: the algorithms, envs, seeds and settings."""

import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from learning import random_score
from published_scores import TIANSHOU_PPO, ZOO
from records import Row, cpu_seconds, sweep_rows

import canter
from canter.core.seeds import SELECTION_SEEDS

THREE, FIVE, TEN = range(100, 103), range(100, 105), range(100, 110)
"""The seeds that are reported. Tuning keeps to those below 100."""

SEEN = {("ppo", "HalfCheetah-v5"), ("ppo", "LunarLander-v3"), ("sac", "BipedalWalker-v3")}
"""Those seeds had a part in choosing these presets, which are scored from seed 200 instead."""

MILLION = {"steps": 1_000_000, "eval_every": 100_000, "eval_episodes": 8}
EQUAL = {"hidden": (64, 64), "batch_size": 128, "lr": 1e-3, "tau": 0.005}
EQUAL |= {"normalize_obs": False, "normalize_reward": False}
RANDOM_STEPS = {"sac": 10_000, "td3": 25_000}
BESIDE = {"steps": 100_000, "n_envs": 1, "eval_every": 10_000, "eval_episodes": 3, "episodes": 10}
ONCE = {"eval_every": 0, "eval_episodes": 100}
UNTUNED = [
    ("ppo", "InvertedDoublePendulum-v5", 100_000),
    ("ppo", "Reacher-v5", 100_000),
    ("ppo", "FrozenLake-v1", 100_000),
    ("dqn", "FrozenLake-v1", 20_000),
]

Runs = Iterator[list[Row]]


@dataclass
class Cell:
    label: str
    algorithm: Any
    env: str
    seeds: range
    settings: dict[str, Any]
    train: Callable[..., Runs]

    @property
    def name(self) -> str:
        return f"{self.label}:{self.env}"


def ours(cell: Cell, seeds: Sequence[int], **where: Any) -> Runs:
    settings = {"episodes": None, **cell.settings, **where}
    return sweep_rows(cell.label, cell.algorithm, cell.env, seeds, **settings)


def with_sb3(cell: Cell, seeds: Sequence[int], **_: Any) -> Runs:
    from peers.equivalents import Acting, equivalent

    steps, n_envs = cell.settings["steps"], cell.settings["n_envs"]

    def begin(seed: int) -> tuple[Any, Any]:
        fused = {"optimizer_kwargs": {"fused": True}}
        model = equivalent(cell.algorithm, cell.env, n_envs, steps, seed, **fused)

        def train_to(step: int) -> None:
            model.learn(step - model.num_timesteps, reset_num_timesteps=False)

        return train_to, Acting(model)

    return _peer(cell, seeds, begin)


def with_tianshou(cell: Cell, seeds: Sequence[int], **_: Any) -> Runs:
    from peers.tianshou_ppo import TianshouPPO

    steps, n_envs = cell.settings["steps"], cell.settings["n_envs"]

    def begin(seed: int) -> tuple[Any, Any]:
        agent = TianshouPPO(cell.algorithm, cell.env, n_envs, steps, seed)
        return agent.train_to, agent

    return _peer(cell, seeds, begin)


PACKAGES = {with_sb3: "stable_baselines3", with_tianshou: "tianshou"}


def _peer(cell: Cell, seeds: Sequence[int], begin: Callable[[int], tuple[Any, Any]]) -> Runs:
    """On one thread, and on the evaluation seeds of Canter's runs."""
    import torch

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    selection = SELECTION_SEEDS[: cell.settings["eval_episodes"]]
    for seed in seeds:
        (train_to, acting), rows, seconds = begin(seed), [], 0.0
        for step in range(0, cell.settings["steps"] + 1, cell.settings["eval_every"]):
            began = cpu_seconds()
            if step:
                train_to(step)
            seconds += cpu_seconds() - began
            score = canter.evaluate(acting, cell.env, seeds=selection)
            rows.append(Row(cell.label, cell.env, seed, "curve", step, score.mean, seconds))
            print(rows[-1], file=sys.stderr, flush=True)
        score = canter.evaluate(acting, cell.env, cell.settings["episodes"])
        yield [*rows, rows[-1]._replace(kind="final", score=score.mean)]


def at_random(cell: Cell, seeds: Sequence[int], **_: Any) -> Runs:
    for seed in seeds:
        yield [Row(cell.label, cell.env, seed, "final", 0, random_score(cell.env, seed))]


def _unseen(seeds: range, name: str, env: str) -> range:
    return range(200, 200 + len(seeds)) if (name, env) in SEEN else seeds


def ppo() -> Iterator[Cell]:
    for env in TIANSHOU_PPO:
        yield Cell("ppo", "ppo", env, _unseen(FIVE, "ppo", env), MILLION, ours)


def ant() -> Iterator[Cell]:
    """Tianshou's recipe, with the task's version changed, and then the library."""
    recipe = runpy.run_path(str(Path(__file__).parents[1] / "examples/ant_tianshou.py"))["RECIPE"]
    settings = MILLION | {"n_envs": 64, "episodes": 8}
    yield Cell("recipe", recipe, "Ant-v4", FIVE, settings, ours)
    yield Cell("recipe", recipe, "Ant-v5", THREE, settings, ours)
    yield Cell("tianshou-recipe", recipe, "Ant-v5", THREE, settings, with_tianshou)


def sb3() -> Iterator[Cell]:
    for name, wait in RANDOM_STEPS.items():
        algorithm = canter.preset(name, **EQUAL, random_steps=wait, learning_starts=wait)
        for env in ("HalfCheetah-v5", "Hopper-v5"):
            # There the first three seeds favour SB3, and are too few to tell that from noise.
            seeds = TEN if (name, env) == ("td3", "Hopper-v5") else THREE
            yield Cell(name, algorithm, env, seeds, BESIDE, ours)
            yield Cell(f"sb3-{name}", algorithm, env, seeds, BESIDE, with_sb3)


def presets() -> Iterator[Cell]:
    for name, env in ZOO:
        # There a seed fails now and then, and three are too few to tell how often.
        seeds = TEN if (name, env) == ("dqn", "LunarLander-v3") else THREE
        yield Cell(name, name, env, _unseen(seeds, name, env), ONCE, ours)


def defaults() -> Iterator[Cell]:
    for name, env, steps in UNTUNED:
        yield Cell(name, canter.preset(name), env, THREE, ONCE | {"steps": steps}, ours)
    for env in dict.fromkeys(env for _, env, _ in UNTUNED):
        yield Cell("random", None, env, THREE[:1], {}, at_random)
