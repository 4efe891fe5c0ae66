"""Run folders with known logs, written by Canter's own writers, and processes that hold them."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from canter.tracking import RunFolder, RunLog

HOLD = """
import sys
from canter.tracking import RunFolder
RunFolder(sys.argv[1]).lock()
print("locked", flush=True)
sys.stdin.read()
"""


def store_run(path, status="finished", rows=24, steps=2400, **config):
    """A row for every 100 steps and 2 seconds, whose return is its number."""
    folder = RunFolder(path)
    record = {"algorithm": "PPO", "env": "Walk", "config": {"steps": steps, **config}}
    folder.write_record({**record, "status": status, "step": 0})
    log = RunLog(folder)
    log.start({}, 0)
    for row in range(1, rows + 1):
        log.metrics(100 * row, {"train/return": row, "time/elapsed": 2 * row})
    log.close()
    return folder


def backdate(folder, seconds):
    for file in folder.path.iterdir():
        os.utime(file, (time.time() - seconds,) * 2)


@contextmanager
def holding(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, str(path)], **pipes) as holder:
        try:
            assert holder.stdout.readline().strip() == b"locked"
            yield holder
        finally:
            holder.kill()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found
