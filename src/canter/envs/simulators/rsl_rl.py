"""The interface of rsl_rl's ``VecEnv``, which has no spaces and returns four values."""

from typing import Any

import gymnasium as gym
import numpy as np

from canter.envs.values import as_array


def is_rsl_rl_env(env: Any) -> bool:
    has_interface = all(hasattr(env, x) for x in ("num_envs", "num_actions", "get_observations"))
    return has_interface and not hasattr(env, "single_action_space")


def is_playground(env: Any) -> bool:
    return any(kind.__name__ == "RSLRLBraxWrapper" for kind in type(env).__mro__)


def groups(obs: Any, extras: Any = None) -> dict[str, Any]:
    """From a ``TensorDict``, or before rsl_rl 3, from a tensor and the others in ``extras``."""
    if hasattr(obs, "items"):
        return {key: groups(x) if hasattr(x, "items") else x for key, x in obs.items()}
    others = (extras or {}).get("observations", {})
    return {"policy": obs} | {key: x for key, x in others.items() if x is not None}


def as_reset(result: Any) -> tuple[dict[str, Any], Any]:
    obs, extras = result if isinstance(result, tuple) else (result, {})
    return groups(obs, extras), extras


def space(env: Any, name: str) -> gym.Space[Any]:
    """A wrapper that clips far out, as at 100, is no reason to scale actions by that much."""
    if name == "observation_space":
        return _space_of(as_reset(env.get_observations())[0])
    bound = 1.0 if is_playground(env) else np.inf
    return gym.spaces.Box(-bound, bound, (int(env.num_actions),))


def _space_of(batch: Any) -> gym.Space[Any]:
    if isinstance(batch, dict):
        return gym.spaces.Dict([(key, _space_of(part)) for key, part in batch.items()])
    row = as_array(batch[0])
    low, high = (0, 255) if row.dtype == np.uint8 else (-np.inf, np.inf)
    return gym.spaces.Box(low, high, row.shape, np.uint8 if high == 255 else np.float32)
