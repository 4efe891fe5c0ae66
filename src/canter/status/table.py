"""Runs as lines of text that fit a console, in the characters that it can show."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from canter.analysis.phrases import printable
from canter.core.shell import quoted
from canter.status.runs import RunStatus
from canter.tracking.progress import brief, duration

_BLOCKS, _ASCII = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_STYLES = {
    "dead": "bold red",
    "failed": "red",
    "damaged": "red",
    "silent": "yellow",
    "suspended": "yellow",
    "running": "cyan",
    "interrupted": "yellow",
    "untrained": "yellow",
    "waiting": "dim",
    "stopped": "green",
    "finished": "green",
}
"""In the order in which states keep their rows on a screen that is too short for all."""
_HEADS = ("run", "state", "step", "steps/s", "left", "return", "trend", "finding")
_TO_THE_RIGHT = {"step", "steps/s", "left", "return"}
_DROPPED_FIRST = ("steps/s", "left", "trend", "step", "return", "finding")
_NARROWEST = {"run": 14, "finding": 12}
_GAP = "  "

Cells = dict[str, str]


def table(runs: Sequence[RunStatus], console: Console, height: int | None = None) -> list[Text]:
    """A line for each run, as far as ``height`` goes, and one of totals. A pipe's are never cut."""
    shown = _most_pressing(runs, len(runs) if height is None else max(1, height - 2))
    rows = [dict(zip(_HEADS, _HEADS, strict=True)), *(_cells(run, console) for run in shown)]
    widths = {head: max(cell_len(row[head]) for row in rows) for head in _HEADS}
    widths = {head: x for head, x in widths.items() if any(row[head] for row in rows[1:])}
    is_screen = console.is_terminal or console.is_jupyter
    if is_screen:
        widths = _fitted(widths, console.width)
    dots = "..." if console.options.ascii_only else "…"
    lines = [_line(rows[0], widths, dots, dict.fromkeys(_HEADS, "bold"))]
    for run, row in zip(shown, rows[1:], strict=True):
        lines.append(_line(row, widths, dots, {"state": _STYLES[run.state]}))
    totals = _showable(_totals(runs, len(shown), height), console)
    lines.append(Text(totals, no_wrap=height is not None, overflow="fold"))
    return lines


def sparkline(values: Sequence[float], levels: str = _BLOCKS) -> str:
    """From the lowest value to the highest. Differences of rounding leave it flat."""
    low, high = min(values, default=0) / 2, max(values, default=0) / 2
    if high - low <= 1e-9 * abs(high):
        return levels[0] * len(values)
    return "".join(levels[round((x / 2 - low) / (high - low) * (len(levels) - 1))] for x in values)


def _most_pressing(runs: Sequence[RunStatus], count: int) -> list[RunStatus]:
    """In their order. Runs under way go before all others, which would else crowd them out."""
    order = ["running", *_STYLES]
    ranked = sorted(enumerate(runs), key=lambda x: (order.index(x[1].state), not x[1].findings))
    return [run for _, run in sorted(ranked[:count], key=lambda x: x[0])]


def _cells(run: RunStatus, console: Console) -> Cells:
    topics = ", ".join(dict.fromkeys(finding.topic for finding in run.findings or ()))
    said = ["?" if run.findings is None else topics, run.note]
    speed = run.steps_per_second
    return {
        "run": _showable(run.name, console),
        "state": run.state,
        "step": _count(run.step) + (f"/{_count(run.steps)}" if run.steps else ""),
        "steps/s": f"{speed:,.{0 if speed >= 10 else 2}f}" if speed else "",
        "left": "" if run.seconds_left is None else duration(run.seconds_left),
        "return": "" if run.recent_return is None else brief(run.recent_return),
        "trend": sparkline(run.returns, _ASCII if console.options.ascii_only else _BLOCKS),
        "finding": _showable("; ".join(filter(None, said)), console),
    }


def _showable(text: str, console: Console) -> str:
    """As the stream will spell it, so that its width is known."""
    errors = getattr(console.file, "errors", None)
    errors = "backslashreplace" if errors in (None, "strict") else errors
    return printable(text).encode(console.encoding, errors).decode(console.encoding)


def _count(number: int) -> str:
    for unit, size in (("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= size:  # rounded down, so that only a run at its end seems to be
            digits = 10 ** max(0, len(str(number)) - 3)
            return f"{number // digits * digits / size:g}{unit}"
    return str(number)


def _fitted(widths: dict[str, int], room: int) -> dict[str, int]:
    """Text is cut as far as it stays of use, and then whole columns go."""
    fitted = {head: min(width, _NARROWEST.get(head, width)) for head, width in widths.items()}

    def spare() -> int:
        return room - sum(fitted.values()) - len(_GAP) * (len(fitted) - 1)

    for head in _DROPPED_FIRST:
        if spare() < 0:
            fitted.pop(head, None)
    for head, most in (("run", 32), ("finding", 24), ("run", room), ("finding", room)):
        if head in fitted:
            wanted = max(fitted[head], min(widths[head], most))
            fitted[head] = max(1, min(wanted, fitted[head] + spare()))
    return fitted


def _line(cells: Cells, widths: dict[str, int], dots: str, styles: dict[str, str]) -> Text:
    line = Text(no_wrap=True, overflow="crop")
    for head, width in widths.items():
        cell = cells[head]
        if cell_len(cell) > width:
            kept = max(0, width - len(dots))
            # The names of runs differ at both ends: in a label, and in a seed.
            end = set_cell_size(cell[::-1], min(kept // 2, 8))[::-1] if head == "run" else ""
            cell = set_cell_size(set_cell_size(cell, kept - cell_len(end)) + dots + end, width)
        padding = " " * (width - cell_len(cell))
        cell = padding + cell if head in _TO_THE_RIGHT else cell + padding
        line.append(cell + _GAP, styles.get(head))
    line.rstrip()
    return line


def _totals(runs: Sequence[RunStatus], shown: int, height: int | None) -> str:
    counts = Counter(run.state for run in runs)
    listed = ", ".join(f"{counts[state]} {state}" for state in _STYLES if counts[state])
    text = f"{len(runs)} run{'s' * (len(runs) != 1)}: {listed}." if runs else "No runs yet."
    if shown < len(runs):
        text += f" {len(runs) - shown} not shown."
    if skipped := sum(run.findings is None for run in runs):
        text += f" {skipped} not diagnosed (?): use canter status --diagnose-all."
    if height is None and (found := next((run for run in runs if run.findings), None)):
        # A run's name is not always its folder's.
        path = str(found.path)
        with suppress(OSError, ValueError):
            path = str(found.path.relative_to(os.getcwd()))
        text += f" For evidence and a remedy: canter diagnose {quoted(path)}"
    return text
