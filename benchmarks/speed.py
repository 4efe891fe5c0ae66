"""Steady-state env steps per second: Canter beside Stable-Baselines3, SBX and Tianshou 2.

    pip install '.[mujoco]' stable-baselines3 sbx-rl tianshou
    python benchmarks/speed.py --repeats 3 --json speed.json

Every library trains on the CPU, on ordinary Gymnasium envs. Each measurement is a process of its
own, and the libraries take turns, so that a slow spell of the machine falls on all of them. The
clock runs over whole rounds, after start-up, compilation and warm-up. Gradient updates and trained
weights are counted, and no figure is given unless they are equal. A peer is tried at each thread
count and repeated at its best; Canter chooses its own.
"""

import argparse
import importlib
import json
import math
import statistics
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from peers import workloads
from peers.workloads import WORKLOADS, Stopwatch, Workload

LIBRARIES = {
    "canter": ("Canter", "canter"),
    "sb3": ("SB3", "stable-baselines3"),
    "sbx": ("SBX", "sbx-rl"),
    "tianshou": ("Tianshou", "tianshou"),
}
"""Each library's title, and the name that it is installed under."""

Reading = dict[str, Any]


def run_canter(workload: Workload, stopwatch: Stopwatch) -> int:
    """Train until the stopwatch has its reading. Returns the number of trained weights."""
    import canter

    class Timing:
        def on_round(self, context: Any) -> None:
            if stopwatch.finished(context.step, lambda: int(context.learner.engine.updates)):
                context.stop()

    options: dict[str, Any] = {
        "lr": workloads.LR,
        "hidden": workload.hidden,
        "batch_size": workload.batch_size,
        "normalize_obs": False,
        "normalize_reward": False,
    }
    if workload.algorithm == "ppo":
        options.update(
            rollout_steps=workloads.ROLLOUT_STEPS,
            epochs=workloads.EPOCHS,
            max_grad_norm=workloads.MAX_GRAD_NORM,
        )
    else:
        options.update(
            buffer_size=workloads.BUFFER_SIZE,
            learning_starts=workloads.LEARNING_STARTS,
            random_steps=workloads.LEARNING_STARTS,
            updates_per_step=1,
        )
    if workload.algorithm == "dqn":
        options.update(
            double=False,
            dueling=False,
            epsilon=workloads.EPSILON,
            target_period=workloads.TARGET_PERIOD,
        )
    if workload.algorithm == "td3":
        options.update(noise=workloads.ACTION_NOISE)
    run = canter.train(
        getattr(canter, workload.algorithm.upper())(**options),
        workload.env,
        steps=workloads.ENDLESS,
        n_envs=workload.n_envs,
        device="cpu",
        compile=True,
        eval_every=0,
        eval_episodes=0,
        progress=False,
        callbacks=[Timing()],
    )
    weights = sum(weight.numel() for weight in run.learner.parameters() if weight.requires_grad)
    # SAC also learns its entropy weight, which no library's count includes.
    return weights - (workload.algorithm == "sac")


def measure_here(library: str, workload: Workload, threads: int, seconds: float) -> Reading:
    stopwatch = Stopwatch(workload.warm_up, seconds)
    if library == "canter":
        weights = run_canter(workload, stopwatch)
    else:
        weights = importlib.import_module(f"peers.with_{library}").run(workload, stopwatch, threads)
    return {**stopwatch.reading, "weights": weights}


def measure(library: str, workload: Workload, threads: int | None, seconds: float) -> Reading:
    """One reading, from a new process."""
    task = json.dumps([library, WORKLOADS.index(workload), threads, seconds])
    command = [sys.executable, __file__, "--measure", task]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{library} failed on {workload.name}.")
    reading = json.loads(done.stdout.splitlines()[-1])
    speed, rate = reading["steps"] / reading["seconds"], reading["updates"] / reading["steps"]
    # A notice, such as one of falling back from the compiler, changes what the figure means.
    notices = [line for line in done.stderr.splitlines() if line.startswith("canter:")]
    summary = (
        f"{workload.name:<19} {library:<9} threads {threads or 'auto':<5} {speed:>8,.0f} steps/s  "
        f"{rate:.5f} updates a step  {reading['weights']:,} weights"
    )
    print(summary, *notices, sep="\n", file=sys.stderr, flush=True)
    if not math.isclose(rate, workload.updates_per_step):
        sys.exit(f"{library} should have made {workload.updates_per_step} updates a step.")
    names = {"workload": workload.name, "library": library, "threads": threads}
    return {**names, **reading, "speed": speed, "notices": notices}


def compare(workload: Workload, arguments: argparse.Namespace) -> list[Reading]:
    """Every library's readings on one workload, at its best thread count."""
    readings: list[Reading] = []
    for library in arguments.libraries:
        counts = [None] if library == "canter" else arguments.threads
        tried = [measure(library, workload, threads, arguments.seconds) for threads in counts]
        readings.append(max(tried, key=lambda reading: reading["speed"]))
    if len({reading["weights"] for reading in readings}) > 1:
        sys.exit(f"The libraries' networks for {workload.name} differ in size.")
    repeats = readings * (arguments.repeats - 1)
    return readings + [
        measure(first["library"], workload, first["threads"], arguments.seconds)
        for first in repeats
    ]


def table(readings: list[Reading], libraries: list[str]) -> str:
    """Median steps per second, and Canter's as a multiple of each peer's, in Markdown."""
    peers = [name for name in libraries if name != "canter"] if "canter" in libraries else []
    header = ["workload", *(f"{LIBRARIES[name][0]} steps/s" for name in libraries)]
    header += [f"× {LIBRARIES[name][0]}" for name in peers] + ["target × SB3"] * ("sb3" in peers)
    rows = [header, ["---"] + ["---:"] * (len(header) - 1)]
    for workload in WORKLOADS:
        own = [reading for reading in readings if reading["workload"] == workload.name]
        if not own:
            continue
        row, speed = [f"{workload.algorithm.upper()} {workload.env}"], {}
        for name in libraries:
            repeats = [reading for reading in own if reading["library"] == name]
            speed[name] = statistics.median(reading["speed"] for reading in repeats)
            threads = repeats[0]["threads"]
            note = f" ({threads} thread{'s' * (threads > 1)})" if threads else ""
            row.append(f"{speed[name]:,.0f}{note}")
        row += [f"{speed['canter'] / speed[name]:.2f}" for name in peers]
        if "sb3" in peers:
            met = speed["canter"] >= workload.target * speed["sb3"]
            row.append(f"{workload.target:g}, {'met' if met else 'missed'}")
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", default=[""], metavar="TEXT", help="parts of names: ppo, cheetah")
    add("--libraries", nargs="+", default=list(LIBRARIES), choices=LIBRARIES)
    add("--repeats", type=int, default=1, help="readings to take the median of")
    add("--seconds", type=float, default=4.0, help="the least steady state in one reading")
    add("--threads", type=int, nargs="+", default=[1, 2], help="counts to try for each peer")
    add("--json", type=Path, metavar="FILE", help="also write the readings, versions and hardware")
    add("--measure", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.workloads = [
        workload
        for workload in WORKLOADS
        if any(text.lower() in workload.name.lower() for text in arguments.only)
    ]
    if not arguments.workloads:
        parser.error(f"--only matches none of {', '.join(each.name for each in WORKLOADS)}")
    if min(arguments.repeats, arguments.seconds, *arguments.threads) <= 0:
        parser.error("--repeats, --seconds and --threads must be above 0")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.measure:
        library, index, threads, seconds = arguments.measure
        print(json.dumps(measure_here(library, WORKLOADS[index], threads, seconds)))
        return

    from canter.runs import provenance

    record = provenance()
    for _, package in map(LIBRARIES.__getitem__, arguments.libraries):
        try:
            record["versions"][package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            sys.exit(f"{package} is not installed. Install it, or leave it out of --libraries.")
    readings: list[Reading] = []
    for workload in arguments.workloads:
        readings += compare(workload, arguments)
        if arguments.json:
            arguments.json.write_text(json.dumps({**record, "readings": readings}, indent=2) + "\n")
    hardware = record["hardware"]
    print(table(readings, arguments.libraries))
    print(f"\n{hardware['cpu']}, {hardware['instruction_set']}, {hardware['cores']} cores.")


if __name__ == "__main__":
    main()
