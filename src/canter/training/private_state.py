"""Random generators and other state that some of the user's code has to itself while it runs."""

import copy
import functools
import inspect
import random
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from canter.core.protocols import State
from canter.core.seeds import derive

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class PrivateState:
    """Inside a ``with`` block, the global generators and what ``function`` keeps are this one's.

    They go on from where the last block left them, and outside are as if it had never run.
    """

    def __init__(self, seed: int, function: Any = None) -> None:
        self._parts = [random, np.random, torch.default_generator, *_kept_by(function)]
        seed = derive(seed, "globals") % 2**32
        fresh = random.Random(seed), np.random.RandomState(seed), torch.Generator()
        fresh[2].manual_seed(seed)
        self._resting = [_read(part) for part in (*fresh, *self._parts[3:])]

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def state_dict(self) -> State:
        return {"parts": list(self._resting)}

    def load_state_dict(self, state: State) -> None:
        if len(state["parts"]) == len(self._parts):  # or else the function has been edited
            self._resting = list(state["parts"])

    def _swap(self) -> None:
        entering, self._resting = self._resting, [_read(part) for part in self._parts]
        for part, state in zip(self._parts, entering, strict=True):
            _write(part, state)


def _kept_by(function: Any) -> list[Any]:
    """Its owner if that saves itself, or else the generators that it holds or names."""
    owner = getattr(function, "__self__", function)
    if hasattr(owner, "load_state_dict") and not isinstance(owner, torch.nn.Module):
        return [owner]
    found = (x.np_random if isinstance(x, gym.Space) else x for x in _reachable(function))
    return list({id(x): x for x in found if _is_generator(x)}.values())


def _is_generator(thing: Any) -> bool:
    return isinstance(thing, _GENERATORS) and not isinstance(thing, random.SystemRandom)


def _reachable(function: Any) -> Iterator[Any]:
    if isinstance(function, functools.partial):
        yield from (*function.args, *function.keywords.values(), *_reachable(function.func))
    elif inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        yield from (*names.nonlocals.values(), *names.globals.values())
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    else:
        yield from getattr(getattr(function, "__self__", function), "__dict__", {}).values()


def _read(part: Any) -> Any:
    if part is random or isinstance(part, random.Random):
        return part.getstate()
    if part is np.random or isinstance(part, np.random.RandomState):
        return part.get_state(legacy=False)
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    if isinstance(part, torch.Generator):
        return part.get_state()
    return copy.deepcopy(part.state_dict())


def _write(part: Any, state: Any) -> None:
    if part is random or isinstance(part, random.Random):
        part.setstate((state[0], tuple(state[1]), state[2]))
    elif part is np.random or isinstance(part, np.random.RandomState):
        part.set_state(state)
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = state
    elif isinstance(part, torch.Generator):
        part.set_state(torch.as_tensor(state).clone())
    else:
        part.load_state_dict(state)
