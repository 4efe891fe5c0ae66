"""What a value holds, in a form that reads the same in every process."""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import itertools
import os
import random
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

MAX_DEPTH = 8
LONG = 1000
SAMPLE, MAX_ENTRIES = 2**14, 2**25
_INSTALLED = ("site-packages", "dist-packages")
_NUMBERS = frozenset({bool, int, float, complex, type(None)})
_BY_REPR = (
    *(bytes, bytearray, range, slice, np.generic, np.dtype, enum.Enum, itertools.count),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
)
_OPEN_PACKAGES = ("gymnasium", "torch")
"""Their objects, such as spaces and networks, hold nothing that varies between processes."""
CODE = (type, types.FunctionType, types.MethodType, functools.partial)


class _Bulk(NamedTuple):
    items: Any


_WHOLE = (_Bulk, str, os.PathLike, types.BuiltinFunctionType, *CODE)


def is_the_users(module: str | None) -> bool:
    """Whether that loaded module is neither Python's, Canter's nor an installed package's."""
    top = str(module).partition(".")[0]
    file = str(getattr(sys.modules.get(str(module)), "__file__", ""))
    ours = top == "canter" or top in sys.stdlib_module_names
    return top == "__main__" or not (ours or is_installed(file))


def is_installed(file: str | os.PathLike[str]) -> bool:
    return any(folder in os.fspath(file) for folder in _INSTALLED)


def is_generator(value: Any) -> bool:
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return True
    return type(value) is random.Random or _is_torch(value, "Generator")


def _is_torch(value: Any, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), name, ()))


def atoms(value: Any, _within: tuple[int, ...] = ()) -> Iterator[Any]:
    """The value, taken apart into text, paths, arrays, generators, functions and classes.

    Of another library's object, such as a connection or a logger, that is its class alone.
    """
    if type(value) in _NUMBERS or isinstance(value, _BY_REPR):
        yield repr(value)
    elif isinstance(value, _WHOLE) or is_generator(value) or _is_numeric(value):
        yield value
    elif id(value) not in _within and len(_within) < MAX_DEPTH:
        for part in _parts(value):
            yield from atoms(part, (*_within, id(value)))


def _is_numeric(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind != "O"


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | deque) or (type(value) is np.ndarray and value.ndim == 1):
        return _of_sequence(list(value) if isinstance(value, deque) else value)
    if isinstance(value, set | frozenset):
        return [sorted(repr(x) if type(x) in (str, int) else digest(x) for x in value)]
    package = type(value).__module__.partition(".")[0]
    # Other mappings and arrays, such as those of an open file, may load whatever is asked for.
    if isinstance(value, dict) or (package == "omegaconf" and isinstance(value, Mapping)):
        return [list(value), list(value.values())]
    if _is_torch(value, "Tensor") and not (value.is_sparse or value.is_meta):
        host = value.detach().cpu()
        return [(host.float() if str(host.dtype) == "torch.bfloat16" else host).numpy()]
    if package == "pandas" and hasattr(value, "columns") and hasattr(value, "items"):
        return [part for column in value.items() for part in column]
    if isinstance(value, np.ndarray) or (package == "pandas" and hasattr(value, "__array__")):
        array = np.asarray(value)
        return [array if _is_numeric(array) else array.reshape(-1)]
    if package == "scipy" and hasattr(value, "kwds"):  # a frozen distribution
        return [value.dist.name, value.args, value.kwds]
    if type(value).__name__ == "MjModel":
        return [np.frombuffer(value.__getstate__(), np.uint8)]
    return [type(value), *([attributes(value)] if is_open(value) else [])]


def _of_sequence(items: Any) -> list[Any]:
    """Of a long one, all counts if it holds numbers or text, and otherwise a sample."""
    if len(items) <= LONG:
        return [len(items), *items]
    sample = items[:: 1 + len(items) // LONG]
    is_plain = all(type(x) in _NUMBERS or isinstance(x, (str, *_BY_REPR)) for x in sample)
    return [_Bulk(items)] if is_plain else [len(items), *sample]


def is_open(value: Any) -> bool:
    """Whether its attributes count."""
    return not isinstance(value, types.ModuleType) and (
        isinstance(value, argparse.Namespace | types.SimpleNamespace)
        or dataclasses.is_dataclass(value)
        or is_the_users(type(value).__module__)
        or any(kind.__module__.partition(".")[0] in _OPEN_PACKAGES for kind in type(value).__mro__)
    )


def attributes(thing: Any) -> dict[str, Any]:
    """An object's own, but for the generator that Gymnasium makes whenever it is first needed."""
    found = dict(getattr(thing, "__dict__", {}))
    for kind in type(thing).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and name[:2] != "__":
                found[name] = getattr(thing, name, None)
    return {name: x for name, x in sorted(found.items()) if not name.startswith("_np_random")}


def digest(value: Any, sample: bool = False) -> str:
    """Code counts by its name. Where a path leads, and a generator's state, do not count.

    Of an array of over ``MAX_ENTRIES``, or with ``sample`` of any large one, a sample does.
    """
    hashed = hashlib.sha256()
    for atom in atoms(value):
        if isinstance(atom, np.ndarray):
            hashed.update(f"{atom.dtype}{atom.shape}".encode())
            stride = 1 + atom.size // (SAMPLE if sample else MAX_ENTRIES)
            hashed.update((atom if stride == 1 else atom.flat[::stride]).tobytes())
        elif isinstance(atom, _Bulk):
            stride = 1 + len(atom.items) // LONG if sample else 1
            hashed.update(ascii([len(atom.items), *atom.items[::stride]]).encode())
        else:
            hashed.update(ascii(_text(atom)).encode())
    return hashed.hexdigest()[:16]


def _text(atom: Any) -> str:
    if isinstance(atom, str | os.PathLike):
        return "a path" if os.path.isabs(atom) else os.fsdecode(atom)
    if isinstance(atom, functools.partial):
        return digest([atom.func, atom.args, atom.keywords])
    return getattr(atom, "__name__", type(atom).__name__)
