"""A rule: a user's function or object that acts in place of a policy, and may keep state."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from canter.core.errors import UsageError


def as_rule(given: Any) -> Any:
    """The class of a controller stands for a new one."""
    is_class = isinstance(given, type) and {"__call__", "predict"} & {*dir(given)}
    if is_class and not _takes_nothing(given):
        raise UsageError(
            f"{given.__name__} is a class that needs arguments. Pass an object made with them, or "
            "in the shell, the name of one."
        )
    return given() if is_class else given


def owner_of(rule: Any) -> Any:
    """What holds its state: itself, or the object whose method it is.

    It is ``None`` for a method of an env, whose state is the episode's and not the rule's.
    """
    while isinstance(rule, partial):
        rule = rule.func
    if not inspect.ismethod(rule):
        return rule
    owner = rule.__self__
    is_env = hasattr(owner, "step") and rule.__name__ != "step"
    return None if is_env or isinstance(owner, type) else owner


def reset_of(rule: Any) -> Callable[[], Any] | None:
    """What to call before each episode, if it has a ``reset()``."""
    reset = getattr(owner_of(rule), "reset", None)
    return reset if callable(reset) and _takes_nothing(reset) else None


def _takes_nothing(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True
