"""Where each file of a run lies, and which files in its folder are Canter's."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from canter.storage import load_json, save_json
from canter.storage.files import TEMPORARY, FilePath, make_folder, remove, writing
from canter.tracking.lock import FolderLock

CHECKPOINT_NAME = re.compile(r"step-(?P<step>\d+)-save-(?P<serial>\d+)\.safetensors")
SEGMENT_NAME = re.compile(r".*-rows-\d+-\d+-save-(?P<serial>\d+)\.safetensors")
JOURNAL_NAME = re.compile(r"journal-(?P<serial>\d+)\.bin")
RANK_NAME = re.compile(r"rank-(?P<serial>[1-9]\d*)")
EVENTS_NAME = re.compile(r"events\.out\.tfevents\.(?P<serial>\d+)\.canter(?P<owner>(-\w+)?)")
_RECORD_VERSION = 1


class RunFolder:
    """The paths of one run. Making one touches nothing on disk."""

    def __init__(self, path: FilePath) -> None:
        # Absolute, because an env or a callback may change the working folder.
        self.path = Path(os.path.expanduser(path)).absolute()
        self.config = self.path / "config.toml"
        self.record = self.path / "run.json"
        self.policy = self.path / "policy.safetensors"
        self.best = self.path / "best.safetensors"
        self.metrics = self.path / "metrics.csv"
        self.episodes = self.path / "episodes.csv"
        self.evaluations = self.path / "evaluations.csv"
        self.scores = self.path / "scores.csv"
        self.checkpoints = self.path / "checkpoints"
        self.segments = self.checkpoints / "segments"
        self.tensorboard = self.path / "tensorboard"
        self.wandb_record = self.path / "wandb.json"
        self._lock = FolderLock(self.path)

    @property
    def exists(self) -> bool:
        """Whether it holds a run, or any file that a new run would replace."""
        return any(os.path.lexists(path) for path in self._own_files())

    def of_rank(self, rank: int) -> "RunFolder":
        """Where that rank of a data-parallel run keeps its checkpoints."""
        if not rank:
            return self
        own = RunFolder(self.checkpoints / f"rank-{rank}")
        own.checkpoints, own.segments = own.path, own.path / "segments"
        return own

    def lock(self) -> None:
        """Create the folder and become its one writer, until ``unlock`` or the process ends."""
        make_folder(self.path)
        self._lock.acquire()
        for folder in (self.path, self.checkpoints, self.segments, self.tensorboard):
            for stale in folder.glob(TEMPORARY):
                with suppress(OSError):
                    stale.unlink()

    def unlock(self) -> None:
        self._lock.release()

    def clear(self) -> None:
        """Remove the run. Files that Canter did not write stay."""
        for path in self._own_files():
            remove(path)
        of_ranks = [path for own in self._ranks() for path in (own.segments, own.checkpoints)]
        for folder in (*of_ranks, self.tensorboard):
            with suppress(OSError):
                folder.rmdir()

    def write_record(self, record: Mapping[str, Any]) -> None:
        save_json(self.record, record, kind="run", version=_RECORD_VERSION)

    def read_record(self) -> dict[str, Any]:
        return load_json(self.record, kind="run", version=_RECORD_VERSION)

    def _ranks(self) -> list["RunFolder"]:
        others = matching(self.checkpoints, RANK_NAME).values()
        return [*(self.of_rank(int(match["serial"])) for match in others), self]

    def _own_files(self) -> list[Path]:
        """The config comes last, so that an interrupted ``clear`` leaves no nameless remains."""
        return [
            *(path for own in self._ranks() for path in matching(own.checkpoints, CHECKPOINT_NAME)),
            *(path for own in self._ranks() for path in matching(own.segments, SEGMENT_NAME)),
            *matching(self.checkpoints, JOURNAL_NAME),
            *matching(self.tensorboard, EVENTS_NAME),
            *(self.metrics, self.episodes, self.evaluations, self.scores),
            *(self.policy, self.best, self.wandb_record, self.record, self.config),
        ]

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"


def matching(folder: Path, pattern: re.Pattern[str]) -> dict[Path, re.Match[str]]:
    """The entries of a folder whose names match, by rising ``serial``; none if it is missing."""
    matches = []
    with writing(folder), suppress(FileNotFoundError, NotADirectoryError):
        matches = [match for name in os.listdir(folder) if (match := pattern.fullmatch(name))]
    matches.sort(key=lambda match: int(match["serial"]))
    return {folder / match[0]: match for match in matches}


def new_folder(root: FilePath, algorithm: str, env_name: str) -> Path:
    """Create a folder such as ``root/ppo-CartPole-v1-3`` that no other caller is given."""
    root = Path(os.path.expanduser(root))
    parts = (re.sub(r"[^\w.]+", "-", part).strip("-.")[:30] for part in (algorithm, env_name))
    stem = "-".join(filter(None, parts)) or "run"
    make_folder(root)
    taken = matching(root, re.compile(rf"{re.escape(stem)}-(?P<serial>\d+)"))
    number = max((int(match["serial"]) for match in taken.values()), default=0)
    while True:
        number += 1
        path = root / f"{stem}-{number}"
        with writing(path), suppress(FileExistsError):
            path.mkdir()
            return path
