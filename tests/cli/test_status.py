import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import pytest
from stored_runs import holding, store_run, until

from canter.cli.main import main
from canter.status import Survey

ODD = "[red]λ\x1b[2J:smile:"
SHOWN = r"[red]λ\x1b[2J:smile:"
CANTER = [sys.executable, "-m", "canter"]


def test_json_for_scripts(capsys, tmp_path):
    store_run(tmp_path / "a", label=ODD, seed=3)
    assert main(["status", str(tmp_path), "--json"]) == 0
    (run,) = json.loads(capsys.readouterr().out)
    known = {"path": str(tmp_path / "a"), "name": "a", "state": "finished", "label": ODD, "seed": 3}
    assert run.items() >= (known | {"step": 2400, "steps_per_second": 50, "findings": []}).items()


@pytest.mark.parametrize(("name", "said"), [("", "no runs under"), ("gone", "does not exist")])
def test_a_folder_with_no_runs_is_refused(capsys, tmp_path, name, said):
    assert main(["status", str(tmp_path / name)]) == 2 and said in capsys.readouterr().err


def test_a_pipe_in_cp1252_gets_aligned_plain_text_and_no_pytorch_is_loaded(tmp_path):
    store_run(tmp_path / "x/Walk/seed-0", label=ODD)
    command = [sys.executable, "-X", "importtime", *CANTER[1:], "status", tmp_path]
    variables = os.environ | {"PYTHONIOENCODING": "cp1252", "COLUMNS": "20"}
    done = subprocess.run(command, capture_output=True, env=variables, check=True)
    assert done.stdout.decode("ascii").splitlines() == [
        "run                                    state          step  steps/s  return  trend",
        SHOWN.replace("λ", "lambda")
        + "/Walk/seed-0  finished  2.4k/2.4k       50      22  _..:--==+**#",
        "1 run: 1 finished.",
    ]
    assert b"canter.status" in done.stderr and b" torch" not in done.stderr


@pytest.mark.slow
def test_watching_through_a_pipe_prints_each_change_once(tmp_path):
    command = [*CANTER, "status", tmp_path, "--watch", "--json", "--every", "0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline()) == []
            store_run(tmp_path / ".hidden").path.rename(tmp_path / "a")
            assert [run["name"] for run in json.loads(process.stdout.readline())] == ["a"]
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stdout.read() == b"" and process.wait() == 0


class Terminal:
    """A pseudo-terminal, and what an emulator makes of all that is written to it."""

    def __init__(self, columns, rows):
        import pyte

        self.screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)
        self.ours, self.theirs = pty.openpty()
        self.resize(columns, rows)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def lines(self):
        with suppress(OSError):
            while select.select([self.ours], [], [], 0.05)[0]:
                self._stream.feed(os.read(self.ours, 65_536))
        return [line.rstrip() for line in self.screen.display if line.strip()]

    def showing(self, *words):
        """The screen, once it has a line with all of these."""

        def look():
            lines = self.lines()
            return any(all(word in line for word in words) for line in lines) and lines

        return until(look)

    @contextmanager
    def running(self, *arguments):
        kept = {k: x for k, x in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
        variables = kept | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        with subprocess.Popen([*CANTER, *arguments], env=variables, **ends) as process:
            try:
                yield process
            finally:
                process.kill()
                os.close(self.ours)
                os.close(self.theirs)


@pytest.mark.extras
def test_a_terminal_follows_a_run_to_its_death_and_a_window_that_shrinks(tmp_path):
    for seed in range(20):
        store_run(tmp_path / f"x/Walk/seed-{seed}", label=ODD)
    live, terminal = store_run(tmp_path / "z", "running", steps=9000), Terminal(100, 8)
    watch = terminal.running("status", tmp_path, "--watch", "--every", "0.1")
    with holding(live.path) as holder, watch as process:
        lines = terminal.showing("21 runs: 1 running, 20 finished. 15 not shown.")
        assert len(lines) == 8 and lines[1].startswith(f"{SHOWN}/Walk/seed-0  finished")
        assert lines[6].split()[:4] == ["z", "running", "2.4k/9k", "50"]
        assert lines[6].index("▁▂▂▃▄▄▅▅▆▇▇█") == lines[0].index("trend")
        assert terminal.screen.buffer[1][6].fg == "default"
        with open(live.metrics, "a") as file:
            file.write("2500,time/elapsed,50.0\n")
        terminal.showing("running", "2.5k/9k")
        holder.kill()
        terminal.showing("z", "dead", "last wrote")
        assert terminal.screen.buffer[6][lines[0].index("state")].fg == "red"
        terminal.resize(40, 5)
        lines = until(lambda: (x := terminal.lines())[0].startswith("run") and len(x) == 5 and x)
        assert lines[3].split()[:2] == ["z", "dead"] and "…" in lines[1] and "seed-0" in lines[1]
        process.send_signal(signal.SIGINT)
        until(lambda: terminal.lines() and process.poll() is not None)
        assert process.returncode == 0 and not terminal.screen.cursor.hidden


@pytest.mark.extras
def test_a_sweep_shows_the_table_and_leaves_its_waiting_runs_to_be_seen(tmp_path):
    terminal = Terminal(100, 12)
    line = "sweep ppo CartPole-v1 --seeds 2 --steps 10M --log-every 256 --eval-every 0 --no-compile"
    with terminal.running(*line.split(), "--out", tmp_path) as process:
        lines = terminal.showing("ppo/CartPole-v1/seed-0", "running", "▁")
        assert [line.split()[0] for line in lines].count("run") == 1
        terminal.showing("ppo/CartPole-v1/seed-1", "waiting", "0/10M")
        assert [run.state for run in Survey(tmp_path).look()] == ["running", "waiting"]
        process.send_signal(signal.SIGINT)
        terminal.showing("2 runs: 1 interrupted, 1 waiting.")
        until(lambda: terminal.lines() and process.poll() is not None)
    assert "sweep has ended" in Survey(tmp_path).look()[1].note


def test_a_watch_waits_for_its_folder(tmp_path):
    survey = Survey(tmp_path / "later", may_be_absent=True)
    assert survey.look() == []
    store_run(tmp_path / "later/a")
    assert [run.name for run in survey.look()] == ["a"]
