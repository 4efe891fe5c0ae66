"""Looking through an env's wrappers."""

import sys
from dataclasses import replace
from typing import Any

import gymnasium as gym

from canter.core.errors import UsageError
from canter.core.gym_spaces import to_space
from canter.core.spaces import Space
from canter.envs.simulators import rsl_rl

_BOOKKEEPING = (
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
)


def layers(env: Any) -> list[Any]:
    """The wrappers, outermost first, and then the env itself."""
    found = [env]
    while (inner := _wrapped(found[-1])) is not None:
        found.append(inner)
    return found


def _wrapped(layer: Any) -> Any:
    if isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper):
        return layer.env
    if is_game(layer) or "canter" in package(layer):
        held = getattr(layer, "__dict__", {})
        if isinstance(layer, gym.Env) and is_torch_env(held.get("torch_env")):
            return layer.torch_env  # type: ignore[attr-defined]
        return next((held[name] for name in ("env", "aec_env") if is_game(held.get(name))), None)
    return None


def layer_stacks(env: Any) -> list[list[Any]]:
    """The layers down to each env that is in this process, also inside a ``SyncVectorEnv``."""
    stack = layers(env)
    if isinstance(stack[-1], gym.vector.SyncVectorEnv):
        return [stack + layers(each) for each in stack[-1].envs]
    return [stack]


def code_of_layers(env: Any) -> list[Any]:
    """Each layer's class, and the function that a wrapper such as ``TransformReward`` was given."""
    stack = layer_stacks(env)[0]
    given = [getattr(layer, "__dict__", {}).get("func") for layer in stack]
    return [*map(type, stack), *filter(callable, given)]


def is_game(env: Any) -> bool:
    """Whether this is an env of several agents, with PettingZoo's interface."""
    if isinstance(env, type | gym.Env) or not hasattr(env, "step"):
        return False
    return "pettingzoo" in package(env) or hasattr(env, "possible_agents")


def is_torch_env(env: Any) -> bool:
    """Whether this is a ``TorchEnv`` or a class of one, found out without importing PyTorch."""
    base = getattr(sys.modules.get("canter.envs.tensor.env"), "TorchEnv", ())
    return issubclass(env if isinstance(env, type) else type(env), base)


def owner(env: Any, name: str) -> Any:
    """The layer that holds an attribute, or ``None``.

    A wrapper that only forwards it through ``__getattr__`` is passed over: setting it there would
    hide the env's own value without changing it.
    """
    stack = layers(env)
    for layer in stack[:-1]:
        if name in vars(layer) or (hasattr(type(layer), name) and not _forwarded(layer, name)):
            return layer
    return stack[-1] if hasattr(stack[-1], name) else None


def _forwarded(layer: Any, name: str) -> bool:
    """Whether this is one of the properties through which every wrapper shows the env's value."""
    shown = getattr(gym.Wrapper, name, None) if name in ("render_mode", "np_random") else None
    return shown is not None and getattr(type(layer), name) is shown


def keeps_observations(wrapper: Any) -> bool:
    """Whether each step of this wrapper is one step of its env, with the same observation."""
    harmless = (gym.Wrapper.step, gym.RewardWrapper.step, gym.ActionWrapper.step)
    return isinstance(wrapper, _BOOKKEEPING) or type(wrapper).step in harmless


def observation_space(env: Any) -> Space:
    """The env's space, with the leaves that are sliding stacks of frames marked as such."""
    marked = getattr(env, "__dict__", {}).get("stacked_space")
    space = to_space(env.observation_space, "observation_space", stacked_frames(env), pads=True)
    return marked or with_minigrid_codes(space, env)


def with_minigrid_codes(space: Space, env: Any) -> Space:
    """MiniGrid declares its codes as bytes. Only its wrappers that draw tiles make pixels."""
    *wrappers, core = layer_stacks(env)[0]
    if "minigrid" not in package(core) or any("tile_size" in vars(each) for each in wrappers):
        return space
    shown = core.observation_space["image"].shape, (core.width, core.height, 3)
    leaves = [
        replace(x, form="codes") if x.dtype == "uint8" and x.shape[x.frames > 1 :] in shown else x
        for x in space.leaves
    ]
    return space.with_leaves(leaves) or space


def vector_observation_space(env: Any, frames: int = 1) -> Space:
    """The same for one env of a vector env."""
    single = single_space(env, "observation_space")
    return with_minigrid_codes(to_space(single, "single_observation_space", frames, True), env)


def single_space(env: Any, name: str) -> Any:
    """A vector env's space for one env."""
    for layer in layers(env):
        if (found := getattr(layer, f"single_{name}", None)) is not None:
            return found
    if rsl_rl.is_rsl_rl_env(env):
        return rsl_rl.space(env, name)
    raise UsageError(f"the vector env has no single_{name}. Set it to the space of one env.")


def stacked_frames(env: Any) -> int:
    """The depth of a sliding frame stack that no outer wrapper disturbs, or else 1."""
    for layer in layers(env)[:-1]:
        if isinstance(layer, gym.wrappers.FrameStackObservation):
            return int(layer.stack_size)
        if not keeps_observations(layer):
            break
    return 1


def package(env: Any) -> set[str]:
    """The top-level packages of an env's class and its bases, to know it without importing them."""
    return {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
