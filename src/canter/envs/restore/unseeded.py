"""An env's own generators that nothing seeds, which Canter seeds with each episode."""

import random
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding

from canter.core.seeds import derive
from canter.envs.layers import layers
from canter.envs.quirks import own_attributes, own_layers
from canter.usercode.contents import atoms, is_generator
from canter.usercode.generators import reseed


class Unseeded:
    """``names`` are those in the env's code. A generator that it gave a seed is left alone."""

    def __init__(self, env: Any, names: Container[str], takes_seed: bool) -> None:
        own, held = own_layers(env), atoms(own_attributes(env))
        self._generators = [each for each in held if is_generator(each) and _is_unseeded(each)]
        spaces = (
            getattr(x, f"{kind}_space", None) for x in own for kind in ("observation", "action")
        )
        self._spaces = [x for x in spaces if isinstance(x, gym.Space)] if "sample" in names else []
        self._core: Any = layers(env)[-1]
        self._given: Any = getattr(self._core, "_np_random", None)
        # A reset that does not call super().reset(seed=seed) leaves np_random to the system.
        forgets = self._core in own and isinstance(self._core, gym.Env)
        self._seeds_core = forgets and (self._given is None or _is_unseeded(self._given))
        self._always = not takes_seed

    def seed(self, seed: int) -> None:
        for number, generator in enumerate(self._generators):
            reseed(generator, derive(seed, "generators", number))
        for number, space in enumerate(self._spaces):
            space.seed(derive(seed, "spaces", number))
        self._seeds_core = self._seeds_core and self._core._np_random is self._given
        if self._seeds_core or self._always:
            self._core.np_random = self._given = seeding.np_random(seed)[0]


@contextmanager
def seeded_entropy() -> Iterator[None]:
    """Meanwhile ``default_rng()`` takes its seed from ``random``, and not from the system."""
    module: Any = np.random.bit_generator
    system, module.randbits = module.randbits, random.getrandbits
    try:
        yield
    finally:
        module.randbits = system


def _is_unseeded(generator: Any) -> bool:
    """NumPy takes 128 bits from the system where it is given no seed."""
    bits = getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int | np.integer) and int(entropy) >= 2**64
