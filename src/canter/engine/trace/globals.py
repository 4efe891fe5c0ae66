"""Guards for all the Python state that code can reach from a name."""

import inspect
import logging
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from itertools import chain
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from canter.engine.trace.guards import MISSING, PLAIN, Contents, Guard
from canter.engine.trace.recording import UntraceableError
from canter.usercode.bytecode import Key, mentions, uses

MAX_ITEMS = 20_000
"""To compare more before each call, or 256 times as many bytes, takes longer than an eager step."""
_LIBRARIES = frozenset({"torch", "canter", "numpy", *sys.stdlib_module_names})
_HELD_BY_MODULES = ("_parameters", "_buffers", "_modules")


@cache
def is_library(module: str | None) -> bool:
    """Whether the module of that name has no settings of a user's."""
    package = (module or "").partition(".")[0]
    return package in _LIBRARIES or package.startswith("namedtuple_")


def is_frozen(value: object) -> bool:
    return getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)


class GuardBuilder:
    """``apart`` are the learner's own modules and tensors, which are watched in other ways."""

    def __init__(self, apart: Iterable[object]) -> None:
        self.guards: list[Guard] = []
        self.generators: list[Guard] = []
        """Only the step must leave these alone: a graph that draws nothing has not read them."""
        self.known = {id(thing): thing for thing in apart}
        """Objects that outlive the step, whose methods' reads are followed when they run."""
        self.functions: dict[CodeType, list[FunctionType]] = {}
        self._apart = set(self.known)
        self._walked: dict[int, object] = {}
        self._slots: set[tuple[int, Any]] = set()
        self._modules: list[ModuleType] = []
        self._mentioned: set[str] = set()
        self._items = 0

    def guard(self, label: str, read: Callable[[], Any], write: Any = None) -> Any:
        seen = read()
        self.guards.append(Guard(label, read, seen, write))
        self._count(len(seen) if isinstance(seen, Contents) else 1, label)
        return seen

    def slot(self, table: Any, key: Any, label: str) -> Any:
        """Guard one entry of a dict or a class. Returns it, or ``MISSING``."""
        read = partial(dict.get, table) if isinstance(table, dict) else vars(table).get
        if (id(table), key) in self._slots:
            return read(key, MISSING)
        self._slots.add((id(table), key))
        return self.guard(label, partial(read, key, MISSING), partial(_put, table, key))

    def follow(self, value: Any, path: Sequence[str | Key], label: str) -> None:
        """Guard each step of ``path`` from ``value``, and all of what it ends in."""
        for step in path:
            if value is MISSING or isinstance(value, (*PLAIN, Tensor, np.ndarray)):
                break
            if isinstance(step, str):
                label = f"{label}.{step}"
                value = self._attribute(value, step, label)
            elif type(value) is dict:
                label = f"{label}[{step.value!r}]"
                value = self.slot(value, step.value, label)
            else:
                break
        if isinstance(value, Iterator) and not hasattr(value, "write"):
            raise UntraceableError(f"it reads {label}, an iterator; pass its values in")
        self.whole(value, label)

    def follow_globals(self, code: CodeType, names: dict[str, Any]) -> None:
        """Guard what ``code`` uses of its globals, ``names``, and of modules that it imports."""
        self._mention(mentions(code))
        for scope, name, path in uses(code):
            if scope == "import":
                beside = f"{names.get('__package__')}.{name}".rstrip(".")
                self.whole(sys.modules.get(beside) or sys.modules.get(name), name)
            elif scope == "global" and name in ("globals", "eval"):
                self._open(names, mentions(code), "")
            elif scope == "global":
                label = f"the global {name}"
                self.follow(self.slot(names, name, label), path, label)

    def _mention(self, names: set[str]) -> None:
        """Of a Python module that is passed around, only names that some code has are watched."""
        new, self._mentioned = names - self._mentioned, self._mentioned | names
        for module in list(self._modules):
            self._open(vars(module), new, f"{module.__name__}.")

    def whole(self, value: Any, label: str) -> None:
        waiting = [value]
        while waiting:
            value = waiting.pop()
            is_fixed = value is None or value is MISSING or isinstance(value, PLAIN)
            if not is_fixed and id(value) not in self._walked:
                self._walked[id(value)] = value
                waiting += self._parts(value, label)

    def _attribute(self, thing: Any, name: str, label: str) -> Any:
        """Its value, or ``MISSING`` where code gives it, which is then seen to."""
        is_apart, is_class = id(thing) in self._apart, isinstance(thing, type)
        if is_apart and name == "training":
            return MISSING
        kinds = thing.__mro__ if is_class else type(thing).__mro__
        inherited = next((vars(kind)[name] for kind in kinds if name in vars(kind)), MISSING)
        own: Any = None if is_class else getattr(thing, "__dict__", None)
        if not inspect.isdatadescriptor(inherited):
            if own is not None and (value := self.slot(own, name, label)) is not MISSING:
                return value
        elif not (is_apart or is_class or _is_users_code(inherited)):
            with suppress(Exception):  # the code may never get as far as to read it
                if isinstance(inherited, MemberDescriptorType) or isinstance(
                    getattr(thing, name), PLAIN
                ):
                    return self._by_getattr(thing, name, label)
        for kind in kinds:
            if not is_library(kind.__module__) and self.slot(kind, name, label) is not MISSING:
                break
        if inherited is not MISSING and not hasattr(type(inherited), "__get__"):
            return inherited
        if _is_users_code(inherited):
            self.known[id(thing)] = thing
            self.whole(inherited, label)
            return MISSING
        for table in (own[x] for x in _HELD_BY_MODULES if isinstance(thing, nn.Module)):
            if name in table:
                return table[name] if is_apart else self.slot(table, name, label)
        self.whole(thing, label)
        return MISSING

    def _by_getattr(self, thing: object, name: str, label: str) -> Any:
        read = partial(getattr, thing, name, MISSING)
        return self.guard(label, read, partial(_put, thing, name))

    def _parts(self, value: Any, label: str) -> Iterable[Any]:
        """Guard what ``value`` itself holds. Returns the objects in it."""
        if id(value) in self._apart:
            return [type(value)]
        if isinstance(value, Tensor):
            self.guard(label, value.data_ptr)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._count(value.nbytes // 256, label)
            self.guard(label, value.tobytes, partial(_refill_array, value))
        elif isinstance(value, ModuleType):
            if not is_library(value.__name__):
                self._modules.append(value)
                self._open(vars(value), self._mentioned, f"{value.__name__}.")
        elif isinstance(value, type):
            kinds = [kind for kind in value.__mro__ if not is_library(kind.__module__)]
            return [
                self.slot(kind, name, f"the Python attribute {kind.__name__}.{name}")
                for kind in kinds
                for name, part in vars(kind).items()
                if not name.startswith("__") or _is_users_code(part)
            ]
        elif isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            self._guard_generator(value, label)
        elif isinstance(value, ContextVar):
            return [self.guard(label, partial(value.get, None), value.set)]
        elif (parts := self._parts_of_code(value)) is not None:
            return parts
        elif not isinstance(value, logging.Logger):  # which leads to every other logger
            return [*self._items_in(value, label), *self._attributes_of(value, label)]
        return ()

    def _parts_of_code(self, value: Any) -> list[Any] | None:
        """What a callable carries with it. What its code reads is found when that runs."""
        if isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, property):
            return [value.fget]
        if _is_users_code(function := getattr(value, "__func__", None)):
            owner = getattr(value, "__self__", None)
            self.known[id(owner)] = owner
            return [function]
        if isinstance(value, FunctionType) and _is_users_code(value):
            self.functions.setdefault(value.__code__, []).append(value)
            return [value.__defaults__, value.__kwdefaults__]
        if hasattr(type(value), "cache_clear") and _is_users_code(cached := value.__wrapped__):
            self.follow_globals(cached.__code__, cached.__globals__)  # it may not run now
        if inspect.isroutine(value):
            return [getattr(value, name, None) for name in ("__self__", "__wrapped__")]
        is_torchs = type(value).__module__.startswith("torch")
        return [] if is_torchs and callable(value) and not isinstance(value, nn.Module) else None

    def _items_in(self, value: Any, label: str) -> Iterable[Any]:
        if isinstance(value, tuple | frozenset):
            self._count(len(value), label)
            return value
        if isinstance(value, dict | list | set | deque):
            return self.guard(label, partial(_contents, value), partial(_refill, value))
        if isinstance(value, np.ndarray):
            return self.guard(label, lambda: Contents(value.flat))
        with suppress(TypeError, ValueError):  # memory, as of an array.array or a shared number
            self._count(memoryview(value).nbytes // 256, label)
            self.guard(label, lambda: memoryview(value).tobytes())
        return ()

    def _attributes_of(self, value: Any, label: str) -> list[Any]:
        slots = [
            name
            for kind in type(value).__mro__
            if "__slots__" in vars(kind)
            for name, part in vars(kind).items()
            if isinstance(part, MemberDescriptorType)
        ]
        own = getattr(value, "__dict__", None)
        if is_frozen(value):
            return [*(getattr(value, name, None) for name in slots), *(own or {}).values()]
        return [type(value), own, *(self._by_getattr(value, name, label) for name in slots)]

    def _guard_generator(self, generator: Any, label: str) -> None:
        if isinstance(generator, random.SystemRandom):
            raise UntraceableError(f"it draws from {label}; use torch.rand and its like")
        read: Any
        write: Any
        if isinstance(generator, random.Random):
            read, write = generator.getstate, generator.setstate
        elif isinstance(generator, np.random.RandomState):
            read, write = partial(generator.get_state, legacy=False), generator.set_state
        else:
            read = partial(getattr, generator.bit_generator, "state")
            write = partial(setattr, generator.bit_generator, "state")
        state = read()
        self.generators.append(
            Guard(label, lambda: pickle.dumps(read()), pickle.dumps(state), lambda _: write(state))
        )

    def _open(self, table: dict[str, Any], names: set[str], prefix: str) -> None:
        for name in sorted(names & table.keys()):
            if not name.startswith("__"):
                label = f"the global {prefix}{name}"
                self.whole(self.slot(table, name, label), label)

    def _count(self, items: int, label: str) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise UntraceableError(f"{label} is too large to watch for changes; make it a tensor")


def _is_users_code(value: Any) -> bool:
    function = value.fget if isinstance(value, property) else value
    return isinstance(function, FunctionType) and not is_library(
        function.__globals__.get("__name__")
    )


def _contents(holder: Any) -> Contents:
    return Contents(chain.from_iterable(holder.items()) if isinstance(holder, dict) else holder)


def _put(table: Any, key: Any, value: Any) -> None:
    if not isinstance(table, dict):
        delattr(table, key) if value is MISSING else setattr(table, key, value)
    elif value is MISSING:
        del table[key]
    else:
        table[key] = value


def _refill(holder: Any, contents: Contents) -> None:
    holder.clear()
    if isinstance(holder, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            holder[key] = value
    else:
        (holder.update if isinstance(holder, set) else holder.extend)(contents)


def _refill_array(array: np.ndarray, data: bytes) -> None:
    array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
