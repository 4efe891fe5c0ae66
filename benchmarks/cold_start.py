"""Wall time of a first `canter train ppo CartPole-v1`, against Stable-Baselines3.

    pip install stable-baselines3
    python benchmarks/cold_start.py --repeats 3

Both are timed as whole commands, start-up included, with empty compile caches. Canter's time also
holds its evaluations and checkpoints. Stable-Baselines3 gets the settings of Canter's run, only
trains and saves, and is given its best time over the thread counts. Afterwards, outside the timing,
both policies play the same 100 episodes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Any

from peers import sb3_ppo

import canter
from canter.tracking import provenance

ENV = "CartPole-v1"
EPISODES = 100
SOLVED = 475
TARGET = 0.5
"""The most that Canter's time should be, as a share of Stable-Baselines3's."""


def timed(command: list[str], folder: Path) -> float:
    """Seconds that a command takes in ``folder``, where all its caches are new."""
    env = dict(os.environ)
    for name in ("CANTER_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"):
        (folder / name).mkdir(parents=True)
        env[name] = str(folder / name)
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{done.stderr}\n{' '.join(command)} failed.")
    for line in done.stderr.splitlines():
        if line.startswith("canter:"):
            print(line, file=sys.stderr)
    return seconds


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
    return {"library": library, "seconds": seconds, "score": score, **details}


def compare(seed: int, arguments: argparse.Namespace, root: Path) -> list[dict[str, Any]]:
    """Canter's reading for one seed, and Stable-Baselines3's quickest."""
    program = str(Path(sysconfig.get_path("scripts"), "canter"))
    budget = ["--steps", arguments.steps] if arguments.steps else []
    seconds = timed([program, "train", "ppo", ENV, "--seed", str(seed), *budget], root / "canter")
    (run,) = (root / "canter" / "runs").iterdir()
    ours = reading("Canter", seconds, canter.load(run), seed=seed)

    settings = sb3_settings(tomllib.loads((run / "config.toml").read_text(encoding="utf-8")))
    theirs = []
    for threads in arguments.threads:
        folder, given = root / f"sb3-{threads}", {**settings, "threads": threads}
        seconds = timed([sys.executable, sb3_ppo.__file__, json.dumps(given), "."], folder)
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
    solved = all(each["score"] >= SOLVED for each in readings if each["library"] == "Canter")
    lines.append(
        f"\nCanter takes {share:.2f} of SB3's time. The target is at most {TARGET}, with a return "
        f"of at least {SOLVED}: {'met' if solved and share <= TARGET else 'missed'}."
    )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--repeats", type=int, default=1, help="seeds to take the median of")
    add("--threads", type=int, nargs="+", default=[1, 2], help="counts to try for SB3")
    add("--steps", help="a budget other than the preset's")
    add("--json", type=Path, metavar="FILE", help="also write the readings, versions and hardware")
    arguments = parser.parse_args()
    if min(arguments.repeats, *arguments.threads) < 1:
        parser.error("--repeats and --threads must be at least 1")

    readings = []
    for seed in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as root:
            readings += compare(seed, arguments, Path(root))
    print(summary(readings))
    if arguments.json:
        record = provenance()
        record["versions"]["stable-baselines3"] = metadata.version("stable-baselines3")
        arguments.json.write_text(json.dumps({**record, "readings": readings}, indent=2) + "\n")


if __name__ == "__main__":
    main()
