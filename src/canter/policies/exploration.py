"""The noise that a policy explores with. It is drawn on the host and passed into the network."""

import math
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from canter.core.protocols import State
from canter.core.schedules import Clock, Rate

Process = Literal["gaussian", "ou"]
Noise = NDArray[np.float32]


class Exploration(Protocol):
    def draw(self, rng: np.random.Generator, clock: Clock) -> Noise:
        """[N, ...] The noise for one step of every env."""

    def restart(self, env: int) -> None:
        """That env begins a new episode."""

    def metrics(self, clock: Clock) -> dict[str, float]:
        """What to log, since the last call."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class Sampling:
    """Standard normals for the continuous scalars, then a Gumbel for each discrete choice."""

    def __init__(self, count: int, normals: int, gumbels: int) -> None:
        self._normals = normals
        self._noise = np.zeros((count, normals + gumbels), np.float32)

    def draw(self, rng: np.random.Generator, clock: Clock) -> Noise:
        noise, normals = self._noise, self._normals
        if normals:
            noise[:, :normals] = rng.standard_normal((len(noise), normals), np.float32)
        if normals < noise.shape[1]:
            noise[:, normals:] = rng.gumbel(size=(len(noise), noise.shape[1] - normals))
        return noise

    def restart(self, env: int) -> None:
        """There is no memory to clear."""

    def metrics(self, clock: Clock) -> dict[str, float]:
        return {}

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        """There is no state."""


class EpsilonGreedy(Sampling):
    """A row of zeros to exploit; to explore, a positive random preference for each action."""

    def __init__(self, count: int, actions: int, epsilon: Rate) -> None:
        super().__init__(count, 0, actions)
        self._epsilon = epsilon

    def draw(self, rng: np.random.Generator, clock: Clock) -> Noise:
        noise, epsilon = self._noise, clock.read(self._epsilon)
        noise.fill(0)
        for env, chance in enumerate(rng.random(len(noise)).tolist()):
            if chance < epsilon:
                noise[env] = 1 + rng.random(noise.shape[1])
        return noise

    def metrics(self, clock: Clock) -> dict[str, float]:
        return {"exploration/epsilon": clock.read(self._epsilon)}


class ActionNoise:
    """Added to an action in [-1, 1]. For either process, ``scale`` is the standard deviation.

    Ornstein-Uhlenbeck noise loses the share ``theta`` of its value at each step, and starts each
    episode from its stationary distribution.
    """

    def __init__(self, count: int, size: int, process: Process, scale: Rate, theta: float) -> None:
        self._scale = scale
        self._memory = 1 - theta if process == "ou" else 0.0
        self._value = np.zeros((count, size))
        self._kept = np.zeros((count, 1))
        self._summary = [math.inf, 0.0, -math.inf, 0]

    def draw(self, rng: np.random.Generator, clock: Clock) -> Noise:
        value = rng.standard_normal(self._value.shape)
        if self._memory:
            value = self._value = self._kept * self._value + np.sqrt(1 - self._kept**2) * value
            self._kept.fill(self._memory)
        noise = (clock.read(self._scale) * value).astype(np.float32)
        low, total, high, count = self._summary
        drawn: Any = noise.ravel().tolist()
        self._summary = [
            min(low, *drawn),
            total + sum(drawn),
            max(high, *drawn),
            count + len(drawn),
        ]
        return noise

    def restart(self, env: int) -> None:
        self._kept[env] = 0

    def metrics(self, clock: Clock) -> dict[str, float]:
        low, total, high, count = self._summary
        self._summary = [math.inf, 0.0, -math.inf, 0]
        metrics = {"exploration/scale": clock.read(self._scale)}
        if count:
            summary = {"min": low, "mean": total / count, "max": high}
            metrics.update({f"exploration/noise_{name}": x for name, x in summary.items()})
        return metrics

    def state_dict(self) -> State:
        return {"value": self._value, "kept": self._kept, "summary": self._summary}

    def load_state_dict(self, state: State) -> None:
        self._value[...], self._kept[...] = state["value"], state["kept"]
        self._summary = list(state["summary"])
