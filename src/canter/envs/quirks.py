"""What other libraries' envs need so that an episode follows from its seed and actions alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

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


class Quirks(NamedTuple):
    """What one layer holds beyond its generators, as paths of attributes, and what it needs."""

    lasting: tuple[str, ...] = ()
    """Outlive a seeded reset."""
    renewed: tuple[str, ...] = ()
    """Are overwritten by one."""
    before_reset: Callable[[Any], None] | None = None


def _forget_sticky_action(core: Any) -> None:
    core.game.last_action = 0


def _renew_world(core: Any) -> None:
    """A used world orders its contacts otherwise, which changes the last bits of each step."""
    gravity = tuple(core.world.gravity)
    core._destroy()
    core.terrain, core.world = [], type(core.world)(gravity=gravity)


_RETURNS = ("return_rms.mean", "return_rms.var", "return_rms.count")
_QUIRKS: dict[type | str, Quirks] = {
    gym.wrappers.NormalizeObservation: Quirks(("obs_rms.mean", "obs_rms.var", "obs_rms.count")),
    gym.wrappers.NormalizeReward: Quirks((*_RETURNS, "discounted_reward")),
    gym.wrappers.vector.NormalizeReward: Quirks((*_RETURNS, "accumulated_reward")),
    gym.wrappers.TimeLimit: Quirks(renewed=("_elapsed_steps",)),
    "minatar": Quirks(renewed=("game.random",), before_reset=_forget_sticky_action),
    "BipedalWalker": Quirks(before_reset=_renew_world),
}
"""By exact class, or for what may not be installed, by the package or the name of any base."""


def quirks_of(layer: Any) -> Quirks:
    keys = type(layer), *package(layer), *(kind.__name__ for kind in type(layer).__mro__)
    return next((_QUIRKS[key] for key in keys if key in _QUIRKS), Quirks())
