"""The standard preprocessing of Atari games."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration

from canter.core.errors import UsageError, require
from canter.envs.layers import layers, package

FRAME_SKIP = 4
FRAMES = 4


def is_atari(registration: Registration) -> bool:
    return registration.entry_point == "ale_py.env:AtariEnv"


def is_preprocessed_atari(env: Any) -> bool:
    """Whether this is a game as ``make_atari`` shows it, whoever has wrapped it."""
    shape = getattr(getattr(env, "observation_space", None), "shape", None)
    return "ale_py" in package(layers(env)[-1]) and shape == (FRAMES, 84, 84)


def make_atari(registration: Registration, kwargs: dict[str, Any]) -> Any:
    """Whole games with raw rewards, seen as the last four grey 84×84 frames.

    Sticky actions and the action set are the id's own.
    """
    skip = kwargs.get("frameskip", FRAME_SKIP)
    if kwargs.get("obs_type") == "ram":
        return gym.make(registration, **{"frameskip": skip, **kwargs})
    if not isinstance(skip, int):
        raise UsageError(f"frameskip is {skip!r}. Atari's preprocessing needs a whole number.")
    require("cv2", "atari")
    # The wrapper skips frames itself, to pool the last two.
    game = gym.make(registration, **{**kwargs, "frameskip": 1, "obs_type": "grayscale"})
    noops = 0 if kwargs.get("continuous") else 30
    pooled: Any = gym.wrappers.AtariPreprocessing(game, noop_max=noops, frame_skip=skip)
    if not any(isinstance(layer, gym.wrappers.PassiveEnvChecker) for layer in layers(game)):
        # It takes only the shape from the game's images, and reads the screen itself. Drawing one
        # for each skipped frame as well would take a seventh of the step.
        layers(game)[-1]._obs_type = "ram"
    return gym.wrappers.FrameStackObservation(pooled, FRAMES)
