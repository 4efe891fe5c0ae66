"""What kind of thing the user gave as an env, what it is called, and what code is behind it."""

import dataclasses
import functools
import sys
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from canter.core.errors import UsageError
from canter.core.names import is_on_a_drive, resolve
from canter.envs import registry
from canter.envs.layers import is_game, is_torch_env, layer_stacks, layers, package
from canter.envs.simulators import ids, rsl_rl
from canter.envs.values import brief
from canter.envs.wrappers.action_repeat import ActionRepeat
from canter.envs.wrappers.frame_stack import FrameStack

_IN_TENSORS = (
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    ActionRepeat,
    FrameStack,
)


def is_vector(env: Any) -> bool:
    if isinstance(env, gym.vector.VectorEnv):
        return True
    if is_torch_env(layers(env)[-1]):
        return False
    # GPU simulators often subclass gymnasium.Env, or nothing, and say how many envs they hold.
    if not hasattr(core := layers(env)[-1], "num_envs") or not isinstance(env, gym.Env):
        return hasattr(core, "num_envs")
    single = getattr(core, "single_observation_space", None)
    is_unbatched = core.num_envs == 1 and env is not core and env.observation_space is single
    return hasattr(core, "single_action_space") and not is_unbatched


def is_batchable(env: Any) -> bool:
    """Whether this is a ``TorchEnv`` in no wrappers but those that Canter can do in tensors."""
    *wrappers, core = layers(env)
    return is_torch_env(core) and all(type(each) in _IN_TENSORS for each in wrappers[:-1])


def is_env(thing: Any) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "step") and hasattr(thing, "reset")


def require_supported(env: Any, origin: str) -> None:
    if isinstance(env, ModuleType) and hasattr(env, "env"):
        raise UsageError(
            f"{origin} is the module {env.__name__}. Pass its function env, or parallel_env."
        )
    if isinstance(env, gym.Env) and callable(getattr(env, "observation_space", None)):
        raise UsageError(
            f"{origin} is a gymnasium.Env with a space for each agent. Subclass PettingZoo's "
            "ParallelEnv or AECEnv instead."
        )
    if "gym" in package(env):
        raise UsageError(
            f"{origin} is an env of the old gym package. Subclass gymnasium.Env, or wrap it in "
            "shimmy.GymV21CompatibilityV0 or GymV26CompatibilityV0."
        )
    if "stable_baselines3" in package(env) and hasattr(env, "step_wait"):
        raise UsageError(
            f"{origin} is a Stable-Baselines3 VecEnv, which has the old four-value step. Pass the "
            "function that makes one env, and n_envs."
        )
    if rsl_rl.is_rsl_rl_env(env) and not isinstance(env, type) and not hasattr(env, "reset"):
        raise UsageError(
            f"{origin} has rsl_rl's interface, but no reset(). Give it one that begins a new "
            "episode in each env, and returns the observations."
        )
    if not is_env(env):
        raise UsageError(
            f"{origin} is {brief(env)}, not an env. Give a Gymnasium id, 'module:callable', an "
            "env, or a function that returns one."
        )


def look_up(env: Any) -> tuple[Any, ids.Task | None, Any]:
    """For an id: its entry in Gymnasium's registry, or else its factory, which may be a task's."""
    if not isinstance(env, str) or is_on_a_drive(env):
        return None, None, None
    if not (task := ids.find(env)):
        if game := registry.find_game(env):
            return None, None, game
        entry = registry.find(env)
        if entry is None or not (task := ids.of_registration(env, entry)):
            return entry, None, None
    return None, task, task.make


def code_behind(env: Any) -> list[Any]:
    """The functions, classes and objects that make ``env``, found without making it."""
    if is_env(env):
        return list({id(layer): layer for stack in layer_stacks(env) for layer in stack}.values())
    if not isinstance(env, str):
        return [env]
    registration, _, factory = look_up(env)
    if registration is None:
        return [] if factory else code_behind(resolve(env))
    return [entry_point(registration), registration]


def entry_point(registration: Any) -> Any:
    """``None`` if its module is not loaded, which could take long."""
    if not isinstance(entry := registration.entry_point, str):
        return entry
    module, _, name = entry.partition(":")
    return getattr(sys.modules.get(module), name, None)


def opens_torch_env(maker: Any) -> bool:
    """Whether an env, a factory or an entry point plainly is a ``TorchEnv``, or its opener."""
    if isinstance(maker, str):
        return maker.startswith("canter.envs.tensor.")
    if isinstance(maker, functools.partial):
        return any(map(opens_torch_env, (maker.func, *filter(is_torch_env, maker.args[:1]))))
    return is_torch_env(maker)


def for_gymnasium(registration: Any) -> Any:
    """An entry that ``gymnasium.make`` can open, where its entry point is a ``TorchEnv`` class."""
    entry = registration.entry_point
    if is_torch_env(maker := load_env_creator(entry) if isinstance(entry, str) else entry):
        return dataclasses.replace(registration, entry_point=maker.as_gymnasium)  # type: ignore[union-attr]
    return registration


def display_name(thing: Any) -> str:
    if isinstance(thing, str):
        return thing
    while isinstance(thing, functools.partial):
        is_opener = len(thing.args) == 1 and is_torch_env(thing.args[0])
        thing = thing.args[0] if is_opener else thing.func
    if is_env(thing):
        core = layers(thing)[-1]
        if is_torch_env(core):
            return str(getattr(getattr(thing, "spec", None), "id", None) or type(core).__name__)
        if is_game(core):
            return str(getattr(core, "metadata", {}).get("name") or type(core).__name__)
        return str(getattr(getattr(core, "spec", None), "id", None) or type(core).__name__)
    return str(getattr(thing, "__name__", type(thing).__name__))
