"""Does Canter reach the scores that others have published?

python benchmarks/published.py [--parts ppo sb3 presets defaults] [--only sac:Hopper-v5 ...]

Trains the runs that the files in --results lack, and prints each part's table. To make them all
again, name an empty folder there.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import published_tables as tables
from learning import random_score
from published_scores import TIANSHOU_PPO, ZOO
from records import RESULTS, Records, Row, cpu_seconds, sweep_rows

import canter
from canter.core.errors import require
from canter.core.seeds import SELECTION_SEEDS

THREE, FIVE, TEN = range(100, 103), range(100, 105), range(100, 110)
"""The seeds that are reported. Tuning keeps to those below 100."""

SEEN = {("ppo", "HalfCheetah-v5"), ("ppo", "LunarLander-v3"), ("sac", "BipedalWalker-v3")}
"""Those seeds had a part in choosing these presets, which are scored from seed 200 instead."""

EQUAL = {"hidden": (64, 64), "batch_size": 128, "lr": 1e-3, "tau": 0.005}
RANDOM_STEPS = {"sac": 10_000, "td3": 25_000}
BESIDE = {"steps": 100_000, "n_envs": 1, "eval_every": 10_000, "eval_episodes": 3}
FINAL_EPISODES = 10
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


def peer(cell: Cell, seeds: Sequence[int], **_: Any) -> Runs:
    """Stable-Baselines3, on the same evaluation seeds, with two switches that make it faster."""
    import torch
    from peers.equivalents import Acting, equivalent

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    steps, n_envs, every = (cell.settings[name] for name in ("steps", "n_envs", "eval_every"))
    selection = SELECTION_SEEDS[: cell.settings["eval_episodes"]]
    for seed in seeds:
        fused = {"optimizer_kwargs": {"fused": True}}
        model = equivalent(cell.algorithm, cell.env, n_envs, steps, seed, **fused)
        acting, rows, seconds = Acting(model), [], 0.0
        for step in range(0, steps + 1, every):
            began = cpu_seconds()
            if step:
                model.learn(every, reset_num_timesteps=False)
            seconds += cpu_seconds() - began
            score = canter.evaluate(acting, cell.env, seeds=selection)
            rows.append(Row(cell.label, cell.env, seed, "curve", step, score.mean, seconds))
            print(rows[-1], file=sys.stderr, flush=True)
        score = canter.evaluate(acting, cell.env, FINAL_EPISODES)
        yield [*rows, rows[-1]._replace(kind="final", score=score.mean)]


def at_random(cell: Cell, seeds: Sequence[int], **_: Any) -> Runs:
    for seed in seeds:
        yield [Row(cell.label, cell.env, seed, "final", 0, random_score(cell.env, seed))]


def unseen(seeds: range, name: str, env: str) -> range:
    return range(200, 200 + len(seeds)) if (name, env) in SEEN else seeds


def ppo_cells() -> Iterator[Cell]:
    settings = {"steps": 1_000_000, "eval_every": 100_000, "eval_episodes": 8}
    for env in TIANSHOU_PPO:
        yield Cell("ppo", "ppo", env, unseen(FIVE, "ppo", env), settings, ours)


def sb3_cells() -> Iterator[Cell]:
    for name, wait in RANDOM_STEPS.items():
        algorithm = canter.preset(name, **EQUAL, random_steps=wait, learning_starts=wait)
        for env in ("HalfCheetah-v5", "Hopper-v5"):
            # There the first three seeds favour SB3, and are too few to tell that from noise.
            seeds = TEN if (name, env) == ("td3", "Hopper-v5") else THREE
            yield Cell(name, algorithm, env, seeds, BESIDE | {"episodes": FINAL_EPISODES}, ours)
            yield Cell(f"sb3-{name}", algorithm, env, seeds, BESIDE, peer)


def preset_cells() -> Iterator[Cell]:
    for name, env in ZOO:
        yield Cell(name, name, env, unseen(THREE, name, env), ONCE, ours)


def default_cells() -> Iterator[Cell]:
    for name, env, steps in UNTUNED:
        yield Cell(name, canter.preset(name), env, THREE, ONCE | {"steps": steps}, ours)
    for env in dict.fromkeys(env for _, env, _ in UNTUNED):
        yield Cell("random", None, env, THREE[:1], {}, at_random)


PARTS = {
    "ppo": (ppo_cells, tables.ppo),
    "sb3": (sb3_cells, tables.sb3),
    "presets": (preset_cells, tables.presets),
    "defaults": (default_cells, tables.defaults),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="the tables to make")
    add("--only", nargs="+", metavar="LABEL:ENV", help="the rows to make, as sb3-sac:Hopper-v5")
    add("--seeds", nargs="+", type=int, help="train only these of a row's seeds")
    add("--results", type=Path, default=RESULTS, help="the folder of per-seed files")
    add("--out", type=Path, help="the run folders; by default runs/published, or in --results")
    add("--device", default="cpu")
    add("--jobs", type=int, default=1, help="Canter's runs at once")
    add("--show", action="store_true", help="train nothing")
    add("--figures", type=Path, metavar="FOLDER", help="draw the curves there")
    arguments = parser.parse_args()
    names = {cell.name for part in arguments.parts for cell in PARTS[part][0]()}
    if strange := set(arguments.only or ()) - names:
        parser.error(f"there is no {min(strange)}. Choose from {', '.join(sorted(names))}.")
    if arguments.show and not any(arguments.results.glob("published_*.csv")):
        parser.error(f"{arguments.results} holds no results. Leave out --show to make them.")
    # A sweep reuses the runs that it finds, so each folder of results has runs of its own.
    is_stored = arguments.results.resolve() == RESULTS.resolve()
    arguments.out = arguments.out or Path("runs/published" if is_stored else arguments.results)
    return arguments


def check_installed(cells: Sequence[Cell], figures: bool) -> None:
    """What is missing ends the command now, and not after hours of other runs."""
    if any(cell.train is peer for cell in cells) and not find_spec("stable_baselines3"):
        sys.exit("The peer's runs need: pip install stable-baselines3")
    try:
        if figures:
            require("matplotlib", "report")
        for env in sorted({cell.env for cell in cells}):
            canter.make_envs(env, 1).close()
    except canter.CanterError as error:
        sys.exit(str(error))


def main() -> None:
    arguments = parse()
    files = {part: Records(arguments.results / f"published_{part}.csv") for part in arguments.parts}
    cells = {
        part: [cell for cell in PARTS[part][0]() if cell.name in (arguments.only or [cell.name])]
        for part in files
    }
    lacking = []
    for part, records in () if arguments.show else files.items():
        for cell in cells[part]:
            wanted = [seed for seed in cell.seeds if seed in (arguments.seeds or cell.seeds)]
            if seeds := records.missing(cell.label, cell.env, wanted):
                lacking.append((part, cell, seeds))
    check_installed([cell for _, cell, _ in lacking], bool(arguments.figures))
    if not (lacking or arguments.show):
        print(f"{arguments.results} lacks none of these runs. --results NEW makes them again.\n")
    for part, cell, seeds in lacking:
        where = {"out": arguments.out / part, "device": arguments.device, "jobs": arguments.jobs}
        for rows in cell.train(cell, seeds, **where):
            files[part].add(rows)
    for part, records in files.items():
        all_cells, table = PARTS[part]
        if cells[part]:
            print(f"{part}:\n\n{table(records, cells[part])}\n")
        if arguments.figures and records.path.exists():
            from published_figures import draw

            draw(part, records, list(all_cells()), arguments.figures)


if __name__ == "__main__":
    main()
