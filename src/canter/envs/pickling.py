"""Sending objects to Canter's own child processes. Nothing here is ever stored."""

import functools
import io
import sys
import types
import weakref
from typing import Any

import cloudpickle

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


class _Pickler(cloudpickle.Pickler):
    """Also sends by value the code of modules that were loaded straight from a file."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: list[types.ModuleType] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is functools.cached_property:  # before Python 3.12 it holds a lock
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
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
    pickler = _Pickler(file)
    try:
        pickler.dump(obj)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
