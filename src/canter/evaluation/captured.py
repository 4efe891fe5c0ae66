"""Capturing a policy's forward pass once for all of its evaluations."""

import io
import pickle
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from canter.core.schedules import Clock
from canter.envs.tensor.rows import TensorRows
from canter.evaluation.batched import BatchedPlay
from canter.policies.behaviour import Behaviour
from canter.policies.policy import Policy


class _Outline(pickle.Pickler):
    """All of a policy but its clock and the values of its tensors, as bytes to compare."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: list[Tensor] = []
        self.dump(policy)
        self.data = file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            self.tensors.append(obj)
            return str, (f"{obj.shape} {obj.stride()} {obj.dtype}",)
        if isinstance(obj, type | FunctionType) and obj is not str:
            return str, (id(obj),)
        return (str, ()) if isinstance(obj, Clock) else NotImplemented


class CapturedPolicy:
    """Keeps the last graph, and loads a later snapshot into it if only the weights differ.

    That overwrites the snapshot that the graph was captured from, so none may be used elsewhere.
    """

    def __init__(self) -> None:
        self._kept: Behaviour | None = None
        self._batched: BatchedPlay | None = None
        self._loaded: dict[type, Policy] = {}

    def _serves(self, kept: Behaviour | BatchedPlay, policy: Policy) -> bool:
        is_loaded = self._loaded.get(type(kept)) is policy
        return (is_loaded or _load(policy, kept.policy)) and kept.engine.is_fixed()

    def like(self, new: Behaviour) -> Behaviour:
        """``new``, or one that gives the same actions and needs no capture."""
        if self._kept and self._serves(self._kept, new.policy):
            self._kept.load_state_dict(new.state_dict())
        else:
            self._kept = new
        self._loaded[Behaviour] = new.policy
        return self._kept

    def batched(self, policy: Policy, rows: TensorRows) -> BatchedPlay:
        """The same for a graph that holds the env too."""
        if not (self._batched and self._serves(self._batched, policy)):
            self._batched = BatchedPlay(policy, rows)
        self._loaded[BatchedPlay] = policy
        return self._batched


def _load(policy: Policy, into: Policy) -> bool:
    """Returns whether that made them alike."""
    # A user's network may hold what cannot be pickled, or a tensor that cannot be written to.
    with suppress(Exception), torch.no_grad():
        source, target = _Outline(policy), _Outline(into)
        if source.data == target.data:
            vars(into.clock).update(vars(policy.clock))
            for ours, values in zip(target.tensors, source.tensors, strict=True):
                ours.copy_(values)
            return True
    return False
