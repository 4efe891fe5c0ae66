"""Single envs stepped together, in this process or in workers."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from canter.core.batches import Transition
from canter.core.errors import CanterError, EnvError, UsageError
from canter.core.protocols import State
from canter.core.spaces import Leaves
from canter.envs.faults import Fault
from canter.envs.restore.journal import TIDY_EVERY, Begun, Call, Journal, Script, private
from canter.envs.single.local import Description, EnvConfig, Given, Replayed
from canter.envs.single.step_arrays import FINAL, StepArrays
from canter.envs.step_keys import gather
from canter.envs.values import ActionGuard, ObservationGuard


class Executor(Protocol):
    """Where the envs live: ``LocalEnvs`` in this process, or ``WorkerEnvs``."""

    workers: int

    def open(self) -> tuple[Description, StepArrays]: ...
    def step(self, action: Leaves, side: int) -> list[Any]: ...
    def begin(self, episodes: dict[int, int], side: int) -> list[Begun]: ...
    def snapshots(self) -> list[Any]: ...
    def apply(self, call: Call) -> list[tuple[Any, bool]]: ...
    def show_masks(self, side: int) -> None: ...
    def replay(self, scripts: Sequence[Script], side: int) -> list[Replayed]: ...
    def close(self) -> None: ...


class SingleEnvs:
    """A ``VectorEnv`` that keeps the journal, while its executor steps the envs.

    The journal changes only once a step has succeeded, so it always describes a whole step.
    """

    def __init__(self, config: EnvConfig, executor: Executor) -> None:
        self._config, self.source = config, config.source
        self._executor = executor
        self._side = 0
        self._sound = False
        self._closed = False
        try:
            self._description, self._arrays = executor.open()
            self.spec = self._description.spec
            self._observations = ObservationGuard(self.spec.obs)
            self._observations.check(self._arrays.obs[0])
        except BaseException as error:
            executor.close()
            if isinstance(error, Fault):
                raise error.error("at its first reset") from error.__cause__
            raise
        self.workers = executor.workers
        self.restarted: list[int] = []
        """The envs in which the latest ``load_state_dict`` had to begin new episodes."""
        self._actions = ActionGuard(self.spec.action)
        self._keys = config.source.step_keys
        seeds = [config.seeding.of(env, 0) for env in range(config.n_envs)]
        self._journal = Journal(self.spec, seeds, config.sums(self.spec))
        self._turn_to(0)

    @property
    def worker_pids(self) -> list[int]:
        return list(getattr(self._executor, "pids", ()))

    def _turn_to(self, side: int) -> None:
        self._side, self.obs, self.mask = side, self._arrays.obs[side], self._arrays.mask[side]
        self._sound = True

    def step(self, action: Leaves) -> Transition:
        if not self._sound:
            raise self._unusable()
        arrays, journal, side = self._arrays, self._journal, 1 - self._side
        action = self._actions.clean(action, self._config.n_envs)
        self._sound = False
        try:
            begun = events = self._executor.step(action, side)
            if self._keys:
                begun = [each for each in events if type(each) is Begun]
            shown = side
            if begun:
                shown = FINAL
                arrays.copy_rows(~(arrays.terminated | arrays.truncated), side, FINAL)
                self._observations.check(arrays.obs[FINAL])
            self._observations.check(arrays.obs[side])
        except Fault as fault:
            raise fault.error(journal.when(fault.env)) from fault.__cause__
        transition = Transition(
            self.obs,
            action,
            arrays.reward,
            arrays.obs[shown],
            arrays.terminated,
            arrays.truncated,
            self.mask,
            arrays.mask[shown],
        )
        journal.actions.append(action)
        journal.step += 1
        journal.returns = journal.returns + arrays.reward  # In place is slower for one env.
        if self._keys:
            found: dict[str, Any] = {}
            for each in events:
                if type(each) is Given:
                    gather(each.numbers, each.env, self._config.n_envs, found)
            transition.extras = journal.sums.add(found)
        if begun:
            transition.episodes = [journal.turn(each) for each in begun]
            if lost := [each.env for each in begun if each.info is None]:
                transition.alive = np.isin(np.arange(self._config.n_envs), lost, invert=True)
        self._turn_to(side)
        if journal.step % TIDY_EVERY == 0:
            self._take_snapshots()
            journal.tidy()
        return transition

    def _unusable(self) -> CanterError:
        if self._closed:
            return UsageError("the envs are closed. Make new ones.")
        return EnvError("the envs stopped in mid-step. Call reset() or load_state_dict() first.")

    def reset(self) -> None:
        self._restart(range(self._config.n_envs))

    def _restart(self, envs: Iterable[int]) -> None:
        if self._closed:
            raise self._unusable()
        episodes = {env: self._journal.origins[env].episode + 1 for env in envs}
        side, self._sound = 1 - self._side, False
        self._arrays.copy_rows(..., self._side, side)
        try:
            begun = self._executor.begin(episodes, side)
            self._observations.check(self._arrays.obs[side])
        except Fault as fault:
            raise fault.error(f"after step {self._journal.step}") from fault.__cause__
        for each in begun:
            self._journal.turn(each)
        self._turn_to(side)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._apply(Call(name, args, kwargs))

    def set_attr(self, name: str, value: Any) -> None:
        self._apply(Call(name, (value,), None))

    def _apply(self, call: Call) -> list[Any]:
        if self._closed:
            raise self._unusable()
        try:
            results = self._executor.apply(call)
            if any(changed for _, changed in results):
                self._journal.record(private(call))
                if self.spec.mask == "method" and self._sound:
                    self._executor.show_masks(self._side)
        except Fault as fault:
            raise fault.error(f"after step {self._journal.step}") from fault.__cause__
        return [result for result, _ in results]

    def seeds_used(self, seeds: Iterable[int]) -> list[int]:
        """Those of ``seeds`` that a training episode could start from."""
        return self._config.seeding.used(seeds, self._config.n_envs)

    def _take_snapshots(self) -> None:
        """Ask envs that save themselves. Where that fails, the journal still reaches this step."""
        if self._description.saves_itself and self._sound:
            with contextlib.suppress(Fault):
                for env, snapshot in enumerate(self._executor.snapshots()):
                    if "refused" not in snapshot:
                        self._journal.anchor(env, snapshot)

    def state_dict(self) -> State:
        self._take_snapshots()
        return {
            "journal": self._journal.state_dict(),
            "obs": [batch.copy() for batch in self.obs],
            "mask": None if self.mask is None else self.mask.copy(),
        }

    def load_state_dict(self, state: State) -> list[str]:
        if self._closed:
            raise self._unusable()
        require_same_layout(state, self.obs)
        self._sound = False
        self._journal.load_state_dict(state["journal"])
        for side in (0, 1):
            for batch, saved in zip(self._arrays.obs[side], state["obs"], strict=True):
                batch[...] = saved
            if self.mask is not None:
                self._arrays.mask[side][...] = state["mask"]
        envs = range(self._config.n_envs)
        try:
            outcomes = self._executor.replay(self._journal.scripts(envs), 1 - self._side)
        except Fault as fault:
            raise fault.error("while it was replayed") from fault.__cause__
        problems = self.compare_replays(envs, outcomes)
        self.restarted = list(problems)
        self._sound = True
        if problems:
            self._restart(problems)
        return [*explain(problems), *self._journal.gaps]

    def replay_scripts(self, envs: range) -> tuple[list[Script], int]:
        """The scripts that bring new envs to this step, and the side on which to play them."""
        self._arrays.copy_rows(slice(envs.start, envs.stop), self._side, 1 - self._side)
        return self._journal.scripts(envs), 1 - self._side

    def compare_replays(self, envs: range, outcomes: Sequence[Replayed]) -> dict[int, str]:
        """What is wrong, by env, with replays that were played on the spare side."""
        reached, problems = self._arrays.obs[1 - self._side], {}
        for env, (problem, total) in zip(envs, outcomes, strict=True):
            pairs = zip(reached, self.obs, strict=True)
            if not problem and not all(np.array_equal(a[env], b[env]) for a, b in pairs):
                problem = "its replay reached another observation"
            if not problem and total not in (None, self._journal.returns[env]):
                problem = "its replay earned other rewards"
            refused = (self._journal.origins[env].state or {}).get("refused")
            if problem := refused or problem:
                problems[env] = problem
        return problems

    def close(self) -> None:
        if not self._closed:
            try:
                self._take_snapshots()
            finally:
                self._closed, self._sound = True, False
                self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def require_same_layout(state: State, obs: Leaves) -> None:
    saved = [tuple(batch.shape) for batch in state["obs"]]
    own = [tuple(batch.shape) for batch in obs]
    if saved != own:
        raise UsageError(
            f"the saved envs had observations of shape {saved}, but these have {own}. Use the "
            "same env and n_envs."
        )


def explain(problems: dict[int, str]) -> list[str]:
    """One line for each kind of problem, however many envs have it."""
    lines = []
    for problem in dict.fromkeys(problems.values()):
        first, *others = [env for env in problems if problems[env] == problem]
        also = f" (and so did {len(others)} more)" if others else ""
        lines.append(f"env {first} began a new episode{also}: {problem}")
    return lines
