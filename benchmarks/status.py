"""How long ``canter status`` takes on a folder of many runs, from the start of its process.

    python benchmarks/status.py [--runs 300] [--long-rows 10000]

The runs are copies of a real one. With usual logs it has 100 rows of metrics; with long ones, each
of those rows is repeated at later steps. Their logs are hard links, so the disk's cache holds them.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import canter

STEPS = 25_600


def lengthen(run: Path, times: int) -> None:
    for name in ("metrics.csv", "episodes.csv"):
        header, *lines = (run / name).read_text().splitlines(keepends=True)
        rows = [line.partition(",") for line in lines]
        with open(run / name, "w") as file:
            file.write(header)
            for turn in range(times):
                file.writelines(f"{int(step) + turn * STEPS},{rest}" for step, _, rest in rows)
    record = json.loads((run / "run.json").read_text())
    record["step"] = record["config"]["steps"] = times * STEPS
    (run / "run.json").write_text(json.dumps(record, indent=2))


def measure(run: Path, root: Path, count: int, repeats: int) -> None:
    for number in range(count):
        copy = root / f"group-{number // 10}" / "CartPole-v1" / f"seed-{number % 10}"
        shutil.copytree(run, copy, copy_function=os.link)
    command = [sys.executable, "-m", "canter", "status", str(root)]
    wall, cpu = [], []
    for _ in range(repeats):
        began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        wall.append(time.perf_counter() - began)
        cpu.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)
    assert len(lines.splitlines()) == count + 2
    size = (run / "metrics.csv").stat().st_size / 1e6
    print(
        f"{count} runs with {size:.2f} MB of metrics each: {statistics.median(wall):.2f} s, "
        f"{statistics.median(cpu):.2f} s of CPU (medians of {repeats})\n  {lines.splitlines()[-1]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--long-rows", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        algorithm = canter.PPO(rollout_steps=256, batch_size=256, epochs=2)
        canter.train(algorithm, "CartPole-v1", steps=STEPS, seed=100, out=run, progress=False)
        measure(run, Path(scratch, "usual"), given.runs, given.repeats)
        lengthen(run, given.long_rows // 100)
        measure(run, Path(scratch, "long"), given.runs, given.repeats)


if __name__ == "__main__":
    main()
