"""Steady-state env steps per second: Canter beside Stable-Baselines3, SBX and Tianshou 2.

    pip install '.[mujoco,atari,report]' stable-baselines3 sbx-rl tianshou
    python benchmarks/speed.py --repeats 3 --json speed.json

Every library trains on the CPU, on ordinary Gymnasium envs. Each measurement is a process of its
own, and the libraries take turns, so that a slow spell of the machine falls on all of them. The
clock runs over whole rounds, after start-up, compilation and warm-up. Gradient updates and trained
weights are counted, and no figure is given unless they are equal. A peer is tried at each thread
count and repeated at its best; Canter chooses its own. Memory is read from Linux's /proc.
"""

import argparse
import importlib
import json
import math
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from peers.summary import LIBRARIES, Reading, chart, tables
from peers.workloads import WORKLOADS, Stopwatch, Workload

CLOSE = 0.9
"""A peer below this share of the fastest at first decides nothing, and is not repeated."""


def measure_here(library: str, workload: Workload, threads: int, seconds: float) -> Reading:
    if library == "limit":
        from peers import limits

        return limits.limit(workload, workload.make_env())
    stopwatch = Stopwatch(workload.warm_up, seconds)
    weights = importlib.import_module(f"peers.with_{library}").run(workload, stopwatch, threads)
    return {**stopwatch.reading, "weights": weights}


def measure(library: str, workload: Workload, threads: int | None, seconds: float) -> Reading:
    """One reading, from a new process."""
    task = json.dumps([library, WORKLOADS.index(workload), threads, seconds])
    command = [sys.executable, __file__, "--measure", task]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{library} failed on {workload.name}.")
    names = {"workload": workload.name, "library": library, "threads": threads}
    reading = json.loads(done.stdout.splitlines()[-1])
    if library == "limit":
        return {**names, **reading}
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
    return {**names, **reading, "speed": speed, "notices": notices}


def compare(workload: Workload, arguments: argparse.Namespace) -> list[Reading]:
    """Every library's readings on one workload, at its best thread count, and the limit."""
    if "canter" in arguments.libraries and not arguments.warm:
        measure("canter", workload, None, 0.01)  # compiling would count towards its memory
    readings: list[Reading] = []
    for library in arguments.libraries:
        # A CNN is all arithmetic, and a reading on one thread can take minutes.
        counts = [max(arguments.threads)] if workload.is_atari else arguments.threads
        counts = [None] if library == "canter" else counts
        tried = [measure(library, workload, threads, arguments.seconds) for threads in counts]
        readings.append(max(tried, key=lambda reading: reading["speed"]))
    if len({reading["weights"] for reading in readings}) > 1:
        sys.exit(f"The libraries' networks for {workload.name} differ in size.")
    fastest = max((x["speed"] for x in readings if x["library"] != "canter"), default=0)
    close = [
        x for x in readings if x["library"] in ("canter", "sb3") or x["speed"] > CLOSE * fastest
    ]
    for first in close * (arguments.repeats - 1):
        readings.append(measure(first["library"], workload, first["threads"], arguments.seconds))
    return [*readings, measure("limit", workload, None, 0)]


def measure_all(arguments: argparse.Namespace) -> dict[str, Any]:
    from canter.tracking import provenance

    record = {**provenance(), "readings": []}
    for _, package in map(LIBRARIES.__getitem__, arguments.libraries):
        try:
            record["versions"][package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            sys.exit(f"{package} is not installed. Install it, or leave it out of --libraries.")
    if arguments.json and arguments.json.exists():
        again = {workload.name for workload in arguments.workloads}
        earlier = json.loads(arguments.json.read_text())["readings"]
        record["readings"] = [reading for reading in earlier if reading["workload"] not in again]
    for workload in arguments.workloads:
        record["readings"] += compare(workload, arguments)
        if arguments.json:
            arguments.json.write_text(json.dumps(record, indent=1) + "\n")
    return record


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
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="keep the readings here, beside those of other workloads",
    )
    add("--chart", type=Path, metavar="FILE", help="also draw the speeds")
    add("--warm", action="store_true", help="Canter has compiled these workloads here before")
    add("--show", type=Path, metavar="FILE", help="measure nothing, and show what --json wrote")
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

    record = json.loads(arguments.show.read_text()) if arguments.show else measure_all(arguments)
    hardware = record["hardware"]
    print(tables(record["readings"]))
    print(f"\n{hardware['cpu']}, {hardware['instruction_set']}, {hardware['cores']} cores.")
    if arguments.chart:
        chart(record["readings"], arguments.chart)


if __name__ == "__main__":
    main()
