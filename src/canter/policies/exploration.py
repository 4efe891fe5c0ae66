"""The noise that a policy explores with. It is drawn on the host and passed into the network."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from canter.core.protocols import State
from canter.core.schedules import Clock, Rate

Process = Literal["gaussian", "ou", "pink"]
Noise = NDArray[np.float32]
PINK_TIMES = 0.25 * 4.0 ** np.arange(6)
"""Equal variance at each of these correlation times, in steps, makes a spectrum close to 1/f."""
STEPS_AHEAD = 64
_FLOAT32 = np.dtype(np.float32)


class Exploration:
    """Standard normals [N, size] that are independent over time, or a sum of decaying parts.

    Ornstein-Uhlenbeck noise has one part, which loses the share ``theta`` at each step. Each
    episode starts from a fresh draw of the stationary distribution.
    """

    def __init__(self, count: int, size: int, process: Process, theta: float) -> None:
        shares = {"gaussian": [], "ou": [1 - theta], "pink": np.exp(-1 / PINK_TIMES)}[process]
        self._shape = (count, size)
        self.shares = np.array(shares).reshape(-1, 1, 1)
        self._parts = np.zeros((len(self.shares), count, size))
        self._running = np.zeros((count, 1))
        self._is_white = process == "gaussian"
        self.draws_ahead = self._is_white
        """Whether its draws are all of one kind, and neither time nor episodes affect them."""

    def draw(self, rng: np.random.Generator, clock: Clock) -> Noise:
        """The noise for one step of every env."""
        if self._is_white:
            return rng.standard_normal(self._shape, _FLOAT32)
        kept, fresh = self.shares * self._running, rng.standard_normal(self._parts.shape)
        self._parts = kept * self._parts + np.sqrt(1 - kept**2) * fresh
        self._running.fill(1)
        return (self._parts.sum(0) / math.sqrt(len(self.shares))).astype(np.float32)

    def draw_ahead(self, rng: np.random.Generator, steps: int) -> Noise:
        """[T, N, size] What that many draws would give, if it ``draws_ahead``."""
        return rng.standard_normal((steps, *self._shape), _FLOAT32)

    def restart(self, env: int) -> None:
        """That env begins a new episode."""
        self._running[env] = 0

    def metrics(self, clock: Clock) -> dict[str, float]:
        """What to log, since the last call."""
        return {}

    def state_dict(self) -> State:
        return {"parts": self._parts, "running": self._running} if self._parts.size else {}

    def load_state_dict(self, state: State) -> None:
        if state:
            self._parts[...], self._running[...] = state["parts"], state["running"]


class Sampling(Exploration):
    """Standard normals for the continuous scalars, then a Gumbel for each discrete choice."""

    def __init__(self, count: int, size: int, gumbels: int, process: Process, theta: float) -> None:
        super().__init__(count, size, process, theta)
        self._noise = np.zeros((count, size + gumbels), np.float32)
        self._normals, self._gumbels = self._noise[:, :size], self._noise[:, size:]
        self.draws_ahead = self._is_white and not (size and gumbels)

    def draw(self, rng: np.random.Generator, clock: Clock) -> Noise:
        normals, gumbels = self._normals, self._gumbels
        if normals.size:
            normals[...] = super().draw(rng, clock)
        if gumbels.size:
            gumbels[...] = rng.gumbel(0.0, 1.0, gumbels.shape)
        return self._noise

    def draw_ahead(self, rng: np.random.Generator, steps: int) -> Noise:
        if self._normals.size:
            return super().draw_ahead(rng, steps)
        return rng.gumbel(size=(steps, *self._gumbels.shape)).astype(np.float32)


class EpsilonGreedy(Sampling):
    """A row of zeros to exploit; to explore, a positive random preference for each action."""

    def __init__(self, count: int, actions: int, epsilon: Rate) -> None:
        super().__init__(count, 0, actions, "gaussian", 1)
        self.epsilon = epsilon
        self.levels: Any = None
        """An ε for each env, [N], to use in place of the schedule."""
        self._has_explored = self.draws_ahead = False

    def draw(self, rng: np.random.Generator, clock: Clock) -> Noise:
        noise, levels, count = self._noise, self.levels, self._shape[0]
        if self._has_explored:
            noise.fill(0)
            self._has_explored = False
        if count == 1 and levels is None:
            bits = rng.bit_generator.ctypes  # for what rng.random() gives, in half the time
            explorers = [0] if bits.next_double(bits.state) < clock.read(self.epsilon) else []
        else:
            levels = clock.read(self.epsilon) if levels is None else levels
            explorers = (rng.random(count) < levels).nonzero()[0].tolist()
        for env in explorers:
            noise[env], self._has_explored = 1 + rng.random(noise.shape[1]), True
        return noise

    def metrics(self, clock: Clock) -> dict[str, float]:
        return {"exploration/epsilon": clock.read(self.epsilon)}


class ActionNoise(Exploration):
    """Added to an action in [-1, 1]. For any process, ``scale`` is the standard deviation."""

    def __init__(self, count: int, size: int, process: Process, scale: Rate, theta: float) -> None:
        super().__init__(count, size, process, theta)
        self.scale, self.draws_ahead = scale, False
        self.levels: Any = None
        """A scale for each env, [N], to use in place of the schedule."""
        self._summary = [math.inf, 0.0, -math.inf, 0]

    def draw(self, rng: np.random.Generator, clock: Clock) -> Noise:
        scale = clock.read(self.scale) if self.levels is None else self.levels[:, None]
        noise = (scale * super().draw(rng, clock)).astype(np.float32)
        low, total, high, count = self._summary
        drawn: Any = noise.ravel().tolist()
        low, high = min(low, *drawn), max(high, *drawn)
        self._summary = [low, total + sum(drawn), high, count + len(drawn)]
        return noise

    def metrics(self, clock: Clock) -> dict[str, float]:
        low, total, high, count = self._summary
        self._summary = [math.inf, 0.0, -math.inf, 0]
        metrics = {"exploration/scale": clock.read(self.scale)}
        if count:
            summary = {"min": low, "mean": total / count, "max": high}
            metrics.update({f"exploration/noise_{name}": x for name, x in summary.items()})
        return metrics

    def state_dict(self) -> State:
        return {"normals": super().state_dict(), "summary": self._summary}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state["normals"])
        self._summary = list(state["summary"])


class NoiseAhead:
    """The same draws as those of an exploration that ``draws_ahead``, many steps' at once.

    The generator then runs ahead, so call ``rewind`` before any other use of it.
    """

    def __init__(self, exploration: Exploration) -> None:
        self._exploration = exploration
        self._unused: list[Noise] = []
        self._before: Any = None

    def draw(self, rng: np.random.Generator, clock: Clock) -> Noise:
        if not self._unused:
            self._before = rng.bit_generator.state
            self._unused = list(self._exploration.draw_ahead(rng, STEPS_AHEAD)[::-1])
        return self._unused.pop()

    def rewind(self, rng: np.random.Generator) -> None:
        if self._unused:
            rng.bit_generator.state = self._before
            self._exploration.draw_ahead(rng, STEPS_AHEAD - len(self._unused))
            self._unused = []
