"""One vector-env interface and its back ends. Loads without PyTorch."""

from canter.core.gym_spaces import to_gymnasium, to_space
from canter.envs.checks import EnvReport, Finding, check_env
from canter.envs.making import make_envs
from canter.envs.player import Player
from canter.envs.processes import Child, ChildDied
from canter.envs.sources import EnvSource

__all__ = [
    "Child",
    "ChildDied",
    "EnvReport",
    "EnvSource",
    "Finding",
    "Player",
    "check_env",
    "make_envs",
    "to_gymnasium",
    "to_space",
]
