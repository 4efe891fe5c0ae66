"""What a running sweep shows: on its own screen, and through its folder to ``canter status``."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

from rich.console import Console
from rich.text import Text

from canter.core.errors import StorageError
from canter.status import RunStatus, Survey, table
from canter.sweeps.jobs import Job
from canter.tracking import Progress, RunFolder
from canter.tracking.plans import Plan, Planned

LOOK_SECONDS, LOG_SECONDS = 1.0, 300.0
"""Between looks at the runs' folders: for a screen, and for a log file."""


class Overview(Progress):
    """The progress of the whole, over the table of ``canter status``."""

    def __init__(self, folder: Path, jobs: Sequence[Job], total: int, enabled: bool) -> None:
        super().__init__(total, "sweep", enabled)
        self._folder, self._jobs = folder, jobs
        self._announced: list[tuple[str, str | None]] = []
        self._is_over = False
        self._survey = Survey(folder)
        self._rows: list[RunStatus] = []
        self._looked = monotonic()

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
        self._is_over = True
        with suppress(StorageError):
            if any(job.error or not RunFolder(job.path).record.exists() for job in self._jobs):
                self._plan().write(self._folder)
            else:
                self._plan().remove(self._folder)
        super().close()

    def below(self, console: Console, is_screen: bool, last: bool) -> list[Text]:
        is_due = monotonic() - self._looked >= (LOOK_SECONDS if is_screen else LOG_SECONDS)
        if is_due or last or (is_screen and not self._rows):
            self._rows, self._looked = self._survey.look_at(self._plan()), monotonic()
        elif not is_screen:
            return []
        return table(self._rows, console, None if last or not is_screen else console.height - 4)

    def _announce(self) -> None:
        now = [(job.status, job.error) for job in self._jobs]
        if now != self._announced and any(job.status == "waiting" for job in self._jobs):
            self._announced = now
            with suppress(StorageError):  # the runs will say what is wrong with the disk
                self._plan().write(self._folder)

    def _plan(self) -> Plan:
        runs = [
            Planned(
                job.path.relative_to(self._folder).as_posix(),
                str(job.config.label),
                str(job.config.env_label),
                job.config.seed,
                job.config.steps or 0,
                job.status == "waiting" and not self._is_over,
                job.error,
            )
            for job in self._jobs
        ]
        return Plan(runs)
