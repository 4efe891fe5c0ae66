"""Gymnasium's wrappers that keep running statistics, which no score and no policy may depend on.

Each copy of an env would have statistics of its own, and a saved policy none. So observations pass
``NormalizeObservation`` unchanged, and the policy standardises them. ``NormalizeReward`` works as
ever in training, and is passed over in evaluation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from canter.core.errors import UsageError
from canter.envs.layers import keeps_observations, layer_stacks, layers

_OBSERVATIONS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
_REWARDS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
_REARRANGING = (
    *(wrappers.FrameStackObservation, wrappers.FlattenObservation, wrappers.ReshapeObservation),
    *(wrappers.DelayObservation, wrappers.TimeAwareObservation, wrappers.NormalizeReward),
    *(wrappers.vector.NormalizeReward, wrappers.vector.RecordEpisodeStatistics),
    *(wrappers.vector.DictInfoToList, wrappers.vector.FlattenObservation),
    *(gym.vector.SyncVectorEnv, gym.vector.VectorRewardWrapper, gym.vector.VectorActionWrapper),
)
_FITTED = 100


def _in_workers(env: Any, statistics: str, change: Callable[[Any], None]) -> None:
    """An ``AsyncVectorEnv`` whose envs have those statistics is started again, each one changed."""
    core = layers(env)[-1]
    if not isinstance(core, gym.vector.AsyncVectorEnv) or statistics in _passed_in(core):
        return
    if any(core.call("has_wrapper_attr", statistics)):
        makers = [functools.partial(_changed, make, change) for make in core.env_fns]
        kept = ("shared_memory", "copy", "context", "autoreset_mode")
        core.close()
        core.closed = False
        type(core).__init__(core, makers, **{name: getattr(core, name) for name in kept})
        core.passed_statistics = {*_passed_in(core), statistics}  # type: ignore[attr-defined]


def _passed_in(layer: Any) -> set[str]:
    return getattr(layer, "__dict__", {}).get("passed_statistics", set())


def _changed(make: Callable[[], Any], change: Callable[[Any], None]) -> Any:
    change(env := make())
    return env


def _is_clip(layer: Any, sample: Any) -> bool:
    """Whether it leaves usual values alone and cuts off outliers, as is done after a normaliser."""
    function = getattr(layer, "func", None)
    try:
        usual = all(np.array_equal(function(sample + x), sample + x) for x in (-0.75, 0.25, 1.0))  # type: ignore[misc]
        return usual and np.array_equal(function(sample + 1e5), function(sample + 1e6))  # type: ignore[misc]
    except Exception:
        return False


def _same(value: Any) -> Any:
    return value


def pass_observations(env: Any, unless_fitted: bool = False) -> None:
    """Make each normaliser of observations change nothing.

    With ``unless_fitted``, one that has statistics keeps them, for another library's agent.
    """
    _in_workers(env, "obs_rms", functools.partial(pass_observations, unless_fitted=unless_fitted))
    for stack in layer_stacks(env):
        for depth, layer in enumerate(stack):
            if not (isinstance(layer, _OBSERVATIONS) and layer.update_running_mean):
                continue
            layer.update_running_mean = False
            if not (unless_fitted and layer.obs_rms.count >= _FITTED):
                _free_above(stack[:depth], np.zeros(layer.obs_rms.mean.shape, np.float32))
                _silence(layer, layer.obs_rms)


def passes_observations(env: Any) -> bool:
    stacked = (layer for stack in layer_stacks(env) for layer in stack)
    return any(
        "obs_rms" in _passed_in(layer) or (isinstance(layer, _OBSERVATIONS) and not layer.epsilon)
        for layer in stacked
    )


def _free_above(above: Sequence[Any], sample: Any) -> None:
    for layer in above:
        if isinstance(layer, _REARRANGING) or keeps_observations(layer):
            continue
        transforms = wrappers.TransformObservation, wrappers.vector.TransformObservation
        if not (isinstance(layer, transforms) and (layer.func is _same or _is_clip(layer, sample))):
            raise UsageError(
                f"{type(layer).__name__} reads what NormalizeObservation gives, whose statistics "
                "neither evaluation nor a saved policy would have. Remove NormalizeObservation: "
                "the policy standardises what it sees."
            )
        layer.func = _same


def pass_rewards(env: Any) -> None:
    """Make each normaliser of rewards change nothing, and each clip after one."""
    _in_workers(env, "return_rms", pass_rewards)
    for stack in layer_stacks(env):
        for depth, layer in enumerate(stack):
            if isinstance(layer, _REWARDS):
                _silence(layer, layer.return_rms)
                for above in stack[:depth]:
                    rewards = gym.RewardWrapper, gym.vector.VectorRewardWrapper
                    if isinstance(above, rewards) and _is_clip(above, np.zeros(1)):
                        above.func = _same  # type: ignore[union-attr]


def _silence(layer: Any, statistics: Any) -> None:
    layer.update_running_mean, layer.epsilon = False, 0.0  # which no constructor allows
    statistics.mean, statistics.var = np.zeros_like(statistics.mean), np.ones_like(statistics.var)
