"""What a trainer writes beside its logs: checkpoints, policies and the run's record."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from canter.core.errors import StorageError, UsageError, notice, unknown
from canter.core.protocols import History, State
from canter.engine.distributed.ranks import Ranks
from canter.tracking import Checkpoints, RunFolder, another_experiment
from canter.tracking.checkpoints import Checkpoint
from canter.training.stopping import vote

CHECKPOINT_SECONDS = 20.0
CHECKPOINT_SHARE = 0.01
"""By default, checkpoints are spaced so that they take at most this share of the time."""


def say_inexact(reasons: Sequence[str]) -> None:
    if reasons:
        notice(f"the run goes on, but not with the bits of an unbroken one: {'; '.join(reasons)}.")


class Checkpointer:
    """With no ``out`` it writes nothing. Of several ranks, only the first has the ``folder``."""

    def __init__(
        self,
        out: str | os.PathLike[str] | RunFolder | None,
        keep: int,
        ranks: Ranks,
        if_exists: str,
    ) -> None:
        if if_exists not in ("error", "resume"):
            raise unknown("if_exists of a trainer:", if_exists, ("error", "resume"))
        self._resumes = if_exists == "resume"
        self._claims, self._ranks = not isinstance(out, RunFolder), ranks
        folder = out if out is None or isinstance(out, RunFolder) else RunFolder(out)
        self.path = folder.path if folder else None
        self.folder = None if ranks.rank else folder
        self.checkpoints: Checkpoints | None = None
        if folder:
            several = ranks.size > 1
            self.checkpoints = (
                RankCheckpoints(folder, keep, ranks) if several else Checkpoints(folder, keep)
            )
        self.on_saved: Callable[[], None] | None = None
        self._saved_at: int | None = None
        self._due = math.inf

    def open(
        self, stack: ExitStack, is_new: bool, experiment: Mapping[str, str]
    ) -> Checkpoint | None:
        """Lock what the caller has not. Returns the checkpoint that a new trainer goes on from.

        ``experiment`` has digests, which those in the folder's record must equal.
        """
        if self.folder and self._claims:
            self.folder.lock()
            stack.callback(self.folder.unlock)
            if self.folder.exists and is_new:
                self._check_resumable(self.folder, experiment)
        vote(self._ranks, 0)  # so that rank 0 has checked and cleared the folder
        if self.checkpoints and self._ranks.rank:
            self.checkpoints.folder.lock()
            stack.callback(self.checkpoints.folder.unlock)
            if os.listdir(self.path) == ["checkpoints"]:  # with not even rank 0's lock
                notice(
                    f"rank {self._ranks.rank} sees another {self.path}, so it cannot be resumed."
                )
        self._due = perf_counter() + CHECKPOINT_SECONDS
        return self.checkpoints.load() if self.checkpoints and self._resumes and is_new else None

    def _check_resumable(self, folder: RunFolder, experiment: Mapping[str, str]) -> None:
        if folder.config.exists() or not folder.record.exists():
            raise UsageError(
                f"{self.path} already holds a run, or files like one's, that no trainer made by "
                "hand wrote. Choose another out=, or use canter.resume."
            )
        if not self._resumes:
            raise UsageError(
                f"{self.path} already holds a run. Choose another out=, or pass if_exists='resume'."
            )
        stored = folder.read_record().get("experiment", {})
        for name in (name for name in stored if experiment.get(name, stored[name]) != stored[name]):
            raise another_experiment(self.path, f"{name} has changed")

    @property
    def due_at(self) -> float:
        """When, by ``perf_counter``, the next checkpoint is due by default."""
        return math.inf if self.path is None else self._due

    @property
    def way_back(self) -> str:
        """A sentence to end an error with."""
        return (
            "" if self._saved_at is None else f" The checkpoint at step {self._saved_at:,} is good."
        )

    def save(self, step: int, state: State, histories: Mapping[str, History]) -> None:
        assert self.checkpoints is not None
        began = perf_counter()
        self.checkpoints.save(step, state, histories)
        self._saved_at, now = step, perf_counter()
        self._due = now + max(CHECKPOINT_SECONDS, (now - began) / CHECKPOINT_SHARE)
        if self.on_saved:
            self.on_saved()

    def save_policy(self, policy: Any, best: bool = False) -> None:
        if self.folder and policy is not None:
            policy.save(self.folder.best if best else self.folder.policy)

    def write_record(self, record: Mapping[str, Any]) -> None:
        if self.folder:
            self.folder.write_record(record)


class RankCheckpoints(Checkpoints):
    """Each rank saves its own. None begins a save before all have ended the last, so of the two
    newest, one is always whole on every rank."""

    def __init__(self, folder: RunFolder, keep: int, ranks: Ranks) -> None:
        super().__init__(folder.of_rank(ranks.rank), max(keep, 2))
        self._ranks = ranks

    def save(self, step: int, state: State, histories: Mapping[str, History]) -> None:
        super().save(step, state, histories)
        vote(self._ranks, 0)

    def load(self, at_most: int | None = None) -> Checkpoint | None:
        """The newest that every rank has."""
        while True:
            found = super().load(at_most)
            steps = self._ranks.gather(found and found.step)
            if len(set(steps)) == 1:
                return found
            if None not in steps:
                at_most = min(steps)
            elif vote(self._ranks, self.has_saved_twice)[0]:
                raise StorageError(
                    f"rank {steps.index(None)} has no checkpoint at a step that the others have. "
                    "All ranks need the same run folder, with all of checkpoints/ in it."
                )
            else:  # they were stopped during their first save
                return None
