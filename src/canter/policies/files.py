"""Opens a policy file: a description as JSON, and the weights, in one safetensors file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from canter import storage
from canter.core.errors import CanterError, StorageError, UsageError, first_line
from canter.core.schedules import Clock
from canter.engine.randomness import seeded
from canter.nets.architecture import Factory
from canter.nets.networks import ATTRIBUTES
from canter.policies.description import Description
from canter.policies.policy import Policy
from canter.storage.migrations import POLICY_VERSION


def read_policy(path: Path) -> dict[str, Any]:
    """The file's contents, as plain data."""
    return storage.load(path, kind="policy", version=POLICY_VERSION)


def build_policy(
    tree: Mapping[str, Any], path: Path, factories: Mapping[str, Factory], allow: Iterable[str]
) -> Policy:
    """``factories`` replace the user's code by option name. Only ``allow`` may be imported."""
    try:
        description = Description.from_json(tree["description"], path, factories, allow)
        clock = Clock(tree["budget"])
        clock.step = tree["step"]
        with seeded(0, torch.device("cpu")):
            policy = Policy(description, tree["seed"], clock)
    except CanterError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(
            f"{path} does not describe a policy that this version can build ({first_line(error)})."
        ) from error
    load_matching(policy, tree["weights"], str(path))
    return policy


def load_matching(policy: Policy, weights: Mapping[str, Any], source: str) -> None:
    """Load weights, or name the first that does not fit."""
    ours = policy.state_dict()
    for name in (name for name in (*ours, *weights) if ATTRIBUTES not in name):
        shapes = [
            tuple(side[name].shape) if name in side else "missing" for side in (weights, ours)
        ]
        if shapes[0] != shapes[1]:
            raise UsageError(
                f"the weights in {source} do not fit this network: {name} is {shapes[0]} there and "
                f"{shapes[1]} here. Use the same kind of algorithm, spaces, frame_stack, hidden, "
                "network, memory, normalize_obs, preprocessing and factories."
            )
    policy.load_weights(weights)
