"""What ``policies`` and ``eval_opponent`` may name: algorithms, and players that stay fixed."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

from canter.config.presets import tuned
from canter.config.registry import algorithm_class, algorithm_name, check_algorithm
from canter.core.errors import UsageError, unknown
from canter.core.names import resolve
from canter.core.specs import RANDOM, SELF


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
        if given.family == "offline":  # type: ignore[union-attr]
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
        if text.isalnum() and not os.path.exists(text):
            if difflib.get_close_matches(text.lower(), [RANDOM], cutoff=0.8):
                raise unknown("player in policies:", text, [RANDOM]) from None
            raise UsageError(
                f"in policies, {error} A fixed player is a path, or 'random'."
            ) from None
        return False


def open_player(given: Any, where: str, **opening: Any) -> Any:
    """A policy, a function or ``RANDOM``, from one of those, a run, a path or an import name."""
    from canter.config.loading import load_trusting
    from canter.evaluation.evaluator import snapshot
    from canter.training.results import Run

    if isinstance(given, Run):
        given = given.policy
    if isinstance(given, str) and given in (RANDOM, SELF):
        return given
    if isinstance(given, str | os.PathLike):
        if os.path.exists(given):
            return load_trusting(given, **opening)
        if ":" not in str(given):
            raise UsageError(
                f"{where} is {str(given)!r}, which is neither 'random' nor a run folder, a policy "
                "file or module:function that exists. Check its spelling."
            )
        given = resolve(str(given))
    if not callable(given) or is_algorithm(given):
        raise UsageError(
            f"{where} is {given!r:.60}, which cannot play. Give a policy, a path, a function of "
            "an observation, or 'random'."
        )
    return snapshot(given)
