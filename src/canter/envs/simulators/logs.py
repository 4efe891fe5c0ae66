"""The numbers that a simulator puts in ``extras["log"]``, averaged between two rows of metrics."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from canter.core.protocols import State

PREFIX = "env/"
_MEANS_OVER_EPISODES = ("Episode_Reward/", "Episode_Metrics/")


def _entries(info: Mapping[str, Any]) -> Mapping[str, Any]:
    log = info.get("log")
    return log if isinstance(log, Mapping) else {}


class EnvLog:
    """Isaac Lab leaves an entry in place until episodes next end, so each counts only once."""

    def __init__(self) -> None:
        self._seen: dict[str, Any] = {}
        self._sums: dict[str, Any] = {}
        """Those of tensors stay on their device."""
        self._weights: dict[str, int] = {}

    def pass_over(self, info: Mapping[str, Any]) -> None:
        """What a full reset logs is about episodes that were abandoned."""
        self._seen = dict(_entries(info))

    def add(self, info: Mapping[str, Any], ended: int) -> None:
        """``ended`` is the number of episodes that ended since the last call."""
        for name, value in _entries(info).items():
            is_numeric = isinstance(value, Real) or hasattr(value, "mean")
            if is_numeric and (ended or value is not self._seen.get(name)):
                self._seen[name] = value
                weight = max(ended, 1) if str(name).startswith(_MEANS_OVER_EPISODES) else 1
                mean = value if isinstance(value, Real) else (value * 1.0).mean()
                self._sums[name] = self._sums.get(name, 0.0) + weight * mean
                self._weights[name] = self._weights.get(name, 0) + weight

    def take(self) -> dict[str, float]:
        means = {f"{PREFIX}{k}": float(x) / self._weights[k] for k, x in self._sums.items()}
        self._sums, self._weights = {}, {}
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}

    def state_dict(self) -> State:
        return {str(name): [float(x), self._weights[name]] for name, x in self._sums.items()}

    def load_state_dict(self, state: State) -> None:
        self._sums = {name: total for name, (total, _) in state.items()}
        self._weights = {name: weight for name, (_, weight) in state.items()}
