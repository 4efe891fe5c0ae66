"""The numbers that ``step_keys`` names in each step's ``info``, and their sums over an episode.

Legend: N envs, K agents.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.core.protocols import State
from canter.core.specs import EnvSpec
from canter.envs.faults import Fault
from canter.envs.values import PLAIN_NUMBERS, as_array, brief, not_finite

_BOOKKEEPING = re.compile(
    r"(.*/)?_.*|TimeLimit\.truncated|(final_obs|final_observation|final_info|terminal_observation"
    r"|episode|action_mask|env_id|players)(/.*)?"
)
_BUILT_IN = ("return", "return_std", "length", "capped", "updates", "is_success")
_OUTCOMES = ("win", "draw", "loss")
SUM = "sum/"
"""Goes before the name of a sum whose key is the name of another metric."""
HELD = "_held_step_keys"
"""In an info, their sums over the steps for which an action was held."""


def matches(key: str, name: str) -> bool:
    if "*" not in key:
        return key == name
    pattern = ".*".join(map(re.escape, key.split("*")))
    return bool(re.fullmatch(pattern, name)) and not _BOOKKEEPING.fullmatch(name)


class StepKeys(tuple[str, ...]):
    """Keys and patterns. An entry of a nested dict is named by its path, as in ``terms/speed``."""

    def __init__(self, keys: Sequence[str] = ()) -> None:
        if not all(isinstance(key, str) and key for key in self):
            raise UsageError(f"step_keys is {brief(keys)}. Give names, such as ['cost'].")
        self._roles: dict[str, tuple[bool, bool]] = {}

    def _role(self, name: str) -> tuple[bool, bool]:
        """Whether that entry is wanted, and whether one inside it may be."""
        inside, starts = f"{name}/", [key.partition("*") for key in self]
        leads_on = any(
            start.startswith(inside)
            or (star and inside.startswith(start) and not _BOOKKEEPING.fullmatch(name))
            for start, star, _ in starts
        )
        role = self._roles[name] = any(matches(key, name) for key in self), leads_on
        return role

    def _entries(self, info: Mapping[Any, Any], path: str) -> Iterator[tuple[str, Any, Any]]:
        """Each name that is or may hold a wanted one, with its value and Gymnasium's mask."""
        for key, value in info.items():
            name = f"{path}{key}"
            wanted, leads_on = self._roles.get(name) or self._role(name)
            if value is None or not (wanted or leads_on):
                continue
            if type(value) not in PLAIN_NUMBERS and isinstance(value, Mapping) and name not in self:
                yield from self._entries(value, f"{name}/") if leads_on else ()
            else:
                yield name, value, info.get(f"_{key}")

    def read(self, env: int | None, info: Any) -> dict[str, float]:
        """The numbers that one env's info has."""
        if type(info) is dict and HELD in info:
            return info[HELD]
        found: dict[str, float] = {}
        for name, value, _ in self._entries(info, "") if isinstance(info, Mapping) else ():
            if not self._roles[name][0]:
                continue
            if type(value) not in PLAIN_NUMBERS:
                if (array := as_array(value)) is None or array.size != 1:
                    self._refuse_if_named(env, name, value)
                    continue
                value = array.item()
            if not math.isfinite(value):
                raise not_finite(env, f"info[{name!r}]", value)
            found[name] = float(value)
        return found

    def read_batch(self, info: Mapping[str, Any], rows: Any, into: dict[str, Any]) -> None:
        """Put the numbers of a vector env's info, in the ``rows`` [N] that are true, into [N]."""
        size = len(rows)
        for name, batch, mask in self._entries(info, ""):
            given = rows if mask is None else rows & as_array(mask).astype(bool)
            if not given.any():
                continue
            if (array := as_array(batch)) is not None and array.size in (1, size):
                if self._roles[name][0]:
                    column = into.setdefault(name, np.zeros(size))
                    np.copyto(column, array.reshape(-1), where=given)
                    for row in np.flatnonzero(~np.isfinite(column)).tolist():
                        raise not_finite(row, f"info[{name!r}]", column[row])
            elif array is None and isinstance(batch, list | tuple | np.ndarray):
                for row in np.flatnonzero(given).tolist() if len(batch) == size else ():
                    for inner, value in self.read(row, {name: batch[row]}).items():
                        into.setdefault(inner, np.zeros(size))[row] = value
            else:
                self._refuse_if_named(None, name, batch)

    def _refuse_if_named(self, env: int | None, name: str, value: Any) -> None:
        if name in self:
            advice = f", or use '{name}/*' for those in it" if isinstance(value, Mapping) else ""
            text = f"info[{name!r}] is {brief(value)}. Give step_keys single numbers{advice}."
            raise Fault(env, text)


def gather(found: Mapping[str, Any], row: int, size: int, into: dict[str, Any]) -> None:
    """Put one env's or agent's numbers into its row of each column."""
    for name, value in found.items():
        if name not in into:
            into[name] = np.zeros((size, *np.shape(value)))
        into[name][row] = value


class StepSums:
    """Each key's sum over the episode in progress, in each of ``size`` envs."""

    def __init__(self, keys: StepKeys, spec: EnvSpec, size: int, info_keys: Sequence[str]) -> None:
        self._shape = (size, len(spec.agents)) if spec.game else (size,)
        of_game = (*spec.game.return_keys, *_OUTCOMES) if spec.game else ()
        self._taken = {*_BUILT_IN, *of_game, *info_keys}
        self._named = [key for key in keys if "*" not in key]
        self.given: set[str] = set()
        """The names that some env has given so far."""
        self._sums: dict[str, Any] = {name: np.zeros(self._shape) for name in self._names}

    def add(self, found: Mapping[str, Any]) -> dict[str, Any]:
        """Count one step's columns. Returns them with a column of zeros for each that it lacks."""
        if not self.given.issuperset(found):
            self.given.update(found)
            self._sums = {name: self._sums.get(name, np.zeros(self._shape)) for name in self._names}
        for name, column in found.items():
            self._sums[name] += column
        return {x: found[x] if x in found else np.zeros(self._shape) for x in self._sums}

    @property
    def _names(self) -> list[str]:
        return sorted({*self._named, *self.given})

    def end(self, env: int) -> tuple[dict[str, float], tuple[str, ...]]:
        """An episode's sums, and its ``summed``. That env's next episode starts from 0."""
        sums = {}
        for name, column in self._sums.items():
            by_agent = column[env].reshape(-1).tolist()
            sums[self._label(name)], column[env] = math.fsum(by_agent) / len(by_agent), 0.0
        return sums, self._summed

    def end_rows(self, envs: Any) -> tuple[dict[str, Any], tuple[str, ...]]:
        """The same for several envs of one agent each, with a column for each sum."""
        sums = {}
        for name, column in self._sums.items():
            sums[self._label(name)], column[envs] = column[envs], 0.0
        return sums, self._summed

    def _label(self, name: str) -> str:
        return SUM + name if name in self._taken else name

    @property
    def _summed(self) -> tuple[str, ...]:
        return tuple([self._label(name) for name in self._sums if name in self.given])

    def state_dict(self) -> State:
        return {name: self._sums[name].copy() for name in sorted(self.given)}

    def load_state_dict(self, state: State) -> None:
        self.given.clear()
        self.given.update(state)
        self._sums = {x: np.array(state.get(x, np.zeros(self._shape))) for x in self._names}
