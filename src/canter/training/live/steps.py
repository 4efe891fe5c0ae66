"""What a live agent records: its caller's calls, and the steps that they add up to."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np

from canter.core.protocols import State
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec

Key = None | str | int | tuple[Any, ...]
Row = Any
"""One step's arrays, as a structured array of length 1, so that each field is a batch of one."""


def from_json(key: Any) -> Key:
    return tuple(map(from_json, key)) if isinstance(key, list) else key


class Call(NamedTuple):
    """One that was accepted. A run is a function of its config and its calls."""

    kind: Literal["act", "observe", "reward", "drop", "forgo"]
    key: Key = None
    ticket: int | None = None
    reward: float | None = None
    extras: Mapping[str, float] = {}
    info: Mapping[str, float] = {}
    terminated: bool = False
    truncated: bool = False
    has_mask: bool = False
    data: bytes = b""
    """The part of its step's row that it brings."""

    def to_bytes(self) -> bytes:
        return b"\n".join([json.dumps(self[:-1]).encode(), self.data])

    @classmethod
    def from_bytes(cls, record: bytes) -> "Call":
        text, _, data = record.partition(b"\n")
        kind, key, *rest = json.loads(text)
        return cls._make([kind, from_json(key), *rest, data])


@dataclass(slots=True, eq=False)
class Step:
    row: Row
    ticket: int
    """The number of the call that chose its action."""
    episode: int
    """The ticket of its episode's first step."""
    index: int
    """Its place in that episode."""
    follows: bool = True
    """Whether it begins where the step before it ended."""
    is_observed: bool = False
    lacks_mask: bool = False
    """Whether its next mask is still to come, with its stream's next action."""
    terminated: bool = False
    truncated: bool = False
    reward: float | None = None
    extras: dict[str, float] = field(default_factory=dict)


class RowLayout:
    """``noise`` is the shape of what the exploration carries from step to step."""

    def __init__(self, spec: EnvSpec, state_size: int, noise: tuple[int, ...]) -> None:
        self.spec = spec
        self._leaves = {
            part: [f"{part}{i}" for i in range(len(spec.obs.leaves))] for part in ("obs", "next")
        }

        def seen(part: str, mask: str) -> list[Any]:
            pairs = zip(self._leaves[part], spec.obs.leaves, strict=True)
            return [*((k, x.dtype, x.shape) for k, x in pairs), (mask, "?", (spec.mask_size,))]

        chosen = [("noise", "<f8", noise), ("has_noise", "<f8"), ("log_prob", "<f4")]
        chosen += [("state", "<f4", (state_size,))]
        taken = [("action", "<f4", (spec.action.size,)), ("next_state", "<f4", (state_size,))]
        columns = [*seen("obs", "mask"), *chosen, *taken, *seen("next", "next_mask")]
        self._dtype = np.dtype(columns, align=True)
        places: Any = self._dtype.fields
        # The two overlap, since observe may correct the action, and so the memory of it.
        self._of_act = slice(0, places["next0"][1])
        self._of_observe = slice(places["action"][1], None)

    def new(self) -> Row:
        return np.zeros(1, self._dtype)

    def obs(self, row: Row) -> Leaves:
        return tuple([row[name] for name in self._leaves["obs"]])

    def next_obs(self, row: Row) -> Leaves:
        return tuple([row[name] for name in self._leaves["next"]])

    def continues(self, row: Row, before: Row) -> bool:
        """Whether ``row`` begins with the very observation that ``before`` ended with."""
        pairs = zip(self._leaves["obs"], self._leaves["next"], strict=True)
        return all(row[now].tobytes() == before[then].tobytes() for now, then in pairs)

    def data(self, row: Row, kind: str) -> bytes:
        """What a call of that kind brings."""
        return self._part(row, kind).tobytes()

    def fill(self, row: Row, call: Call) -> Row:
        self._part(row, call.kind)[:] = np.frombuffer(call.data, np.uint8)
        return row

    def _part(self, row: Row, kind: str) -> Any:
        return row.view(np.uint8)[self._of_act if kind == "act" else self._of_observe]

    def pack(self, steps: Iterable[Step]) -> State:
        """With all their rows in one array, since a checkpoint pays for each that it holds."""
        names, listed = [each.name for each in fields(Step)][1:], list(steps)
        rows = np.frombuffer(b"".join([step.row.tobytes() for step in listed]), np.uint8)
        return {"rows": rows, **{name: [getattr(x, name) for x in listed] for name in names}}

    def unpack(self, state: State) -> list[Step]:
        rows = state["rows"].reshape(-1, self._dtype.itemsize)
        names = [each.name for each in fields(Step)][1:]
        return [
            Step(row.copy().view(self._dtype), *rest)
            for row, *rest in zip(rows, *(state[name] for name in names), strict=True)
        ]
