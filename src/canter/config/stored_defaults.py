"""A script that is run again after an upgrade goes on with the defaults that its folder has."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from canter.config.config import Config
from canter.config.many_envs import as_fitted_before
from canter.config.players import is_algorithm
from canter.config.presets import tuned
from canter.config.reading import read_config
from canter.core.errors import StorageError, notice
from canter.core.options import declared, idle_options
from canter.storage.migrations import first_version, redefaulted_since
from canter.tracking import RunFolder


def began_in(folder: RunFolder) -> int:
    """The version of the config with which the folder's run began."""
    with suppress(StorageError):  # it never began, or whatever reads it next will say what is wrong
        return first_version(folder.read_record())
    return read_config(folder.config).version


def stored_table(folder: RunFolder) -> dict[str, Any]:
    file = read_config(folder.config)
    return {**file.settings, "algorithm": {"name": file.algorithm, **file.options}}


def with_defaults_of(config: Config, folder: RunFolder) -> Config:
    stored = stored_table(folder)
    config = with_stored_defaults(config, stored, began_in(folder))
    return _each_algorithm(
        config, stored, partial(as_fitted_before, n_envs=stored.get("n_envs") or 0)
    )


def with_stored_defaults(config: Config, stored: Mapping[str, Any], version: int) -> Config:
    """``stored`` is the table of a config that was first written in that version."""
    if not (names := redefaulted_since(version)):
        return config

    def as_stored(algorithm: Any, options: Any) -> Any:
        fields, preset = declared(type(algorithm)), tuned(type(algorithm), config.env)
        kept = {
            name: options[name]
            for name, before in names.items()
            if name in fields
            and options.get(name) in before
            and fields[name].convert(options[name]) != getattr(algorithm, name)
            and getattr(algorithm, name) in (fields[name].default, getattr(preset, name))
        }
        algorithm = dataclasses.replace(algorithm, **kept)
        idle = {line.split()[0] for line in idle_options(algorithm)}
        if listed := ", ".join(f"{name}={x!r}" for name, x in kept.items() if name not in idle):
            notice(f"this folder began with an earlier release's defaults, and keeps {listed}.")
        return algorithm

    return _each_algorithm(config, stored, as_stored)


def _each_algorithm(
    config: Config, stored: Mapping[str, Any], change: Callable[..., Any]
) -> Config:
    """With ``change(algorithm, its stored options)`` in place of each."""

    def as_stored(algorithm: Any, options: Any) -> Any:
        is_stored = is_algorithm(algorithm) and isinstance(options, Mapping)
        return change(algorithm, options) if is_stored else algorithm

    policies, theirs = config.policies, stored.get("policies")
    if isinstance(policies, Mapping) and isinstance(theirs, Mapping):
        policies = {key: as_stored(x, theirs.get(key)) for key, x in policies.items()}
    algorithm = as_stored(config.algorithm, stored["algorithm"])
    return config.replace(algorithm=algorithm, policies=policies)
