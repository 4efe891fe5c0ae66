"""Following changes to a ``TorchEnv``'s attributes, such as a curriculum makes.

A graph freezes the Python numbers that it meets. So a number that has changed once becomes a 0-d
tensor in the env's twin, and its later changes cost nothing. Any other change needs a new graph.
"""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.errors import notice
from canter.core.protocols import State
from canter.engine.trace.recording import Undo, record
from canter.envs.restore.packing import GENERATORS, pack, unpack
from canter.envs.tensor.dynamics import Dynamics
from canter.envs.tensor.methods import check_max_steps
from canter.envs.tensor.purity import is_close, tensors_of
from canter.usercode.contents import digest

OFTEN = 4
"""After so many new graphs for one attribute, the user is told."""
_ABSENT: Any = object()


def _mark(value: Any) -> Any:
    """Differs once the value does."""
    if isinstance(value, Tensor):
        return id(value), value._version
    return digest(value, sample=True), id(value) if callable(value) else None


def _as_tensor(value: Any) -> Tensor | None:
    """A 0-d float64 tensor counts as a Python float does, when it meets a float32 one."""
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, float | np.floating):
        return torch.tensor(float(value), dtype=torch.float64)
    is_whole = type(value) is int or isinstance(value, np.integer)
    return torch.tensor(int(value)) if is_whole and abs(int(value)) < 2**63 else None


def _parts(value: Any) -> dict[str, Any]:
    """What a checkpoint holds of a network, or of an object such as a dataclass."""
    if isinstance(value, nn.Module):
        return dict(value.state_dict())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_plain = not (callable(value) or isinstance(value, (Enum, Collection, *GENERATORS)))
    return dict(getattr(value, "__dict__", {})) if is_plain else {}


def _with_parts(first: Any, parts: dict[str, Any]) -> Any:
    if isinstance(first, nn.Module):
        (network := copy.deepcopy(first)).load_state_dict(parts)
        return network
    value = copy.copy(first)
    for name, part in parts.items():
        object.__setattr__(value, name, part)  # it may be frozen
    return value


class Attributes:
    """``trial`` runs all of the env's methods, changes nothing, and returns their results."""

    def __init__(self, dynamics: Dynamics, trial: Callable[[], Any]) -> None:
        self._dynamics, self._trial = dynamics, trial
        self._own, self._twin = vars(dynamics.env), vars(dynamics.twin)
        self._first = dict(self._own)
        self._marks = {name: _mark(value) for name, value in self._own.items()}
        self._values = list(self._own.values())
        self._changed: set[str] = set()
        self._plain: set[str] = set()
        """Those that the env uses as Python values, as in an ``if`` or a shape."""
        self._held: dict[str, Tensor] = {}
        self._sources: dict[str, Tensor] = {}
        """The user's tensors of which the twin has a copy."""
        self._renewals: Counter[str] = Counter()
        self.version = 0
        """Graphs that were recorded at another are out of date."""

    def seem_changed(self) -> bool:
        """Quick enough for every step. It misses a change inside a list or a dict."""
        own, values = self._own, self._values
        if len(own) != len(values) or not all(map(is_, own.values(), values)):
            return True
        sources = self._sources
        return bool(sources) and any(_mark(x) != self._marks[name] for name, x in sources.items())

    def follow(self) -> bool:
        """Bring the twin up to date. Returns whether anything had changed."""
        check_max_steps(self._dynamics.env)
        marks = {name: _mark(value) for name, value in self._own.items()}
        names = [x for x in sorted({*marks, *self._marks}) if marks.get(x) != self._marks.get(x)]
        self._marks, self._values = marks, list(self._own.values())
        self._changed.update(names)
        # Attributes may depend on each other, so none is tried out before all have their values.
        for name in [name for name in names if self._take(name)]:
            self._try_as_tensor(name)
        return bool(names)

    def _take(self, name: str) -> bool:
        """Returns whether it has yet to be seen that a tensor can stand for its value."""
        value = self._own.get(name, _ABSENT)
        tensor, held = _as_tensor(value), self._held.get(name)
        self._sources.pop(name, None)
        if tensor is None or (name in self._plain and not isinstance(value, Tensor)):
            self._put_plainly(name)
            return False
        if isinstance(value, Tensor):
            if self._twin.get(name) is value:
                return False
            self._sources[name] = value
        if held is not None and (held.shape, held.dtype) == (tensor.shape, tensor.dtype):
            held.copy_(tensor)
            # A tensor is in no set of whole numbers, which only shows for some of their values.
            return isinstance(value, int | np.integer)
        self._held[name] = self._twin[name] = tensor.to(self._dynamics.device, copy=True)
        self.version += 1
        return not isinstance(value, Tensor)

    def _put_plainly(self, name: str) -> None:
        self._held.pop(name, None)
        self._twin.pop(name, None)
        if name in self._own:
            self._twin[name] = self._own[name]
        self.version += 1
        self._renewals[name] += 1
        if self._renewals[name] == OFTEN:
            notice(
                f"{self._dynamics.source.name}.{name} is used as a Python value, so each change "
                "to it is compiled anew. To change it often, make it a number or a tensor that "
                "only meets tensors."
            )

    def _try_as_tensor(self, name: str) -> None:
        numbers = {
            x: self._own[x] for x in self._held if not isinstance(self._own.get(x), Tensor | None)
        }
        with suppress(Exception), torch.no_grad():
            try:
                self._twin.update(numbers)
                expected, results = tensors_of(self._trial()), []
                self._twin[name] = self._held[name]
                record(lambda: results.extend(tensors_of(self._trial())), Undo())
            finally:
                self._twin.update(self._held)
            if all(is_close(*pair) for pair in zip(results, expected, strict=True)):
                return
        self._plain.add(name)
        self._put_plainly(name)

    def move(self) -> None:
        """Put the env's tensors and networks, also those of its class, on the device it runs on."""
        env, device = self._dynamics.env, self._dynamics.device
        known = {name: x for kind in type(env).__mro__[::-1] for name, x in vars(kind).items()}
        for name, value in (known | self._twin).items():
            if isinstance(value, Tensor):
                self._held[name] = self._twin[name] = value.to(device, copy=True)
                if isinstance(self._own.get(name), Tensor):
                    self._sources[name] = self._own[name]
            elif isinstance(value, nn.Module):
                self._twin[name] = copy.deepcopy(value).to(device)
        self.version += 1

    def state_dict(self) -> State:
        values, parts, gaps = {}, {}, []
        for name in sorted(self._changed & self._own.keys()):
            value = self._own[name]
            try:
                # By name, since a script that is also imported has each of its classes twice.
                is_alike = type(value).__name__ == type(self._first.get(name)).__name__
                if is_alike and (own := _parts(value)):
                    parts[name] = pack(own)
                else:
                    values[name] = pack(value)
            except TypeError as error:
                gaps.append(f"the env's {name!r} is as it was at first, since {error}")
                self._say_lost(name, error)
        return {"values": values, "parts": parts, "plain": sorted(self._plain), "gaps": gaps}

    def _say_lost(self, name: str, error: TypeError) -> None:
        source = self._dynamics.source
        text = (
            f"a resumed run would lose the change to {source.name}.{name}, since {error}. Keep it "
            "in numbers, arrays or tensors, or in lists, dicts or dataclasses of them."
        )
        if text not in source.said:
            source.said.add(text)
            notice(text)

    def load_state_dict(self, state: State) -> list[str]:
        values = {name: unpack(value) for name, value in state["values"].items()}
        for name, parts in state["parts"].items():
            values[name] = _with_parts(self._first[name], unpack(parts))
        for name in self._changed - values.keys():
            for table in (self._own, self._twin, self._held, self._sources):
                table.pop(name, None)
            if name in self._first:
                self._own[name] = self._twin[name] = self._first[name]
            self.version += 1
        self._own.update(values)
        self._changed, self._plain = set(values), set(state["plain"])
        for name in values:
            self._take(name)
        self._marks = {name: _mark(value) for name, value in self._own.items()}
        self._values = list(self._own.values())
        if self._dynamics.device.type != "cpu":
            self.move()
        return list(state["gaps"])
