"""Steady-state env steps per second: Canter beside Stable-Baselines3, SBX and Tianshou 2.

    pip install '.[mujoco,atari,report]' stable-baselines3 sbx-rl
    python benchmarks/speed.py --json benchmarks/results/speed.json

Every library trains on the CPU, in a process of its own, on Gymnasium's envs. In the rows of a
canter/ id, Canter has that TorchEnv, and all have one thread. In the others a peer is tried at each
thread count and kept at its best, and Canter chooses its own. After start-up, compilation and
warm-up the libraries take turns, and the clock runs over whole rounds. Gradient updates and trained
weights are counted, and no figure is given unless they are equal. Memory is read from /proc.
"""

import argparse
import json
import sys
from pathlib import Path

from peers import limits, turns
from peers.summary import LIBRARIES, chart, keep, tables
from peers.turns import Reading
from peers.workloads import WORKLOADS, Workload

PEERS = ("sb3", "sbx", "tianshou")


def libraries_for(workload: Workload, arguments: argparse.Namespace) -> list[str]:
    usual = ["canter", "sb3"] + ["sbx"] * workload.is_wide
    in_bf16 = arguments.bf16 and (workload.is_wide or workload.is_atari)
    return [*(arguments.libraries or usual), *["canter-bf16"] * in_bf16]


def measure(workload: Workload, arguments: argparse.Namespace) -> list[Reading]:
    """Every library's readings on one workload, and the limit."""
    # A CNN is all arithmetic, and a reading on one thread can take minutes.
    counts = [max(arguments.threads)] if workload.is_atari else arguments.threads
    threads = {
        library: counts if library in PEERS and not workload.threads else [workload.threads]
        for library in libraries_for(workload, arguments)
    }
    readings = turns.compare(workload, threads, arguments.repeats, arguments.seconds)
    limit = limits.limit(workload, workload.make_env())
    return [*readings, {"workload": workload.name, "library": "limit", **limit}]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", default=[""], metavar="TEXT", help="parts of names: ppo-, cheetah")
    add("--libraries", nargs="+", choices=("canter", *PEERS), help="[canter sb3, and sbx if wide]")
    add("--bf16", action="store_true", help="also Canter in bf16, on wide networks and CNNs")
    add("--repeats", type=int, default=5, help="readings to take the median of")
    add("--seconds", type=float, default=1.5, help="the least steady state in one reading")
    add("--threads", type=int, nargs="+", default=[1, 2], help="counts to try for each peer")
    add("--json", type=Path, metavar="FILE", help="keep the readings here, beside other rows'")
    add("--chart", type=Path, metavar="FILE", help="also draw the speeds")
    add("--show", type=Path, metavar="FILE", help="measure nothing, and show what --json wrote")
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
    arguments, readings, failed = parse_arguments(), [], []
    for workload in [] if arguments.show else arguments.workloads:
        try:
            readings += measure(workload, arguments)
        except RuntimeError as error:  # the other rows are still worth having
            print(error, file=sys.stderr)
            failed.append(workload.name)
        else:
            keep(arguments.json, readings, [package for _, package in LIBRARIES.values()])
    if (file := arguments.show or arguments.json) and file.exists():
        record = json.loads(file.read_text())
        hardware, readings = record["hardware"], record["readings"]
        print(f"{hardware['cpu']}, {hardware['instruction_set']}, {hardware['cores']} cores.\n")
    if readings:
        print(tables(readings))
    if readings and arguments.chart:
        chart(readings, arguments.chart)
    if failed:
        sys.exit(f"Not measured: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
