"""The calls that a live agent has accepted, from its oldest checkpoint on.

A file begins with a line of JSON, its stamp. Each record is then its CRC-32, its length and its
number, as little-endian integers of 4, 4 and 8 bytes, and its contents. The first record that does
not match its CRC ends the file: it was being written when the process died.
"""

import json
import os
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from time import monotonic

from canter.core.errors import notice
from canter.storage.files import read_bytes, remove, write_bytes, write_error, writing
from canter.storage.formats import check_stamp, damaged, stamp
from canter.tracking.folder import JOURNAL_NAME, RunFolder, matching

SYNC_SECONDS = 1.0
FILE_BYTES = 2**20
"""A file that has grown past this is left, so that it can be removed once checkpoints cover it."""
_VERSION = 1
_STAMP = json.dumps(stamp("journal", _VERSION)).encode() + b"\n"
_CRC, _HEAD = struct.Struct("<I"), struct.Struct("<IQ")


class Journal:
    """Appends to it. One thread may ``append`` while another does the rest."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._turn_to(self._begin_file())
        self._synced_at, self._is_synced = monotonic(), True

    def _begin_file(self) -> FileIO:
        found = matching(self._folder.checkpoints, JOURNAL_NAME).values()
        serial = 1 + max((int(match["serial"]) for match in found), default=0)
        path = self._folder.checkpoints / f"journal-{serial}.bin"
        write_bytes(path, _STAMP)
        with writing(path):
            file = FileIO(path, "r+")
            file.seek(0, os.SEEK_END)
        return file

    def _turn_to(self, file: FileIO) -> None:
        self._file, self._end = file, len(_STAMP)
        self._latest = -1, 0  # the last record's number and offset

    def append(self, number: int, contents: bytes) -> None:
        """Once this returns, the record outlasts the process.

        If it fails or is interrupted, the next record with that number takes its place.
        """
        body = _HEAD.pack(len(contents), number) + contents
        record, done = _CRC.pack(zlib.crc32(body)) + body, 0
        with self._lock:
            file, self._is_synced = self._file, False
            try:
                if self._latest[0] == number:
                    self._end = file.seek(self._latest[1])
                self._latest = number, self._end
                while done < len(record):
                    done += file.write(record[done:])
            except OSError as error:
                raise write_error(str(file.name), error) from error
            self._end += done

    def sync(self, now: bool = False) -> None:
        """Make the records outlast a power cut too: ``now``, or if that is due."""
        if self._is_synced or not (now or monotonic() - self._synced_at >= SYNC_SECONDS):
            return
        file = self._file
        following = file if self._end < FILE_BYTES else self._begin_file()
        with self._lock:
            self._synced_at, self._is_synced = monotonic(), True
            if following is not file:
                self._turn_to(following)
        with writing(str(file.name)):
            try:
                os.fsync(file.fileno())
            finally:
                if file is not following:
                    file.close()

    def close(self) -> None:
        try:
            self.sync(now=True)
        finally:
            with self._lock:
                self._file.close()


def read_journal(folder: RunFolder, start: int) -> Iterator[bytes]:
    """The records from number ``start`` on. Any that lie beyond a gap are of no use, and go."""
    paths, expected = list(matching(folder.checkpoints, JOURNAL_NAME)), start
    for place, path in enumerate(paths):
        for number, contents in _records(path):
            if number > expected:
                notice(f"{folder.path} has a gap in its journal. The calls after that are lost.")
                for later in paths[place:]:
                    remove(later)
                return
            if number == expected:
                expected += 1
                yield contents


def prune_journal(folder: RunFolder, start: int) -> None:
    """Remove the files that hold nothing from number ``start`` on."""
    paths = list(matching(folder.checkpoints, JOURNAL_NAME))
    for place in reversed(range(1, len(paths))):
        if next(_records(paths[place]), (start + 1,))[0] <= start:
            for path in paths[:place]:
                with suppress(OSError):  # on Windows, while its writer is still closing it
                    path.unlink()
            return


def _records(path: Path) -> Iterator[tuple[int, bytes]]:
    line, _, data = read_bytes(path).partition(b"\n")
    try:
        check_stamp(str(path), json.loads(line), "journal", _VERSION)
    except ValueError:
        raise damaged(str(path), "its first line is not JSON") from None
    start = 0
    while (contents := start + _CRC.size + _HEAD.size) <= len(data):
        length, number = _HEAD.unpack_from(data, start + _CRC.size)
        body = data[start + _CRC.size : contents + length]
        if _CRC.unpack_from(data, start)[0] != zlib.crc32(body):
            return
        yield number, body[_HEAD.size :]
        start = contents + length
