"""What is particular to submitit and SLURM."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from canter.core.errors import CanterError, UsageError, first_line, require

DEFAULTS = {"job_name": "canter", "time": 60, "max_num_timeout": 20}
QUEUE_SECONDS = 10.0
"""Between looks at the queue, which is one call for all jobs."""
_COUNTS = ("time", "signal_delay_s", "max_num_timeout", "nodes", "ntasks_per_node")


def slurm_executor(out: str, parameters: Mapping[str, Any]) -> Any:
    """A ``submitit.SlurmExecutor`` with those parameters, which logs to ``out/slurm``."""
    submitit = require("submitit", "slurm")
    folder, given = Path(out).expanduser().absolute() / "slurm", {**DEFAULTS, **parameters}
    if re.search(r"[%\\]", str(folder)):
        raise UsageError(f"SLURM reads % and \\ in {out!r} as patterns. Choose another folder.")
    for name, value in given.items():
        if name in _COUNTS and (type(value) is not int or value < 0):
            unit = " of minutes" if name == "time" else ""
            raise UsageError(f"--slurm {name} must be a whole number{unit}, not {value!r}.")
        if name in ("setup", "teardown", "srun_args") and isinstance(value, str):
            given[name] = [value]
    check_parameters(folder, given)
    if not shutil.which("srun"):
        raise UsageError("SLURM's srun is not on the path. Use a login node, or drop --slurm.")
    executor = submitit.SlurmExecutor(folder, max_num_timeout=given.pop("max_num_timeout"))
    for name, value in given.items():
        try:
            executor.update_parameters(**{name: value})
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"submitit's SlurmExecutor does not take {name}={value!r}. Use its names, such as "
                "partition, time, mem, cpus_per_task and gpus_per_node."
            ) from error
    return executor


def is_submitit(executor: Any) -> bool:
    return "submitit" in sys.modules and isinstance(executor, sys.modules["submitit"].Executor)


def check_parameters(folder: Path, parameters: Mapping[str, Any]) -> None:
    for name in ("nodes", "ntasks_per_node", "tasks_per_node"):
        if (parameters.get(name) or 1) > 1:
            raise UsageError(f"each run is a job of one task, so {name} must be 1. Leave it out.")
    minutes, delay = parameters.get("time", 5), parameters.get("signal_delay_s", 90)
    if not isinstance(minutes, int | float):
        raise UsageError(f"submitit requeues only if time is in minutes, not {minutes!r}.")
    if 0 < 60 * minutes <= delay and "timeout_min" not in parameters:  # a local executor's name
        raise UsageError(
            f"a job of {minutes} min would be told to stop as it began, {delay} s before its end. "
            "Raise time, or lower signal_delay_s."
        )
    more = parameters.get("additional_parameters")
    texts = {"folder": folder, **parameters, **(more if isinstance(more, Mapping) else {})}
    for name, value in texts.items():
        # The rest of an #SBATCH line would become a command.
        if isinstance(value, str | Path) and re.search(r"[\r\n]", f"{name}{value}"):
            raise UsageError(f"the job's {name!r} holds a line break. Take that out.")


class Queue:
    """This user's SLURM jobs. submitit asks sacct, which needs accounting, and takes a suspended
    job for one that has ended."""

    def __init__(self) -> None:
        self._due = 0.0
        self._missed: dict[str, int] = {}
        self._withdrawn: set[str] = set()

    def follow(self, job_id: str) -> None:
        self._missed[job_id] = 0

    def forget(self, job_id: str) -> None:
        self._missed.pop(job_id, None)
        self._withdrawn.discard(job_id)

    def withdraw(self, job_id: str) -> None:
        """Cancel it if it is waiting, now or after a requeue."""
        self._withdrawn.add(job_id)
        self._due = 0.0

    def has_lost(self, job_id: str) -> bool:
        if time.monotonic() >= self._due:
            self._look()
        # A second look gives the result of a job that has only just ended time to show.
        return self._missed[job_id] > 1

    def _look(self) -> None:
        if self._withdrawn:
            _ask("scancel", "--state=PENDING", *self._withdrawn)
        listed = _ask("squeue", "--me", "--all", "--noheader", "--format=%i")
        if listed is not None:
            present = set(listed.split())
            self._missed = {i: 0 if i in present else n + 1 for i, n in self._missed.items()}
        self._due = time.monotonic() + (1.0 if self._withdrawn else QUEUE_SECONDS)


def _ask(*command: str) -> str | None:
    """The output, or ``None`` where SLURM does not answer."""
    # A user's own defaults, such as SQUEUE_PARTITION, would hide jobs.
    plain = {k: x for k, x in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, env=plain, timeout=60
        ).decode(errors="replace")
    return None


class SubmititFuture:
    """A submitit job, with the methods of a ``concurrent.futures.Future`` that a sweep uses."""

    def __init__(self, job: Any, queue: Queue) -> None:
        self._job, self._queue = job, queue
        self._on_slurm = isinstance(job, sys.modules["submitit"].SlurmJob)
        if self._on_slurm:
            queue.follow(job.job_id)

    def cancel(self) -> None:
        if self._on_slurm:
            self._queue.withdraw(self._job.job_id)

    def done(self) -> bool:
        if not self._on_slurm:
            return bool(self._job.done())
        return self._job.paths.result_pickle.exists() or self._queue.has_lost(self._job.job_id)

    def result(self) -> Any:
        job = self._job
        self._queue.forget(job.job_id)
        with suppress(OSError):
            os.utime(job.paths.folder)  # so that NFS looks afresh
        problem = "ended with no result: it was cancelled or killed"
        if job.paths.result_pickle.exists() or isinstance(job, sys.modules["submitit"].DebugJob):
            try:
                return job.result()
            except Exception as error:
                if "timed-out too many times" in str(error):
                    problem = "timed out too often. Raise its time or max_num_timeout"
                else:
                    problem = f"failed ({first_line(error)})"
        raise CanterError(f"job {job.job_id} {problem}. Its log is {job.paths.stderr}")
