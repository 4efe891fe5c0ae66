import os
import pty
import re
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from canter.tracking import Progress


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("canter.tracking.progress.monotonic", lambda: now[0])
    return now


def test_piped_output_is_a_plain_line_every_few_seconds_and_a_last_one(capsys, clock):
    threads = threading.active_count()
    progress = Progress(100_000, "[bold]ppo\x1b", enabled=True)
    progress.start(20_000)
    for second in range(1, 8):
        clock[0] = second
        progress.update(20_000 + 1000 * second, 12.345, 1500.0 if second == 6 else None)
    assert threading.active_count() == threads
    progress.close()
    progress.close()
    out, err = capsys.readouterr()
    assert out == ""
    assert [line.removeprefix("[bold]ppo : ") for line in err.splitlines()] == [
        "20,000/100,000 steps (20%)",
        "25,000/100,000 steps (25%)  1,000 steps/s  1:15 left  return 12.35",
        "27,000/100,000 steps (27%)  1,000 steps/s  took 0:07  return 12.35  eval 1,500",
    ]


def test_a_slow_start_drops_out_of_the_speed(capsys, clock):
    progress = Progress(10**7, "bc", enabled=True, unit="updates")
    progress.start(0)
    for second in range(0, 30, 5):
        clock[0] = 60 + second
        progress.update(100 * second, None, None)
    assert capsys.readouterr().err.endswith("100 updates/s  27:46:15 left\n")


def test_disabled_it_prints_nothing(capsys):
    progress = Progress(10, "ppo", enabled=False)
    progress.start(0)
    progress.update(10, 1.0, 1.0)
    progress.close()
    assert capsys.readouterr() == ("", "")


SCRIPT = """
import logging, sys, time
from canter.core.errors import notice
from canter.tracking import Progress
if sys.argv[1] == "handler":
    logging.basicConfig(format="%(message)s")
progress = Progress(10, "[red]title[/blue]", enabled=True)
progress.start(0)
notice("first [b]")
time.sleep(0.3)
progress.update(5, 1.0, None)
notice("second")
print("result")
progress.update(10, 2.0, None)
progress.close()
"""


def screen(output):
    """The lines that a terminal shows after these characters, erasures and cursor moves."""
    lines, row = [""], 0
    for token in re.findall(r"\x1b\[[\d;?]*[a-zA-Z]|[^\r]", output):
        if token == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif token == "\x1b[1A":
            row -= 1
        elif token == "\x1b[2K":
            lines[row] = ""
        elif len(token) == 1:
            lines[row] += token
    return [line.strip() for line in lines if line.strip()]


@pytest.mark.parametrize("logging", ["default", "handler"])
def test_on_a_terminal_notices_stay_whole_and_stdout_stays_in_its_pipe(logging):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-c", SCRIPT, logging]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env) as child:
        os.close(theirs)
        output = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
        os.close(ours)
        assert child.stdout.read() == b"result\n"
    assert b"5/10 steps (50%)" in output
    first, second, title, status = screen(output.decode())
    assert (first, second) == ("canter: first [b]", "canter: second")
    assert title.startswith("[red]title[/blue] ━")
    assert re.fullmatch(r"10/10 steps \(100%\) .* steps/s  took \S+  return 2", status)
