"""EnvPool's and ALE's vector envs, whose settings are fixed in C++ when they are made.

To change one, Canter makes the env again. The user's own object is left as it is.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym

from canter.core.errors import UsageError, require, unknown
from canter.envs.layers import layers, package

PREFIX = "envpool:"


def is_envpool(core: Any) -> bool:
    return "envpool" in package(core)


def is_atari_vector(core: Any) -> bool:
    return "ale_py" in package(core) and isinstance(core, gym.vector.VectorEnv)


def can_be_remade(core: Any) -> bool:
    if is_envpool(core):
        return isinstance(core, gym.vector.VectorEnv)
    return is_atari_vector(core) and _atari_arguments(core) is not None


def _atari_arguments(core: Any) -> dict[str, Any] | None:
    if core.spec is None:
        return vars(core).get("made_with")
    known = inspect.signature(type(core)).parameters
    given = {name: value for name, value in core.spec.kwargs.items() if name in known}
    return {**given, "num_envs": core.num_envs}


@contextmanager
def _noting_arguments() -> Iterator[None]:
    """An ``AtariVectorEnv`` that is made meanwhile keeps its arguments, which it would not."""
    if (cls := getattr(sys.modules.get("ale_py"), "AtariVectorEnv", None)) is None:
        yield
        return
    construct = cls.__init__

    @functools.wraps(construct)
    def noting(env: Any, *args: Any, **kwargs: Any) -> None:
        construct(env, *args, **kwargs)
        bound = inspect.signature(construct).bind(env, *args, **kwargs).arguments
        env.made_with = dict(list(bound.items())[1:])

    cls.__init__ = noting
    try:
        yield
    finally:
        cls.__init__ = construct


def made_by(factory: Callable[[], Any]) -> Any:
    """What it returns. One that itself imports ALE has to be called again for its arguments."""
    was_loaded = "ale_py" in sys.modules
    with _noting_arguments():
        env = factory()
    is_unknown = is_atari_vector(core := layers(env)[-1]) and not can_be_remade(core)
    return made_by(factory) if is_unknown and not was_loaded else env


def find_factory(text: str) -> Callable[..., Any] | None:
    """The factory for ``envpool:ID``."""
    if not text.startswith(PREFIX):
        return None
    envpool, name = require("envpool", "envpool"), text.removeprefix(PREFIX)
    if name not in (known := envpool.list_all_envs()):
        if hasattr(envpool, name):
            return None
        raise unknown("EnvPool env", name, known)
    return functools.partial(envpool.make_gymnasium, name)


def remade(env: Any, **changes: Any) -> Any:
    """``env`` with other settings, inside copies of its wrappers."""
    *wrappers, core = layers(env)
    if is_envpool(core):
        fresh = type(core)(type(core.spec)(core.spec.config._replace(**changes)))
        vars(fresh).update({k: x for k, x in vars(core).items() if k.startswith("_render_")})
    else:
        with _noting_arguments():
            fresh = sys.modules["ale_py"].AtariVectorEnv(**(_atari_arguments(core) or {}) | changes)
    return copy.deepcopy(env, {id(core): fresh}) if wrappers else fresh


def with_game_scores(env: Any, whole_games: bool) -> Any:
    """An Atari vector env whose rewards are the game's own. Canter clips those that it learns from.

    With ``whole_games``, as for a score, a lost life ends no episode either.
    """
    core = layers(env)[-1]
    if is_envpool(core) and can_be_remade(core):
        options, clipping, by_life = core.config, "reward_clip", ["episodic_life"]
    elif is_atari_vector(core) and (given := _atari_arguments(core)) is not None:
        clipping, by_life = "reward_clipping", ["episodic_life", "life_loss_info"]
        options = {clipping: True, **given}
    elif is_atari_vector(core) and whole_games:
        raise UsageError(
            "this AtariVectorEnv does not tell whether it clips its rewards, so its returns may "
            "not be the game's scores. Pass a function that makes it, or use gymnasium.make_vec."
        )
    else:
        return env
    wrong = [name for name in [clipping, *by_life * whole_games] if options.get(name)]
    return remade(env, **dict.fromkeys(wrong, False)) if wrong else env
