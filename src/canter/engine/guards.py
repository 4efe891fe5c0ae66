"""Notice the Python state that a graph would freeze."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

_FROZEN = (bool, int, float, str, np.generic, Tensor)
Guard = tuple[dict[str, Any], str, Any, str]
"""An object's ``__dict__``, an attribute's name, the value that was read, and the class's name."""


@contextmanager
def watching_reads(objects: Iterable[object]) -> Iterator[list[Guard]]:
    """List the plain attributes of ``objects`` that are read inside the block.

    PyTorch's own layers are left out, but for a dropout rate, which people do anneal.
    """
    watched = {
        id(thing): thing
        for thing in objects
        if not type(thing).__module__.startswith("torch.") or isinstance(thing, nn.Dropout)
    }
    guards: list[Guard] = []
    seen: set[tuple[int, str]] = set()

    def spy(self: object, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if id(self) in watched and name != "training" and isinstance(value, _FROZEN):
            attributes = object.__getattribute__(self, "__dict__")
            if name in attributes and (id(self), name) not in seen:
                seen.add((id(self), name))
                guards.append((attributes, name, value, type(self).__name__))
        return value

    classes: list[Any] = [
        cls
        for cls in {type(thing) for thing in watched.values()}
        if cls.__getattribute__ is object.__getattribute__
    ]
    for cls in classes:
        cls.__getattribute__ = spy
    try:
        yield guards
    finally:
        for cls in classes:
            del cls.__getattribute__


def broken(guards: list[Guard]) -> str | None:
    """The first attribute that is no longer what the graph saw."""
    for attributes, name, value, owner in guards:
        now = attributes.get(name)
        if now is not value and (
            isinstance(value, Tensor) or isinstance(now, Tensor) or now != value
        ):
            return f"{owner}.{name}"
    return None


@contextmanager
def attributes_restored(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo any attribute or buffer that a module rebinds inside the block."""
    tables = [table for module in modules for table in (vars(module), vars(module)["_buffers"])]
    copies = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)
