"""Wait for the compiler in a way that a signal can end."""

import signal
import subprocess
import threading
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any

from canter.core.stops import STOP_SIGNALS

GRACE = 3.0
"""Seconds. A run can only be saved between updates, so the compiler has this long to finish."""


def wait_for(process: subprocess.Popen[bytes]) -> None:
    """A signal still reaches its handler. If that returns, the program ends after ``GRACE``."""
    heard: list[tuple[float, int]] = []
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def handle(number: int, frame: Any) -> None:
        is_handled = callable(handlers[number])
        heard.append((monotonic() + GRACE * is_handled, number))
        if is_handled:
            handlers[number](number, frame)

    with ExitStack() as stack:
        for number, handler in handlers.items():
            is_heeded = handler is not None and handler != signal.SIG_IGN
            if is_heeded and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.signal(number, handle))
        while process.poll() is None and not (heard and monotonic() >= heard[0][0]):
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
    if heard and (process.returncode is None or not callable(handlers[heard[0][1]])):
        number = heard[0][1]
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
