"""Lend the global generators, which layers, dropout and users' code draw from, a stream of ours."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_SPARES: list[np.random.BitGenerator] = []
"""To swap NumPy's generator for one of these is far quicker than to make one, or to set a state."""


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Inside, PyTorch's global generators start from ``seed``. Afterwards they are as they were."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def lent(seed: int, device: torch.device) -> Iterator[None]:
    """The same for Python's and NumPy's as well."""
    python, numpy = random.getstate(), get_bit_generator()
    state: Any = np.random.get_state(legacy=False)
    random.seed(seed)
    set_bit_generator(spare := _SPARES.pop() if _SPARES else np.random.MT19937(0))
    np.random.seed(seed % 2**32)
    try:
        with seeded(seed, device):
            yield
    finally:
        random.setstate(python)
        set_bit_generator(numpy)
        _SPARES.append(spare)
        if state["has_gauss"]:  # the second of a pair of normals, which the swap has dropped
            np.random.set_state(state)
