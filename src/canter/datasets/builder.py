"""A dataset that grows by an episode at a time, without holding a large one in memory."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.datasets.columns import Picked, Pile
from canter.datasets.dataset import Dataset
from canter.datasets.validation import Origin


class Episodes:
    """An episode of T steps has T + 1 observations and masks, and each is stored once."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec
        self.lengths: list[int] = []
        self._piles: dict[tuple[str, int], Pile] = defaultdict(Pile)

    def add(self, obs: Any, action: Any, steps: Mapping[str, Any], mask: Any = None) -> None:
        """``obs`` and ``action`` are leaves. ``steps`` has reward, terminated and truncated."""
        self.lengths.append(len(steps["reward"]))
        for name, leaves in (("obs", obs), ("action", action)):
            for i, (leaf, x) in enumerate(
                zip(getattr(self.spec, name).leaves, leaves, strict=True)
            ):
                # A pile keeps its first dtype, and a first episode may hold only whole numbers.
                self._piles[name, i].add(np.asarray(x, leaf.dtype) if "float" in leaf.dtype else x)
        for name, dtype in (("reward", np.float64), ("terminated", bool), ("truncated", bool)):
            self._piles[name, 0].add(np.asarray(steps[name], dtype))
        if mask is not None:
            self._piles["mask", 0].add(mask)

    def finish(self, origin: Origin | None = None, clip_actions: bool = False) -> Dataset:
        columns = {key: pile.finish() for key, pile in self._piles.items()}
        episode = np.repeat(np.arange(len(self.lengths)), self.lengths)
        now = np.arange(len(episode)) + episode
        after = now + 1

        def tree(space: Space, name: str, rows: Any = None) -> Any:
            leaves = [columns[name, i] for i in range(len(space.leaves))]
            return space.unflatten([x if rows is None else Picked(x, rows) for x in leaves])

        mask = columns.get(("mask", 0))
        return Dataset.from_arrays(
            tree(self.spec.obs, "obs", now),
            tree(self.spec.action, "action"),
            columns["reward", 0],
            tree(self.spec.obs, "obs", after),
            columns["terminated", 0],
            columns["truncated", 0],
            mask=None if mask is None else Picked(mask, now),
            next_mask=None if mask is None else Picked(mask, after),
            spec=self.spec,
            clip_actions=clip_actions,
            _origin=origin,
        )
