"""Control groups' files, laid out as the kernel does."""

import math
import os

import pytest

from canter.core import limits

V1 = "4:memory:/job\n3:cpu,cpuacct:/job"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, math.inf),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "1000"}, 2, 1000),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3, math.inf),
        ("0::/not/mounted", {"cpu.max": "50000 100000"}, 1, math.inf),
        ("0::/", {"cpu.max": "6400000 100000"}, 16, math.inf),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16, math.inf),
        (
            V1,
            {
                "cpu/job/cpu.cfs_quota_us": "400000",
                "cpu/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "500",
            },
            4,
            500,
        ),
    ],
)
def test_the_tightest_limit_holds(membership, files, cores, memory, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert (limits.cores(), limits.memory_limit()) == (cores, memory)
