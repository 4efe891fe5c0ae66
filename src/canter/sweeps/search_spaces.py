"""Search spaces, as Optuna's distributions."""

import dataclasses
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from canter.config.registry import algorithm_name
from canter.core.errors import UsageError, require
from canter.core.options import check_names, declared
from canter.core.schedules import Linear


class SearchSpace:
    """For each option, a list of choices, or a range: ``(low, high)`` or ``(low, high, "log")``."""

    def __init__(self, algorithm: Any, space: Mapping[str, Any] | None) -> None:
        self._algorithm = algorithm
        space = _default_space(algorithm) if space is None else space
        if not space:
            name = type(algorithm).__name__
            raise UsageError(f"there is nothing to search for {name}. Pass space=.")
        check_names("option in space:", space, declared(type(algorithm)))
        self._choices: dict[str, dict[str, Any]] = {}
        self.distributions = {name: self._distribution(name, x) for name, x in space.items()}

    def draw(self, trial: Any) -> dict[str, Any]:
        drawn = {}
        for name, each in self.distributions.items():
            if name in self._choices:
                drawn[name] = trial.suggest_categorical(name, each.choices)
            else:
                suggest = trial.suggest_int if isinstance(each.low, int) else trial.suggest_float
                drawn[name] = suggest(name, each.low, each.high, log=each.log)
        return drawn

    def changes(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """The options for a trial's parameters. A schedule keeps its shape, from a new start."""
        changes = {}
        for name, value in drawn.items():
            before = getattr(self._algorithm, name)
            if name in self._choices:
                changes[name] = self._choices[name][value]
            elif isinstance(before, Linear) and before.start:
                changes[name] = Linear(value, before.end * value / before.start, before.steps)
            else:
                changes[name] = value
        return changes

    def algorithm(self, drawn: Mapping[str, Any]) -> Any:
        return dataclasses.replace(self._algorithm, **self.changes(drawn))

    def _distribution(self, name: str, given: Any) -> Any:
        kinds = require("optuna.distributions", "tune")
        option = declared(type(self._algorithm))[name]
        if isinstance(given, list) and given:
            # Optuna stores only plain values, so a choice goes by its text.
            self._choices[name] = {str(value): value for value in map(option.convert, given)}
            return kinds.CategoricalDistribution(list(self._choices[name]))
        if isinstance(given, Mapping) and {"low", "high"} <= given.keys():
            given = (given["low"], given["high"], *(["log"] if given.get("log") else []))
        if isinstance(given, tuple) and len(given) >= 2 and given[2:] in ((), ("log",)):
            low, high, log = option.convert(given[0]), option.convert(given[1]), bool(given[2:])
            if isinstance(low, int | float) and low < high and (low > 0 or not log):
                kind = kinds.IntDistribution if isinstance(low, int) else kinds.FloatDistribution
                return kind(low, high, log=log)
        raise UsageError(
            f"the space of {name} is {given!r}. Give a list of choices, or (low, high), or "
            "(low, high, 'log') with low above 0."
        )


def _default_space(algorithm: Any) -> dict[str, Any]:
    file = resources.files(__package__).joinpath("search_spaces.toml")
    spaces: dict[Any, Any] = tomllib.loads(file.read_text("utf-8"))
    # The user's subclass of an algorithm is searched as that algorithm is.
    names = (algorithm_name(cls) for cls in type(algorithm).__mro__)
    return next((spaces[name] for name in names if name in spaces), {})
