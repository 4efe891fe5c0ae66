"""What a run and the process that watches over it say to each other.

The run sends its steps, its scores and its end. It is told whether to go on after a score, when to
halt, and that its end was heard. A signal could not halt it on Windows, where those only kill.
"""

import _thread
import signal
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from canter.processes.channel import Channel
from canter.processes.child import Child, ChildDied
from canter.training.callbacks import Context

HALT, OVER = "halt", "over"


def tell(child: Child, word: str | bool) -> None:
    with suppress(ChildDied):  # which the next recv reports
        child.send(word)


class Reporter:
    """The run's side, as a callback."""

    only_polls = True
    """So its ``on_round`` comes once for each stretch of rounds."""

    def __init__(self, connection: Channel, asks_by: str | None) -> None:
        self._connection, self._asks_by, self._due = connection, asks_by, 0.0
        self._verdicts: SimpleQueue[bool] = SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def on_start(self, context: Context) -> None:
        self._connection.send(("step", context.step))

    def on_round(self, context: Context) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + 0.5
            self._connection.send(("step", context.step))

    def on_evaluation(self, context: Context) -> None:
        if self._asks_by and (score := context.score) is not None:
            self._connection.send(("score", score.step, score.value(self._asks_by)))
            if not self._verdicts.get():
                context.stop()

    def finish(self, status: str, error: str | None) -> None:
        """Waits to be heard, so that a late order to halt is not taken for the next job."""
        self._connection.send(("done", status, error))
        self._listener.join()

    def _listen(self) -> None:
        """In a thread, so that a halt also reaches a run that evaluates or waits for a compiler."""
        try:
            while (word := self._connection.recv()) != OVER:
                if word == HALT:
                    _thread.interrupt_main(signal.SIGTERM)
                else:
                    self._verdicts.put(word)
        except (EOFError, OSError):  # nobody watches any more, which is no reason to prune it
            _thread.interrupt_main(signal.SIGTERM)
            self._verdicts.put(True)
