"""Notice the Python state that a graph would freeze."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

_PLAIN = (bool, int, float, str, np.generic)
_FROZEN = (*_PLAIN, Tensor)
_INTERNAL = frozenset(vars(nn.Module()))
Guard = tuple[Callable[[str], Any], str, Any, str]
"""How to look an attribute up, its name, the value that was read, and the class's name."""


def _is_the_users(thing: object) -> bool:
    return type(thing).__module__.partition(".")[0] not in ("torch", "canter")


def _numbers(value: Any) -> Any:
    """A copy of the plain values in nested dicts and lists, with ``None`` for all else."""
    if isinstance(value, dict):
        return {key: _numbers(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_numbers(part) for part in value]
    return value if isinstance(value, _PLAIN) else None


def _guard(thing: object, name: str, value: Any) -> Guard | None:
    own, kind = object.__getattribute__(thing, "__dict__"), type(thing)
    find: Callable[[str], Any] = own.get
    if name not in own:
        if not _is_the_users(thing) or getattr(kind, name, None) is not value:
            return None  # a property, say, whose own reads are watched
        find = partial(getattr, thing)
    if isinstance(value, _FROZEN):
        return find, name, value, kind.__name__
    if _is_the_users(thing) and isinstance(value, dict | list | tuple) and name not in _INTERNAL:
        return lambda name: _numbers(find(name)), name, _numbers(value), kind.__name__
    return None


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
        if id(self) in watched and name != "training" and (id(self), name) not in seen:
            seen.add((id(self), name))
            if guard := _guard(self, name, value):
                guards.append(guard)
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
    for find, name, value, owner in guards:
        now = find(name)
        if now is not value and (
            isinstance(value, Tensor) or isinstance(now, Tensor) or now != value
        ):
            return f"{owner}.{name}"
    return None


@contextmanager
def attributes_restored(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Undo any attribute or buffer that a module rebinds inside the block."""
    tables = [table for module in modules for table in (vars(module), vars(module)["_buffers"])]
    tables += [
        value
        for module in filter(_is_the_users, modules)
        for name, value in vars(module).items()
        if type(value) in (dict, list) and name not in _INTERNAL
    ]
    copies = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            (table.update if isinstance(table, dict) else table.extend)(copy)
