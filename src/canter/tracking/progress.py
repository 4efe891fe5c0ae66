"""Showing how far a run has come: in a terminal, in a notebook, or as lines in a log file."""

import logging
import math
import sys
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from canter.core.pauses import LISTENERS

SETTLING = 0.25
"""Seconds of steps that a first speed is taken over, at the least."""


class Progress:
    """A display on standard error. It draws from within ``update`` and has no thread."""

    def __init__(self, total: int, title: str, enabled: bool, unit: str = "steps") -> None:
        self.total = total
        self.title = "".join(char if char.isprintable() else " " for char in title)
        self.enabled = enabled
        self.unit = unit
        self._screen: _Lines | _Terminal | _Notebook | None = None
        self._due = math.inf
        self._step = 0
        self._recent_return: float | None = None
        self._evaluation: float | None = None
        self._began = (0.0, 0)
        self._marks: deque[tuple[float, int]] = deque()  # the last few draws, for the speed
        self._said_compiling = False

    def start(self, step: int) -> None:
        """Begin at ``step``, which is above 0 for a resumed run."""
        if not self.enabled or self._screen is not None or sys.stderr is None:
            return
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        if console.is_jupyter:
            self._screen = _Notebook(console)
        elif sys.stderr.isatty() and console.is_interactive:
            self._screen = _Terminal(console)
        else:
            self._screen = _Lines(console)
        self._step, self._began = step, (monotonic(), step)
        self._marks = deque([self._began], maxlen=2 + int(10 / self._screen.interval))
        self._draw(self._began[0], None, last=False)
        LISTENERS.add(self)

    def on_compiling(self) -> None:
        if not self._said_compiling:
            self._said_compiling = True
            self._draw(monotonic(), None, last=False, note="compiling")

    def on_prepared(self) -> None:
        self._marks.clear()

    def update(
        self, step: int, recent_return: float | None = None, evaluation: float | None = None
    ) -> None:
        """Note the latest figures, and draw if that is due. ``None`` keeps the one before."""
        self._step = step
        if recent_return is not None:
            self._recent_return = recent_return
        if evaluation is not None:
            self._evaluation = evaluation
        now = monotonic()
        if not self._marks:  # it has been held up, so its speed is measured afresh
            self._marks.append((now, step))
            self._due = max(self._due, now + SETTLING)
        elif now >= self._due:
            self._marks.append((now, step))
            self._said_compiling = False
            self._draw(now, self._speed(now, self._marks[0]), last=False)

    def close(self) -> None:
        """Leave a last line, with the time taken and the mean speed."""
        LISTENERS.discard(self)
        now = monotonic()
        self._draw(now, self._speed(now, self._began), last=True)
        self._screen, self._due = None, math.inf

    def _speed(self, now: float, since: tuple[float, int]) -> float | None:
        seconds, steps = now - since[0], self._step - since[1]
        return steps / seconds if seconds > 0 and steps > 0 else None

    def _draw(self, now: float, speed: float | None, last: bool, note: str = "") -> None:
        if self._screen is None:
            return
        done = min(1.0, self._step / self.total) if self.total > 0 else 1.0
        parts = [f"{self._step:,}/{self.total:,} {self.unit} ({int(100 * done)}%)"]
        if note:
            parts.append(note)
        if speed is not None:
            parts.append(f"{speed:,.{0 if speed >= 10 else 2}f} {self.unit}/s")
        if last:
            parts.append(f"took {duration(now - self._began[0])}")
        elif speed is not None:
            parts.append(f"{duration(max(0, self.total - self._step) / speed)} left")
        for label, value in (("return", self._recent_return), ("eval", self._evaluation)):
            if value is not None and not math.isnan(value):
                parts.append(f"{label} {brief(value)}")
        self._due = now + self._screen.interval
        below = self.below(self._screen.console, not isinstance(self._screen, _Lines), last)
        # A closed pipe or a terminal that hung up is no reason to lose a run.
        with suppress(OSError, ValueError):
            self._screen.show(self.title, done, "  ".join(parts), below, last)

    def below(self, console: Console, is_screen: bool, last: bool) -> list[Text]:
        """Further lines, to fit that console. A screen is drawn over, and a log file is not."""
        return []


class _Lines:
    interval = 5.0

    def __init__(self, console: Console) -> None:
        self.console = console

    def show(self, title: str, done: float, status: str, below: list[Text], last: bool) -> None:
        print(f"{title}: {status}", *below, sep="\n", file=sys.stderr, flush=True)


class _Terminal:
    interval = 0.25

    def __init__(self, console: Console) -> None:
        self.console = console
        self._live: Live | None = None

    def show(self, title: str, done: float, status: str, below: list[Text], last: bool) -> None:
        panel = _panel(title, done, status, below)
        if last:
            logging.getLogger("canter").removeFilter(self)
            self._stop()
            self.console.print(panel)
        elif self._live is not None:
            self._live.update(panel, refresh=True)
        else:
            self._live = Live(
                panel,
                console=self.console,
                auto_refresh=False,
                transient=True,
                # Rich would send it to this console, and so take it out of a pipe.
                redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
            )
            self._live.start(refresh=True)
            # A process that is killed could not bring a hidden cursor back.
            self.console.show_cursor(True)
            logging.getLogger("canter").addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        """Make way for a notice, whose handler may hold the stream from before Rich wrapped it."""
        with suppress(OSError, ValueError):
            self._stop()
        return True

    def _stop(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            live.stop()


class _Notebook:
    """Updates one output in place, which unlike Rich's ``Live`` needs no widget extension."""

    interval = 0.5

    def __init__(self, console: Console) -> None:
        self.console = console
        self._output: Any = None

    def show(self, title: str, done: float, status: str, below: list[Text], last: bool) -> None:
        from IPython.display import DisplayHandle

        if self._output is None:
            self._output = DisplayHandle()
            self._output.display(_panel(title, done, status, below))
        else:
            self._output.update(_panel(title, done, status, below))


def _panel(title: str, done: float, status: str, below: list[Text]) -> Table:
    """The title and the bar, over the figures: together they would not fit 80 columns."""
    heading = Table.grid(padding=(0, 1))
    name = Text(title, style="bold", no_wrap=True, overflow="ellipsis")
    heading.add_row(name, ProgressBar(total=1.0, completed=done, width=36))
    panel = Table.grid()
    panel.add_row(heading)
    for line in (Text(status), *below):
        panel.add_row(line)
    return panel


def brief(value: float) -> str:
    return f"{value:{',.0f' if 1e3 <= abs(value) < 1e9 else '.4g'}}"


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"
