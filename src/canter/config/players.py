"""The algorithms that ``policies`` names, told from the players that do not learn."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

from canter.config.presets import tuned
from canter.config.registry import algorithm_class, algorithm_name, check_algorithm
from canter.core.errors import UsageError, unknown
from canter.core.specs import RANDOM


def is_algorithm(thing: Any) -> bool:
    return dataclasses.is_dataclass(thing) and hasattr(thing, "build")


def with_algorithms(policies: Any, main: Any, env: Any) -> Any:
    """``policies``, with an object for each algorithm that it gives as a name or a table.

    The run's own algorithm keeps its options, and any other takes its preset.
    """
    if not isinstance(policies, Mapping):
        return policies
    return {str(key): _as_algorithm(str(key), x, main, env) for key, x in policies.items()}


def _as_algorithm(key: str, given: Any, main: Any, env: Any) -> Any:
    if isinstance(given, Mapping):
        if "name" not in given:
            raise UsageError(f"policies[{key!r}] is a table with no name. Add one, such as 'ppo'.")
        changes = {option: value for option, value in given.items() if option != "name"}
        given = _named(str(given["name"]), main, env, changes)
    elif isinstance(given, str) and _names_algorithm(given):
        given = _named(given, main, env, {})
    if is_algorithm(given):
        if isinstance(check_algorithm(given), type):
            raise UsageError(f"policies[{key!r}] is a class. Pass {given.__name__}().")
        if given.needs.offline:  # type: ignore[union-attr]
            raise UsageError(f"policies[{key!r}] learns offline. Choose an online algorithm.")
    return given


def _named(name: str, main: Any, env: Any, changes: Mapping[str, Any]) -> Any:
    if algorithm_name(algorithm_class(name)) == algorithm_name(main):
        return dataclasses.replace(main, **changes)
    return tuned(name, env, **changes)


def _names_algorithm(text: str) -> bool:
    if text == RANDOM or os.sep in text:
        return False
    try:
        return bool(algorithm_class(text))
    except UsageError as error:
        if not text.isalnum() or os.path.exists(text):
            return False
        if difflib.get_close_matches(text.lower(), [RANDOM], cutoff=0.8):
            raise unknown("player in policies:", text, [RANDOM]) from None
        raise UsageError(f"in policies, {error} A fixed player is a path, or 'random'.") from None
