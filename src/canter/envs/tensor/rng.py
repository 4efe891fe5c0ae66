"""Random numbers as a hash of where they are drawn, so that no generator has a state.

The hash is SplitMix64's (Steele, Lea and Flood, 2014), in int64 arithmetic that wraps round.
Legend: N envs.
"""

import math
import operator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from canter.core.seeds import TRAINING_SEEDS

_PER_DRAW, _PER_STEP = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03
_BITS = 24
"""Those of a float32's significand."""


def signed(number: int) -> int:
    """The int64 with the same low 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


def _shifted(bits: Tensor, places: int) -> Tensor:
    """PyTorch's own shift copies the sign in."""
    return (bits >> places) & (2 ** (64 - places) - 1)


def _stirred(bits: Tensor) -> Tensor:
    """The hash but for its last round, which leaves the top 31 bits as they are."""
    bits = (bits ^ _shifted(bits, 30)) * signed(0xBF58476D1CE4E5B9)
    return (bits ^ _shifted(bits, 27)) * signed(0x94D049BB133111EB)


def _hashed(bits: Tensor) -> Tensor:
    bits = _stirred(bits)
    return bits ^ _shifted(bits, 31)


def key_of(seed: Tensor) -> Tensor:
    """Neighbouring seeds [N] get keys that are far apart."""
    return _hashed(seed + signed(_PER_DRAW))


def later_seed(lineage: Tensor, episode: Tensor) -> Tensor:
    """The seed [N] of each env's episode of that number, among those that training may use."""
    bits = _shifted(_hashed(lineage + episode * signed(_PER_STEP)), 1)
    return bits % len(TRAINING_SEEDS) + TRAINING_SEEDS.start


class Rng:
    """What one call of ``reset`` or ``step`` draws from. Each draw has a leading axis of N envs.

    A number follows from its episode's seed, the step in that episode, and how many numbers the
    call has drawn before it.
    """

    def __init__(self, key: Tensor, step: Tensor | None = None) -> None:
        self.n_envs = len(key)
        self._key, self._step, self._drawn = key, step, 0

    @classmethod
    def from_seeds(cls, seeds: Any, step: int = 0) -> "Rng":
        """That of the episodes with these seeds: at step 0 for ``reset``, from 1 for ``step``."""
        key = key_of(torch.tensor([signed(int(seed)) for seed in seeds]))
        return cls(key, torch.tensor(step))

    @cached_property
    def _origin(self) -> Tensor:
        return self._key if self._step is None else self._key + self._step * signed(_PER_STEP)

    def _counters(self, shape: tuple[Any, ...]) -> Tensor:
        listed = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        try:
            sizes = [operator.index(size) for size in listed]
        except TypeError:
            sizes = [-1]
        if any(size < 1 for size in sizes):
            raise TypeError(
                f"rng takes the shape of one env's draw, not {shape}. For a range, write "
                "low + (high - low) * rng.uniform()"
            )
        first = self._drawn + 1
        self._drawn += math.prod(sizes)
        if self._drawn == first:
            return (self._origin + signed(first * _PER_DRAW)).view(self.n_envs, *sizes)
        numbers = torch.arange(first, self._drawn + 1, device=self._key.device)
        return (self._origin[:, None] + numbers * signed(_PER_DRAW)).view(self.n_envs, *sizes)

    def uniform(self, *shape: Any) -> Tensor:
        """Float32 [N, *shape], from 0 up to but not including 1."""
        return _shifted(_stirred(self._counters(shape)), 64 - _BITS).float() * 2.0**-_BITS

    def normal(self, *shape: Any) -> Tensor:
        """Float32 [N, *shape], with mean 0 and deviation 1, by the Box-Muller transform."""
        bits = _hashed(self._counters(shape))
        above_zero = (_shifted(bits, 64 - _BITS) + 1).float() * 2.0**-_BITS
        angle = (bits & (2**_BITS - 1)).float() * (math.tau * 2.0**-_BITS)
        return (above_zero.log() * -2.0).sqrt() * angle.cos()

    def integers(self, high: int | Tensor, *shape: Any) -> Tensor:
        """Int64 [N, *shape], from 0 up to but not including ``high``, which may be a tensor."""
        if not isinstance(high, Tensor) and operator.index(high) < 1:
            raise ValueError(
                f"rng.integers takes how many values there are, not {high}. For a range, write "
                "low + rng.integers(high - low)"
            )
        return _shifted(_hashed(self._counters(shape)), 1) % high
