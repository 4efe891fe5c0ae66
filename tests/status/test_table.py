import io
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from canter.core.findings import Finding
from canter.status import RunStatus, table
from canter.status.table import sparkline


def status(name, state="finished", findings=(), **more):
    return RunStatus(Path(name), name, state, findings=list(findings), **more)


TEXT = st.text("ab /[]\n\t\x1b\x9b\u202e\u0301λ日🙂", max_size=60)
BUSY = {"step": 999_999, "steps": 10**6, "steps_per_second": 1234.5, "seconds_left": 3725}
BUSY |= {"recent_return": -1234.56, "returns": [0, 1, 7], "findings": [Finding("error", "lr", "")]}


def lines(runs, width=None, height=None, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = Console(file=file, width=width, force_terminal=bool(width))
    return [str(line) for line in table(runs, console, height)]


def test_the_columns():
    assert lines([status("a", "running", **BUSY), status("日本", "waiting", steps=1500)]) == [
        "run   state       step  steps/s     left  return  trend  finding",
        "a     running  999k/1M    1,234  1:02:05  -1,235  ▁▂█    lr",
        "日本  waiting   0/1.5k",
        "2 runs: 1 running, 1 waiting. For evidence and a remedy: canter diagnose a",
    ]


def test_a_sparkline_spans_its_values():
    assert sparkline(range(8)) == "▁▂▃▄▅▆▇█" and sparkline([-1.7e308, 1.7e308]) == "▁█"
    assert sparkline([0.3, 0.1 + 0.2]) == "▁▁" and sparkline([]) == ""


def test_a_short_screen_keeps_the_runs_that_need_watching():
    states = ["finished", "waiting", "dead", "finished", "running", "waiting"]
    shown = lines([status(f"r{n}", state) for n, state in enumerate(states)], 80, 5)
    assert [line.split()[0] for line in shown[1:-1]] == ["r1", "r2", "r4"]
    assert shown[-1] == "6 runs: 1 dead, 1 running, 2 waiting, 2 finished. 3 not shown."


@settings(max_examples=60)
@given(TEXT, TEXT, st.integers(12, 120), st.sampled_from(["utf-8", "cp1252"]))
def test_any_text_fits_any_width_and_stays_text(name, note, width, encoding):
    run = status(f"{name}\udcff\x1b[2J", "running", note=note, **BUSY)
    head, row, totals = lines([run], width, encoding=encoding)
    assert max(cell_len(head), cell_len(row)) <= width and "running" in row
    assert (row + totals).isprintable() and (row + totals).encode(encoding)
