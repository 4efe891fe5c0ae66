"""PyTorch's threads spin between parallel loops while the cores are free, and otherwise sleep.

Spinning is much the faster on idle cores. On shared ones, a thread spins away its time slice while
the one that it waits for is not running. How a thread waits changes no result.

OpenMP reads its wait policy once, as PyTorch is imported. But GNU's runtime all but stops spinning
whenever it manages more threads than there are cores, so a team that does nothing is the switch.
"""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic

import torch

WINDOW = 0.1
"""Seconds between looks at the load."""
CROWDED = 0.25
"""The share of a window that this process's threads spend queueing for a core, added up."""


class IdleTeam:
    """More OpenMP threads than there are cores, all asleep until it is dismissed."""

    def __init__(self) -> None:
        self._dismissed, gathered = threading.Event(), threading.Event()
        threading.Thread(target=self._lead, args=(gathered,), daemon=True).start()
        gathered.wait()

    def _lead(self, gathered: threading.Event) -> None:
        """A team lasts as long as the thread that began it."""
        with suppress(AttributeError):  # PyTorch was built without OpenMP
            runtime = ctypes.CDLL(torch._C.__file__)
            runtime.GOMP_parallel(runtime.omp_get_thread_num, None, (os.cpu_count() or 1) + 1, 0)
        gathered.set()
        self._dismissed.wait()

    def dismiss(self) -> None:
        self._dismissed.set()


def queued_seconds() -> dict[str, float]:
    """How long each thread of this process has been ready to run with no core to run on."""
    found = {}
    for task in os.listdir("/proc/self/task"):
        with suppress(OSError):  # it has just ended
            found[task] = (
                int(Path(f"/proc/self/task/{task}/schedstat").read_bytes().split()[1]) / 1e9
            )
    return found


class Spinning:
    def __init__(self) -> None:
        self.team: IdleTeam | None = None
        self._looked = 0.0 if sys.platform == "linux" else float("inf")
        self._queued: dict[str, float] = {}

    def follow_load(self) -> None:
        """Call this before each step."""
        if (window := monotonic() - self._looked) < WINDOW:
            return
        before, self._queued = self._queued, queued_seconds() if torch.get_num_threads() > 1 else {}
        waited = sum(now - before.get(task, now) for task, now in self._queued.items())
        self._looked = monotonic()
        if waited > CROWDED * window:
            self.team = self.team or IdleTeam()
        else:
            self.resume()

    def resume(self) -> None:
        if self.team:
            self.team.dismiss()
            self.team = None


SPINNING = Spinning()
