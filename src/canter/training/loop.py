"""The loop: collect a round, and let each learner that is due update.

One agent is a list of one trainee. Overlap is the collector in another process, and an offline run
has one that collects nothing.
"""

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Protocol

from canter.core.names import package_of
from canter.core.protocols import Envs, History, State, Writer
from canter.core.schedules import Clock
from canter.datasets.dataset import Dataset
from canter.engine.undisturbed import undisturbed
from canter.policies.protocols import Buffer, Learner
from canter.training.collector import Router


class RoundCollector(Protocol):
    router: Router
    seconds: dict[str, float]
    paused: bool

    @property
    def envs(self) -> Envs | None: ...

    def start(self, end: int, random_steps: Sequence[float]) -> bool:
        """Collect up to the step ``end``, or set off to. Returns false if paused on the way."""

    def finish(self) -> None:
        """The learners have had their turn. Route any steps that are still to come."""

    def metrics(self) -> dict[str, float]: ...

    def checkpoint_state(self) -> State: ...

    def load_checkpoint_state(self, state: State) -> list[str]: ...


class Loop:
    def __init__(self, collector: RoundCollector, trainees: Sequence["Trainee"]) -> None:
        self.collector, self.trainees = collector, trainees
        self.clock: Clock = trainees[0].learner.engine.clock
        self._random_steps = [trainee.rhythm.random_steps for trainee in trainees]
        self.has_users_learner = not all(_is_built_in(trainee.learner) for trainee in trainees)
        """Whether an update runs the user's code, which may change what graphs have frozen."""

    def take_round(self, budget: int) -> bool:
        """Up to where some learner is next due. Returns false if it was paused on the way."""
        collector, clock, end = self.collector, self.clock, budget
        for trainee in self.trainees:
            held = 0 if trainee.rollout is None else trainee.rollout.vector_steps
            if (due := trainee.rhythm.round_end(clock.step, held)) < end:
                end = due
        if self.has_users_learner:
            with undisturbed():
                is_whole = collector.start(end, self._random_steps)
        else:
            is_whole = collector.start(end, self._random_steps)
        if not is_whole:
            return False
        self._learn(budget)  # under overlap, from the round before
        collector.finish()
        if clock.step >= budget:
            self._learn(budget)
        return True

    def _learn(self, budget: int) -> None:
        began, step = perf_counter(), self.clock.step
        for trainee in self.trainees:
            trainee.learn(step, step >= budget)
        self.collector.seconds["update"] += perf_counter() - began

    @property
    def histories(self) -> dict[str, History]:
        return {
            f"{name}-{number}" if trainee.name else name: history
            for number, trainee in enumerate(self.trainees)
            if not isinstance(trainee.data, Dataset)
            for name, history in trainee.data.histories.items()
        }

    def state_dict(self) -> State:
        trainees = [
            {
                "updates": x.rhythm.taken,
                "writer": None if x.writer is None else x.writer.checkpoint_state(),
            }
            for x in self.trainees
        ]
        return {"collector": self.collector.checkpoint_state(), "trainees": trainees}

    def load_state_dict(self, state: State) -> list[str]:
        """Returns the reasons, if any, why the envs could not be restored exactly."""
        for trainee, own in zip(self.trainees, state["trainees"], strict=True):
            trainee.rhythm.taken = own["updates"]
            if trainee.writer is not None:
                trainee.writer.load_checkpoint_state(own["writer"])
        return self.collector.load_checkpoint_state(state["collector"])


def _is_built_in(learner: Learner) -> bool:
    packages = {package_of(learner), package_of(learner.options)}
    return packages == {"canter"} and "update" not in vars(learner)


class Trainee:
    """A learner, what it learns from, and when.

    ``writer`` puts the envs' steps into ``data``. For one agent, that is the buffer itself. Only
    in a game has a trainee a ``name``.
    """

    def __init__(
        self,
        learner: Learner,
        data: Buffer | Dataset,
        writer: Writer | None = None,
        n_envs: int = 0,
        name: str = "",
    ) -> None:
        self.learner, self.data, self.writer, self.name = learner, data, writer, name
        self.rhythm = learner.options.rhythm(n_envs, learner.engine.ranks.size)
        self.rhythm.take_due(learner.engine.clock.step, 0, True)  # earlier steps earn nothing
        self._has_data = False
        self.watcher: Callable[[Trainee, int], None] | None = None
        self.watched_at: float = math.inf
        """From this step on, the ``watcher`` is called after an update, while its data is there."""
        self.rollout = data if self.rhythm.on_policy and not isinstance(data, Dataset) else None

    def learn(self, step: int, is_last: bool) -> None:
        held = 0 if self.rollout is None else self.rollout.vector_steps
        if not (updates := self.rhythm.take_due(step, held, is_last)):
            return
        # Its agents may have had no turn yet. Ranks update together or not at all.
        if self._has_data or all(self.learner.engine.ranks.gather(len(self.data) > 0)):
            for _ in range(updates):
                self.learner.update(self.data)
            self._has_data = not self.rhythm.on_policy
            if step >= self.watched_at and self.watcher:
                self.watcher(self, step)
        if self.rhythm.on_policy and self.writer is not None:
            self.writer.clear()
