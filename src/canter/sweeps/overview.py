"""What a running sweep shows: on its own screen, and through its folder to ``canter status``."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from canter.core.errors import StorageError
from canter.sweeps.jobs import Job
from canter.tracking import Progress, RunFolder
from canter.tracking.plans import Plan, Planned


class Overview(Progress):
    def __init__(self, folder: Path, jobs: Sequence[Job], total: int, enabled: bool) -> None:
        super().__init__(total, "sweep", enabled)
        self._folder, self._jobs = folder, jobs
        self._announced: list[tuple[str, str | None]] = []

    def start(self, step: int) -> None:
        self._announce()
        super().start(step)

    def update(
        self, step: int, recent_return: float | None = None, evaluation: float | None = None
    ) -> None:
        self._announce()
        super().update(step)

    def close(self) -> None:
        """The plan stays only while it tells what the runs' own folders do not."""
        with suppress(StorageError):
            if any(job.error or not RunFolder(job.path).record.exists() for job in self._jobs):
                self._plan(is_over=True).write(self._folder)
            else:
                self._plan().remove(self._folder)
        super().close()

    def _announce(self) -> None:
        now = [(job.status, job.error) for job in self._jobs]
        if now != self._announced and any(job.status == "waiting" for job in self._jobs):
            self._announced = now
            with suppress(StorageError):  # the runs will say what is wrong with the disk
                self._plan().write(self._folder)

    def _plan(self, is_over: bool = False) -> Plan:
        runs = [
            Planned(
                job.path.relative_to(self._folder).as_posix(),
                str(job.config.label),
                str(job.config.env_label),
                job.config.seed,
                job.config.steps or 0,
                job.status == "waiting" and not is_over,
                job.error,
            )
            for job in self._jobs
        ]
        return Plan(runs)
