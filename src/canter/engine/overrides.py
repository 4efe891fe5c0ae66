"""A method that a user wrote to change an update, and that no update would ever call."""

import inspect
from types import CodeType
from typing import Any

from canter.core.errors import UsageError, notice


def check_overrides(learner: Any, options: Any) -> None:
    kind = type(learner)
    own, built_in = _methods(kind, is_users=True), _methods(kind, is_users=False)
    if not _is_users(kind):
        for name in _methods(type(options), is_users=True).keys() & _losses(built_in):
            raise UsageError(
                f"{type(options).__name__}.{name} would never be called: an algorithm only holds "
                f"options. Move it to a subclass of parts.{kind.__name__}, and return that from "
                "build(), as parts.Engine(seed, **setup).build(YourLearner, self, spec)."
            )
    called = {name for method in own.values() for name in _names_in(method.__code__)}
    if (hooks := _losses(built_in)) and (idle := _losses(own) - built_in.keys() - called):
        notice(
            f"{kind.__name__}.{min(idle)} overrides nothing, and none of its methods calls it. "
            f"Those that an update calls are {', '.join(sorted(hooks))}."
        )


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("canter", "torch")


def _methods(kind: type, is_users: bool) -> dict[str, Any]:
    classes = [each for each in kind.__mro__ if _is_users(each) == is_users]
    return {k: x for each in classes for k, x in vars(each).items() if inspect.isfunction(x)}


def _losses(methods: dict[str, Any]) -> set[str]:
    return {name for name in methods if "loss" in name and not name.startswith("_")}


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
