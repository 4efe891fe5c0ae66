"""Many runs, each in a process of its own, so that one that crashes takes no other with it."""

import contextlib
import logging
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from canter.config.config import Config
from canter.core.errors import CanterError, UsageError, first_line, notice
from canter.core.launch import has_other_ranks
from canter.envs import Child, ChildDied
from canter.processes.pickling import Variables, adopt_variables, export_variables
from canter.run.identity import reaches
from canter.tracking import Progress
from canter.training.signals import catching_signals

_ON_RESUMING = re.compile("To go on: |no import name")


@dataclass
class Job:
    """A run to start or to finish, and what has become of it."""

    config: Config
    path: Path
    keep_going: Callable[[int, float], bool] | None = None
    """Asked after each evaluation, with its step and its value by ``score_by``."""
    status: str = "waiting"
    step: int = 0
    error: str | None = None

    @property
    def message(self) -> tuple[Config, Path, bool, Variables]:
        """What ``serve`` takes."""
        variables: Variables = []
        with contextlib.suppress(CanterError):  # with an executor, the env need not be installed
            variables = [
                x for reach in reaches(self.config).values() for x in export_variables(reach)
            ]
        return self.config, self.path, self.keep_going is not None, variables

    @property
    def is_unfinished(self) -> bool:
        return self.status in ("waiting", "interrupted")


def refuse_torchrun(command: str) -> None:
    if has_other_ranks():
        raise UsageError(
            f"{command} cannot run under torchrun, since each of its runs would join as a rank. "
            "Start it by itself, and spread the runs with jobs or an executor."
        )


def run_jobs(
    jobs: Iterator[Job],
    processes: int,
    progress: Progress,
    on_done: Callable[[Job], None],
    done: int = 0,
) -> int | None:
    """Take jobs as processes come free. Returns the signal that cut this short, if one did.

    ``done`` is the steps that progress starts from.
    """
    busy: dict[Child, Job] = {}
    idle: list[Child] = []
    signals: list[int] = []

    def finish(child: Child, status: str, error: str | None) -> int:
        job = busy.pop(child)
        job.status, job.error = status, error
        if error:
            notice(f"the run in {job.path} failed: {error}")
        on_done(job)
        return job.step if status == "interrupted" else job.config.steps or 0

    def hear(child: Child) -> int:
        """Handle one message. Returns the steps of a job that it ends."""
        try:
            kind, *content = child.recv()
            if kind == "score":
                child.send(busy[child].keep_going(*content))  # type: ignore[misc]
        except ChildDied as error:
            child.close()
            return finish(child, "failed", str(error))
        if kind == "step":
            busy[child].step = content[0]
        if kind != "done":
            return 0
        idle.append(child)
        return finish(child, *content)

    told: set[Child] = set()
    with contextlib.ExitStack() as stack, catching_signals(signals.append):
        stack.callback(progress.close)
        progress.start(done)
        while True:
            while not signals and len(busy) < processes and (job := next(jobs, None)):
                child = idle.pop() if idle else stack.enter_context(Child(f"{__name__}:serve"))
                busy[child] = job
                try:
                    child.send(job.message)
                except Exception as error:
                    idle.append(child)
                    done += finish(
                        child, "failed", f"it cannot be sent to a process: {first_line(error)}"
                    )
            if not busy:
                return signals[0] if signals else None
            # A run heeds signals once it has reported a step.
            for child in {c for c in busy if signals and busy[c].step} - told:
                told.add(child)
                os.kill(child.pid, signal.SIGTERM)
            wait([child.connection for child in busy], timeout=0.2)
            done += sum(hear(child) for child in list(busy) if child.poll())
            progress.update(done + sum(job.step for job in busy.values()), None, None)


class _Reporter:
    def __init__(self, connection: Connection, asks_by: str | None) -> None:
        self._connection, self._asks_by, self._due = connection, asks_by, 0.0

    def on_start(self, context: Any) -> None:
        self._connection.send(("step", context.step))

    def on_round(self, context: Any) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + 0.5
            self._connection.send(("step", context.step))

    def on_evaluation(self, context: Any) -> None:
        if self._asks_by:
            score = context.score
            self._connection.send(("score", score.step, score.value(self._asks_by)))
            if not self._connection.recv():
                context.stop()


def serve(connection: Connection) -> None:
    from canter.run.train import start

    # How to resume one run is beside the point where the whole is run again.
    logging.getLogger("canter").addFilter(
        lambda record: not _ON_RESUMING.search(record.getMessage())
    )
    while True:
        config, path, asks, variables = connection.recv()
        adopt_variables(variables)
        callbacks = (*config.callbacks, _Reporter(connection, config.score_by if asks else None))
        try:
            run = start(config.replace(callbacks=callbacks, progress=False), path, "resume")
        except Exception as error:
            cause = str(error) if isinstance(error, CanterError) else first_line(error)
            connection.send(("done", "failed", cause))
        else:
            connection.send(("step", run.steps))
            connection.send(("done", run.status, None))
