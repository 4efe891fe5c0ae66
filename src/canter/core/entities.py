"""``Entities``: how a user says that part of an observation is a table of like things."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from canter.core.errors import UsageError
from canter.core.options import Option, check_names, declared

MAX_ROWS = 10_000
MAX_EDGES = 100_000


@dataclass(frozen=True)
class Entities:
    """The observation's ``key`` has a row for each thing, and their order means nothing.

    ``present`` names the flags of the rows that are in use, and ``picked_by`` the discrete action
    whose value is a row's number. Dots reach into nested spaces. ``"obs"`` and ``"action"`` stand
    for a whole space. A ``Sequence`` or a ``Graph`` is padded to ``max_rows`` and ``max_edges``.
    """

    key: str = "obs"
    present: str | None = None
    picked_by: str | None = None
    _: KW_ONLY
    encoder: Literal["pooling", "attention"] = "pooling"
    width: Annotated[int | None, Option("", low=1, high=4096)] = None
    layers: Annotated[int | None, Option("", low=1, high=64)] = None
    max_rows: Annotated[int | None, Option("", low=1, high=MAX_ROWS)] = None
    max_edges: Annotated[int | None, Option("", low=1, high=MAX_EDGES)] = None

    def __post_init__(self) -> None:
        for name, item in declared(Entities).items():
            value = getattr(self, name)
            is_position = type(value) is int and str in item.alternatives
            object.__setattr__(self, name, item.convert(str(value) if is_position else value))

    def to_json(self) -> dict[str, Any]:
        """Its key, and whatever else is not at its default."""
        fields = dataclasses.fields(self)
        given = {x.name: value for x in fields if (value := getattr(self, x.name)) != x.default}
        return {"key": self.key, **given}

    def under(self, key: str) -> "Entities":
        """The same, where the observation has become that part of a larger one."""
        present = self.present and f"{key}.{self.present}"
        return dataclasses.replace(self, key=f"{key}.{self.key}".rstrip("."), present=present)


def as_entities(given: Any) -> tuple[Entities, ...]:
    """From objects, from their fields as tables, or from a flag's words.

    Among words, ``name=value`` belongs to the key before it: ``jobs present=used picked_by=job``.
    """
    tables: list[dict[str, Any]] = []
    for part in given if isinstance(given, list | tuple) else [given] * (given is not None):
        if isinstance(part, Entities | Mapping):
            tables.append(part.to_json() if isinstance(part, Entities) else dict(part))
        elif not isinstance(part, str):
            raise UsageError(f"entities holds {part!r:.60}. Give canter.Entities(KEY, ...).")
        elif "=" not in part:
            tables.append({"key": part})
        else:
            name, value = (word.strip() for word in part.split("=", 1))
            tables += [{}] * (name == "key" or not tables)
            tables[-1][name.replace("-", "_")] = value
    for table in tables:
        check_names("field of Entities:", table, declared(Entities))
    return tuple(Entities(**table) for table in tables)


def with_room_of(given: Sequence[Entities], known: Sequence[Entities]) -> tuple[Entities, ...]:
    """A policy's ``known`` entities, with the sizes of those that are ``given`` for its env."""
    by_key = {each.key or "obs": each for each in known}
    for each in given:
        room: dict[str, Any] = {"max_rows": each.max_rows, "max_edges": each.max_edges}
        own = by_key.get(each.key or "obs", each)
        by_key[each.key or "obs"] = dataclasses.replace(own, **{k: x for k, x in room.items() if x})
    return tuple(by_key.values())
