"""A run from its start or its checkpoint to its end, and what is due between its rounds."""

import copy
import math
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter
from typing import Any, Literal

import numpy as np
import torch

from canter.config.trainer_settings import TrainerSettings, default_intervals
from canter.core.errors import (
    CanterError,
    DivergedError,
    EnvError,
    UsageError,
    in_words,
    keeping_notices,
    notice,
)
from canter.core.protocols import State
from canter.datasets.dataset import Dataset
from canter.diagnosis.evidence import in_memory
from canter.evaluation.periodic import PeriodicEvaluation
from canter.multiagent.learner import MultiAgentLearner
from canter.policies.protocols import Learner
from canter.tracking import Progress, RunFolder, RunLog, make_loggers
from canter.training.callbacks import Callbacks, Context
from canter.training.checkpointing import Checkpointer, say_inexact
from canter.training.collector import Collector
from canter.training.loop import Loop
from canter.training.metrics import Metrics
from canter.training.offline import HeldOut
from canter.training.results import Interval, Run, Status
from canter.training.scoring import Scoring
from canter.training.signals import catching_signals, pass_on
from canter.training.stopping import VOTE_EVERY, Stopping
from canter.training.stretches import Stretches
from canter.training.vitals import Vitals, task_facts
from canter.usercode.contents import digest


class Trainer:
    """``settings`` are those of ``TrainerSettings``.

    Of several ranks, each runs all of this, but only the first writes anything but checkpoints.
    """

    def __init__(
        self,
        learner: Learner | MultiAgentLearner,
        loop: Loop,
        *,
        out: str | os.PathLike[str] | RunFolder | None = None,
        if_exists: Literal["error", "resume"] = "error",
        holdout: float | None = None,
        **settings: Any,
    ) -> None:
        self.learner, self.loop, self._envs = learner, loop, loop.collector.envs
        self.settings = options = TrainerSettings(**settings)
        self._clock, self.ranks = loop.clock, learner.engine.ranks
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
        policy: Any = learner.policy
        self.evaluation = (
            PeriodicEvaluation(policy, options, self._eval_every > 0) if evaluates else None
        )
        held_out = HeldOut(loop.trainees, holdout, evaluates)
        self.checkpointer = Checkpointer(out, options.keep_checkpoints, self.ranks, if_exists)
        self.path, folder = self.checkpointer.path, self.checkpointer.folder
        n_envs, game = (self._envs.spec.n_envs, self._envs.spec.game) if self._envs else (0, None)
        stride = n_envs * self.ranks.size or 1
        self._vote_every = VOTE_EVERY * stride if self.ranks.size > 1 else 0
        keys = (*options.recorded_keys, *(game.return_keys if game else ()))
        loggers = make_loggers(() if self.ranks.rank else options.loggers, folder)
        self.log = RunLog(folder, loggers, keys)
        self.metrics = Metrics(self.log, self.ranks, n_envs)
        loop.collector.seconds = self.metrics.seconds
        self.title = type(learner.options).__name__
        self.config: dict[str, Any] = {}
        """What loggers are told about the run."""
        self.record: dict[str, Any] = {}
        """What ``run.json`` holds beside the run's status."""
        self.identify: Callable[[], dict[str, Any]] = dict
        """Gives the further entries of that record which may change as the run goes."""
        self.way_on = "call the trainer's run() again"
        """What an interrupted run tells its user to do."""
        self.status: Status = "running"
        self.last_state: State | None = None
        """With no folder, the state from which the run can go on, once it has ended."""
        self._stopping = Stopping(self.ranks)
        sources = [self._envs and self._envs.source, options.eval_env]
        self._stretches = Stretches(
            learner, loop, self.metrics, self._stopping, options.recorded_keys, sources
        )
        self._context = Context(
            learner, self._envs, self.path, self.log, self._stretches.round, self._stopping
        )
        self._callbacks = Callbacks(options.callbacks, self._context)
        self._scoring = Scoring(
            self.evaluation, held_out, options, self.metrics, self._callbacks, self.checkpointer
        )
        self._vitals = Vitals(loop.trainees, self._log_every, self._eval_every)
        self._failure: dict[str, Any] = {}
        self._begun = self._has_trained = False
        self._notices: list[str] = []

    @property
    def step(self) -> int:
        return self._clock.step

    @property
    def goes_on(self) -> bool:
        return self._clock.step < self.budget and not self._stopping.is_agreed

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
        evaluation, history = self.evaluation, self.log.history
        record = {**self.record, **self._standing()}
        return Run(
            self.learner,
            self.step,
            self.status,
            self.path,
            list(evaluation.scores) if evaluation else [],
            history,
            score=self._scoring.finals[0],
            best_policy=evaluation.best if evaluation else None,
            best_score=self._scoring.finals[1],
            signal=self._stopping.signal,
            _evidence=in_memory(record, history, list(self.metrics.opening), self.path),
        )

    def stop(self) -> None:
        self._stopping.request()

    def __iter__(self) -> Iterator[Interval]:
        """Train, yielding once for each evaluation interval. Leaving early stops the run."""
        with self.running(), suppress(GeneratorExit):
            yield from self.advance()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Begins the run for ``advance``, and ends it: finished, stopped or failed."""
        shown = self.settings.progress and not self.ranks.rank
        unit = "steps" if self._envs else "updates"
        self._progress = Progress(self.budget, self.title, shown, unit)
        with ExitStack() as stack:
            self._open(stack)
            stack.callback(self._progress.close)
            try:
                self._progress.start(self.step)
                self._begin()
                yield
                self._end()
                self._show()
            except BaseException as error:
                by_signal = isinstance(error, SystemExit) and self._stopping.signal is not None
                is_cut = by_signal or isinstance(error, KeyboardInterrupt)
                self.status = "interrupted" if is_cut else "failed"
                is_sound = not (is_cut or isinstance(error, DivergedError))
                with suppress(CanterError):
                    if self._has_trained and is_sound:
                        self.learner.engine.check_finite()
                        self.checkpointer.save_policy(self.learner.policy)
                self._failure = {
                    "error": in_words(error),
                    "diverged": isinstance(error, DivergedError),
                }
                with suppress(CanterError):
                    self._write_record()
                raise

    def advance(self) -> Iterator[Interval]:
        """Rounds, until the run is over or its collector pauses."""
        while self.goes_on and self._take_stretch():
            reports = self._between_stretches()
            self._show()
            if reports:
                yield Interval(self.step, dict(self.metrics.latest), self._context.score)
            # After the caller's turn, so that what it has changed is saved too.
            self._checkpoint_if_due(reports)

    def _show(self) -> None:
        self._progress.update(self.step, self.metrics.recent_return, self._scoring.latest_mean)

    def state_dict(self) -> State:
        return {
            "learner": dict(self.learner.state_dict()),
            "loop": self.loop.state_dict(),
            "evaluation": self._scoring.state_dict(),
            "callbacks": self._callbacks.state_dict(),
            "metrics": self.metrics.state_dict(),
            "vitals": self._vitals.state_dict(),
            "log": self.log.state_dict(),
            **self._stretches.state_dict(),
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
        reasons = self.loop.load_state_dict(state["loop"])
        self._scoring.load_state_dict(state["evaluation"])
        reasons = [*reasons, *self._callbacks.load_state_dict(state["callbacks"])]
        self._stretches.load_state_dict(state)
        self.metrics.load_state_dict(state["metrics"], self.step)
        self._vitals.load_state_dict(state.get("vitals"), self.step)
        self.log.load_state_dict(state["log"])
        self._begun = True
        return reasons

    def _open(self, stack: ExitStack) -> None:
        self._notices = stack.enter_context(keeping_notices())
        if checkpoint := self.checkpointer.open(stack, not self._begun, self._experiment()):
            say_inexact(self.load_state_dict(checkpoint.state))
            checkpoint.restore(self.loop.histories)
        if not self._begun:
            self.log.load_state_dict(None)
            self.metrics.start(self.step)
        stack.callback(self.log.close)
        self.log.start(self.config, self.step)
        if self.evaluation:
            stack.callback(self.evaluation.close)
        self.status, collector = "running", self.loop.collector
        self._stopping.forget()
        self._failure = {}
        self.record["task"] = task_facts(self.learner, self.config)
        collector.paused = False
        # Only while it runs, or these would keep each other alive.
        collector.router.listener, self._scoring.on_failure = self._stretches.hear, self._rescue
        stack.callback(setattr, self._scoring, "on_failure", None)
        for trainee in self.loop.trainees:
            trainee.watcher = self._vitals.look
            stack.callback(setattr, trainee, "watcher", None)
        stack.callback(setattr, collector.router, "listener", None)
        self._write_record()

    def _experiment(self) -> dict[str, str]:
        """What a trainer that was made by hand must have again in order to resume its folder."""
        if "config" in self.record or self.settings.accept_changes or not self.checkpointer.folder:
            return {}
        described = {name: digest(value) for name, value in vars(self.learner.options).items()}
        if isinstance(data := self.loop.trainees[0].data, Dataset):
            described["the dataset"] = data.fingerprint()
        return self.record.setdefault("experiment", described)

    def _begin(self) -> None:
        self._scoring.save_best()  # a resumed run may have left a later one behind
        self._callbacks.fire("on_start")
        if not self._begun and self._eval_every:
            self._scoring.evaluate()
        elif not self.settings.eval_workers:
            self._scoring.join()  # an evaluation that failed
        self._scoring.stop_if_good_enough()
        self._stopping.vote()
        has_met_goal = self._stopping.is_agreed and self.settings.stop_at is not None
        if self._begun and has_met_goal and not self._stopping.signal:
            notice("the run has met its stop_at. To train on, raise that, or set it to none.")
        self._begun = True

    def _take_stretch(self) -> bool:
        """Rounds, until anything is due. Returns false if the last was paused on the way."""
        self._has_trained, period = True, self.settings.checkpoint_every
        periods = [self._log_every, self._eval_every, period or 0, self._vote_every]
        deadline = self.checkpointer.due_at if period is None else math.inf
        if self._callbacks.hear_every_round:
            deadline = -math.inf
        try:
            return self._stretches.take(self.budget, periods, deadline, self._context.score)
        except DivergedError as error:
            raise DivergedError(
                f"at step {self.step:,}, {error}{self.checkpointer.way_back}"
            ) from None
        except EnvError as error:
            # All is as it was before the step that failed, unless another process has gone on.
            with suppress(CanterError):
                if self.ranks.size == 1 and isinstance(self.loop.collector, Collector):
                    self._save_all(always=True)
                error.args = (f"{error}{self.checkpointer.way_back}",)
            raise

    def _between_stretches(self) -> bool:
        """Returns whether an evaluation interval has ended."""
        last, passed = self.step >= self.budget, self._stretches.passed
        self._callbacks.fire("on_round")
        if last or passed(self._log_every):
            self._write_metrics()
        if reports := last or passed(self._eval_every):
            self._scoring.evaluate()
        self._stretches.round.clear()
        return reports

    def _checkpoint_if_due(self, reported: bool) -> None:
        period, passed = self.settings.checkpoint_every, self._stretches.passed
        due = perf_counter() >= self.checkpointer.due_at if period is None else passed(period)
        if self.ranks.size > 1:
            votes = reported or passed(self._vote_every) or passed(period or 0)
            due = votes and self._stopping.vote(due)
        if due and self.goes_on:  # the end has one of its own
            self.checkpoint()

    def _end(self) -> None:
        done = self.step >= self.budget and self._stretches.boundary == self.step
        if done:
            self._scoring.join()
        untrained = self._stretches.untrained
        ended: Status = "finished" if untrained.is_learned else "untrained"
        self.status = ended if done else "interrupted" if self._stopping.signal else "stopped"
        self._save_all()
        if done:  # only now, so that a key which never came costs no training
            self._stretches.require_keys(self._context.score)
        # What follows comes after the checkpoint, so a resumed run forgets it and is unchanged.
        if self.status == "stopped":
            if self.metrics.logged_at != self.step:
                self._write_metrics()
            self._scoring.evaluate()
            self._scoring.join()
        if self.status != "interrupted":
            self._scoring.take_finals(self._has_trained)
        if self.status == "untrained":
            notice(untrained.explanation)
        for trainee in self.loop.trainees if self.status == "finished" else ():
            if not trainee.learner.engine.updates:
                notice(f"{trainee.name!r} took no update. Raise steps, or lower learning_starts.")
        self._callbacks.fire("on_end")
        self._write_record()
        if self._stopping.signal and not done and not self.ranks.rank:
            name = signal.Signals(self._stopping.signal).name
            notice(f"{name} at step {self.step:,}. To go on: {self.way_on}")

    def _interrupt(self, number: int) -> None:
        self._stopping.request(number)
        self.loop.collector.paused = self._stopping.is_agreed

    def _write_metrics(self) -> None:
        engine = self.learner.engine
        engine.diagnostics.check()
        reported = {**engine.metrics(), **self.loop.collector.metrics(), **self._vitals.drain()}
        engine.align()
        self.metrics.write_row(self.step, reported)

    def _rescue(self, error: Exception) -> None:
        """Training is sound whatever befalls an evaluation, which a resumed run takes up again."""
        if self.ranks.size == 1 and self.status == "running":
            self._stretches.round.clear()
            with suppress(CanterError):
                self._save_all(always=True)
                if isinstance(error, CanterError):
                    error.args = (f"{error}{self.checkpointer.way_back}",)

    def _save_all(self, always: bool = False) -> None:
        self.checkpoint(always)
        if self.path is None:
            self.last_state = copy.deepcopy(self.state_dict())

    def checkpoint(self, always: bool = False) -> None:
        self.learner.engine.check_finite()
        if self.path is None:
            return
        saves = self.settings.checkpoint_every != 0 or bool(self._stopping.signal) or always
        with self.metrics.timing("checkpoint"):
            if saves:
                self.checkpointer.save(self.step, self.state_dict(), self.loop.histories)
            self.checkpointer.save_policy(self.learner.policy)
            self._write_record()
        if saves:
            self._callbacks.fire("on_checkpoint")

    def _standing(self) -> dict[str, Any]:
        backend = self.learner.engine.backend
        return {"status": self.status, "step": self.step, "backend": backend, **self._failure}

    def _write_record(self) -> None:
        if self.checkpointer.folder:
            self.record["notices"] = [
                *dict.fromkeys(self.record.get("notices", []) + self._notices)
            ]
            self.checkpointer.write_record({**self.record, **self.identify(), **self._standing()})
