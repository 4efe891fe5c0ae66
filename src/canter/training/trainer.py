"""The loop that all trainers share: rounds, with evaluation, logging and checkpoints between."""

import copy
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from canter.config.trainer_settings import TrainerSettings, default_intervals
from canter.core.batches import Episode
from canter.core.errors import (
    CanterError,
    DivergedError,
    EnvError,
    UsageError,
    keeping_notices,
    notice,
)
from canter.core.protocols import History, State
from canter.core.scores import Score
from canter.envs.info_keys import InfoCheck
from canter.evaluation.periodic import PeriodicEvaluation, episode_metrics
from canter.nets.statistics import Standardizer, blind_until_measured
from canter.policies.protocols import Learner
from canter.tracking import Progress, RunFolder, RunLog, make_loggers
from canter.training.background.overlap import Overlap
from canter.training.callbacks import Callbacks, Context
from canter.training.checkpointing import Keeper, say_inexact
from canter.training.collector import Collector
from canter.training.meter import Meter
from canter.training.ranks import MEET_EVERY, Pool, vote
from canter.training.results import Interval, Run, Status
from canter.training.signals import catching_signals, pass_on
from canter.training.untrained import Lesson
from canter.usercode.contents import digest


class Trainer:
    """A subclass supplies ``_round``. ``settings`` are those of ``TrainerSettings``.

    Of several ranks, each runs all of this, but only the first writes anything but checkpoints.
    """

    unit = "steps"

    def __init__(
        self,
        learner: Learner,
        collector: Collector | Overlap | None,
        *,
        out: str | os.PathLike[str] | RunFolder | None = None,
        if_exists: Literal["error", "resume"] = "error",
        **settings: Any,
    ) -> None:
        self.learner, self.collector = learner, collector
        self.settings = options = TrainerSettings(**settings)
        self._clock = learner.engine.clock
        budget = options.steps or self._clock.budget
        if budget is None:
            raise UsageError("a trainer needs a budget. Pass steps=.")
        self.budget = self._clock.budget = budget
        evaluates = options.eval_env is not None and options.eval_episodes > 0
        if options.stop_at is not None and not evaluates:
            raise UsageError("stop_at needs an env to evaluate in. Pass eval_env=.")
        usual = default_intervals(budget)
        self._eval_every = usual["eval_every"] if options.eval_every is None else options.eval_every
        self._log_every = options.log_every or usual["log_every"]
        self.scoreboard = (
            PeriodicEvaluation(learner.policy, options, self._eval_every > 0) if evaluates else None
        )
        self.ranks = ranks = learner.engine.ranks
        self.keeper = Keeper(out, options.keep_checkpoints, ranks, if_exists)
        self.path, folder = self.keeper.path, self.keeper.folder
        n_envs = collector.envs.spec.n_envs if collector else 0
        self._pool = Pool(ranks, n_envs) if ranks.size > 1 else None
        game = collector and collector.envs.spec.game
        keys = (*options.recorded_keys, *(game.return_keys if game else ()))
        loggers = make_loggers(() if ranks.rank else options.loggers, folder)
        self.log = RunLog(folder, loggers, keys)
        self.meter = Meter()
        self.title = type(learner.options).__name__
        self.config: dict[str, Any] = {}
        """What loggers are told about the run."""
        self.record: dict[str, Any] = {}
        """What ``run.json`` holds beside the run's status."""
        self.identify: Callable[[], dict[str, Any]] = dict
        """Gives the further entries of that record which may change as the run goes."""
        self.way_on = "call the trainer's run() again"
        """What an interrupted run tells its user to do."""
        self.ended: list[Episode] = []
        """The training episodes that have ended in this round."""
        self.status: Status = "running"
        self.last_state: State | None = None
        """With no folder, the state from which the run can go on, once it has ended."""
        self._context = Context(self)
        self._callbacks = Callbacks(options.callbacks, self._context)
        self._latest: dict[str, float] = {}
        self._latest_score: float | None = None
        self._boundary = self.step  # where the last round ended
        self._begun = self._stopping = self._has_trained = False
        self._signal: int | None = None
        self._wishes = [0, 0]  # to stop, and a signal, until the ranks have voted on them
        self._finals: tuple[Score | None, Score | None] = (None, None)
        self._logged_at = -1
        self._notices: list[str] = []
        self._lesson = Lesson(learner)
        self._info_check = InfoCheck(options.recorded_keys)
        if collector is not None:
            collector.seconds = self.meter.seconds

    @property
    def step(self) -> int:
        return self._clock.step

    def run(self) -> Run:
        """Train to the end. A signal to stop is passed on, once the run is saved."""
        run = self.run_to_a_halt()
        return pass_on(run.signal, run)

    def run_to_a_halt(self) -> Run:
        """Whatever it raises has the ``Run`` so far as its ``result``."""
        try:
            with catching_signals(self._interrupt):
                for _ in self:
                    pass
        except BaseException as error:
            with suppress(CanterError, AttributeError):
                error.result = self._result().for_exception()  # type: ignore[attr-defined]
            raise
        return self._result()

    def _result(self) -> Run:
        board = self.scoreboard
        return Run(
            self.learner,
            self.step,
            self.status,
            self.path,
            list(board.scores) if board else [],
            self.log.history,
            score=self._finals[0],
            best_policy=board.best if board else None,
            best_score=self._finals[1],
            signal=self._signal,
        )

    def stop(self) -> None:
        self._wishes[0] = 1
        self._stopping |= self.ranks.size == 1

    def __iter__(self) -> Iterator[Interval]:
        """Train, yielding once for each evaluation interval. Leaving early stops the run."""
        shown = self.settings.progress and not self.ranks.rank
        progress = Progress(self.budget, self.title, shown, self.unit)
        with ExitStack() as stack:
            self._open(stack)
            stack.callback(progress.close)
            try:
                progress.start(self.step)
                self._begin()
                with suppress(GeneratorExit):
                    while self.step < self.budget and not self._stopping and self._take_round():
                        before = self._boundary
                        reports = self._between_rounds()
                        progress.update(self.step, self.meter.recent_return, self._latest_score)
                        if reports:
                            yield Interval(self.step, dict(self._latest), self._context.score)
                        # After the caller's turn, so that what it has changed is saved too.
                        self._checkpoint_if_due(before, reports)
                self._end()
                progress.update(self.step, self.meter.recent_return, self._latest_score)
            except BaseException as error:
                self.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                with suppress(CanterError):
                    if self._has_trained and not isinstance(
                        error, DivergedError | KeyboardInterrupt
                    ):
                        self.learner.engine.check_finite()
                        self.keeper.save_policy(self.learner.policy)
                with suppress(CanterError):
                    self._write_record(error=str(error))
                raise

    @property
    def histories(self) -> Mapping[str, History]:
        buffer = self.collector.buffer if self.collector else None
        return {} if buffer is None else buffer.histories

    def state_dict(self) -> State:
        return {
            "learner": dict(self.learner.state_dict()),
            "collector": self.collector and self.collector.checkpoint_state(),
            "scoreboard": self.scoreboard and self.scoreboard.state_dict(),
            "callbacks": self._callbacks.state_dict(),
            "ended": Score(tuple(self.ended)).to_json(),
            "meter": self.meter.state_dict(),
            "pool": self._pool and self._pool.state_dict(),
            "log": self.log.state_dict(),
            "boundary": self._boundary,
            "learned": self._lesson.is_learned,
            "backend": self.learner.engine.backend,
        }

    def load_state_dict(self, state: State) -> list[str]:
        """Returns the reasons, if any, why the run cannot go on exactly."""
        weights = {
            name: torch.as_tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in state["learner"].items()
        }
        try:
            self.learner.load_state_dict(weights)
        except RuntimeError as error:
            detail = str(error).splitlines()[-1].strip()[:200]
            raise UsageError(
                f"the checkpoint does not fit this learner ({detail}). Resume with the env, "
                "options and factories that the run began with. CHANGELOG.md has the defaults of "
                "earlier releases."
            ) from None
        reasons = self.collector.load_checkpoint_state(state["collector"]) if self.collector else []
        if self.scoreboard and state["scoreboard"]:
            self.scoreboard.load_state_dict(state["scoreboard"])
            self._context.score = (self.scoreboard.scores or [None])[-1]  # type: ignore[list-item]
        reasons = [*reasons, *self._callbacks.load_state_dict(state["callbacks"])]
        self.ended = list(Score.from_json(state["ended"]).episodes)
        self.meter.load_state_dict(state["meter"], self.step)
        if self._pool:
            self._pool.load_state_dict(state["pool"])
        self.log.load_state_dict(state["log"])
        self._boundary, self._begun = state["boundary"], True
        self._lesson = Lesson(self.learner, state.get("learned", self.learner.engine.updates > 0))
        self._info_check = InfoCheck(())
        return reasons

    def _round(self) -> bool:
        """Collect and update. Returns false if the collector was paused before it was done."""
        raise NotImplementedError

    def _open(self, stack: ExitStack) -> None:
        self._notices = stack.enter_context(keeping_notices())
        stack.enter_context(self._context.following(self))
        if checkpoint := self.keeper.open(stack, not self._begun, self._experiment()):
            say_inexact(self.load_state_dict(checkpoint.state))
            checkpoint.restore(self.histories)
        if not self._begun:
            self.log.load_state_dict(None)
            self.meter.start(self.step)
        stack.callback(self.log.close)
        self.log.start(self.config, self.step)
        if self.scoreboard:
            stack.callback(self.scoreboard.close)
        self.status, self._stopping, self._signal = "running", False, None
        self._wishes = [0, 0]
        if self.collector:
            self.collector.paused = False
            # Only while it runs, or the two would keep each other alive.
            self.collector.on_episodes = self._on_episodes
            stack.callback(setattr, self.collector, "on_episodes", None)
        self._write_record()

    def _experiment(self) -> dict[str, str]:
        """What a trainer that was made by hand must have again in order to resume its folder."""
        if "config" in self.record or self.settings.accept_changes or not self.keeper.folder:
            return {}
        return self.record.setdefault("experiment", self._describe())

    def _describe(self) -> dict[str, str]:
        options = vars(self.learner.options).items()
        return {name: digest(value) for name, value in options}

    def _begin(self) -> None:
        self._save_best()  # a resumed run may have left a later one behind
        self._callbacks.fire("on_start")
        if not self._begun and self._eval_every:
            self._evaluate()
        elif not self.settings.eval_workers:
            self._join()  # an evaluation that failed
        self._stop_if_good_enough()
        self._meet()
        if (
            self._begun
            and self._stopping
            and not self._signal
            and self.settings.stop_at is not None
        ):
            notice("the run has met its stop_at. To train on, raise that, or set it to none.")
        self._begun = True

    @cached_property
    def _standardizers(self) -> list[Standardizer]:
        learner: Any = self.learner
        return [part for part in learner.modules() if isinstance(part, Standardizer)]

    def _take_round(self) -> bool:
        self._has_trained = True
        try:
            if self.learner.engine.updates:
                return self._round()
            with blind_until_measured(self._standardizers):
                return self._round()
        except DivergedError as error:
            raise DivergedError(f"at step {self.step:,}, {error}{self.keeper.way_back}") from None
        except EnvError as error:
            # All is as it was before the step that failed, unless another process has gone on.
            with suppress(CanterError):
                if self.ranks.size == 1 and not isinstance(self.collector, Overlap):
                    self._save_all(always=True)
                error.args = (f"{error}{self.keeper.way_back}",)
            raise

    def _passed(self, period: int, since: int) -> bool:
        return period > 0 and self.step // period > since // period

    def _between_rounds(self) -> bool:
        """Returns whether an evaluation interval has ended."""
        before, self._boundary = self._boundary, self.step
        last = self.step >= self.budget
        self._lesson.look()
        self._check_info_keys(last)
        self._callbacks.fire("on_round")
        if last or self._passed(self._log_every, before):
            self._write_metrics()
        if reports := last or self._passed(self._eval_every, before):
            self._evaluate()
        self.ended.clear()
        return reports

    def _checkpoint_if_due(self, since: int, reported: bool) -> None:
        period = self.settings.checkpoint_every
        if period is None:
            due = self.path is not None and self.keeper.is_due
        else:
            due = self._passed(period, since)
        if self.ranks.size > 1:
            stride = self.collector.stride if self.collector else 1
            periods = (MEET_EVERY * stride, period or 0)
            due = (reported or any(self._passed(x, since) for x in periods)) and self._meet(due)
        if due and self.step < self.budget and not self._stopping:  # the end has one of its own
            self._checkpoint()

    def _meet(self, due: bool = False) -> bool:
        """What one rank wants, all do. Returns whether any has a checkpoint due."""
        if self.ranks.size > 1:
            stop, number, any_due = vote(self.ranks, *self._wishes, due)
            self._stopping, self._signal, due = bool(stop or number), number or None, bool(any_due)
        return due

    def _end(self) -> None:
        done = self.step >= self.budget and self._boundary == self.step
        if done:
            self._join()
        ended: Status = "finished" if self._lesson.is_learned else "untrained"
        self.status = ended if done else "interrupted" if self._signal else "stopped"
        self._save_all()
        # What follows comes after the checkpoint, so a resumed run forgets it and is unchanged.
        if self.status == "stopped":
            if self._logged_at != self.step:
                self._write_metrics()
            self._evaluate()
            self._join()
        if self.scoreboard and self.status != "interrupted":
            with self.meter.timing("evaluation"):
                self._finals = last, best = self.scoreboard.final_scores()
            self.log.final(last, best, trained=self._has_trained)
        if self.status == "untrained":
            notice(self._lesson.explanation)
        self._callbacks.fire("on_end")
        self._write_record()
        if self._signal and not done and not self.ranks.rank:
            name = signal.Signals(self._signal).name
            notice(f"{name} at step {self.step:,}. To go on: {self.way_on}")

    def _interrupt(self, number: int) -> None:
        self._wishes[1] = number
        if self.ranks.size == 1:
            self._signal, self._stopping = number, True
            if self.collector:
                self.collector.paused = True

    def _on_episodes(self, episodes: Sequence[Episode], step: int | None = None) -> None:
        self.ended += episodes
        (self._pool.hold if self._pool else self._count)(step or self.step, episodes)

    def _count(self, step: int, episodes: Sequence[Episode]) -> None:
        self.log.episodes(step, episodes)
        self.meter.add(episodes)

    def _write_metrics(self) -> None:
        engine = self.learner.engine
        engine.diagnostics.check()
        metrics = {**engine.metrics(), **(self.collector.metrics() if self.collector else {})}
        if self._pool:
            engine.align()
            scores, metrics = self._pool.share(metrics)
            for score in scores:
                self._count(score.step, score.episodes)
        self._logged_at = self.step
        self._log(self.step, {**self.meter.drain(self.step), **metrics})

    def _log(self, step: int, metrics: dict[str, float]) -> None:
        self._latest.update(metrics)
        self.log.metrics(step, metrics)

    def _evaluate(self) -> None:
        """Background work is joined at fixed steps: when the next evaluation is submitted."""
        if self.scoreboard is None or self.scoreboard.has(self.step):
            return
        self._join()
        with self._evaluating():
            self.scoreboard.submit()
        # A run must stop at the same step with any number of workers.
        if not self.settings.eval_workers or self.settings.stop_at is not None:
            self._join()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Training is sound whatever befalls an evaluation, which a resumed run takes up again."""
        try:
            with self.meter.timing("evaluation"):
                yield
        except Exception as error:
            if self.ranks.size == 1 and self.status == "running":
                self.ended.clear()
                with suppress(CanterError):
                    self._save_all(always=True)
                    if isinstance(error, CanterError):
                        error.args = (f"{error}{self.keeper.way_back}",)
            raise

    def _check_info_keys(self, is_last: bool) -> None:
        sources = [
            getattr(self.collector and self.collector.envs, "source", None),
            self.settings.eval_env,
        ]
        self._info_check.look(self.ended, self._context.score, sources, is_last)

    def _join(self) -> None:
        if self.scoreboard is None:
            return
        best = self.scoreboard.best
        with self._evaluating():
            scores = self.scoreboard.join()
        if self.scoreboard.best is not best:
            self._save_best()
        for score in scores:
            metrics = episode_metrics("eval", score)
            metrics.update({"eval/return_std": score.std, "eval/capped": score.capped})
            self.log.evaluation(score)
            self._log(score.step, metrics)
            self._context.score, self._latest_score = score, score.mean
            self._callbacks.fire("on_evaluation")
        self._stop_if_good_enough()

    def _stop_if_good_enough(self) -> None:
        goal, board = self.settings.stop_at, self.scoreboard
        if (
            goal is not None
            and board
            and board.scores
            and board.scores[-1].value(self.settings.score_by) >= goal
        ):
            self.stop()

    def _save_best(self) -> None:
        self.keeper.save_policy(self.scoreboard and self.scoreboard.best, best=True)

    def _save_all(self, always: bool = False) -> None:
        self._checkpoint(always)
        if self.path is None:
            self.last_state = copy.deepcopy(self.state_dict())

    def _checkpoint(self, always: bool = False) -> None:
        self.learner.engine.check_finite()
        if self.path is None:
            return
        saves = self.settings.checkpoint_every != 0 or bool(self._signal) or always
        with self.meter.timing("checkpoint"):
            if saves:
                self.keeper.save(self.step, self.state_dict(), self.histories)
            self.keeper.save_policy(self.learner.policy)
            self._write_record()
        if saves:
            self._callbacks.fire("on_checkpoint")

    def _write_record(self, **more: Any) -> None:
        state = {"status": self.status, "step": self.step, "backend": self.learner.engine.backend}
        if self.keeper.folder:
            self.record["notices"] = [
                *dict.fromkeys(self.record.get("notices", []) + self._notices)
            ]
            self.keeper.write_record({**self.record, **self.identify(), **state, **more})
