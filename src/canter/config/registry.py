"""Algorithms by name. Loads without PyTorch."""

import dataclasses
import re
from typing import Any

from canter.core.errors import UsageError, unknown
from canter.core.names import import_name, resolve

_CLASSES = (
    *("REINFORCE", "A2C", "PPO", "TRPO", "PQN"),
    *("DQN", "Rainbow", "QRDQN", "IQN", "DiscreteSAC"),
    *("DDPG", "TD3", "SAC", "TQC", "CrossQ", "XQC", "REDQ", "DroQ"),
    *("BC", "TD3BC", "IQL", "CQL"),
)
ALGORITHMS = {name.lower(): name for name in _CLASSES}
"""The name in ``canter`` of each that can train one agent, by its short name."""
NAMES = ALGORITHMS | {name.lower(): name for name in ("MAPPO", "VDN", "QMIX")}
AUTO = "auto"
FAMILIES = ("on_policy", "off_policy", "offline")
_TAUGHT = {"canter.algorithms.bc:BC": "canter.algorithms.dagger:BC"}


def algorithm_class(name: str | type) -> Any:
    """A built-in algorithm by its name, or the user's by ``module:Class`` or as the class."""
    if isinstance(name, type):
        return check_algorithm(name)
    if not isinstance(name, str):
        raise UsageError(f"a preset goes by a name or a class, not by {name!r:.60}.")
    if ":" not in name:
        short = re.sub(r"[\W_]", "", name.lower())
        if short == AUTO:
            raise UsageError("auto chooses a whole run's algorithm. Here, name one, such as 'ppo'.")
        if short not in NAMES:
            raise unknown("algorithm", name, [AUTO, *NAMES])
        name = f"canter:{NAMES[short]}"
    return check_algorithm(resolve(name))


def check_algorithm(algorithm: Any) -> Any:
    sound = dataclasses.is_dataclass(algorithm) and hasattr(algorithm, "build")
    if not sound and hasattr(algorithm, "policy_aliases"):
        raise UsageError(
            "that is an algorithm of Stable-Baselines3. Give Canter's own, such as canter.PPO(). "
            "To go on from a saved model, add init=canter.from_sb3('model.zip', env)."
        )
    if not sound or getattr(algorithm, "family", None) not in FAMILIES:
        raise UsageError(
            f"{algorithm!r:.80} is not an algorithm. Give 'auto', a name such as 'ppo', an object "
            "such as canter.PPO(), or your own dataclass with build() and a family."
        )
    return algorithm


def taught(algorithm: Any) -> Any:
    """As it learns with a teacher: BC becomes DAgger, and any other stays as it is."""
    name = _TAUGHT.get(import_name(type(algorithm)) or "")
    return resolve(name)(**vars(algorithm)) if name else algorithm


def algorithm_name(algorithm: Any) -> str | None:
    """What ``algorithm_class`` finds this class, or this object's, under, if anything."""
    name = import_name(algorithm if isinstance(algorithm, type) else type(algorithm))
    module, _, own = (name or "").partition(":")
    return own.lower() if module.startswith("canter.") and own in NAMES.values() else name
