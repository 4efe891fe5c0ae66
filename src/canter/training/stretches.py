"""Rounds that follow one another with nothing in between, up to the next thing that is due."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from time import perf_counter
from typing import Any

from canter.core.batches import Episode
from canter.core.protocols import State
from canter.core.scores import Score
from canter.engine.undisturbed import undisturbed
from canter.envs.info_keys import InfoCheck
from canter.nets.statistics import Standardizer, blind_until_measured
from canter.training.callbacks import RoundRecord
from canter.training.loop import Loop
from canter.training.metrics import Metrics
from canter.training.stopping import Stopping
from canter.training.untrained import UntrainedCheck

STRETCH_SECONDS = 0.05
"""The display of progress waits no longer for its turn, unless one round does."""


class Stretches:
    """Takes a run's rounds, and keeps watch on them. Where a stretch ends changes no result.

    ``sources`` are the envs whose infos should have the ``keys``.
    """

    def __init__(
        self,
        learner: Any,
        loop: Loop,
        metrics: Metrics,
        stopping: Stopping,
        keys: Sequence[str],
        sources: Sequence[Any],
    ) -> None:
        self._learner, self._loop, self._clock = learner, loop, loop.clock
        self._metrics, self._stopping, self._sources = metrics, stopping, sources
        self.round = RoundRecord()
        self.boundary = self._before = self._clock.step
        """The step at which the latest round ended."""
        self.untrained = UntrainedCheck(learner)
        self._info_check = InfoCheck(keys)

    def take(
        self, budget: int, periods: Sequence[int], deadline: float, score: Score | None
    ) -> bool:
        """At least one round. Returns false if the last was paused on the way.

        That is the first to pass a multiple of one of ``periods``, or to end after ``deadline``.
        ``round`` then holds its episodes. ``score`` is the latest evaluation.
        """
        step, engine = self.boundary, self._learner.engine
        until = min([budget, *(step - step % period + period for period in periods if period)])
        deadline = min(deadline, perf_counter() + STRETCH_SECONDS)
        with ExitStack() as stack:
            if not engine.updates:
                stack.enter_context(blind_until_measured(self._standardizers))
            if not self._loop.has_users_learner:
                stack.enter_context(undisturbed())
            is_whole = self._take_rounds(budget, until, deadline, score)
        if is_whole:
            self._before, self.boundary = self.boundary, self._clock.step
            self.untrained.look()
            self._info_check.look(self.round.episodes, score, self._sources, False)
        return is_whole

    def _take_rounds(self, budget: int, until: int, deadline: float, score: Score | None) -> bool:
        take_round, clock, stopping = self._loop.take_round, self._clock, self._stopping
        episodes, extras = self.round.episodes, self.round.extras
        engine, is_learned = self._learner.engine, self.untrained.is_learned
        while take_round(budget):
            if (
                clock.step >= until
                or stopping.is_agreed
                or perf_counter() >= deadline
                or (not is_learned and engine.updates)
            ):
                return True
            self.boundary = clock.step
            if episodes or extras:
                self._info_check.look(episodes, score, self._sources, False)
                self.round.clear()
        return False

    def passed(self, period: int) -> bool:
        """Whether the latest round reached a multiple of ``period``, which is 0 for never."""
        return period > 0 and self.boundary // period > self._before // period

    def hear(self, episodes: Sequence[Episode], extras: Mapping[str, Any]) -> None:
        """The listener of the collector's router."""
        self.round.add(episodes, extras)
        if episodes:
            self._metrics.add_episodes(self._clock.step, episodes)

    def require_keys(self, score: Score | None) -> None:
        """At the end of the run, refuse those that never came."""
        self._info_check.look((), score, self._sources, True)

    @cached_property
    def _standardizers(self) -> list[Standardizer]:
        return [part for part in self._learner.modules() if isinstance(part, Standardizer)]

    def state_dict(self) -> State:
        learned = self.untrained.is_learned
        return {"round": self.round.state_dict(), "boundary": self.boundary, "learned": learned}

    def load_state_dict(self, state: State) -> None:
        self.round.load_state_dict(state["round"])
        self.boundary = state["boundary"]
        self.untrained = UntrainedCheck(self._learner, state["learned"])
        self._info_check = InfoCheck(())
