"""Algorithms by name. Loads without PyTorch."""

import dataclasses
import re
from typing import Any

from canter.core.errors import UsageError, unknown
from canter.core.names import import_name, resolve

ALGORITHMS = {
    "reinforce": "canter.algorithms.reinforce:REINFORCE",
    "a2c": "canter.algorithms.a2c:A2C",
    "ppo": "canter.algorithms.ppo:PPO",
    "trpo": "canter.algorithms.trpo:TRPO",
    "pqn": "canter.algorithms.pqn:PQN",
    "dqn": "canter.algorithms.dqn:DQN",
    "rainbow": "canter.algorithms.rainbow:Rainbow",
    "qrdqn": "canter.algorithms.qrdqn:QRDQN",
    "iqn": "canter.algorithms.iqn:IQN",
    "discretesac": "canter.algorithms.discrete_sac:DiscreteSAC",
    "ddpg": "canter.algorithms.td3:DDPG",
    "td3": "canter.algorithms.td3:TD3",
    "sac": "canter.algorithms.sac:SAC",
    "tqc": "canter.algorithms.tqc:TQC",
    "crossq": "canter.algorithms.crossq:CrossQ",
    "redq": "canter.algorithms.sac:REDQ",
    "droq": "canter.algorithms.sac:DroQ",
    "bc": "canter.algorithms.bc:BC",
    "td3bc": "canter.algorithms.td3bc:TD3BC",
    "iql": "canter.algorithms.iql:IQL",
    "cql": "canter.algorithms.cql:CQL",
}
GAME_ALGORITHMS = {
    "mappo": "canter.algorithms.mappo:MAPPO",
    "vdn": "canter.algorithms.qmix:VDN",
    "qmix": "canter.algorithms.qmix:QMIX",
}
"""Those that need several agents."""
NAMES = ALGORITHMS | GAME_ALGORITHMS
FAMILIES = ("on_policy", "off_policy", "offline")


def algorithm_class(name: str | type) -> Any:
    """A built-in algorithm by its name, or the user's by ``module:Class`` or as the class."""
    if isinstance(name, type):
        return check_algorithm(name)
    if not isinstance(name, str):
        raise UsageError(f"a preset goes by a name or a class, not by {name!r:.60}.")
    if ":" not in name:
        short = re.sub(r"[\W_]", "", name.lower())
        if short not in NAMES:
            raise unknown("algorithm", name, NAMES)
        name = NAMES[short]
    return check_algorithm(resolve(name))


def check_algorithm(algorithm: Any) -> Any:
    sound = dataclasses.is_dataclass(algorithm) and hasattr(algorithm, "build")
    if not sound or getattr(algorithm, "family", None) not in FAMILIES:
        raise UsageError(
            f"{algorithm!r:.80} is not an algorithm. Give a name such as 'ppo', an object such as "
            "canter.PPO(), or your own dataclass with build() and a family."
        )
    return algorithm


def algorithm_name(algorithm: Any) -> str | None:
    """What ``algorithm_class`` finds this class, or this object's, under, if anything."""
    name = import_name(algorithm if isinstance(algorithm, type) else type(algorithm))
    return next((short for short, full in NAMES.items() if full == name), name)
