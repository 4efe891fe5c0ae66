"""A history on disk, as files of consecutive rows that are written once and never changed."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from canter import storage
from canter.core.protocols import History
from canter.storage.formats import damaged

MAX_BYTES = 32 * 2**20
"""The most rows that are in memory a second time, while they are written or read."""
SMALL_BYTES = 2**20
MAX_SMALL = 16
_VERSION = 1


class Segment(NamedTuple):
    """Rows ``start`` to ``stop`` of one history, as the save numbered ``serial`` wrote them."""

    history: str
    start: int
    stop: int
    serial: int

    @property
    def file_name(self) -> str:
        name = quote(self.history, safe="")
        return f"{name}-rows-{self.start}-{self.stop}-save-{self.serial}.safetensors"

    def write(self, folder: Path, history: History) -> None:
        content = {"segment": self, "rows": history.read(self.start, self.stop)}
        storage.save(folder / self.file_name, content, kind="segment", version=_VERSION)

    def read(self, folder: Path) -> dict[str, Any]:
        path = folder / self.file_name
        content = storage.load(path, kind="segment", version=_VERSION)
        if content["segment"] != list(self):
            raise damaged(str(path), "it holds other rows than its name says")
        return content["rows"]


def plan_segments(
    name: str, history: History, saved: Sequence[Segment], serial: int
) -> list[Segment]:
    """Segments that cover the history's span: those of ``saved`` that still serve, then new ones.

    Frequent checkpoints would leave a tiny file each. So the small segments at the end are written
    again with the new rows, once they are many or add up to one that is not small. That adds less
    than ``SMALL_BYTES`` to a save, whatever the size of the history.
    """
    start, stop = map(int, history.span)
    if start == stop:
        return []
    kept = [segment for segment in saved if segment.stop > start]
    if kept and (kept[0].start > start or kept[-1].stop > stop):
        kept = []  # It has begun again, so the same row numbers now mean other rows.
    if kept and kept[-1].stop == stop:
        return kept

    row_bytes = max(1, sum(column.nbytes for column in history.read(stop - 1, stop).values()))
    first = kept[-1].stop if kept else start
    small = list(
        itertools.takewhile(lambda old: (first - old.start) * row_bytes < SMALL_BYTES, kept[::-1])
    )
    if small and (len(small) >= MAX_SMALL or (stop - small[-1].start) * row_bytes >= SMALL_BYTES):
        first = max(start, small[-1].start)
        del kept[-len(small) :]

    count = -(-(stop - first) // max(1, MAX_BYTES // row_bytes))
    edges = [first + (stop - first) * index // count for index in range(count + 1)]
    return kept + [Segment(name, low, high, serial) for low, high in itertools.pairwise(edges)]
