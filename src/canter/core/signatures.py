"""A user's function is given only the optional arguments that it asks for."""

import inspect
from typing import Any


def argument_names(function: Any) -> frozenset[str]:
    """Empty for a function that cannot be inspected, as some written in C cannot."""
    try:
        return frozenset(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return frozenset()
