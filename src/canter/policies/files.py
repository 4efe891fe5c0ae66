"""The policy file: a description as JSON, and the weights, in one safetensors file."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from canter import storage
from canter.core.errors import CanterError, StorageError, UsageError, first_line
from canter.core.names import import_name, is_allowed
from canter.core.schedules import Clock, Linear
from canter.core.specs import EnvSpec
from canter.engine.randomness import seeded
from canter.nets.networks import ATTRIBUTES, Architecture, Factory
from canter.policies.policy import Description, Policy
from canter.storage.migrations import POLICY_VERSION

UNNAMED = "<unnamed>"
"""Stands for a factory that had no import name."""


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    storage.save(Path(path), describe(policy), kind="policy", version=POLICY_VERSION)


def describe(policy: Policy) -> dict[str, Any]:
    """What a policy's file holds."""
    policy.check_layers()
    description = policy.description
    architecture = dict(vars(description.architecture))
    for part in ("encoder", "body"):
        if architecture[part] is not None:
            architecture[part] = import_name(architecture[part]) or UNNAMED
    settings = {
        name: dataclasses.asdict(value) if isinstance(value, Linear) else value
        for name, value in description.settings.items()
    }
    parts = {"spec": description.spec.to_json(), "architecture": architecture, "settings": settings}
    return {
        "description": {**vars(description), **parts},
        "seed": policy.seed,
        "step": policy.clock.step,
        "budget": policy.clock.budget,
        "weights": dict(policy.state_dict()),
    }


def read_policy(path: Path) -> dict[str, Any]:
    """The file's contents, as plain data."""
    return storage.load(path, kind="policy", version=POLICY_VERSION)


def build_policy(
    tree: Mapping[str, Any], path: Path, factories: Mapping[str, Factory], allow: Iterable[str]
) -> Policy:
    """``factories`` replace the user's code by option name. Only ``allow`` may be imported."""
    try:
        stored = tree["description"]
        architecture = dict(stored["architecture"])
        for part, option in (("encoder", "encoder"), ("body", architecture["role"])):
            if architecture[part] is not None:
                given = factories.get(option)
                architecture[part] = given or _allowed(path, option, architecture[part], allow)
        for name in ("hidden", "keys"):
            architecture[name] = architecture[name] and tuple(architecture[name])
        settings = {
            name: Linear(**value) if isinstance(value, dict) else value
            for name, value in stored["settings"].items()
        }
        parts = {
            "spec": EnvSpec.from_json(stored["spec"]),
            "architecture": Architecture(**architecture),
            "settings": settings,
        }
        description, clock = Description(**{**stored, **parts}), Clock(tree["budget"])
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


def _allowed(path: Path, option: str, name: str, allow: Iterable[str]) -> str:
    if name == UNNAMED:
        raise UsageError(
            f"the {option} of {path} had no import name. Pass the same factory again, as {option}=."
        )
    module = name.partition(":")[0]
    if not is_allowed(name, allow):
        raise UsageError(
            f"{path} names {name!r} as its {option}, and opening a policy imports nothing unasked. "
            f"If you trust it, pass allow={module!r} (--allow {module}), or the factory as "
            f"{option}=."
        )
    return name
