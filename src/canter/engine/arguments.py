"""A step's arguments, copied into tensors that the engine owns.

A graph trusts the dtype, strides and length of its inputs, so it only ever sees these copies.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.batches import Batch, Draw

_ARRAYS = (np.ndarray, Tensor)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float32}


def describe(value: Any, leaves: list[Any]) -> Any:
    """A key that is equal for arguments that one graph can serve. Appends their arrays."""
    # This runs at every call, and testing for a Tensor is slow, so the common kinds come first.
    if value is None:
        return None
    if isinstance(value, tuple):
        if type(value) is Draw:
            return value.source, describe(value.arguments, leaves)
        return tuple([describe(part, leaves) for part in value])
    if isinstance(value, _ARRAYS):
        leaves.append(value)
        return value.dtype, value.shape
    if isinstance(value, list):
        return describe(tuple(value), leaves)
    if isinstance(value, int | float | np.generic):
        leaves.append(value)
        return type(value)
    if isinstance(value, dict):
        return tuple([(key, describe(part, leaves)) for key, part in value.items()])
    raise TypeError(
        f"a step takes arrays, tensors, numbers and tuples or dicts of them, not a "
        f"{type(value).__name__}. Pass anything else by keyword: each value gets its own graph."
    )


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(part)


def upload(target: Tensor, value: Any) -> None:
    """Copy in. A GPU is not waited for: host values go through pinned memory of their own."""
    if isinstance(value, Tensor):
        target.copy_(value.detach())
        return
    staged = torch.from_numpy(np.array(value, order="C")).to(target.dtype)
    target.copy_(staged.pin_memory() if target.is_cuda else staged, non_blocking=True)


class Arguments:
    """The owned copies for one key."""

    def __init__(self, example: tuple[Any, ...], device: torch.device) -> None:
        self.tensors: list[Tensor] = []
        self.tables: list[Tensor] = []
        """The large tensors that draws read in place."""
        self._device = device
        self._tree = self._mirror(example)
        self.arrays: list[Any] = [
            x.numpy() if device.type == "cpu" and x.dtype != torch.bfloat16 else None
            for x in self.tensors
        ]
        """The same memory for NumPy, or None where it cannot see it."""

    def fill(self, leaves: Sequence[Any]) -> None:
        for tensor, view, leaf in zip(self.tensors, self.arrays, leaves, strict=True):
            if view is not None and (type(leaf) is np.ndarray or not isinstance(leaf, Tensor)):
                view[...] = leaf
            else:
                upload(tensor, leaf)

    def vary(self) -> None:
        """Change the values, keeping indices and one-hot codes valid."""
        for tensor in self.tensors:
            if tensor.ndim and tensor.dtype not in (torch.uint16, torch.uint32, torch.uint64):
                tensor.copy_(tensor.roll(1, 0))
            if tensor.is_floating_point():
                tensor.mul_(0.5)

    def resolve(self) -> tuple[Any, ...]:
        """The arguments as the function receives them, with each draw gathered."""
        return _rebuild(self._tree, lambda x: x.gather() if isinstance(x, Draw) else x)

    def _mirror(self, tree: Any) -> Any:
        return _rebuild(tree, self._own)

    def _own(self, leaf: Any) -> Any:
        if leaf is None:
            return None
        if isinstance(leaf, Draw):
            self.tables.extend(tensors_in(leaf.source.tables))
            return Draw(leaf.source, self._mirror(leaf.arguments))
        if isinstance(leaf, Tensor):
            dtype = leaf.dtype
        else:
            dtype = _NUMBERS.get(type(leaf)) or torch.from_numpy(np.empty(0, leaf.dtype)).dtype
        owned = torch.empty(getattr(leaf, "shape", ()), dtype=dtype, device=self._device)
        self.tensors.append(owned)
        return owned


def _rebuild(tree: Any, convert: Any) -> Any:
    if isinstance(tree, dict):
        rebuilt = {key: _rebuild(part, convert) for key, part in tree.items()}
        return Batch(rebuilt) if isinstance(tree, Batch) else rebuilt
    if isinstance(tree, Draw) or not isinstance(tree, tuple | list):
        return convert(tree)
    parts = [_rebuild(part, convert) for part in tree]
    return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
