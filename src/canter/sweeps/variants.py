"""A sweep's groups: each algorithm with its changes to options, settings and env arguments."""

import dataclasses
import functools
import inspect
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from canter.config.auto import Auto, options_of
from canter.config.config import Config, make_config
from canter.config.registry import AUTO, check_algorithm
from canter.core.errors import UsageError, unknown
from canter.core.options import Declared, declared
from canter.core.schedules import Linear
from canter.envs import EnvSource
from canter.envs.kinds import display_name
from canter.envs.layers import is_torch_env

ENV_ARGUMENT = "env_kwargs."
_OWN = {
    "seed": "Give seeds",
    "env": "Give several envs",
    "algorithm": "Give several algorithms",
    "label": "Give the algorithms as a dict by label",
    "env_label": "Give the envs as a dict by label",
}
_FOR_GYMNASIUM = ("max_episode_steps", "disable_env_checker", "render_mode")

Changes = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Variant:
    algorithm: Any
    """A name or a class, which takes each env's preset, or an object."""
    changes: Changes

    @property
    def options(self) -> dict[str, Declared]:
        if isinstance(self.algorithm, str | type):
            return options_of(self.algorithm)
        is_auto = isinstance(self.algorithm, Auto)
        return options_of(AUTO if is_auto else type(check_algorithm(self.algorithm)))

    @property
    def env_arguments(self) -> dict[str, Any]:
        named = (name for name in self.changes if name.startswith(ENV_ARGUMENT))
        return {name.removeprefix(ENV_ARGUMENT): self.changes[name] for name in named}

    def config(self, env: Any, shared: Mapping[str, Any]) -> Config:
        """An algorithm's option goes before a setting of the same name."""
        check_variable(self.changes, valid := self.options)
        options = {name: x for name, x in self.changes.items() if name in valid}
        own = {k: x for k, x in self.changes.items() if k in declared(Config) and k not in valid}
        settings = {**shared, **own}
        if self.env_arguments:
            settings["env_kwargs"] = {**(settings.get("env_kwargs") or {}), **self.env_arguments}
        algorithm = self.algorithm
        if isinstance(algorithm, str | type):
            return make_config(algorithm, env, settings, options)
        if isinstance(algorithm, Auto):
            return make_config(Auto({**algorithm.given, **options}), env, settings)
        algorithm = dataclasses.replace(algorithm, **options) if options else algorithm
        return make_config(algorithm, env, settings)


def check_variable(names: Iterable[str], options: Iterable[str]) -> None:
    valid = [*options, *(name for name in declared(Config) if name not in _OWN)]
    for name in names:
        if name in valid or (str(name).startswith(ENV_ARGUMENT) and name != ENV_ARGUMENT):
            continue
        if name in _OWN:
            raise UsageError(f"a sweep sets each run's {name} itself. {_OWN[name]}.")
        error = unknown("option or setting", name, valid)
        raise UsageError(f"{error} For an argument of the env, write {ENV_ARGUMENT}{name}.")


def combinations(groups: Mapping[str, Variant], vary: Any) -> dict[str, Variant]:
    """Each group with each combination of the values, of those names that apply to it."""
    if not isinstance(vary, Mapping):
        raise UsageError(f"vary is {vary!r}. Give a dict of lists, such as {{'n_envs': [4, 8]}}.")
    known = {name for group in groups.values() for name in group.options}
    check_variable(vary, known)
    axes = {name: _by_label(name, values) for name, values in vary.items()}
    found = {}
    for label, group in groups.items():
        others = known - group.options.keys() - declared(Config).keys()
        names = [name for name in axes if name not in others]
        for texts in itertools.product(*(axes[name] for name in names)):
            chosen = dict(zip(names, texts, strict=True))
            changes = {**group.changes, **{name: axes[name][x] for name, x in chosen.items()}}
            suffix = ",".join(f"{name}={text}" for name, text in chosen.items())
            found[f"{label} {suffix}" if suffix else label] = Variant(group.algorithm, changes)
    return found


def check_env_arguments(env: Any, names: Iterable[str]) -> None:
    """As far as the signature of what makes it tells, with no env made."""
    maker = EnvSource(env, dict.fromkeys(names)).code[0]
    if isinstance(maker, functools.partial) and maker.args and is_torch_env(maker.args[0]):
        maker = maker.args[0]  # whose as_gymnasium this is
    try:
        parameters = inspect.signature(maker).parameters
    except (TypeError, ValueError):
        return
    if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        for name in (name for name in names if name not in (*parameters, *_FOR_GYMNASIUM)):
            raise unknown(f"argument of {display_name(env)}:", name, parameters)


def _by_label(name: str, values: Any) -> dict[str, Any]:
    if isinstance(values, Mapping):
        labelled = {str(label): value for label, value in values.items()}
    elif isinstance(values, list | tuple | range | np.ndarray):
        values = values.tolist() if isinstance(values, np.ndarray) else values
        labelled = {_text(value): value for value in values}
    else:
        raise UsageError(f"vary has {values!r} for {name}. Give a list of values.")
    if not labelled or len(labelled) < len(values):
        raise UsageError(
            f"vary needs one or more values for {name}, whose names differ. Give each once, or "
            "give them as a dict by label."
        )
    return labelled


def _text(value: Any) -> str:
    """As on a command line, and the same in every process, since it names a folder."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value)) or "none"
    if isinstance(value, Mapping):
        return ",".join(f"{key}={_text(part)}" for key, part in value.items()) or "none"
    is_plain = isinstance(value, str | int | float | np.generic | os.PathLike | Linear)
    return str(value) if is_plain else display_name(value)
