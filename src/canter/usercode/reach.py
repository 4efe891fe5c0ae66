"""The user's code that some functions, classes and objects lead to, and the values that it reads.

It is found in the bytecode, without running anything.
"""

import dis
import functools
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from canter.usercode.bytecode import Key, uses
from canter.usercode.contents import CODE, atoms, attributes, is_the_users

_MISSING = object()


class Variable(NamedTuple):
    value: Any
    home: tuple[Any, str] | None
    """The module's globals or the class that holds it, and its name there. ``None`` for an
    argument: that of a partial, a value in a closure, or an attribute of an object."""


class Reach:
    def __init__(self, things: Iterable[Any]) -> None:
        self.code: list[Any] = []
        """Bytecode, names and literals. Comments and layout leave no trace in it."""
        self.variables: dict[str, Variable] = {}
        self.names: set[str] = set()
        """Of the attributes and globals that the code uses."""
        self.strings: set[str] = set()
        self.assigned: set[str] = set()
        """The globals and attributes that it sets."""
        self.borrowed: set[str] = set()
        """What it uses of other libraries, as in ``numpy.random.rand``."""
        self._seen: dict[int, Any] = {}
        self.add(things)

    def add(self, things: Iterable[Any]) -> bool:
        """Returns whether that led to more of the user's code."""
        known = len(self.code)
        for thing in things:
            self._follow(thing)
        return len(self.code) > known

    def add_arguments(self, arguments: Mapping[str, Any]) -> None:
        for name, value in arguments.items():
            self._note(name, value)

    def _follow(self, thing: Any) -> None:
        if thing is None or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, functools.partial):
            given: dict[Any, Any] = {**dict(enumerate(thing.args)), **thing.keywords}
            name = getattr(thing.func, "__name__", "the partial")
            self._note(f"the list of {name}'s arguments", sorted(map(str, given)))
            for key, value in given.items():
                self._note(f"{name}'s argument {key}", value)
            self._follow(thing.func)
        elif isinstance(thing, MethodType):
            self._follow(thing.__func__)
            self._follow(thing.__self__)
        elif isinstance(thing, FunctionType):
            self._follow_function(thing)
        elif isinstance(thing, type):
            self._follow_class(thing)
        else:
            self._follow(type(thing))
            self._follow(inspect.getattr_static(thing, "__wrapped__", None))
            for name, value in attributes(thing).items():
                if name != "env":  # a wrapper's env is followed by itself
                    self._note(f"{type(thing).__name__}'s {name}", value)

    def _follow_class(self, cls: type) -> None:
        if not is_the_users(cls.__module__):
            return
        for name, member in sorted(vars(cls).items()):
            if isinstance(function := _function_in(member), FunctionType):
                self._follow(function)
            elif name[:2] != "__" and not hasattr(type(member), "__get__") and name != "_abc_impl":
                self._note(f"{cls.__name__}.{name}", member, (cls, name))
        for base in cls.__bases__:
            self._follow(base)

    def _follow_function(self, function: FunctionType) -> None:
        cells = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # it is not filled yet
                cells[name] = cell.cell_contents
        if not is_the_users(function.__module__):
            # A library's function that returns a closure holds the user's arguments in it.
            for name, value in cells.items() if "<locals>" in function.__qualname__ else ():
                self._note(name, value)
            self._follow(vars(function).get("__wrapped__"))
            return
        defaults = function.__defaults__, function.__kwdefaults__
        if any(defaults):
            self._note(f"a default of {function.__name__}", defaults, (function, "__defaults__"))
        for code in _nested(function.__code__):
            self.code.append((code.co_code, code.co_names, _literal(code.co_consts)))
            self.names.update(code.co_names)
            self.assigned.update(_assigned(code))
            self.strings.update(_strings(code.co_consts))
            for scope, name, steps in uses(code):
                if scope == "import":
                    self.borrowed.add(name)
                elif scope == "local" and name in cells:
                    self._read(name, cells[name], steps, None)
                elif scope == "global" and name in function.__globals__:
                    home = function.__globals__, name
                    self._read(name, function.__globals__[name], steps, home)

    def _read(self, name: str, value: Any, steps: tuple[str | Key, ...], home: Any) -> None:
        """Of ``settings.size`` or ``SETTINGS["size"]``, only the size counts."""
        for position, step in enumerate(steps):
            if isinstance(value, ModuleType) and not is_the_users(value.__name__):
                self.borrowed.add(".".join([value.__name__, *map(str, steps[position:])]))
                return
            if isinstance(step, Key):
                inner = value.get(step.value, _MISSING) if type(value) is dict else _MISSING
            else:
                held = {} if isinstance(value, CODE) else getattr(value, "__dict__", {})
                inner = held.get(step, _MISSING)
            if inner is _MISSING:
                break
            if isinstance(value, ModuleType):
                home = vars(value), step
            name += f"[{step.value!r}]" if isinstance(step, Key) else f".{step}"
            value = inner
        if callable(value) and (holder := type(getattr(value, "__self__", None))) is not type(None):
            self.borrowed.add(holder.__module__)  # as after ``from random import choice``
        self._note(name, value, home)

    def _note(self, name: str, value: Any, home: Any = None) -> None:
        while name in self.variables:
            if self.variables[name].value is value:
                return
            name += "'"
        if not isinstance(value, ModuleType):
            self.variables[name] = Variable(value, home)
            for atom in atoms(value):
                if isinstance(atom, CODE):
                    self._follow(atom)
        if hasattr(value, "cache_info"):  # functools.cache hides its function
            self._follow(value.__wrapped__)


def _function_in(member: Any) -> Any:
    if isinstance(member, functools.cached_property):
        return member.func
    if isinstance(member, property):
        return member.fget
    if isinstance(member, classmethod | staticmethod):
        return member.__func__
    return member.__wrapped__ if hasattr(member, "cache_info") else member


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(4096)
def _assigned(code: CodeType) -> list[str]:
    stores = "STORE_GLOBAL", "STORE_ATTR"
    return [each.argval for each in dis.get_instructions(code) if each.opname in stores]


def _strings(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant


def _literal(value: Any) -> str:
    """The same text in every process, which a set's own ``repr`` is not, nor a path."""
    if isinstance(value, tuple):
        return repr([*map(_literal, value)])
    if isinstance(value, frozenset):
        return repr(sorted(map(_literal, value)))
    is_path = isinstance(value, str) and os.path.isabs(value)
    return "" if is_path or isinstance(value, CodeType) else repr(value)
