"""What starting costs, with empty compile caches.

    pip install '.[mujoco]' stable-baselines3
    python benchmarks/cold_start.py --json benchmarks/results/cold_start.json

updates  From the start of a process to the end of its first compiled updates, as a multiple
         of the time to the end of `import torch`. Then the same with the cache that it has left.
command  A first `canter train ppo CartPole-v1`, with its evaluations and checkpoints.
         Stable-Baselines3 gets the same settings, only trains and saves, and is given its best time
         over the thread counts. Outside the timing, both policies play the same 100 episodes.
"""

import argparse
import json
import os
import statistics
import sys
import sysconfig
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

from peers.commands import timed
from peers.summary import keep, markdown
from peers.workloads import BY_NAME, LEARNING_STARTS

import canter

ENV = "CartPole-v1"
EPISODES = 100
FIRST_UPDATES = ("ppo-CartPole-v1", "dqn-CartPole-v1", "sac-Pendulum-v1", "td3-HalfCheetah-v5")
UPDATES = 8
"""Off-policy ones to wait for, so that a delayed actor's has run too."""


def note_first_updates(name: str) -> None:
    """Prints the time of day at their end. The run's budget is a long one's."""
    from peers import with_canter

    def done(context: Any) -> bool:
        if context.learner.engine.backend != "inductor" or not context.learner.engine.updates:
            sys.exit(f"{name} has taken no compiled update.")
        print(time.time(), flush=True)
        os._exit(0)

    workload = BY_NAME[name]
    steps = workload.rollout_steps if workload.algorithm == "ppo" else LEARNING_STARTS + UPDATES
    with_canter.train_until(workload, done, steps)


def first_updates(name: str) -> dict[str, Any]:
    def until_it_prints(*arguments: str) -> float:
        began = time.time()
        return float(timed([sys.executable, *arguments], Path(folder))[1]) - began

    with tempfile.TemporaryDirectory() as folder:
        times = {"torch": until_it_prints("-c", "import time, torch; print(time.time())")}
        times |= {cache: until_it_prints(__file__, "--note", name) for cache in ("cold", "warm")}
    print(name, *(f"{key} {x:.2f} s" for key, x in times.items()), sep="  ", file=sys.stderr)
    return {"workload": name, **times}


def updates_rows(readings: list[dict[str, Any]]) -> list[dict[str, str]]:
    torch, rows = statistics.median(each["torch"] for each in readings), []
    for name in FIRST_UPDATES:
        rows.append({"workload": name, "import torch": f"{torch:.2f} s"})
        for cache in ("cold", "warm"):
            seconds = statistics.median(x[cache] for x in readings if x["workload"] == name)
            rows[-1][f"{cache} cache"] = f"{seconds:.2f} s, {seconds / torch:.1f}×"
    return rows


def sb3_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The run that Canter made, in Stable-Baselines3's terms."""
    ppo = canter.preset("ppo", ENV)
    if ppo.dual_clip or ppo.recompute_advantage or ppo.weight_decay or ppo.optimizer != "adam":
        sys.exit(f"The preset uses options that Stable-Baselines3 lacks: {ppo}")

    def rate(value: Any) -> Any:
        if not isinstance(value, canter.Linear):
            return value
        share = value.steps / config["steps"] if value.steps else 1.0
        return {"start": value.start, "end": value.end, "end_fraction": share}

    return {
        "env": ENV,
        **{name: config[name] for name in ("steps", "seed", "n_envs")},
        "hidden": list(ppo.hidden),
        "activation": ppo.activation,
        "normalize": {"norm_obs": ppo.normalize_obs, "norm_reward": ppo.normalize_reward},
        "ppo": {
            "learning_rate": rate(ppo.lr),
            "n_steps": -(-ppo.rollout_steps // config["n_envs"]),
            "batch_size": ppo.batch_size,
            "n_epochs": ppo.epochs,
            "gamma": ppo.gamma,
            "gae_lambda": ppo.gae_lambda,
            "clip_range": rate(ppo.clip),
            "clip_range_vf": ppo.value_clip,
            "normalize_advantage": ppo.normalize_advantage,
            "ent_coef": ppo.entropy_coef,
            "vf_coef": ppo.value_coef,
            "max_grad_norm": ppo.max_grad_norm or float("inf"),
            "target_kl": ppo.target_kl,
        },
    }


def reading(library: str, seconds: float, policy: Any, **details: Any) -> dict[str, Any]:
    score = canter.evaluate(policy, ENV, episodes=EPISODES).mean
    print(f"{library:<7} {seconds:6.1f} s  score {score:.1f}", file=sys.stderr, flush=True)
    return {
        "workload": "command",
        "library": library,
        "seconds": seconds,
        "score": score,
        **details,
    }


def compare(seed: int, arguments: argparse.Namespace, root: Path) -> list[dict[str, Any]]:
    """Canter's reading for one seed, and Stable-Baselines3's quickest."""
    from peers import sb3_ppo

    program = str(Path(sysconfig.get_path("scripts"), "canter"))
    budget = ["--steps", arguments.steps] if arguments.steps else []
    seconds, _ = timed(
        [program, "train", "ppo", ENV, "--seed", str(seed), *budget], root / "canter"
    )
    (run,) = (root / "canter" / "runs").iterdir()
    ours = reading("Canter", seconds, canter.load(run), seed=seed)

    settings = sb3_settings(tomllib.loads((run / "config.toml").read_text(encoding="utf-8")))
    theirs = []
    for threads in arguments.threads:
        folder, given = root / f"sb3-{threads}", {**settings, "threads": threads}
        seconds, _ = timed([sys.executable, sb3_ppo.__file__, json.dumps(given), "."], folder)
        theirs.append(reading("SB3", seconds, sb3_ppo.load(folder, ENV), seed=seed, settings=given))
    return [ours, min(theirs, key=lambda each: each["seconds"])]


def summary(readings: list[dict[str, Any]]) -> str:
    lines = [f"| library | median seconds | mean return over {EPISODES} episodes, by seed |"]
    lines.append("| --- | ---: | ---: |")
    median = {}
    for library in ("Canter", "SB3"):
        own = [each for each in readings if each["library"] == library]
        median[library] = statistics.median(each["seconds"] for each in own)
        scores = ", ".join(f"{each['score']:.1f}" for each in own)
        lines.append(f"| {library} | {median[library]:.1f} | {scores} |")
    share = median["Canter"] / median["SB3"]
    lines.append(f"\nCanter takes {share:.2f} of SB3's time.")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", default=["updates", "command"], choices=["updates", "command"])
    add("--repeats", type=int, default=3, help="readings, or seeds, to take the median of")
    add("--threads", type=int, nargs="+", default=[1, 2], help="counts to try for SB3")
    add("--steps", help="a budget other than the preset's")
    add("--json", type=Path, metavar="FILE", help="also write the readings, versions and hardware")
    add("--note", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.repeats, *arguments.threads) < 1:
        parser.error("--repeats and --threads must be at least 1")

    if arguments.note:
        note_first_updates(arguments.note)
    if "updates" in arguments.only:
        readings = [first_updates(name) for name in FIRST_UPDATES * arguments.repeats]
        keep(arguments.json, readings)
        print(markdown(updates_rows(readings)), end="\n\n", flush=True)
    if "command" in arguments.only:
        readings = []
        for seed in range(arguments.repeats):
            with tempfile.TemporaryDirectory() as root:
                readings += compare(seed, arguments, Path(root))
        keep(arguments.json, readings, ["stable-baselines3"])
        print(summary(readings))


if __name__ == "__main__":
    main()
