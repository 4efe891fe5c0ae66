"""Threads beside real busy processes. ``benchmarks/sharing.py`` times what this gains."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from probes import QUIET, assert_same_bits

import canter
from canter.engine import spinning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the load")


class Watch:
    def __init__(self):
        self.slept = False

    def on_round(self, context):
        self.slept |= spinning.SPINNING.team is not None


def run(watch):
    sac = canter.SAC(random_steps=8, learning_starts=8)
    settings = {"threads": 2, "compile": False, "callbacks": [watch], **QUIET}
    return canter.train(sac, "Pendulum-v1", steps=16, **settings).learner


def test_threads_sleep_on_busy_cores_and_no_bit_changes(monkeypatch):
    monkeypatch.setattr(spinning, "WINDOW", 0.01)
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(busy.kill)
        crowded = run(first := Watch())
    monkeypatch.setattr(spinning, "CROWDED", float("inf"))
    spinning.SPINNING.resume()
    spun = run(second := Watch())
    assert (first.slept, second.slept) == (True, False)
    assert_same_bits(crowded, spun, "a run on busy cores and one that spins")


def test_a_dismissed_team_leaves_no_thread():
    def threads():
        return set(os.listdir("/proc/self/task"))

    before, team = threads(), spinning.IdleTeam()
    members = threads() - before
    assert len(members) > os.cpu_count()
    team.dismiss()
    deadline = time.monotonic() + 60
    while members & threads():
        assert time.monotonic() < deadline
        time.sleep(0.01)
