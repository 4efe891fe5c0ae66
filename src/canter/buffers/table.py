"""Named, preallocated columns that take rows from NumPy or PyTorch."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from canter.core.batches import Block
from canter.core.limits import memory_limit
from canter.engine.arguments import upload

T = TypeVar("T")
Layout = Mapping[str, tuple[tuple[int, ...], str]]
"""The shape of one row, and the dtype, of each column."""
EXTRA = "extras/"
"""What the name of an extra column begins with. Each holds one float32 in a row."""
_ARRAYS_ONLY = {np.ndarray}


def extra_layout(names: Iterable[str]) -> Layout:
    return {EXTRA + name: ((), "float32") for name in names}


def extras_in(columns: Mapping[str, T]) -> dict[str, T]:
    return {name.removeprefix(EXTRA): x for name, x in columns.items() if name.startswith(EXTRA)}


def size_in_bytes(layout: Layout, rows: int) -> int:
    return rows * sum(math.prod(shape) * np.dtype(t).itemsize for shape, t in layout.values())


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(min(psutil.virtual_memory().available, memory_limit()))


def firsts(block: Block, first: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """[K + 1, N] Whether each step begins an episode, from the block's first to one past it."""
    flags = np.zeros((block.count + 1, len(first)), bool)
    flags[0] = first
    if block.episodes:
        n_envs, by_row = len(first), block.episodes.items()
        flags[1:].put([row * n_envs + x.env for row, episodes in by_row for x in episodes], True)
    return flags


class Table:
    """``on_host`` names the columns, always given as NumPy, that the host reads as well.

    ``pinned`` columns are on the CPU, in memory that a GPU can read directly. Rows come ``n_envs``
    at a time, which divides ``rows``.
    """

    def __init__(
        self,
        layout: Layout,
        rows: int,
        device: torch.device,
        on_host: Collection[str] = (),
        pinned: bool = False,
        n_envs: int = 1,
    ) -> None:
        self._n_envs = n_envs
        self.rows, self._device, self._on_host, self._pinned = rows, device, on_host, pinned
        self.layout: dict[str, tuple[tuple[int, ...], str]] = {}
        self.tensors: dict[str, Tensor] = {}
        self.host: dict[str, Any] = {}
        self.extras: list[str] = []
        """The names of the extra columns, which come last."""
        # Writing a row through NumPy takes a tenth of the time.
        self._targets: list[tuple[Tensor, Any]] = []
        self._mirrors: list[tuple[int, Any]] = []
        self.add_columns(layout)

    def add_columns(self, layout: Layout) -> None:
        """Those that it lacks, with zeros in the rows so far."""
        for name, (shape, dtype) in layout.items():
            if name in self.layout:
                continue
            column = _zeros((self.rows, *shape), dtype, self._device)
            column = column.pin_memory() if self._pinned else column
            if column.is_cpu:
                self.host[name] = column.numpy()
            elif name in self._on_host:
                self.host[name] = np.zeros(column.shape, dtype)
                self._mirrors.append((len(self.layout), self.host[name]))
            self._targets.append((column, self.host[name] if column.is_cpu else None))
            self.layout[name], self.tensors[name] = (shape, dtype), column
        self.extras = list(extras_in(self.layout))
        steps = self.rows // self._n_envs, self._n_envs
        self.by_step = [x.reshape(*steps, *x.shape[1:]) for _, x in self._targets if x is not None]
        """On the CPU, each column as [T, N, ...]. One index costs NumPy less than a slice."""

    def extra_values(self, extras: Mapping[str, Any], zeros: Any = 0) -> list[Any]:
        """The last values for ``put``. A name that is new gets a column."""
        if any(EXTRA + name not in self.layout for name in extras):
            self.add_columns(extra_layout(extras))
        return [extras.get(name, zeros) for name in self.extras]

    def put(self, where: slice, values: Sequence[Any]) -> None:
        """Write one value for each column, in the layout's order."""
        for (tensor, view), value in zip(self._targets, values, strict=True):
            if view is None or (type(value) is not np.ndarray and isinstance(value, Tensor)):
                upload(tensor[where], value)
            else:
                view[where] = value
        for number, mirror in self._mirrors:
            mirror[where] = values[number]

    def put_steps(self, slot: int, values: Sequence[Any], start: int, stop: int) -> None:
        """Write steps ``start`` to ``stop`` of one [K, N, ...] for each column, from ``slot``."""
        n_envs = self._n_envs
        if self.by_step and set(map(type, values)) == _ARRAYS_ONLY:
            if stop - start == 1:
                source, target = start, slot // n_envs
            else:
                source = slice(start, stop)  # type: ignore[assignment]
                target = slice(slot // n_envs, slot // n_envs + stop - start)  # type: ignore[assignment]
            for view, value in zip(self.by_step, values, strict=True):
                view[target] = value[source]
        else:
            rows = (stop - start) * n_envs
            flat = [value[start:stop].reshape(rows, *value.shape[2:]) for value in values]
            self.put(slice(slot, slot + rows), flat)

    def copy_row(self, source: int, target: int) -> None:
        for tensor, view in self._targets:
            column = tensor if view is None else view
            column[target] = column[source]


def _zeros(shape: tuple[int, ...], dtype: str, device: torch.device) -> Tensor:
    if device.type == "cpu" and math.prod(shape) > 2**16:
        # NumPy's zeros take no memory until they are written.
        return torch.from_numpy(np.zeros(shape, dtype))
    return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


class Ring(Table):
    """A table that forgets its oldest rows. Row ``i`` of all ever added lies at ``i % rows``."""

    start = stop = 0

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.stop

    def append(self, count: int, values: Sequence[Any]) -> None:
        self._put_from(self.stop, count, values)
        self.advance(count)

    def advance(self, count: int) -> None:
        """Take that many more rows as added."""
        self.stop += count
        if self.stop - self.start > self.rows:
            self.start = self.stop - self.rows

    def append_steps(self, count: int, values: Sequence[Any]) -> None:
        """The first ``count`` steps of one [K, N, ...] for each column."""
        n_envs, rows, done = self._n_envs, self.rows, 0
        while done < count:
            slot = self.stop % rows
            steps = min(count - done, (rows - slot) // n_envs)
            self.put_steps(slot, values, done, done + steps)
            self.advance(steps * n_envs)
            done += steps

    def read(self, start: int, stop: int) -> dict[str, Any]:
        slots = torch.arange(start, stop) % self.rows
        return {name: x[slots.to(x.device)].cpu().numpy() for name, x in self.tensors.items()}

    def write(self, start: int, rows: Mapping[str, Any]) -> None:
        count = len(next(iter(rows.values())))
        # Rows may have been saved before an extra column first came.
        values = [rows.get(name, np.zeros(count, np.float32)) for name in self.tensors]
        self._put_from(start, count, values)

    def _put_from(self, position: int, count: int, values: Sequence[Any]) -> None:
        slot = position % self.rows
        room = self.rows - slot
        if count <= room:
            self.put(slice(slot, slot + count), values)
        else:
            self.put(slice(slot, None), [value[:room] for value in values])
            self.put(slice(0, count - room), [value[room:] for value in values])
