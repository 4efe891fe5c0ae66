"""Metrics as TensorBoard event files."""

import hashlib
import io
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.core.errors import UsageError, require
from canter.storage.files import FilePath, remove, write_bytes
from canter.tracking.folder import EVENTS_NAME, RunFolder, matching
from canter.tracking.tables import append, read_metrics


@dataclass(frozen=True)
class TensorBoard:
    """Log to TensorBoard. It needs the ``tensorboard`` extra."""

    out: FilePath | None = None
    """Where event files go; by default ``tensorboard/`` in the run folder."""

    def __post_init__(self) -> None:
        if not isinstance(self.out, str | os.PathLike | None):
            raise UsageError(f"TensorBoard's out is {self.out!r}. Give a path.")


class TensorBoardLogger:
    """Keeps one event file that mirrors ``metrics.csv``.

    TensorBoard's own way to resume drops every point beyond a step. That cannot take back an
    evaluation that was logged after a checkpoint but belongs to a step before it. So each start
    writes the file anew from ``metrics.csv``, which has been rewound exactly.
    """

    def __init__(self, options: TensorBoard, folder: RunFolder | None) -> None:
        self._folder = folder
        # Other runs may share a folder that the user names, so there each marks its own files.
        if options.out is not None:
            self._out = Path(options.out).expanduser().absolute()
            identity = os.fsencode(folder.path.resolve()) if folder else os.urandom(16)
            self._owner = "-" + hashlib.blake2b(identity, digest_size=6).hexdigest()
        elif folder is not None:
            self._out, self._owner = folder.tensorboard, ""
        else:
            raise UsageError(
                "the tensorboard logger has nowhere to write. Give the run a folder with out=, "
                "or pass TensorBoard(out=...)."
            )
        require("tensorboard", "tensorboard")
        self._event = require("tensorboard.compat.proto.event_pb2", "tensorboard").Event
        self._writer = require("tensorboard.summary.writer.record_writer", "tensorboard")

    def start(self, config: Mapping[str, Any], step: int) -> None:
        found = matching(self._out, EVENTS_NAME)
        stale = [path for path in found if self._folder and found[path]["owner"] == self._owner]
        # TensorBoard reads files in the order of their names.
        serial = max([int(time.time()), *(int(match["serial"]) + 1 for match in found.values())])
        self._path = self._out / f"events.out.tfevents.{serial}.canter{self._owner}"
        # Without this version, the reader takes a step that goes backwards for a restart.
        version = self._event(wall_time=time.time(), file_version="brain.Event:2")
        events = itertools.chain([version, self._text("config", config)], self._earlier(stale))
        write_bytes(self._path, self._encode(events))
        for old in stale:
            remove(old)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        append(self._path, self._encode([self._scalars(step, metrics.items(), time.time())]))

    def _earlier(self, stale: Iterable[Path]) -> Iterator[Any]:
        """The rows of ``metrics.csv`` as events, at the times that the old files give them."""
        if self._folder is None:
            return
        times: dict[int, float] = {}
        for path in stale:
            for event in self._decode(path.read_bytes()):
                times.setdefault(event.step, event.wall_time)
        for step, rows in itertools.groupby(read_metrics(self._folder.metrics), lambda row: row[0]):
            yield self._scalars(step, (row[1:] for row in rows), times.get(step, time.time()))

    def _scalars(self, step: int, values: Iterable[tuple[str, float]], wall_time: float) -> Any:
        event = self._event(step=step, wall_time=wall_time)
        for name, value in values:
            event.summary.value.add(tag=name, simple_value=value)
        return event

    def _text(self, name: str, content: Mapping[str, Any]) -> Any:
        event = self._event(wall_time=time.time())
        value = event.summary.value.add(tag=name)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = "DT_STRING"
        # The text is shown as Markdown, where an indented block stays as it is.
        lines = json.dumps(content, indent=2, default=str).splitlines()
        value.tensor.string_val.append("".join(f"    {line}\n" for line in lines).encode())
        return event

    def _encode(self, events: Iterable[Any]) -> bytes:
        data = io.BytesIO()
        writer = self._writer.RecordWriter(data)
        for event in events:
            writer.write(event.SerializeToString())
        return data.getvalue()

    def _decode(self, data: bytes) -> Iterator[Any]:
        """Events up to the first torn record. Each is a length, a CRC, the event and a CRC."""
        decode_error = require("google.protobuf.message", "tensorboard").DecodeError
        start = 12
        while (stop := start + int.from_bytes(data[start - 12 : start - 4], "little")) < len(data):
            try:
                yield self._event.FromString(data[start:stop])
            except decode_error:
                return
            start = stop + 16
