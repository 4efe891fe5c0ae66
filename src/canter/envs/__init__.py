"""One vector-env interface and its back ends. Loads without PyTorch."""

from canter.core.gym_spaces import to_gymnasium, to_space
from canter.envs.check import EnvReport, Finding, check_env
from canter.envs.episodes.runner import EpisodeRunner
from canter.envs.make import make_envs
from canter.envs.sources import EnvSource
from canter.processes.child import Child, ChildDied

__all__ = [
    "Child",
    "ChildDied",
    "EnvReport",
    "EnvSource",
    "EpisodeRunner",
    "Finding",
    "check_env",
    "make_envs",
    "to_gymnasium",
    "to_space",
]
