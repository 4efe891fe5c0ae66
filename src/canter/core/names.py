"""The user's code is stored as an import name, ``module:attribute``, and never as a pickle."""

import ast
import functools
import importlib
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

from canter.core.errors import UsageError, first_line, unknown

_OWN = "canter.nets.layers:flatten"


def import_name(thing: Any) -> str | None:
    """The name under which another process finds ``thing``, or ``None`` if it has none."""
    if isinstance(thing, str):
        return thing
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    if not module or not name or module == "__main__" or module not in sys.modules:
        return None
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}:{name}" if found == thing else None


def call_name(thing: Any) -> str | None:
    """The same, or for a ``functools.partial`` of plain keywords, what ``resolve_call`` takes."""
    if not isinstance(thing, functools.partial):
        return import_name(thing)
    given = ", ".join(f"{key}={value!r}" for key, value in thing.keywords.items())
    name = f"{import_name(thing.func)}({given})"
    with suppress(UsageError, ValueError):  # an array's == has no truth
        is_named = import_name(thing.func) and not thing.args
        return name if is_named and _keywords(name) == thing.keywords else None
    return None


def package_of(thing: object) -> str:
    """The top-level package that defines the class of ``thing``."""
    return type(thing).__module__.partition(".")[0]


def import_module(name: str) -> ModuleType:
    """It looks in the current folder last."""
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def is_allowed(name: str, allow: Iterable[str]) -> bool:
    """Whether ``allow`` holds this import name, its module, or a package above that.

    An allowed module does not vouch for others that it imports, as in ``module:os.system``.
    """
    module, _, attribute = name.partition(":")
    if name in (*allow, _OWN):
        return True
    if not any(f"{module}.".startswith(f"{entry}.") for entry in allow):
        return False
    above = attribute.rpartition(".")[0]
    return "__" not in attribute and (not above or isinstance(resolve(f"{module}:{above}"), type))


def is_on_a_drive(text: str) -> bool:
    """Whether its colon is that of a Windows path, and so names no module."""
    return bool(re.match(r"[A-Za-z]:[/\\]", text))


def resolve(name: str) -> Any:
    """Import ``module:attribute``."""
    module_name, colon, attribute = name.partition(":")
    if not (colon and module_name and attribute) or module_name.startswith("."):
        raise UsageError(f"{name!r} is not an import name. Write it as 'my_package.module:name'.")
    if is_on_a_drive(name):
        raise UsageError(
            f"{name} is neither an import name nor a run or policy that exists. Check the path, "
            "or name code by its module: 'my_package.module:name'."
        )
    if module_name.endswith(".py") or re.search(r"[/\\]", module_name):
        module = re.sub(r"[/\\]", ".", module_name.removesuffix(".py")).lstrip(".")
        raise UsageError(f"{name!r} names a file. Name its module: '{module}:{attribute}'.")
    try:
        found: Any = import_module(module_name)
    except ImportError as error:
        raise UsageError(
            f"cannot import {name!r} ({first_line(error)}). Install its package, or run from the "
            "folder that holds it."
        ) from error
    for part in attribute.split("."):
        if part not in dir(found) and not hasattr(found, part):  # a lazy import's error is its own
            public = [candidate for candidate in dir(found) if not candidate.startswith("_")]
            raise unknown(f"name in {module_name}:", part, public)
        found = getattr(found, part)
    return found


def without_arguments(name: str) -> str:
    """A parenthesis before the colon belongs to the module, as in a folder named ``run (1)``."""
    module, colon, attribute = name.partition(":")
    return module + colon + attribute.partition("(")[0].rstrip()


def resolve_call(name: str) -> Any:
    """``module:attribute``, or ``module:attribute(key=value, ...)`` with those keywords bound."""
    keywords = _keywords(name) if (bare := without_arguments(name)) != name else {}
    found = resolve(bare)
    return functools.partial(found, **keywords) if keywords and callable(found) else found


def _keywords(name: str) -> dict[str, Any]:
    """They are only read as literals, and never run."""
    with suppress(SyntaxError, ValueError, TypeError):
        match ast.parse(f"f{name.removeprefix(without_arguments(name))}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=given):
                keywords = {x.arg: ast.literal_eval(x.value) for x in given if x.arg}
                if len(keywords) == len(given):
                    return keywords
    raise UsageError(
        f"cannot read the arguments in {name!r}. Give each once, by name, as Python writes it: "
        "module:Name(size=2, mode='fast', clip=True). In the shell, quote each wrapper by itself."
    )
