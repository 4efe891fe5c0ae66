"""Preallocated columns that take rows from NumPy or PyTorch."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from canter.core.limits import memory_limit
from canter.engine.arguments import upload

Layout = Mapping[str, tuple[tuple[int, ...], str]]
"""The shape of one row, and the dtype, of each column."""


def size_in_bytes(layout: Layout, rows: int) -> int:
    return rows * sum(math.prod(shape) * np.dtype(t).itemsize for shape, t in layout.values())


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(min(psutil.virtual_memory().available, memory_limit()))


class Columns:
    """``on_host`` names the columns, always given as NumPy, that the host reads as well.

    ``pinned`` columns are on the CPU, in memory that a GPU can read directly.
    """

    def __init__(
        self,
        layout: Layout,
        rows: int,
        device: torch.device,
        on_host: Collection[str] = (),
        pinned: bool = False,
    ) -> None:
        self.rows = rows
        self.tensors = {name: _zeros((rows, *s), t, device) for name, (s, t) in layout.items()}
        if pinned:
            self.tensors = {name: x.pin_memory() for name, x in self.tensors.items()}
        self.host: dict[str, Any] = {
            name: x.numpy() if x.is_cpu else np.zeros(x.shape, layout[name][1])
            for name, x in self.tensors.items()
            if x.is_cpu or name in on_host
        }
        # Writing a row through NumPy takes a tenth of the time.
        self._targets = [(x, x.numpy() if x.is_cpu else None) for x in self.tensors.values()]
        self._mirrors = [
            (number, self.host[name])
            for number, name in enumerate(layout)
            if name in on_host and device.type != "cpu"
        ]

    def put(self, where: slice, values: Sequence[Any]) -> None:
        """Write one value for each column, in the layout's order."""
        for (tensor, view), value in zip(self._targets, values, strict=True):
            if view is None or (type(value) is not np.ndarray and isinstance(value, Tensor)):
                upload(tensor[where], value)
            else:
                view[where] = value
        for number, mirror in self._mirrors:
            mirror[where] = values[number]

    def copy_row(self, source: int, target: int) -> None:
        for tensor, view in self._targets:
            column = tensor if view is None else view
            column[target] = column[source]


def _zeros(shape: tuple[int, ...], dtype: str, device: torch.device) -> Tensor:
    if device.type == "cpu" and math.prod(shape) > 2**16:
        # NumPy's zeros take no memory until they are written.
        return torch.from_numpy(np.zeros(shape, dtype))
    return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


class Ring(Columns):
    """Columns that forget their oldest rows. Row ``i`` of all ever added lies at ``i % rows``."""

    start = stop = 0

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.stop

    def append(self, count: int, values: Sequence[Any]) -> None:
        self._put_from(self.stop, count, values)
        self.stop += count
        if self.stop - self.start > self.rows:
            self.start = self.stop - self.rows

    def read(self, start: int, stop: int) -> dict[str, Any]:
        slots = torch.arange(start, stop) % self.rows
        return {name: x[slots.to(x.device)].cpu().numpy() for name, x in self.tensors.items()}

    def write(self, start: int, rows: Mapping[str, Any]) -> None:
        values = [rows[name] for name in self.tensors]
        self._put_from(start, len(values[0]), values)

    def _put_from(self, position: int, count: int, values: Sequence[Any]) -> None:
        slot = position % self.rows
        room = self.rows - slot
        if count <= room:
            self.put(slice(slot, slot + count), values)
        else:
            self.put(slice(slot, None), [value[:room] for value in values])
            self.put(slice(0, count - room), [value[room:] for value in values])
