"""A digest of the user's code, by which a resumed run notices an edit."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_INSTALLED = ("site-packages", "dist-packages")


def code_digest(*things: Any) -> str | None:
    """Of these functions and classes, and of those in their modules that they name.

    Comments, layout, data and installed packages do not count. ``None`` if that leaves nothing.
    """
    seen: set[int] = set()
    parts = [part for thing in things for part in _parts(thing, seen)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16] if parts else None


def _parts(thing: Any, seen: set[int]) -> Iterator[Any]:
    while isinstance(thing, functools.partial):
        thing = thing.func
    if not isinstance(thing, type | FunctionType):
        thing = type(thing)
    if id(thing) in seen or not _is_the_users(thing.__module__):
        return
    seen.add(id(thing))
    if isinstance(thing, type):
        for _, member in sorted(vars(thing).items()):
            member = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if isinstance(member, FunctionType):
                yield from _parts(inspect.unwrap(member), seen)
        for base in thing.__bases__:
            yield from _parts(base, seen)
        return
    for code in _nested(thing.__code__):
        yield code.co_code, code.co_names, [*map(_text, code.co_consts)]
        for named in map(thing.__globals__.get, code.co_names):
            if isinstance(named, type | FunctionType) and named.__module__ == thing.__module__:
                yield from _parts(named, seen)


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


def _text(constant: Any) -> str:
    if isinstance(constant, frozenset):  # its order differs from process to process
        return repr(sorted(map(repr, constant)))
    return "code" if isinstance(constant, CodeType) else repr(constant)
