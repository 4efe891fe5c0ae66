"""Random generators and other state that a player's function has to itself while it runs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import torch

from canter.core.protocols import State
from canter.envs.restore.packing import pack, unpack
from canter.usercode.generators import Lender, Streams
from canter.usercode.reach import Reach


class PrivateState:
    """While it is ``lent``, the generators and what ``function`` keeps are this one's.

    They go on from where they were last left, and outside are as if it had never run.
    """

    def __init__(self, seed: int, function: Any) -> None:
        owner, reach, lender = getattr(function, "__self__", function), Reach([function]), Lender()
        saves = hasattr(owner, "load_state_dict") and not isinstance(owner, torch.nn.Module)
        self._owner = owner if saves else None
        self._resting = self._owners_state()
        if not saves:
            lender.learn(reach)
            spaces = {
                k: x.value for k, x in reach.variables.items() if isinstance(x.value, gym.Space)
            }
            lender.add({name: space.np_random for name, space in spaces.items()})
        self._streams = Streams(lender, seed)

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._swap()
        try:
            with self._streams.lent(watch=True):
                yield
        finally:
            self._swap()

    def _owners_state(self) -> Any:
        return None if self._owner is None else copy.deepcopy(self._owner.state_dict())

    def _swap(self) -> None:
        if self._owner is not None:
            entering, self._resting = self._resting, self._owners_state()
            self._owner.load_state_dict(entering)

    def state_dict(self) -> State:
        return {"streams": pack(self._streams.state_dict()), "owner": self._resting}

    def load_state_dict(self, state: State) -> None:
        self._streams.load_state_dict(unpack(state["streams"]))
        self._resting = state["owner"] or self._resting
