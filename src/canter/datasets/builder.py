"""A dataset that grows by an episode at a time, without holding a large one in memory."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.datasets.columns import Picked, Pile
from canter.datasets.fitting import fit, from_columns, spec_for
from canter.datasets.transitions import Transitions
from canter.datasets.validation import Origin


class Episodes:
    """An episode of T steps has T + 1 observations and masks, and each is stored once."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec
        self.lengths: list[int] = []
        self._piles: dict[tuple[str, int], Pile] = defaultdict(Pile)
        self._extras: list[Mapping[str, Any]] = []

    def add(self, obs: Any, action: Any, steps: Mapping[str, Any], mask: Any = None) -> None:
        """``obs`` and ``action`` are leaves. ``steps`` has the reward, flags and any extras."""
        self._extras.append(steps.get("extras", {}))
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

    def finish(self, origin: Origin, clip_actions: bool = False) -> Transitions:
        columns = {key: pile.finish() for key, pile in self._piles.items()}
        episode = np.repeat(np.arange(len(self.lengths)), self.lengths)
        now = np.arange(len(episode)) + episode
        after = now + 1

        def tree(space: Space, name: str, rows: Any = None) -> Any:
            leaves = [columns[name, i] for i in range(len(space.leaves))]
            return space.unflatten([x if rows is None else Picked(x, rows) for x in leaves])

        given: dict[str, Any] = {
            name: columns[name, 0] for name in ("reward", "terminated", "truncated")
        }
        given["obs"], given["next_obs"] = (tree(self.spec.obs, "obs", x) for x in (now, after))
        given |= {"action": tree(self.spec.action, "action"), "extras": self._joined_extras()}
        if (mask := columns.get(("mask", 0))) is not None:
            given |= {"mask": Picked(mask, now), "next_mask": Picked(mask, after)}
        logged = replace(from_columns(given, origin, self.spec), clip_actions=clip_actions)
        is_implied = self.spec is not None and self.spec.mask == "present"  # so none is the env's
        return fit(logged, self.spec if is_implied else spec_for(logged, self.spec))

    def _joined_extras(self) -> dict[str, Any]:
        """A key that an episode never gave is 0 there, as it is in training."""
        shapes = {name: x.shape[1:] for extras in self._extras for name, x in extras.items()}
        episodes = list(zip(self._extras, self.lengths, strict=True))
        return {
            name: np.concatenate([x.get(name, np.zeros((steps, *shape))) for x, steps in episodes])
            for name, shape in shapes.items()
        }
