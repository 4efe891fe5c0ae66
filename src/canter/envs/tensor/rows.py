"""The rows of a ``TorchEnv`` as envs that each play one episode from a given seed.

It is traced and never compiled, so that a policy scores the same anywhere. Legend: N rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.batches import each_array, host_copy
from canter.core.spaces import Leaves
from canter.envs.faults import Fault
from canter.envs.masks import first_legal
from canter.envs.single.step_arrays import FINAL, StepArrays
from canter.envs.sources import BATCH_SLOTS, EnvSource
from canter.envs.tensor.dynamics import Dynamics, each_tensor, own_copy, where
from canter.envs.tensor.engine import EnvEngine
from canter.envs.tensor.rng import key_of, signed


class TensorRows:
    """A row that is not playing takes its last step over and over, and nothing comes of it."""

    is_vector = False

    def __init__(self, source: EnvSource, made: Any, slots: int, keys: Sequence[str]) -> None:
        self._source, self._made = source, made
        try:
            self.dynamics = dynamics = Dynamics(made, source, keys)
        except Fault as fault:
            self.close()
            raise fault.error("at its first step for evaluation", source.name) from fault.__cause__
        if slots > 1 and not any(leaf.is_image for leaf in dynamics.spec(1).obs.leaves):
            slots = max(slots, BATCH_SLOTS)
        self.width, self.spec = slots, dynamics.spec(slots)
        self.arrays = arrays = StepArrays(self.spec)
        self._numbers = np.zeros((slots, len(dynamics.names))) if dynamics.names else None
        self._playing = np.zeros(slots, bool)
        self._key, self._steps = (torch.zeros(slots, dtype=torch.int64) for _ in range(2))
        self._scene: Any = None
        flags = arrays.terminated, arrays.truncated
        results = arrays.obs[FINAL], arrays.mask[FINAL], arrays.reward, *flags, self._numbers
        shared = each_array(torch.from_numpy, (arrays.action, self._playing, results))
        self._action, self._is_playing, self._results = shared
        self.engine = EnvEngine(dynamics)
        self._procedure = self.engine.procedure(self._take_step)

    def _take_step(self) -> None:
        steps = self._steps + 1
        outcome = self.dynamics.step(self._scene, self._action, self._key, steps)
        after, shown = outcome.scene, self.dynamics.final_obs(outcome, self._scene)
        each_array(Tensor.copy_, self._results, (shown, after.mask, *outcome[1:]))
        goes_on = self._is_playing & ~(outcome.terminated | outcome.truncated)
        kept = each_tensor(lambda new, old: where(goes_on, new, old), after, self._scene)
        each_tensor(Tensor.copy_, self._scene, kept)
        self._steps.add_(goes_on.long())

    def env(self, row: int) -> Any:
        return self._made

    def renew(self, row: int) -> None:
        """It has nothing to forget."""

    def begin(self, seeds: Mapping[int, int]) -> None:
        spare, arrays = next(iter(seeds.values())), self.arrays
        every = [signed(seeds.get(row, spare)) for row in range(self.width)]
        self._key.copy_(key_of(torch.tensor(every)))
        self._steps.zero_()
        with torch.no_grad():
            scene = self.dynamics.begin(self._key)
        self._scene = self._scene or each_tensor(own_copy, scene)
        each_tensor(Tensor.copy_, self._scene, scene)
        obs, mask = each_array(host_copy, (scene.obs, scene.mask))
        shown = arrays.obs[0], arrays.mask[0], arrays.action
        each_array(np.copyto, shown, (obs, mask, first_legal(self.spec.action, mask, self.width)))
        self._check_masks(list(seeds))

    def step(self, rows: Sequence[int], action: Leaves) -> list[int]:
        arrays, playing, chosen = self.arrays, self._playing, np.array(rows)
        playing.fill(False)
        playing[chosen] = True
        for whole, batch in zip(arrays.action, action, strict=True):
            whole[chosen] = batch
        self._procedure()
        arrays.copy_rows(chosen, FINAL, 0)
        if self._numbers is not None or not np.isfinite(arrays.reward).all():
            names = self.dynamics.step_keys
            paid = arrays.reward, {name: self._numbers[:, i] for i, name in enumerate(names)}  # type: ignore[index]
            self.dynamics.check_payment(*each_array(lambda x: np.where(playing, x, 0), paid))
        done = arrays.terminated | arrays.truncated
        ended = np.flatnonzero(playing & done).tolist()
        if self.spec.mask:
            self._check_masks(playing & ~done)
            if ended:
                final = torch.from_numpy(arrays.mask[FINAL])
                final.copy_(self.dynamics.final_mask(final))
        return ended

    def _check_masks(self, rows: Any) -> None:
        if (shown := self.arrays.mask[0]) is not None:
            live = np.ones_like(shown)
            live[rows] = shown[rows]
            self.dynamics.check_masks(live)

    def _named(self, row: int) -> list[tuple[str, float]]:
        numbers = [] if self._numbers is None else self._numbers[row].tolist()
        return list(zip(self.dynamics.names, numbers, strict=True))

    def numbers(self, row: int) -> dict[str, Any]:
        named = self._named(row)[: len(self.dynamics.step_keys)]
        return {name: value for name, value in named if name in self.dynamics.given}

    def summary(self, row: int) -> dict[str, float]:
        return dict(self._named(row)[len(self.dynamics.step_keys) :])

    def render(self) -> Any:
        """An env that was opened to be watched plays in its Gymnasium form."""

    def close(self) -> None:
        self._source.release(self._made)
