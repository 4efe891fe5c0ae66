"""Turn the signals that ask a process to end into a request to checkpoint and stop."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from canter.core.stops import STOP_SIGNALS

Result = TypeVar("Result")


@contextmanager
def catching_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """A second Ctrl-C raises ``KeyboardInterrupt`` at once. Only the main thread gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupts = 0

    def handle(number: int, frame: Any) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if number == signal.SIGINT and interrupts > 1:
            raise KeyboardInterrupt
        on_signal(number)

    heeded = [number for number in STOP_SIGNALS if not _is_under_nohup(number)]
    before = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _is_under_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN


def pass_on(number: int | None, result: Result) -> Result:
    """Now that all is saved, end as the signal asked, so that no script goes on with half a run.

    The exception has the ``result``. That is returned where the program has a handler of its own
    that returns, and after Ctrl-C at a prompt or in a notebook, where the user is watching.
    """
    if not number or (number == signal.SIGINT and _is_interactive()):
        return result
    try:
        if callable(handler := signal.getsignal(number)):
            handler(number, None)
            return result
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
    except (KeyboardInterrupt, SystemExit) as stop:
        stop.result = getattr(result, "for_exception", lambda: result)()  # type: ignore[union-attr]
        raise


def result_of(call: Callable[[], Result]) -> Result:
    """What a call would have returned, had it not passed a signal on."""
    try:
        return call()
    except (KeyboardInterrupt, SystemExit) as stop:
        if getattr(getattr(stop, "result", None), "signal", None):
            return stop.result  # type: ignore[union-attr]
        raise


def _is_interactive() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell is not None or hasattr(sys, "ps1") or bool(sys.flags.interactive)
