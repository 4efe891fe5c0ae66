"""Running many jobs: in child processes, or on an executor such as submitit's for SLURM."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from canter.core.errors import CanterError, StorageError, UsageError, first_line, notice
from canter.core.launch import has_other_ranks
from canter.processes.channel import wait
from canter.processes.child import Child
from canter.processes.pickling import dumps
from canter.sweeps.jobs import SERVE, Job, LocalJob, cause_of
from canter.sweeps.mailbox import Mailbox, News, Orders
from canter.sweeps.slurm import Queue, SubmititFuture, check_parameters, is_submitit
from canter.sweeps.tasks import POLL_SECONDS, Task
from canter.tracking import Progress
from canter.training.signals import catching_signals


def check_launch(command: str, executor: Any) -> None:
    if has_other_ranks():
        raise UsageError(
            f"{command} cannot run under torchrun, since each of its runs would join as a rank. "
            "Start it by itself, and spread the runs with jobs or an executor."
        )
    if is_submitit(executor):
        check_parameters(executor.folder, executor.parameters)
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
                job.status, job.error = "failed", cause_of(error)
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


def run_jobs(
    jobs: Iterator[Job],
    at_once: int,
    executor: Any,
    progress: Progress,
    done: int,
    on_done: Callable[[Job], None] = lambda job: None,
) -> int | None:
    """Take jobs as others end. Returns the signal that cut this short, if one did.

    ``done`` is the steps that progress starts from. Once an executor refuses a job, those that it
    has taken are seen out.
    """
    busy: list[LocalJob | _Submission] = []
    idle: list[Child] = []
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
        for each in busy:
            each.halt()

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
                if executor is None:
                    child = idle.pop() if idle else stack.enter_context(Child(SERVE))
                    busy.append(LocalJob(job, message, child, idle))
                    continue
                try:
                    busy.append(_Submission(job, message, executor, queue))
                except StorageError:
                    raise
                except Exception as error:
                    refusal = error
            if not busy:
                break
            if children := [each.child.connection for each in busy if isinstance(each, LocalJob)]:
                wait(children, timeout=0.2)
            else:
                time.sleep(POLL_SECONDS * (1 + len(busy) // 10))
            for each in list(busy):
                if signals:
                    halt()
                if each.has_ended():
                    busy.remove(each)
                    done += finish(each.job)
            progress.update(done + sum(each.job.step for each in busy), None, None)
        for child in idle:  # so that they exit side by side
            child.hang_up()
    if refusal and not signals:
        raise CanterError(
            f"the executor refused a job ({cause_of(refusal)}). Put that right, and run this again "
            "to finish what is left."
        ) from refusal
    return signals[0] if signals else None
