"""How much of this machine a process may use. Containers and schedulers limit it by cgroups."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    """Those that this process may run on, or the whole cores of its CPU quota if that is less."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _limits("", "cpu.max"), _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = [quota // period for found in quotas for quota, period in found if quota > 0]
    return max(min([count or 1, *shares]), 1)


def memory_limit() -> float:
    """In bytes."""
    limits = (*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes"))
    return min((limit for (limit,) in limits), default=math.inf)


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in those files, for our cgroup and each above it. Version 2 has no controller."""
    with suppress(OSError):
        for line in os.fsdecode(MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                for group in (own, *own.parents):
                    with suppress(OSError, ValueError):  # it is not mounted, or its limit is "max"
                        texts = [(CGROUPS / controller / group / x).read_bytes() for x in names]
                        yield [int(word) for text in texts for word in text.split()]
