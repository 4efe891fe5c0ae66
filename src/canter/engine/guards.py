"""Notice the Python state that a graph would freeze."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from canter.core.names import package_of

_PLAIN = (bool, int, float, str, np.generic)
_FROZEN = (*_PLAIN, Tensor)
_HOLDERS = (dict, list, tuple, np.ndarray)
_INTERNAL = frozenset(vars(nn.Module()))
Guard = tuple[Callable[[str], Any], str, Any, str]
"""How to look an attribute up, its name, the value that was read, and what to call it."""
REMEDY = "keep it in a buffer and change that in place, since only tensors are saved"


def _is_the_users(thing: object) -> bool:
    return package_of(thing) not in ("torch", "canter")


def _is_record(value: object) -> bool:
    """Whether it is an object that holds settings which can change, as a namespace does."""
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    is_code = callable(value) or isinstance(value, ModuleType)
    return _is_the_users(value) and hasattr(value, "__dict__") and not (is_frozen or is_code)


def _contents(value: Any) -> Any:
    return _numbers(value if isinstance(value, _HOLDERS) else getattr(value, "__dict__", value))


def _numbers(value: Any) -> Any:
    """A copy of the plain values and arrays in nested dicts and lists. All else is ``None``."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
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
    label = f"the Python attribute {kind.__name__}.{name}"
    if isinstance(value, _FROZEN):
        return find, name, value, label
    if not _is_the_users(thing) or name in _INTERNAL:
        return None
    # A tensor that takes the place of None is a cache, which the graph has already read.
    if value is None or isinstance(value, _HOLDERS) or _is_record(value):
        return lambda name: _contents(find(name)), name, _contents(value), label
    return lambda name: find(name) is value, name, True, label


def buffer_guards(modules: Iterable[nn.Module]) -> list[Guard]:
    """A graph reads a buffer's memory, and so would miss one that is bound to a new tensor."""
    return [
        (table.get, name, value, f"the tensor that {type(module).__name__}.{name} is bound to")
        for module in modules
        if package_of(module) != "canter"
        for table in [vars(module)["_buffers"]]
        for name, value in table.items()
    ]


@contextmanager
def watching_reads(objects: Iterable[object]) -> Iterator[list[Guard]]:
    """List the plain attributes of ``objects`` that are read inside the block.

    PyTorch's own layers are left out, but for a dropout rate, which people do anneal.
    """
    watched = {
        id(thing): thing
        for thing in objects
        if package_of(thing) != "torch" or isinstance(thing, nn.Dropout)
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
    for find, name, value, label in guards:
        now = find(name)
        if now is not value and (
            isinstance(value, Tensor) or isinstance(now, Tensor) or now != value
        ):
            return label
    return None


@contextmanager
def attributes_restored(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Undo any attribute or buffer that a module rebinds inside the block."""
    tables = [table for module in modules for table in (vars(module), vars(module)["_buffers"])]
    held = [
        vars(value) if _is_record(value) else value
        for module in filter(_is_the_users, modules)
        for name, value in vars(module).items()
        if name not in _INTERNAL
    ]
    tables += [value for value in held if type(value) in (dict, list)]
    arrays = [(x, x.copy()) for x in held if isinstance(x, np.ndarray) and x.flags.writeable]
    copies = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            (table.update if isinstance(table, dict) else table.extend)(copy)
        for array, before in arrays:
            array[...] = before
