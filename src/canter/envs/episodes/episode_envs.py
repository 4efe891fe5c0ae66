"""Envs that each play one episode from a given seed: single ones, or the rows of a vector env.

Either kind plays ``width`` episodes at once. Side 0 of its ``arrays`` holds what to act on, and
side ``FINAL`` the last observation of an episode. ``renew`` puts a newly made env in a row.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from canter.core.spaces import Leaves
from canter.envs.config import EnvConfig
from canter.envs.external import envpool
from canter.envs.external.external_envs import ExternalEnvs
from canter.envs.faults import opening
from canter.envs.journaled import JournaledEnvs
from canter.envs.kinds import is_batchable, is_vector
from canter.envs.masks import first_legal
from canter.envs.single.slots import Slot, require_alike
from canter.envs.single.step_arrays import FINAL, StepArrays
from canter.envs.sources import EnvSource
from canter.envs.values import ActionGuard

if TYPE_CHECKING:  # it loads PyTorch
    from canter.envs.tensor.rows import TensorRows


class _SingleRows:
    """Each is made when it is first needed. One that cannot be copied plays in every row."""

    is_vector = False

    def __init__(self, source: EnvSource, first: Any, slots: int, keys: Sequence[str]) -> None:
        self._source, self._keys = source, keys
        with opening(lambda: source.release(first), "at its first reset for evaluation"):
            self._slots = {0: Slot(first, 0, source, keys)}
            self.spec = self._slots[0].describe(*self._slots[0].reset(0), slots)
        self.arrays = StepArrays(self.spec)
        self.width = slots if source.repeatable else 1
        self._slots[0].attach(self.arrays)
        self._actions = ActionGuard(self.spec.action)
        self._unchecked: set[int] = set()

    def _slot(self, row: int) -> Slot:
        if row not in self._slots:
            env = self._source.make() if self._source.repeatable else self._slots[0].env
            self._slots[row] = Slot(env, row, self._source, self._keys)
            self._slots[row].attach(self.arrays)
            self._unchecked.add(row)
        return self._slots[row]

    def env(self, row: int) -> Any:
        return self._slot(row).env

    def renew(self, row: int) -> None:
        if row in self._slots:
            env = self._slots.pop(row).env
            if all(env is not other.env for other in self._slots.values()):
                self._source.release(env)

    def begin(self, seeds: Mapping[int, int]) -> None:
        for row, seed in seeds.items():
            slot = self._slot(row)
            obs, info = slot.reset(seed)
            if row in self._unchecked:
                require_alike(row, slot.describe(obs, info, self.spec.n_envs), self.spec)
                self._unchecked.remove(row)
            slot.show(obs, info, 0)

    def step(self, rows: Sequence[int], action: Leaves) -> list[int]:
        pairs = zip(rows, self._actions.rows(action), strict=True)
        return [row for row, each in pairs if self._slots[row].step(each, 0, 0) is not None]

    def numbers(self, row: int) -> dict[str, Any]:
        return self._slots[row].numbers()

    def summary(self, row: int) -> dict[str, float]:
        return self._slots[row].summary()

    def render(self) -> Any:
        return self._slots[0].env.render()

    def close(self) -> None:
        for row in list(self._slots):
            self.renew(row)


class VectorRows:
    """Every env of a vector env steps, but only the first episode of each counts."""

    is_vector = True

    def __init__(self, source: EnvSource, env: Any, slots: int, keys: tuple[str, ...]) -> None:
        self._config, self._slots = EnvConfig(source, 0, keys), slots
        self._open(env)
        self.spec = dataclasses.replace(self._envs.spec, tensor_device=None)
        self.arrays = StepArrays(self.spec)
        self.width, adapter = self.spec.n_envs, self._stepper.adapter
        self.is_simulator, self.has_curriculum = adapter.is_simulator, bool(adapter.progress())

    def _open(self, env: Any) -> None:
        if envpool.is_envpool(env) and env.num_envs > self._slots:  # it is made anew for each seed
            env = envpool.remade(env, num_envs=self._slots, batch_size=self._slots, env_seed=[])
        backend = ExternalEnvs(env, self._config, None)
        self._envs, self._stepper = JournaledEnvs(backend), backend.stepper

    def env(self, row: int) -> Any:
        return self._stepper.adapter.env

    def renew(self, row: int) -> None:
        self._envs.close()
        self._open(self._config.source.make())

    def begin(self, seeds: Mapping[int, int]) -> None:
        first = next(iter(seeds.values()))
        self._envs.begin({row: seeds.get(row, first) for row in range(self.width)})
        self._show(list(seeds), self._envs.obs, self._envs.mask, 0)

    def _show(self, rows: Any, obs: Leaves, mask: Any, side: int) -> None:
        host = self._stepper.arrays.host
        for shown, batch in zip(self.arrays.obs[side], obs, strict=True):
            shown[rows] = host(batch)[rows]
        if mask is not None:
            self.arrays.mask[side][rows] = host(mask)[rows]

    def step(self, rows: Sequence[int], action: Leaves) -> list[int]:
        arrays, host, playing = self.arrays, self._stepper.arrays.host, np.asarray(rows)
        whole = first_legal(self.spec.action, self._stepper.host_mask, self.width)
        for batch, chosen in zip(whole, action, strict=True):
            batch[playing] = chosen
        step = self._envs.step(whole)
        for name in ("reward", "terminated", "truncated"):
            getattr(arrays, name)[:] = host(getattr(step, name))
        for side in (0, FINAL):
            self._show(playing, step.next_obs, step.next_mask, side)
        return playing[(arrays.terminated | arrays.truncated)[playing]].tolist()

    @property
    def columns(self) -> dict[str, Any]:
        """[N] each: the step keys that the latest step gave."""
        return self._stepper.numbers

    def summary(self, row: int) -> dict[str, float]:
        return self._stepper.summary(row)

    def close(self) -> None:
        self._envs.close()

    def render(self) -> Any:
        frames = self.env(0).render()
        return frames[0] if isinstance(frames, tuple | list) or np.ndim(frames) == 4 else frames


EpisodeEnvs: TypeAlias = "_SingleRows | VectorRows | TensorRows"


def open_episode_envs(source: EnvSource, slots: int, keys: tuple[str, ...]) -> EpisodeEnvs:
    first = source.make()
    if is_batchable(first) and first.render_mode is None:
        from canter.envs.tensor.rows import TensorRows

        return TensorRows(source, first, slots, keys)
    return (VectorRows if is_vector(first) else _SingleRows)(source, first, slots, keys)
