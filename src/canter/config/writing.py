"""A ``Config`` as the text of ``config.toml``."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from canter.config.config import Config
from canter.config.players import is_algorithm
from canter.config.registry import algorithm_name
from canter.config.rewards import options_of, reward_name
from canter.core.entities import as_entities
from canter.core.names import call_name, import_name
from canter.core.options import declared
from canter.core.rhythms import Scalable
from canter.core.schedules import Linear
from canter.core.specs import RANDOM
from canter.storage.migrations import CONFIG_VERSION
from canter.tracking import describe_logger

UNNAMED = "<unnamed"
_CODE = ("env", "eval_env", "encoder", "actor", "critic", "memory", "symmetry")


@dataclass(frozen=True)
class Lost:
    """An argument that had no name, and that a resumed run no longer needs."""

    text: str


def to_table(config: Config) -> dict[str, Any]:
    """Plain TOML values. What has no name that another process could find is marked so."""
    table: dict[str, Any] = {"version": CONFIG_VERSION}
    for name in sorted(declared(Config), key=lambda name: name not in ("env", "steps", "seed")):
        table[name] = written(name, getattr(config, name))
    # An object is not stored: a run can go on without it, and says so if it had state.
    table["callbacks"] = [each for each in config.callbacks if isinstance(each, str)]
    table["loggers"] = list(filter(None, map(describe_logger, config.loggers)))
    del table["algorithm"], table["accept_changes"]  # which is said anew each time
    table["algorithm"] = algorithm_table(config.algorithm)
    return table


def algorithm_table(algorithm: Any) -> dict[str, Any]:
    fields = dataclasses.fields(algorithm)
    return {
        "name": algorithm_name(algorithm) or _unnamed(algorithm),
        **{f.name: written(f.name, getattr(algorithm, f.name)) for f in fields},
    }


def _reward(reward: Any) -> dict[str, Any]:
    options = {name: written(name, x) for name, x in options_of(reward).items()}
    return {"name": reward_name(reward) or _unnamed(reward), **options}


def _player(player: Any) -> Any:
    if is_algorithm(player):
        return algorithm_table(player)
    if isinstance(player, dict):  # an algorithm, as a file holds it
        return player
    source = getattr(player, "path", None) or player
    if not isinstance(source, str | os.PathLike):
        return import_name(player) or _unnamed(player)
    is_path = source != RANDOM and os.path.exists(source)
    return os.path.abspath(source) if is_path else os.fspath(source)


def to_text(config: Config) -> str:
    """Sizes that have yet to be fitted to the envs, as a search's winner has, stay open."""
    table, options = to_table(config), vars(config.algorithm)
    table["algorithm"] |= {k: f"{x}+" for k, x in options.items() if isinstance(x, Scalable)}
    return tomli_w.dumps(table)


def unnamed_in(table: Mapping[str, Any]) -> list[str]:
    """The arguments that have to be passed again."""
    options = dict(table.get("algorithm", {}))
    flat = {**table, "algorithm": options.pop("name", ""), **options}
    return [name for name, value in flat.items() if _has_unnamed(value)]


def _has_unnamed(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_unnamed, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.startswith(UNNAMED)


def _unnamed(value: Any) -> str:
    return f"{UNNAMED}: {getattr(value, '__name__', type(value).__name__).strip('<>')}>"


def written(name: str, value: Any) -> Any:
    if isinstance(value, Lost):
        return value.text
    if name == "env_kwargs" and value is not None:
        return {key: _argument(part) for key, part in value.items()}
    if name == "entities":
        return [each.to_json() for each in as_entities(value)]
    if name == "rewards":
        return [x if isinstance(x, dict | str) else _reward(x) for x in value]
    if name == "limits" and value is not None:
        return dict(value)
    if name == "policies" and isinstance(value, dict):
        return {str(key): _player(player) for key, player in value.items()}
    if name in ("eval_opponent", "teacher") and value is not None:
        return _player(value)
    if name == "init" and value is not None:
        path = getattr(value, "path", value)
        return os.path.abspath(path) if isinstance(path, str | os.PathLike) else _unnamed(value)
    if name == "data" and value is not None:
        source = getattr(value, "source", value)
        if not isinstance(source, str | os.PathLike):
            return _unnamed(value)
        return os.path.abspath(source) if os.path.exists(source) else os.fspath(source)
    if value is None:
        return "none"
    if isinstance(value, Linear):
        return str(value)
    if isinstance(value, tuple | list):
        return [written(name, part) for part in value]
    if isinstance(value, bool | int | float | str):
        return value
    if name == "wrappers":
        return call_name(value) or _unnamed(value)
    return (import_name(value) if name in _CODE else None) or _unnamed(value)


def _argument(value: Any) -> Any:
    """An argument of the user's env. It must come back as it was, and TOML lacks three types."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Path):
        return {"python": "Path", "path": str(value)}
    if value is None:
        return {"python": "None"}
    if isinstance(value, list | tuple):
        parts = [_argument(part) for part in value]
        return {"python": "tuple", "items": parts} if isinstance(value, tuple) else parts
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _argument(part) for key, part in value.items()}
    return value if type(value) in (bool, int, float, str) else _unnamed(value)
