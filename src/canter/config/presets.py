"""Tuned settings for known envs, read from ``presets.toml``."""

import difflib
import functools
import tomllib
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

from canter.config.auto import Auto, is_auto
from canter.config.registry import NAMES, algorithm_class, algorithm_name
from canter.core.errors import notice
from canter.core.options import declared
from canter.core.rhythms import Scalable


@functools.cache
def _presets() -> dict[str, list[dict[str, Any]]]:
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))


def _entry(algorithm: str | type, env: Any) -> dict[str, Any]:
    """A user's subclass has its parent's, but for the options that it gives new defaults."""
    from canter.envs.registry import PORTS, lookup  # here, so that --help loads no Gymnasium

    if is_auto(algorithm):
        return {}
    cls = algorithm_class(algorithm)
    parent = next((kind for kind in cls.__mro__ if algorithm_name(kind) in NAMES), None)
    if parent is None:
        return {}
    ours, theirs = declared(cls), declared(parent)
    own = {name for name in theirs if ours[name].default != theirs[name].default}
    entries = _presets().get(algorithm_name(parent) or "", [])
    name = env if isinstance(env, str) else _id_of(env)
    alone = name.rpartition(":")[2]
    found = getattr(lookup(alone), "id", alone)
    names = (name, PORTS.get(found, found))  # module:callable is matched whole
    for entry in entries:
        if any(fnmatchcase(name, pattern) for name in names for pattern in entry["envs"]):
            return {key: value for key, value in entry.items() if key not in own}
    return {}


def _id_of(env: Any) -> str:
    """A made env's id. That of an Atari game stands for its preprocessing too."""
    from canter.envs.wrappers.atari import is_atari, is_preprocessed_atari

    spec: Any = getattr(env, "spec", None)
    is_raw = hasattr(env, "observation_space") and not hasattr(env, "num_envs")
    is_game = is_raw and hasattr(spec, "entry_point") and is_atari(spec)
    if is_game and not is_preprocessed_atari(env):
        return ""
    return str(getattr(spec, "id", ""))


def preset(algorithm: str | type, env: Any = None, **changes: Any) -> Any:
    """The algorithm as tuned for the env with that id, or with its defaults, and ``changes``."""
    import gymnasium

    from canter.envs.registry import lookup

    if isinstance(env, str) and not (":" in env or lookup(env) or _entry(algorithm, env)):
        near = difflib.get_close_matches(env, gymnasium.registry, 1, 0.7)
        if near and _entry(algorithm, near[0]):
            notice(f"no env is named {env!r}, so these are the defaults. Did you mean {near[0]!r}?")
    return tuned(algorithm, env, **changes)


def tuned(algorithm: str | type, env: Any, **changes: Any) -> Any:
    """``preset``, for a caller that goes on to make the env, and so finds a mistyped one itself."""
    if is_auto(algorithm):
        return Auto(changes)
    options = {key: x for key, x in _entry(algorithm, env).items() if key not in ("envs", "run")}
    for name, item in declared(algorithm_class(algorithm)).items():
        if isinstance(item.default, Scalable) and name in options:  # tuned for few envs
            options[name] = Scalable(options[name])
    return algorithm_class(algorithm)(**{**options, **changes})


def run_defaults(algorithm: str | type, env: Any, steps: Any = None) -> dict[str, Any]:
    """The arguments of ``train`` that go with a preset, for a run of ``steps``."""
    defaults = dict(_entry(algorithm, env).get("run", {}))
    if not isinstance(env, str):  # an env that is already made may allow only one number of copies
        defaults.pop("n_envs", None)
    if steps not in (None, defaults.get("steps")):  # an interval suits the preset's own budget
        defaults.pop("eval_every", None)
    return defaults
