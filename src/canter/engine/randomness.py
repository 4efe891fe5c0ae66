"""Lend the global generators, which layers, dropout and users' code draw from, a stream of ours."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from canter.usercode.generators import own_generators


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
    with own_generators(seed, but="torch"), seeded(seed, device):
        yield
