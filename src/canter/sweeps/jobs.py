"""Many runs, each in a process of its own, so that one that crashes takes no other with it."""

import contextlib
import importlib
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from canter.config.config import Config
from canter.core.errors import CanterError, first_line
from canter.core.launch import belong_to, program_began
from canter.core.names import resolve
from canter.processes.channel import Channel
from canter.processes.child import Child, ChildDied
from canter.processes.forks import Forks, system_forks
from canter.processes.pickling import Variables, adopt_variables, export_variables
from canter.processes.startup import collecting_nothing
from canter.run.identity import reaches
from canter.sweeps.reporting import HALT, OVER, Reporter, tell
from canter.tracking import provenance

SERVE, SERVE_ONE = f"{__name__}:serve", f"{__name__}:serve_one"
_ON_RESUMING = re.compile("To go on: |no import name")

Message = tuple[Config, Path, bool, Variables, float]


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
    def message(self) -> Message:
        """What ``serve`` takes."""
        variables: Variables = []
        with contextlib.suppress(CanterError):  # with an executor, the env need not be installed
            for reach in reaches(self.config).values():
                variables += export_variables(reach)
        return self.config, self.path, self.keep_going is not None, variables, program_began()

    @property
    def is_unfinished(self) -> bool:
        return self.status in ("waiting", "interrupted")


def cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, CanterError) else first_line(error)


class LocalJob:
    """A job in a child of this process. At its end the child joins ``idle``, for the next job.

    On a system with no forks it ends instead, so that no run sees what another did to globals.
    """

    def __init__(self, job: Job, message: bytes, child: Child, idle: list[Child]) -> None:
        self.job, self.child, self._idle, self._halted = job, child, idle, False
        self._begun = False
        with contextlib.suppress(OSError):  # the first recv reports an early death
            child.connection.send_bytes(message)

    def halt(self) -> None:
        # A run can be halted once it has reported a step.
        if self._begun and not self._halted:
            self._halted = True
            tell(self.child, HALT)

    def has_ended(self) -> bool:
        """Brings the job up to date."""
        job, child = self.job, self.child
        try:
            match child.poll() and child.recv():
                case "step", step:
                    job.step, self._begun = step, True
                case "score", step, value if job.keep_going:
                    tell(child, job.keep_going(step, value))
                case "done", status, error:
                    job.status, job.error = status, error
                    tell(child, OVER)
                    if system_forks():
                        self._idle.append(child)
                    else:
                        child.close(grace=10.0)
                    return True
        except ChildDied as death:
            child.close()
            job.status, job.error = "failed", str(death)
            return True
        return False


def serve(connection: Channel) -> None:
    """Imports once, the user's modules too, and runs each job in a fork."""
    _prepare()
    provenance(stored=False)  # the versions and the compiler are then known
    forks = Forks()
    while True:
        message = connection.recv()
        with contextlib.suppress(Exception):  # the run reports it
            _import_code(message[0])
        forks.call(partial(_run, connection, *message))


def serve_one(connection: Channel, import_path: Sequence[str], folder: str) -> None:
    """For an executor's job, which finds the modules and files that the sweep's process would."""
    with contextlib.suppress(OSError):
        os.chdir(folder)
    sys.path += [entry for entry in import_path if entry not in sys.path]
    _prepare()
    _run(connection, *connection.recv())


def _prepare() -> None:
    with collecting_nothing():
        importlib.import_module("canter.run.train")
    # How to resume one run is beside the point where the whole is run again.
    logging.getLogger("canter").addFilter(lambda said: not _ON_RESUMING.search(said.getMessage()))


def _import_code(config: Config) -> None:
    """So that all runs have the same, though its files be edited as the sweep goes on."""
    reaches(config)
    for callback in config.callbacks:
        if isinstance(callback, str):
            resolve(callback)


def _run(
    connection: Channel, config: Config, path: Path, asks: bool, values: Variables, began: float
) -> None:
    from canter.run.train import start

    belong_to(began)
    adopt_variables(values)
    reporter = Reporter(connection, config.score_by if asks else None)
    try:
        config = config.replace(callbacks=(*config.callbacks, reporter), progress=False)
        run = start(config, path, "resume")
    except Exception as error:
        reporter.finish("failed", cause_of(error))
    else:
        connection.send(("step", run.steps))
        reporter.finish(run.status, None)
