"""The arrays that envs write their steps into, in one block that processes can share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec

FINAL = 2
"""The side that takes an episode's last observation. Steps alternate between sides 0 and 1."""

_ALIGNMENT = 64


class StepArrays:
    def __init__(self, spec: EnvSpec, allocate: Callable[[int], Any] = bytearray) -> None:
        obs = [(leaf.shape, leaf.dtype) for leaf in spec.obs.leaves]
        action = [(leaf.shape, leaf.dtype) for leaf in spec.action.leaves]
        masks = [((spec.mask_size,), "bool")] * 3 if spec.mask else []
        layout = [*obs, *obs, *obs, *masks, *action, ((), "float64"), ((), "bool"), ((), "bool")]
        offsets = [0]
        for shape, dtype in layout:
            size = spec.n_envs * math.prod(shape) * np.dtype(dtype).itemsize
            offsets.append(offsets[-1] + math.ceil(size / _ALIGNMENT) * _ALIGNMENT)
        block = allocate(offsets[-1])
        arrays: Any = (
            np.ndarray((spec.n_envs, *shape), dtype, block, offset)
            for (shape, dtype), offset in zip(layout, offsets, strict=False)
        )
        self.spec = spec
        self.obs: list[Leaves] = [tuple(next(arrays) for _ in obs) for _ in range(3)]
        self.mask: list[Any] = [next(arrays) if masks else None for _ in range(3)]
        self.action: Leaves = tuple(next(arrays) for _ in action)
        self.reward, self.terminated, self.truncated = arrays

    def copy_rows(self, rows: Any, source: int, target: int) -> None:
        for old, new in zip(self.obs[source], self.obs[target], strict=True):
            new[rows] = old[rows]
        if self.spec.mask:
            self.mask[target][rows] = self.mask[source][rows]
