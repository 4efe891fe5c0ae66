"""What other libraries' envs need so that an episode follows from its seed and actions alone."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from canter.envs.layers import layers, package
from canter.usercode.contents import attributes, is_the_users

_PLAIN_PACKAGES = ("gymnasium.", "ale_py.", "minatar.", "envpool.", "canter.envs.")
_LEARNING = ("NormalizeObservation", "NormalizeReward")


def is_plain(env: Any) -> bool:
    """Whether it is known to carry nothing over a seeded reset, and to use no global generator."""
    return all(map(_is_plain_layer, layers(env)))


def _is_plain_layer(layer: Any) -> bool:
    if isinstance(layer, gym.vector.SyncVectorEnv):
        return all(map(is_plain, layer.envs))
    if isinstance(layer, gym.vector.AsyncVectorEnv):
        return False
    if type(layer).__name__ in _LEARNING and layer.update_running_mean:
        return False
    # The ports of EnvPool are classes that a metaclass makes, in no module of their own.
    kinds = [kind for kind in type(layer).__mro__ if kind.__module__ != "abc"]
    function = getattr(layer, "__dict__", {}).get("func", kinds[0])
    homes = kinds[0].__module__, getattr(function, "__module__", None)
    return all(f"{home}.".startswith(_PLAIN_PACKAGES) for home in homes)


def is_readable(code: Any) -> bool:
    """Whether a class or function is the user's, whose text is read, or else holds no surprise."""
    home = getattr(code, "__module__", None) or ""
    return is_the_users(home) or f"{home}.".startswith(_PLAIN_PACKAGES)


def own_layers(env: Any) -> list[Any]:
    """Those that are not known to be plain."""
    return [layer for layer in layers(env) if not _is_plain_layer(layer)]


def own_attributes(env: Any) -> list[dict[str, Any]]:
    """What each of those holds, but for the env that it wraps."""
    return [attributes(layer) | {"env": None} for layer in own_layers(env)]


def before_reset(core: Any) -> Callable[[Any], None] | None:
    """What has to be done to this env before each reset."""
    if "minatar" in package(core):
        return _forget_sticky_action
    if any(kind.__name__ == "BipedalWalker" for kind in type(core).__mro__):
        return _renew_world
    return None


def _forget_sticky_action(core: Any) -> None:
    core.game.last_action = 0


def _renew_world(core: Any) -> None:
    """A used world orders its contacts otherwise, which changes the last bits of each step."""
    gravity = tuple(core.world.gravity)
    core._destroy()
    core.terrain, core.world = [], type(core.world)(gravity=gravity)
