"""What an executor calls: it watches over one run, which has a process of its own.

So runs in a thread pool share no generator, one that crashes breaks no process pool, and
submitit's signal handlers never meet the trainer's.
"""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from canter.core.errors import CanterError, StorageError
from canter.core.stops import mask_signals
from canter.envs import Child
from canter.sweeps import jobs
from canter.sweeps.mailbox import Mailbox, News
from canter.sweeps.reporting import HALT, tell
from canter.tracking.lock import FolderLock

POLL_SECONDS = 0.1
VERDICT_SECONDS = 10.0
"""How long a trial waits to hear whether it is pruned. The search may be gone."""
KILL_SECONDS = 60.0
"""How long a run that SLURM has signalled waits to be killed, before it goes on."""

Ending = tuple[str, str | None, News]
"""A run's status, any error, and its last news."""


@dataclass
class Task:
    message: bytes
    """For ``jobs.serve_one``. Only the run's own process opens it, so only that loads PyTorch."""
    path: Path
    ticket: int
    requeued: bool
    """Whether a scheduler starts this again after it has stopped it."""
    import_path: list[str] = field(default_factory=lambda: list(map(str, sys.path)))
    folder: str = field(default_factory=os.getcwd)
    _halted: bool = field(default=False, init=False)
    _busy: bool = field(default=False, init=False)

    def __call__(self) -> Ending:
        # In a thread, so that it carries on while a signal handler waits in ``checkpoint``.
        endings: list[Ending] = []
        thread = threading.Thread(target=self._watch, args=(endings,), daemon=True)
        self._busy = True
        thread.start()
        self._wait()
        return endings[0]

    def checkpoint(self) -> Any:
        """submitit calls this on its signal, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        self._halted = True
        self._wait()
        return DelayedSubmission(replace(self))

    def _wait(self) -> None:
        while self._busy:
            try:
                time.sleep(POLL_SECONDS)
            except KeyboardInterrupt:  # a terminal sends it to a pool's processes too
                self._halted = True

    def _watch(self, endings: list[Ending]) -> None:
        mailbox, news = Mailbox(self.path), News()
        try:
            # SLURM sends submitit's signal to all of a job's processes. They inherit this mask.
            if hasattr(signal, "SIGUSR2"):
                mask_signals("SIG_BLOCK", {signal.SIGUSR2})
            with ExitStack() as stack:
                status, error = "interrupted", None
                if self._take_turn(mailbox, stack):
                    news = mailbox.news()
                    status, error = self._run(mailbox, news)
                    # A result now would pass for the job's last, though SLURM will start it again.
                    while status == "interrupted" and self.requeued and self._outlives(mailbox):
                        status, error = self._run(mailbox, news)
            endings.append((status, error, news))
        except Exception as failure:
            endings.append(("failed", jobs.cause_of(failure), news))
        finally:
            self._busy = False

    def _must_halt(self, mailbox: Mailbox) -> bool:
        orders = mailbox.orders()
        recalled = orders.ticket > self.ticket or (orders.ticket == self.ticket and orders.halt)
        return self._halted or recalled

    def _take_turn(self, mailbox: Mailbox, stack: ExitStack) -> bool:
        """Wait for any earlier job of this run, which has been told to give way."""
        if not mailbox.path.is_dir():
            raise CanterError(f"its job cannot see {self.path}. Put out on a disk that both share.")
        lock = FolderLock(mailbox.path)
        while not self._must_halt(mailbox):
            try:
                lock.acquire()
            except StorageError as error:
                if isinstance(error.__cause__, OSError):  # not a holder, but the disk
                    raise
                time.sleep(POLL_SECONDS)
            else:
                stack.callback(lock.release)
                return True
        return False

    def _outlives(self, mailbox: Mailbox) -> bool:
        deadline = time.monotonic() + KILL_SECONDS
        while not self._must_halt(mailbox):
            if time.monotonic() > deadline:
                return True
            time.sleep(POLL_SECONDS)
        return False

    def _run(self, mailbox: Mailbox, news: News) -> tuple[str, str | None]:
        with Child(jobs.SERVE_ONE, self.import_path, self.folder) as child:
            with suppress(OSError):  # the first recv reports an early death
                child.connection.send_bytes(self.message)
            begun = told = False
            while True:
                if not told and self._must_halt(mailbox):
                    if not begun:  # it cannot be halted yet, and has nothing to lose
                        child.close(grace=0)
                        return "interrupted", None
                    told = True
                    tell(child, HALT)
                if not child.poll(5 * POLL_SECONDS):
                    continue
                kind, *content = child.recv()
                if kind == "done":
                    return content[0], content[1]
                if kind == "step":
                    begun, news.step = True, content[0]
                elif all(content[0] > step for step, _ in news.scores):
                    news.scores.append(content)
                mailbox.post(news)
                if kind == "score":
                    tell(child, self._verdict(mailbox, content[0]))

    def _verdict(self, mailbox: Mailbox, step: int) -> bool:
        deadline = time.monotonic() + VERDICT_SECONDS
        while (orders := mailbox.orders()).heard < step and not orders.pruned:
            if time.monotonic() > deadline or self._must_halt(mailbox):
                break
            time.sleep(POLL_SECONDS)
        return not orders.pruned
