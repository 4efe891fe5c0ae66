"""PPO on CartPole with the env compiled in: Canter beside Rejax with gymnax, on the same cores.

    pip install rejax gymnax
    python benchmarks/beside_rejax.py --json benchmarks/results/rejax.json

steady  One run's steps a second after compiling, read in turns as in speed.py.
one     One whole run: a new process with empty caches, from its start to its exit.
many    The same for 32 seeds. Rejax runs them under `vmap`, and Canter as a `sweep` with a job for
        each core, which also writes a folder for each run.

The settings and the budget are Rejax's defaults, with tanh and a limit on the gradient. A whole
run ends with 32 episodes of its likeliest actions, whose mean is its score.
"""

import argparse
import importlib
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from peers import commands, turns
from peers.summary import LIBRARIES, keep, markdown
from peers.workloads import Workload

WORKLOAD = Workload(
    "ppo", "canter/CartPole-v1", 256, (64, 64), 4096, 8, envs=64, entropy_coef=0.01, value_clip=0.2
)
STEPS, EPISODES = 131_072, 32
PARTS = {"steady": "one run, steps/s", "one": "one run, seconds", "many": "{} seeds, seconds"}
SIDES = ("canter", "rejax")


def whole(part: str, library: str, arguments: argparse.Namespace) -> dict[str, Any]:
    seeds = arguments.seeds if part == "many" else 1
    task = json.dumps([library, arguments.steps, seeds])
    with tempfile.TemporaryDirectory() as folder:
        seconds, printed = commands.timed([sys.executable, __file__, "--train", task], Path(folder))
    print(f"{part:<5}{library:<7}{seconds:6.1f} s", file=sys.stderr, flush=True)
    scores = json.loads(printed.splitlines()[-1])
    return {"library": library, "steps": arguments.steps, "seconds": seconds, "scores": scores}


def measure(part: str, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    if part == "steady":
        threads = {"canter": [None], "rejax": arguments.threads}
        return turns.compare(WORKLOAD, threads, arguments.repeats, arguments.seconds)
    repeats = arguments.repeats if part == "one" else arguments.many_repeats
    return [whole(part, library, arguments) for library in SIDES * repeats]


def row(part: str, readings: list[dict[str, Any]]) -> dict[str, str]:
    own = {x: [each for each in readings if each["library"] == x] for x in SIDES}
    key, shown = ("speed", "{:,.0f}") if part == "steady" else ("seconds", "{:.1f}")
    ours, theirs = (statistics.median(each[key] for each in own[x]) for x in SIDES)
    cells = {"workload": PARTS[part].format(len(readings[0].get("scores", ())))}
    cells |= {"Canter": shown.format(ours), "Rejax": shown.format(theirs)}
    cells["× Rejax"] = f"{ours / theirs if part == 'steady' else theirs / ours:.2f}"
    cells["readings"] = str(len(own["canter"]))
    for library in SIDES * (part != "steady"):
        scores = own[library][0]["scores"]
        spread = f" ({min(scores):.0f} to {max(scores):.0f})" * (len(scores) > 1)
        cells[f"{LIBRARIES[library][0]}'s score"] = f"{statistics.mean(scores):.0f}{spread}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", default=list(PARTS), choices=PARTS)
    add("--repeats", type=int, default=5, help="readings of one run to take the median of")
    add("--many-repeats", type=int, default=1, help="the same for many seeds")
    add("--seconds", type=float, default=1.5, help="the least steady state in one reading")
    add("--threads", type=int, nargs="+", default=[1, 2], help="counts to try for Rejax's steady")
    add("--seeds", type=int, default=32)
    add("--steps", type=int, default=STEPS, help="of a whole run")
    add("--json", type=Path, metavar="FILE", help="keep the readings here, beside other parts'")
    add("--train", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        library, steps, seeds = arguments.train
        side = importlib.import_module(f"peers.with_{library}")
        print(json.dumps(side.train_seeds(WORKLOAD, steps, seeds, EPISODES)))
        return
    counts = arguments.repeats, arguments.many_repeats, arguments.seeds, *arguments.threads
    if min(*counts, arguments.steps) < 1 or arguments.steps % WORKLOAD.rollout_steps:
        parser.error(f"counts must be above 0, and --steps a multiple of {WORKLOAD.rollout_steps}")
    rows = []
    for part in arguments.only:
        readings = [each | {"workload": part} for each in measure(part, arguments)]
        keep(arguments.json, readings, ["rejax", "gymnax", "jax"])
        rows.append(row(part, readings))
    print(markdown(rows))


if __name__ == "__main__":
    main()
