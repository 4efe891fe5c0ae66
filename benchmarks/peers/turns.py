"""Libraries that stay alive and warm, each in a process of its own, and take turns to be timed.

One that waits for its turn is blocked between two rounds, so a slow spell of the machine falls on
all of them, and each starts and compiles only once.
"""

import importlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from peers.workloads import Stopwatch, Workload

Reading = dict[str, Any]


class Turns(Stopwatch):
    """In a library's process. It takes a reading for each line of standard input."""

    def __init__(self, warm_up: int, replies: TextIO) -> None:
        super().__init__(warm_up, 0.0)
        self._replies, self._is_over = replies, False

    def finished(self, step: int, count_updates: Callable[[], int]) -> bool:
        is_warm = self._start is None and step >= self._warm_up
        if not self._is_over and (super().finished(step, count_updates) or is_warm):
            print(json.dumps(self.reading), file=self._replies, flush=True)
            if seconds := sys.stdin.readline():
                self._start, self._seconds, self.reading = None, float(seconds), {}
                super().finished(step, count_updates)
            else:
                self._is_over = True
        return self._is_over


class Contestant:
    def __init__(self, library: str, workload: Workload, threads: int | None) -> None:
        self.library, self.workload, self.threads = library, workload, threads
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps([library, asdict(workload), threads])],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,  # so that its workers can be ended with it
        )

    def reply(self) -> Reading:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._said()}\n{self.library} failed on {self.workload.name}.")
        return json.loads(line)

    def _said(self) -> str:
        return os.pread(self._errors.fileno(), 2**20, 0).decode(errors="replace")

    def measure(self, seconds: float) -> Reading:
        print(seconds, file=self._process.stdin, flush=True)
        reading, workload = self.reply(), self.workload
        speed, rate = reading["steps"] / reading["seconds"], reading["updates"] / reading["steps"]
        if not math.isclose(rate, workload.updates_per_step):
            wanted = workload.updates_per_step
            raise RuntimeError(f"{self.library} made {rate} updates a step, not {wanted}.")
        line = f"{workload.name:<24} {self.library:<12} threads {self.threads or 'auto':<5}"
        print(f"{line} {speed:>10,.0f} steps/s", file=sys.stderr, flush=True)
        names = {"workload": workload.name, "library": self.library, "threads": self.threads}
        return {**names, **reading, "speed": speed}

    def finish(self) -> Reading:
        """Its count of trained weights, and its notices, which can change what a figure means."""
        self._process.stdin.close()
        weights = self.reply()["weights"]
        notices = [line for line in self._said().splitlines() if line.startswith("canter:")]
        print(*(f"{line}\n" for line in notices), sep="", end="", file=sys.stderr)
        return {"weights": weights, "notices": notices}

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def compare(
    workload: Workload, threads: Mapping[str, Sequence[int | None]], repeats: int, seconds: float
) -> list[Reading]:
    """Each library's readings, at the best of its counts of ``threads``."""
    with ExitStack() as stack:
        tried: dict[str, list[Contestant]] = {library: [] for library in threads}
        for library, counts in threads.items():
            for count in counts:
                tried[library].append(contestant := Contestant(library, workload, count))
                stack.callback(contestant.kill)
        for contestant in (each for group in tried.values() for each in group):
            contestant.reply()  # it is warm
        chosen = [_fastest(group, seconds) for group in tried.values()]
        readings = [each.measure(seconds) for each in chosen * repeats]
        endings = {each.library: each.finish() for each in chosen}
    if len({ending["weights"] for ending in endings.values()}) > 1:
        raise RuntimeError(f"The networks for {workload.name} differ in size: {endings}")
    return [reading | endings[reading["library"]] for reading in readings]


def _fastest(group: list[Contestant], seconds: float) -> Contestant:
    if len(group) > 1:
        group = sorted(group, key=lambda each: -each.measure(seconds)["speed"])
    for slower in group[1:]:
        slower.kill()
    return group[0]


def _serve(library: str, fields: dict[str, Any], threads: int | None) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints is no reply
    workload = Workload(**fields | {"hidden": tuple(fields["hidden"])})
    module, _, precision = library.partition("-")
    run = importlib.import_module(f"peers.with_{module}").run
    settings = {"precision": precision} if precision else {}
    weights = run(workload, Turns(workload.warm_up, replies), threads, **settings)
    print(json.dumps({"weights": int(weights)}), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
