"""A digest of the user's code, by which a resumed run notices an edit."""

import dis
import functools
import hashlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from canter.runs.origins import versions

_INSTALLED = ("site-packages", "dist-packages")


def code_digest(*things: Any) -> str | None:
    """Of these functions and classes, and of those in their modules that they name.

    Comments, layout, variables and installed packages do not count. ``None`` if that leaves
    nothing.
    """
    seen: set[int] = set()
    parts = [part for thing in things for part in _parts(thing, seen)]
    if not parts:
        return None
    # Bytecode goes with Python's version, and a subclass's generated methods with Canter's.
    made_by = "/".join(versions(["canter"]).values())
    return f"{made_by}:{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def differing_parts(codes: Iterable[Mapping[str, str]]) -> list[str]:
    """Of digests by part, the parts that are known to differ."""
    found = defaultdict(set)
    for code in codes:
        for part, digest in code.items():
            found[part, digest.rpartition(":")[0]].add(digest)
    return sorted({part for (part, _), digests in found.items() if len(digests) > 1})


def _parts(thing: Any, seen: set[int]) -> Iterator[Any]:
    if not isinstance(thing := _bare(thing), type | FunctionType):
        thing = type(thing)
    if id(thing) not in seen and _is_the_users(thing.__module__):
        seen.add(id(thing))
        yield from (_of_class if isinstance(thing, type) else _of_function)(thing, seen)


def _of_class(cls: Any, seen: set[int]) -> Iterator[Any]:
    for name, member in sorted(vars(cls).items()):
        if isinstance(_bare(member), FunctionType):
            yield from _parts(member, seen)
        elif name.isupper():  # any other attribute may change as the run goes
            yield name, _text(member)
    for base in cls.__bases__:
        yield from _parts(base, seen)


def _of_function(function: Any, seen: set[int]) -> Iterator[Any]:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield _text(defaults)
    named: list[Any] = []
    for code in _nested(function.__code__):
        yield code.co_code, code.co_names, _text(code.co_consts)
        loads = (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
        named += map(function.__globals__.get, loads)
    for cell in function.__closure__ or ():  # where a decorator keeps what it wraps
        with suppress(ValueError):
            named.append(cell.cell_contents)
    for each in map(_bare, named):
        if isinstance(each, type | FunctionType) and each.__module__ == function.__module__:
            yield from _parts(each, seen)


def _bare(thing: Any) -> Any:
    """The function inside a partial, a property or a decorator."""
    if isinstance(thing, functools.partial | functools.cached_property):
        return _bare(thing.func)
    if isinstance(thing, property):
        return _bare(thing.fget)
    if isinstance(thing, classmethod | staticmethod) or inspect.ismethod(thing):
        return _bare(thing.__func__)
    inner = None if isinstance(thing, type) else inspect.getattr_static(thing, "__wrapped__", None)
    return _bare(inner) if isinstance(inner, FunctionType) else thing


def _is_the_users(module: str | None) -> bool:
    top = str(module).partition(".")[0]
    file = str(getattr(sys.modules.get(str(module)), "__file__", ""))
    ours = top == "canter" or top in sys.stdlib_module_names
    return top == "__main__" or not (ours or any(folder in file for folder in _INSTALLED))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _text(value: Any) -> str:
    """Only a literal reads the same in every process."""
    if isinstance(value, tuple):
        return repr([*map(_text, value)])
    if isinstance(value, frozenset):
        return repr(sorted(map(_text, value)))
    return repr(value) if isinstance(value, int | float | str | bytes | None) else ""
