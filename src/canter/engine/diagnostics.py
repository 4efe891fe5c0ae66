"""The numbers that updates report, summed on the device until someone asks."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from canter.core.errors import DivergedError


class Tally:
    """The running sums of one set of names."""

    def __init__(self, names: tuple[str, ...], device: torch.device) -> None:
        self.names = names
        self.count = 0
        self.total = torch.zeros(len(names), dtype=torch.float64, device=device)
        self.latest = torch.zeros(len(names), device=device)
        """The last values, or the first that were not all finite."""
        self._on_cpu = device.type == "cpu"

    @cached_property
    def readable(self) -> Any:
        return self.latest.numpy() if self._on_cpu else self.latest

    def add(self, values: Mapping[str, Tensor]) -> None:
        """Runs inside the graph."""
        stacked = torch.stack([value.detach().float().reshape(()) for value in values.values()])
        self.total.add_(stacked)
        if not self._on_cpu:  # where nobody looks after each update
            stacked = torch.where(self.latest.isfinite().all(), stacked, self.latest)
        self.latest.copy_(stacked)

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, self.readable.tolist(), strict=True))

    def count_update(self, times: int = 1) -> None:
        self.count += times
        if self._on_cpu and not math.isfinite(sum(self.readable.tolist())):
            self.check()

    def check(self) -> None:
        for name, value in self.read().items():
            if not math.isfinite(value):
                raise DivergedError(
                    f"{name} became {value}. Lower the learning rate, or normalise large "
                    "observations and rewards. In a loss or a network of your own, look for a "
                    "root, a logarithm or a division at 0."
                )


class Diagnostics:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tallies: dict[tuple[str, ...], Tally] = {}
        self.on_request: dict[str, Callable[[], float]] = {}
        """Measures of the latest update that are taken only now and then, right after it."""

    def tally(self, names: tuple[str, ...]) -> Tally:
        if names not in self._tallies:
            self._tallies[names] = Tally(names, self._device)
        return self._tallies[names]

    def check(self) -> None:
        for tally in self._tallies.values():
            tally.check()

    def drain(self) -> dict[str, float]:
        """The mean of each name since the last call."""
        sums: dict[str, list[float]] = {}
        for names in sorted(self._tallies):
            tally = self._tallies[names]
            if tally.count:
                for name, total in zip(names, tally.total.tolist(), strict=True):
                    entry = sums.setdefault(name, [0.0, 0])
                    entry[0] += total
                    entry[1] += tally.count
                tally.total.zero_()
                tally.count = 0
        return {name: total / count for name, (total, count) in sums.items()}

    def state_dict(self) -> list[Any]:
        return [[list(t.names), t.count, t.total.tolist()] for t in self._tallies.values()]

    def load_state_dict(self, state: list[Any]) -> None:
        for tally in self._tallies.values():
            tally.latest.zero_()
            tally.total.zero_()
            tally.count = 0
        for names, count, total in state:
            tally = self.tally(tuple(names))
            tally.count = count
            tally.total.copy_(torch.tensor(total, dtype=torch.float64))
