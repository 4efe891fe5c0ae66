"""Saving and finding a run's checkpoints.

A checkpoint is one file that holds the state and lists the segments of each history. Its segments
are written before it and removed after it, so whenever a process dies, the newest checkpoint on
disk is whole. Saves are numbered, and no file that a checkpoint needs is ever written again.
"""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from canter import storage
from canter.core.errors import StorageError, UsageError, notice
from canter.core.protocols import History, State
from canter.storage.files import remove
from canter.storage.migrations import CHECKPOINT_VERSION
from canter.tracking.folder import CHECKPOINT_NAME, SEGMENT_NAME, RunFolder, matching
from canter.tracking.segments import Segment, plan_segments


class Checkpoint:
    """A checkpoint that was read back."""

    def __init__(self, path: Path, store: "Checkpoints") -> None:
        content = storage.load(path, kind="checkpoint", version=CHECKPOINT_VERSION)
        self.path, self._store = path, store
        self.step: int = content["step"]
        self.state: State = content["state"]
        self._spans: dict[str, list[int]] = content["spans"]
        self._segments = {
            name: [Segment(*row) for row in rows] for name, rows in content["segments"].items()
        }
        self.needs = {segment for listed in self._segments.values() for segment in listed}

    def restore(self, histories: Mapping[str, History]) -> None:
        """Write the saved rows into ``histories``, whose own state is already loaded."""
        if histories.keys() != self._spans.keys():
            raise StorageError(
                f"{self.path} holds the histories {sorted(self._spans)}, but this run has "
                f"{sorted(histories)}. Resume it with the algorithm that it was started with."
            )
        for name, history in histories.items():
            start, _ = self._spans[name]
            for segment in self._segments[name]:
                skip = max(0, start - segment.start)
                rows = segment.read(self._store.folder.segments)
                history.write(segment.start + skip, {key: rows[key][skip:] for key in rows})
        self._store._saved = self._segments


class Checkpoints:
    """The last ``keep`` checkpoints in a run folder. Hold the folder's lock while saving."""

    def __init__(self, folder: RunFolder, keep: int = 2) -> None:
        if keep < 1:
            raise UsageError(f"cannot keep {keep} checkpoints. Keep at least 1.")
        self.folder = folder
        self.keep = keep
        self._saved: dict[str, list[Segment]] = {}
        """The rows of each live history that are on disk already."""
        self._kept: list[tuple[Path, int, set[Segment]]] | None = None
        """Each checkpoint's path, step and segments, oldest first; ``None`` before a survey."""
        self._abandoned: set[Path] = set()
        self._serial = 0

    def save(self, step: int, state: State, histories: Mapping[str, History]) -> None:
        """Write a checkpoint, then drop those that are no longer kept.

        A second save at one step supersedes the first.
        """
        before = self._survey() if self._kept is None else self._kept
        step = int(step)
        self._serial += 1
        path = self.folder.checkpoints / f"step-{step:012d}-save-{self._serial}.safetensors"
        segments = {
            name: plan_segments(name, history, self._saved.get(name, ()), self._serial)
            for name, history in histories.items()
        }
        spans = {name: history.span for name, history in histories.items()}
        needs = {segment for listed in segments.values() for segment in listed}
        fresh = sorted(segment for segment in needs if segment.serial == self._serial)
        # If this is cut short, the next save finds out from the folder how far it got.
        self._kept = None
        try:
            for segment in fresh:
                segment.write(self.folder.segments, histories[segment.history])
            content = {"step": step, "state": state, "spans": spans, "segments": segments}
            storage.save(path, content, kind="checkpoint", version=CHECKPOINT_VERSION)
        except BaseException:
            if not os.path.exists(path):
                for segment in fresh:
                    with suppress(StorageError):
                        remove(self.folder.segments / segment.file_name)
            raise
        self._saved = segments

        kept = [*(old for old in before if old[1] < step), (path, step, needs)][-self.keep :]
        for old_path in self._abandoned | {old[0] for old in before} - {new[0] for new in kept}:
            remove(old_path)
        needed = set().union(*(new[2] for new in kept))
        for segment in set().union(*(old[2] for old in before)) - needed:
            remove(self.folder.segments / segment.file_name)
        self._kept, self._abandoned = kept, set()

    def load(self, at_most: int | None = None) -> Checkpoint | None:
        """The newest checkpoint that is whole, or ``None`` if there never was one.

        It changes nothing on disk. Those that it passes over, as damaged or as later than the
        step ``at_most``, go with the next save.
        """
        self._kept, self._saved = None, {}
        faults: dict[Path, StorageError] = {}
        found = matching(self.folder.checkpoints, CHECKPOINT_NAME)
        last = math.inf if at_most is None else at_most
        later = {path for path, match in found.items() if int(match["step"]) > last}
        for path in (path for path in reversed(found) if path not in later):
            try:
                checkpoint = Checkpoint(path, self)
                for segment in sorted(checkpoint.needs):
                    segment.read(self.folder.segments)
            except storage.NewerFormatError:
                raise
            except StorageError as error:
                faults[path] = error
                continue
            if faults:
                notice(
                    f"going back to the checkpoint at step {checkpoint.step:,}, because the "
                    f"newest cannot be used: {_cause(faults)}."
                )
            self._abandoned = {*faults, *later}
            return checkpoint
        # The segments of save 1 alone are what a process leaves that dies during its first save.
        segments = matching(self.folder.segments, SEGMENT_NAME).values()
        if faults or any(int(match["serial"]) > 1 for match in segments):
            cause = _cause(faults) if faults else "their files are gone"
            raise StorageError(
                f"no checkpoint of {self.folder.path} can be used: {cause}. Restore "
                "checkpoints/ from a copy, or remove it to start the run again."
            )
        return None

    @property
    def has_saved_twice(self) -> bool:
        saves = matching(self.folder.checkpoints, CHECKPOINT_NAME).values()
        return any(int(match["serial"]) > 1 for match in saves)

    def _survey(self) -> list[tuple[Path, int, set[Segment]]]:
        """The checkpoints on disk. Removes the segments that none of them lists."""
        found = []
        self._serial = 0
        for path, match in matching(self.folder.checkpoints, CHECKPOINT_NAME).items():
            self._serial = int(match["serial"])
            if path in self._abandoned:
                continue
            try:
                checkpoint = Checkpoint(path, self)
                found.append((path, checkpoint.step, checkpoint.needs))
            except storage.NewerFormatError:
                raise
            except StorageError:
                self._abandoned.add(path)
        listed = set().union(*(old[2] for old in found))
        if not all(listed.issuperset(segments) for segments in self._saved.values()):
            self._saved = {}
        names = {segment.file_name for segment in listed}
        for path in matching(self.folder.segments, SEGMENT_NAME):
            if path.name not in names:
                remove(path)
        return found


def _cause(faults: Mapping[Path, StorageError]) -> str:
    """The newest checkpoint's fault, without its last sentence: here the remedy is another."""
    return str(next(iter(faults.values()))).rpartition(". ")[0]
