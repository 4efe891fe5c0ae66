"""Single envs stepped together, in this process or in workers."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

import numpy as np

from canter.core.actions import Legal
from canter.core.batches import Transition
from canter.core.protocols import State
from canter.core.spaces import Leaves
from canter.envs.config import EnvConfig
from canter.envs.faults import opening
from canter.envs.restore.journal import Begun, Journal
from canter.envs.single.local import Given, LocalEnvs
from canter.envs.single.step_arrays import FINAL, StepArrays
from canter.envs.step_keys import gather
from canter.envs.values import ActionGuard, ObservationGuard
from canter.envs.workers.processes import PlayScripts, WorkerEnvs


def _quiet_step(arrays: StepArrays, side: int) -> tuple[Transition, Any]:
    """A step into ``side`` that ends no episode, and its observations, if they are a few floats."""
    obs, before, flags = arrays.obs[side], 1 - side, (arrays.terminated, arrays.truncated)
    masks = arrays.mask[before], arrays.mask[side]
    step = Transition(arrays.obs[before], (), arrays.reward, obs, *flags, *masks)
    are_few = len(obs) == 1 and obs[0].dtype.char in "fd" and obs[0].size <= 32
    return step, obs[0].reshape(-1).data if are_few else None


class SingleEnvs:
    """A back end of ``JournaledEnvs``. Its executor holds the envs. Failures raise ``Fault``."""

    replays = True

    def __init__(self, config: EnvConfig, executor: LocalEnvs | WorkerEnvs) -> None:
        self.config, self.executor, self.workers = config, executor, executor.workers
        self.apply, self.close = executor.apply, executor.close
        with opening(executor.close):
            (self.spec, self._saves_itself), self._arrays = executor.open()
            self._observations = ObservationGuard(self.spec.obs)
            self._turn_to(0)
        self.actions = ActionGuard(self.spec.action)
        self._keys = config.source.step_keys
        self._quiet = [_quiet_step(self._arrays, side) for side in (0, 1)]
        seeds = [config.seed_of(env, 0) for env in range(config.n_envs)]
        self.journal = Journal(self.spec, seeds, self._keys, config.info_keys)
        if isinstance(executor, WorkerEnvs):
            executor.recover = self._replay

    def _turn_to(self, side: int) -> None:
        obs = self._arrays.obs[side]
        self._observations.check(obs)
        self._side, self.obs, self.mask = side, obs, self._arrays.mask[side]

    def step(self, action: Leaves) -> tuple[Transition, Any, list[Begun]]:
        """The transition, its rewards, and the episodes that began after it."""
        side = 1 - self._side
        events = self.executor.step(action, side)
        if events or self._keys or type(action) is not Legal:
            return self._eventful_step(action, side, events)
        # Only a collector has such actions, and it is done with a step before it takes the next.
        step, floats = self._quiet[side]
        if floats is None or not isfinite(sum(floats)):
            self._observations.check(step.next_obs)
        step.action, step.reward = action, self._arrays.reward
        self._side, self.obs, self.mask = side, step.next_obs, step.next_mask
        return step, step.reward, events

    def _eventful_step(
        self, action: Leaves, side: int, events: list[Any]
    ) -> tuple[Transition, Any, list[Begun]]:
        arrays, begun = self._arrays, events
        if self._keys:
            begun = [each for each in events if type(each) is Begun]
        shown = side
        if begun:
            shown = FINAL
            if len(begun) < self.spec.n_envs:
                arrays.copy_rows(~(arrays.terminated | arrays.truncated), side, FINAL)
            self._observations.check(arrays.obs[FINAL])
        step = Transition(
            self.obs,
            action,
            arrays.reward,
            arrays.obs[shown],
            arrays.terminated,
            arrays.truncated,
            self.mask,
            arrays.mask[shown],
        )
        self._turn_to(side)
        if self._keys:
            found: dict[str, Any] = {}
            for each in events:
                if type(each) is Given:
                    gather(each.numbers, each.env, self.spec.n_envs, found)
            step.extras = self.journal.sums.add(found)
        if begun and (lost := [each.env for each in begun if each.info is None]):
            step.alive = np.isin(np.arange(self.spec.n_envs), lost, invert=True)
        return step, arrays.reward, begun

    def begin(self, seeds: Mapping[int, int | None]) -> list[Begun]:
        origins, side = self.journal.origins, 1 - self._side
        self._arrays.copy_rows(..., self._side, side)
        starts = {env: (origins[env].episode + 1, seed) for env, seed in seeds.items()}
        begun = self.executor.begin(starts, side)
        self._turn_to(side)
        return begun

    def refresh_masks(self) -> None:
        self.executor.show_masks(self._side)

    def take_snapshots(self) -> None:
        for env, snapshot in enumerate(self.executor.snapshots() if self._saves_itself else ()):
            if "refused" not in snapshot:
                self.journal.anchor(env, snapshot)

    def lend(self) -> None:
        """Only a real system is lent, of which nothing can be kept."""

    def put_back(self) -> bool:
        return False

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> State:
        mask = None if self.mask is None else self.mask.copy()
        return {"obs": [batch.copy() for batch in self.obs], "mask": mask}

    def restore(self, state: State) -> tuple[list[int], list[str]]:
        """Returns the envs that it could not restore, and a line for each kind of reason."""
        for batch, saved in zip(self.obs, state["obs"], strict=True):
            batch[...] = saved
        if self.mask is not None:
            self.mask[...] = state["mask"]
        problems, lines = self._replay(range(self.spec.n_envs), self.executor.replay), []
        for problem in dict.fromkeys(problems.values()):
            first, *others = [env for env in problems if problems[env] == problem]
            also = f" (and so did {len(others)} more)" if others else ""
            lines.append(f"env {first} began a new episode{also}: {problem}")
        return list(problems), lines

    def _replay(self, envs: range, play: PlayScripts) -> dict[int, str]:
        """Bring new envs to this step, on the spare side. Returns what went wrong, by env."""
        spare, problems = 1 - self._side, {}
        self._arrays.copy_rows(slice(envs.start, envs.stop), self._side, spare)
        outcomes = play(self.journal.scripts(envs), spare)
        for env, (problem, total) in zip(envs, outcomes, strict=True):
            pairs = zip(self._arrays.obs[spare], self.obs, strict=True)
            if not problem and not all(np.array_equal(a[env], b[env]) for a, b in pairs):
                problem = "its replay reached another observation"
            if not problem and total not in (None, self.journal.returns[env]):
                problem = "its replay earned other rewards"
            refused = (self.journal.origins[env].state or {}).get("refused")
            if problem := refused or problem:
                problems[env] = problem
        return problems
