"""All that it takes to build a policy again, and that as JSON."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from canter.core.actions import Bound
from canter.core.errors import UsageError
from canter.core.memories import KINDS
from canter.core.names import import_name, is_allowed
from canter.core.schedules import Linear
from canter.core.specs import EnvSpec
from canter.nets.architecture import Architecture, Factory
from canter.nets.preparation import Preprocessing

UNNAMED = "<unnamed>"
"""Stands for a factory that had no import name."""


@dataclass(frozen=True)
class Description:
    spec: EnvSpec
    architecture: Architecture
    rule: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    normalize_obs: bool = False
    bound: Bound = "clip"
    preprocessing: Preprocessing = "auto"

    def to_json(self) -> dict[str, Any]:
        architecture = dict(vars(self.architecture))
        for part in ("encoder", "body", *["memory"] * self.architecture.has_own_cell):
            if architecture[part] is not None:
                architecture[part] = import_name(architecture[part]) or UNNAMED
        settings = {
            name: dataclasses.asdict(value) if isinstance(value, Linear) else value
            for name, value in self.settings.items()
        }
        parts = {"spec": self.spec.to_json(), "architecture": architecture, "settings": settings}
        return {**vars(self), **parts}

    @classmethod
    def from_json(
        cls,
        stored: Mapping[str, Any],
        path: Path,
        factories: Mapping[str, Factory],
        allow: Iterable[str],
    ) -> "Description":
        architecture = dict(stored["architecture"])
        options = {"encoder": "encoder", "body": architecture["role"]}
        if architecture["memory"] not in KINDS:
            options["memory"] = "memory"
        for part, option in options.items():
            if architecture[part] is not None:
                given = factories.get(option)
                architecture[part] = given or _allowed(path, option, architecture[part], allow)
        architecture = {k: tuple(x) if isinstance(x, list) else x for k, x in architecture.items()}
        settings = {
            name: Linear(**value) if isinstance(value, dict) else value
            for name, value in stored["settings"].items()
        }
        parts = {
            "spec": EnvSpec.from_json(stored["spec"]),
            "architecture": Architecture(**architecture),
            "settings": settings,
        }
        return cls(**{**stored, **parts})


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
