"""One vector-env interface and its back ends. Loads without PyTorch."""

from canter.envs.making import make_envs
from canter.envs.player import Player
from canter.envs.processes import Child, ChildDied
from canter.envs.sources import EnvSource
from canter.envs.spaces import to_gymnasium, to_space

__all__ = ["Child", "ChildDied", "EnvSource", "Player", "make_envs", "to_gymnasium", "to_space"]
