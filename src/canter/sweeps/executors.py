"""Many runs on an executor of the user's, such as a process pool or submitit's for SLURM."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from canter.core.errors import CanterError, StorageError, UsageError, first_line, notice
from canter.processes.pickling import dumps
from canter.sweeps.jobs import Job
from canter.sweeps.mailbox import Mailbox, News, Orders
from canter.sweeps.slurm import Queue, SubmititFuture, check_submitit, is_submitit
from canter.sweeps.tasks import POLL_SECONDS, Task
from canter.tracking import Progress
from canter.training.signals import catching_signals


def check_executor(executor: Any) -> None:
    if is_submitit(executor):
        check_submitit(executor)
    elif executor is not None and not isinstance(executor, Executor):
        raise UsageError(
            f"executor is {executor!r:.60}. Pass a concurrent.futures.Executor, such as "
            "ProcessPoolExecutor(4), or one of submitit's."
        )


class _Submission:
    """A job that the executor has taken."""

    def __init__(self, job: Job, message: bytes, executor: Any, queue: Queue) -> None:
        self.job, self._mailbox = job, Mailbox(job.path)
        self._orders = Orders(self._mailbox.orders().ticket + 1)
        self._mailbox.post(self._orders)
        requeued = is_submitit(executor)
        taken = executor.submit(Task(message, job.path, self._orders.ticket, requeued))
        self._future = SubmititFuture(taken, queue) if requeued else taken

    def halt(self) -> None:
        if not self._orders.halt:
            self._orders.halt = True
            self._future.cancel()
            with suppress(StorageError):
                self._mailbox.post(self._orders)

    def has_ended(self) -> bool:
        """Brings the job up to date."""
        job = self.job
        if not self._future.done():
            self._hear(self._mailbox.news())
            return False
        try:
            job.status, job.error, news = self._future.result()
        except (Exception, KeyboardInterrupt) as error:
            news = self._mailbox.news()
            if self._orders.halt:  # it was cancelled, or Ctrl-C reached the executor as well
                job.status = "interrupted" if news.step else "waiting"
            else:
                job.status, job.error = "failed", _cause(error)
        self._hear(news)
        return True

    def _hear(self, news: News) -> None:
        job, orders, before = self.job, self._orders, replace(self._orders)
        job.step = max(job.step, news.step)
        # Scores after the one that prunes a trial are ignored, so that timing plays no part.
        for step, value in news.scores:
            if job.keep_going and step > orders.heard and not orders.pruned:
                orders.heard, orders.pruned = step, not job.keep_going(step, value)
        if orders != before:
            self._mailbox.post(orders)


def submit_jobs(
    executor: Any,
    jobs: Iterator[Job],
    at_once: int,
    progress: Progress,
    on_done: Callable[[Job], None],
    done: int = 0,
) -> int | None:
    """As ``run_jobs``. Once the executor refuses a job, those that it has taken are seen out."""
    busy: list[_Submission] = []
    signals: list[int] = []
    queue, refusal, pid = Queue(), None, os.getpid()

    def on_signal(number: int) -> None:
        signals.append(number)
        # A pool forks its processes with this handler in place, and must be able to end them.
        if os.getpid() != pid and number == signal.SIGTERM:
            os._exit(128 + number)

    def finish(job: Job) -> int:
        if job.error:
            notice(f"the run in {job.path} failed: {job.error}")
        on_done(job)
        return job.step if job.is_unfinished else job.config.steps or 0

    def halt() -> None:
        for submission in busy:
            submission.halt()

    with ExitStack() as stack, catching_signals(on_signal):
        stack.callback(progress.close)
        stack.callback(halt)
        progress.start(done)
        while True:
            while not (signals or refusal) and len(busy) < at_once and (job := next(jobs, None)):
                try:
                    message = dumps(job.message)
                except Exception as error:
                    job.status = "failed"
                    job.error = f"it cannot be sent to a process: {first_line(error)}"
                    done += finish(job)
                    continue
                try:
                    busy.append(_Submission(job, message, executor, queue))
                except StorageError:
                    raise
                except Exception as error:
                    refusal = error
            if not busy:
                break
            time.sleep(POLL_SECONDS * (1 + len(busy) // 10))
            for submission in list(busy):
                if signals:
                    halt()
                if submission.has_ended():
                    busy.remove(submission)
                    done += finish(submission.job)
            progress.update(done + sum(each.job.step for each in busy), None, None)
    if refusal and not signals:
        raise CanterError(
            f"the executor refused a job ({_cause(refusal)}). Put that right, and run this again "
            "to finish what is left."
        ) from refusal
    return signals[0] if signals else None


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, CanterError) else first_line(error)
