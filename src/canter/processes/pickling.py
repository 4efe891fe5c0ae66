"""Sending objects to Canter's own child processes. Nothing here is ever stored."""

import contextlib
import functools
import io
import pickle
import sys
import types
import weakref
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle

from canter.core.names import import_module
from canter.usercode.contents import digest
from canter.usercode.reach import Reach

_SENT: "weakref.WeakSet[type]" = weakref.WeakSet()
"""The classes that this process has sent by value."""


@functools.cache
def _importable(name: str) -> bool:
    """Whether a new interpreter with this ``sys.path`` would find the loaded module ``name``."""
    parts, path = name.split("."), None
    for depth in range(1, len(parts) + 1):
        prefix = ".".join(parts[:depth])
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        found = next(filter(None, (finder.find_spec(prefix, path) for finder in finders)), None)
        if found is None:
            # An installed package may make up its submodules as it is imported.
            return depth > 1 and getattr(sys.modules.get(parts[0]), "__file__", None) is not None
        if found.submodule_search_locations is None:
            return True
        path = list(found.submodule_search_locations)
    return True


def lost_in_copies(env: Any) -> list[str]:
    """The attributes, such as a physics world, that a copy gets from its constructor instead."""
    if type(env).__getstate__ is not EzPickle.__getstate__:
        return []

    class Trial(Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return 0 if obj is env or isinstance(obj, type | types.FunctionType) else None

    lost = []
    for name, value in vars(env).items():
        try:
            Trial(io.BytesIO()).dump(value)
        except Exception:
            lost.append(name)
    return lost


def _construct(cls: type, args: Any, kwargs: Any) -> Any:
    return cls(*args, **kwargs)


def _take_attributes(env: Any, attributes: dict[str, Any]) -> None:
    vars(env).update(attributes)


class Pickler(cloudpickle.Pickler):
    """Also sends by value the code of modules that were loaded straight from a file.

    An env that would keep only its constructor's arguments, as MuJoCo's do, keeps its attributes.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: list[types.ModuleType] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is functools.cached_property:  # before Python 3.12 it holds a lock
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        if isinstance(obj, EzPickle) and type(obj).__getstate__ is EzPickle.__getstate__:
            lost = lost_in_copies(obj)
            kept = {name: value for name, value in vars(obj).items() if name not in lost}
            arguments = type(obj), obj._ezpickle_args, obj._ezpickle_kwargs
            return _construct, arguments, kept, None, None, _take_attributes
        if isinstance(obj, type | types.FunctionType):
            name = obj.__module__
            module = sys.modules.get(name)
            if (
                module is not None
                and name != "__main__"
                and str(getattr(module, "__file__", "")).endswith(".py")
                and not _importable(name)
                and name not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            _SENT.add(obj)
            make, arguments, state, _, _, fill = reduced
            return make, arguments, (fill, state), None, None, _fill_unless_sent
        return reduced


def _fill_unless_sent(cls: type, how: tuple[Any, Any]) -> None:
    """A class that comes back is found again, and must keep its own methods.

    cloudpickle would put copies in their place, which no longer see the notebook's globals.
    """
    fill, state = how
    if cls not in _SENT:
        fill(cls, state)


def dumps(obj: Any) -> bytes:
    file = io.BytesIO()
    pickler = Pickler(file)
    try:
        pickler.dump(obj)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


Variables = list[tuple[Any, str, str, bytes]]


def export_variables(reach: Reach) -> Variables:
    """What the user's code reads from its modules and classes, which a new process imports anew.

    One that the code itself sets, such as a connection made at first use, belongs to its process.
    """
    found = []
    for holder, name in (x.home for x in reach.variables.values() if x.home):
        if name not in reach.assigned and not isinstance(holder, types.FunctionType):
            value = holder[name] if isinstance(holder, dict) else getattr(holder, name)
            owner = holder.get("__name__") if isinstance(holder, dict) else holder
            with contextlib.suppress(Exception):  # then the import's value is the best there is
                found += [(owner, name, digest(value), dumps(value))] * (owner != "__main__")
    return found


def adopt_variables(variables: Variables) -> None:
    """Where one differs from what the import gave, take the value that the parent process has."""
    for owner, name, wanted, pickled in variables:
        with contextlib.suppress(ImportError):  # its code has come by value
            holder = import_module(owner) if isinstance(owner, str) else owner
            if digest(getattr(holder, name, None)) != wanted:
                setattr(holder, name, pickle.loads(pickled))
