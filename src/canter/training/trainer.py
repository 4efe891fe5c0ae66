"""The loop that all trainers share: rounds, with evaluation, logging and checkpoints between."""

import copy
import math
import os
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any

import numpy as np
import torch

from canter.core.batches import Episode
from canter.core.errors import CanterError, DivergedError, EnvError, UsageError, notice
from canter.core.protocols import History, Learner, State
from canter.core.scores import Score
from canter.runs import Checkpoints, Progress, RunFolder, RunLog, make_loggers
from canter.training.callbacks import Callbacks, Context
from canter.training.collector import Collector
from canter.training.meter import Meter
from canter.training.results import Interval, Run, Status
from canter.training.scoreboard import Scoreboard, episode_metrics
from canter.training.settings import TrainerSettings, default_intervals
from canter.training.signals import catching_signals

CHECKPOINT_SECONDS = 20.0
CHECKPOINT_SHARE = 0.01
"""By default, checkpoints are spaced so that they take at most this share of the time."""


class Trainer:
    """A subclass supplies ``_round``. ``settings`` are those of ``TrainerSettings``."""

    unit = "steps"

    def __init__(
        self,
        learner: Learner,
        collector: Collector | None,
        *,
        out: str | os.PathLike[str] | RunFolder | None = None,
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
            Scoreboard(learner.policy, options, self._eval_every > 0) if evaluates else None
        )
        self._owns_folder = out is not None and not isinstance(out, RunFolder)
        self.folder = out if out is None or isinstance(out, RunFolder) else RunFolder(out)
        self.checkpoints = (
            Checkpoints(self.folder, options.keep_checkpoints) if self.folder else None
        )
        game = collector and collector.envs.spec.game
        keys = (*options.recorded_keys, *(game.return_keys if game else ()))
        self.log = RunLog(self.folder, make_loggers(options.loggers, self.folder), keys)
        self.meter = Meter()
        self.title = type(learner.options).__name__
        self.config: dict[str, Any] = {}
        """What loggers are told about the run."""
        self.record: dict[str, Any] = {}
        """What ``run.json`` holds beside the run's status."""
        self.status: Status = "running"
        self.last_state: State | None = None
        """With no folder, the state from which the run can go on, once it has ended."""
        self._context = Context(self)
        self._callbacks = Callbacks(options.callbacks, self._context)
        self._latest: dict[str, float] = {}
        self._latest_score: float | None = None
        self._boundary = self.step  # where the last round ended
        self._begun = self._stopping = False
        self._signal: int | None = None
        self._finals: tuple[Score | None, Score | None] = (None, None)
        self._saved_at = self._logged_at = -1
        self._checkpoint_due = math.inf
        if collector is not None:
            collector.on_episodes, collector.seconds = self._on_episodes, self.meter.seconds

    @property
    def step(self) -> int:
        return self._clock.step

    def run(self) -> Run:
        """Train to the end. SIGINT, SIGTERM and SIGUSR1 checkpoint and stop."""
        with catching_signals(self._interrupt):
            for _ in self:
                pass
        board = self.scoreboard
        return Run(
            self.learner,
            self.step,
            self.status,
            self.folder.path if self.folder else None,
            list(board.scores) if board else [],
            self.log.history,
            score=self._finals[0],
            best_policy=board.best if board else None,
            best_score=self._finals[1],
            signal=self._signal,
        )

    def stop(self) -> None:
        self._stopping = True

    def __iter__(self) -> Iterator[Interval]:
        """Train, yielding once for each evaluation interval. Leaving early stops the run."""
        progress = Progress(self.budget, self.title, self.settings.progress, self.unit)
        with ExitStack() as stack:
            self._open(stack)
            stack.callback(progress.close)
            try:
                progress.start(self.step)
                self._begin()
                with suppress(GeneratorExit):
                    while self.step < self.budget and not self._stopping and self._take_round():
                        reports = self._between_rounds()
                        progress.update(self.step, self.meter.recent_return, self._latest_score)
                        if reports:
                            yield Interval(self.step, dict(self._latest), self._context.score)
                self._end()
                progress.update(self.step, self.meter.recent_return, self._latest_score)
            except BaseException as error:
                self.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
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
            "collector": self.collector and self.collector.state_dict(),
            "scoreboard": self.scoreboard and self.scoreboard.state_dict(),
            "callbacks": self._callbacks.state_dict(),
            "meter": self.meter.state_dict(),
            "log": self.log.state_dict(),
            "boundary": self._boundary,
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
                "options and factories that the run began with."
            ) from None
        reasons = self.collector.load_state_dict(state["collector"]) if self.collector else []
        if self.scoreboard and state["scoreboard"]:
            self.scoreboard.load_state_dict(state["scoreboard"])
            self._context.score = (self.scoreboard.scores or [None])[-1]  # type: ignore[list-item]
        self._callbacks.load_state_dict(state["callbacks"])
        self.meter.load_state_dict(state["meter"], self.step)
        self.log.load_state_dict(state["log"])
        self._boundary, self._begun = state["boundary"], True
        return reasons

    def _round(self) -> bool:
        """Collect and update. Returns false if the collector was paused before it was done."""
        raise NotImplementedError

    def _open(self, stack: ExitStack) -> None:
        if self.folder and self._owns_folder:
            self.folder.lock()
            stack.callback(self.folder.unlock)
            if self.folder.exists and not self._begun:
                raise UsageError(f"{self.folder.path} already holds a run. Choose another out=.")
        if not self._begun:
            self.log.load_state_dict(None)
            self.meter.start(self.step)
        stack.callback(self.log.close)
        self.log.start(self.config, self.step)
        if self.scoreboard:
            stack.callback(self.scoreboard.close)
        self.status, self._stopping, self._signal = "running", False, None
        if self.collector:
            self.collector.paused = False
        self._checkpoint_due = perf_counter() + CHECKPOINT_SECONDS
        self._write_record()

    def _begin(self) -> None:
        self._save_best()  # a resumed run may have left a later one behind
        self._callbacks.fire("on_start")
        if not self._begun and self._eval_every:
            self._evaluate()
        self._stop_if_good_enough()
        if (
            self._begun
            and self._stopping
            and not self._signal
            and self.settings.stop_at is not None
        ):
            notice("the run has met its stop_at. To train on, raise that, or set it to none.")
        self._begun = True

    def _take_round(self) -> bool:
        try:
            return self._round()
        except DivergedError as error:
            raise DivergedError(f"at step {self.step:,}, {error}{self._way_back()}") from None
        except EnvError as error:
            # All is as it was before the step that failed, so nothing has to be lost.
            with suppress(CanterError):
                self._checkpoint()
                error.args = (f"{error}{self._way_back()}",)
            raise

    def _way_back(self) -> str:
        saved = self.folder is not None and self._saved_at >= 0
        return f" The checkpoint at step {self._saved_at:,} is good." if saved else ""

    def _between_rounds(self) -> bool:
        before, step = self._boundary, self.step
        self._boundary, last = step, step >= self.budget
        self._callbacks.fire("on_round")
        if last or step // self._log_every > before // self._log_every:
            self._write_metrics()
        every = self._eval_every
        reports = last or (every > 0 and step // every > before // every)
        if reports:
            self._evaluate()
        period = self.settings.checkpoint_every
        if period is None:
            due = perf_counter() >= self._checkpoint_due
        else:
            due = period > 0 and step // period > before // period
        if due and not last and not self._stopping:  # the end has a checkpoint of its own
            self._checkpoint()
        return reports

    def _end(self) -> None:
        done = self.step >= self.budget and self._boundary == self.step
        if done:
            self._join()
        self.status = "finished" if done else "interrupted" if self._signal else "stopped"
        self._checkpoint()
        if self.folder is None:
            self.last_state = copy.deepcopy(self.state_dict())
        # What follows comes after the checkpoint, so a resumed run forgets it and is unchanged.
        if self.status == "stopped":
            if self._logged_at != self.step:
                self._write_metrics()
            self._evaluate()
            self._join()
        if self.scoreboard and self.status != "interrupted":
            with self.meter.timing("evaluation"):
                self._finals = last, best = self.scoreboard.final_scores()
            self.log.final("last", last)
            self.log.final("best", best)
        if done and not self.learner.engine.updates:
            notice("the run ended before its first update. Raise steps, or lower learning_starts.")
        self._callbacks.fire("on_end")
        self._write_record()
        if self._signal and not done:
            again = (
                f"canter resume {shlex.quote(str(self.folder.path))}"
                if self.folder
                else "canter.resume(run)"
            )
            notice(f"{signal.Signals(self._signal).name} at step {self.step:,}. To go on: {again}")

    def _interrupt(self, number: int) -> None:
        self._signal, self._stopping = number, True
        if self.collector:
            self.collector.paused = True

    def _on_episodes(self, episodes: Sequence[Episode]) -> None:
        self.log.episodes(self.step, episodes)
        self.meter.add(episodes)

    def _write_metrics(self) -> None:
        self.learner.engine.diagnostics.check()
        exploration = self.collector.metrics() if self.collector else {}
        metrics = {**self.meter.drain(self.step), **self.learner.engine.metrics(), **exploration}
        self._logged_at = self.step
        self._log(self.step, metrics)

    def _log(self, step: int, metrics: dict[str, float]) -> None:
        self._latest.update(metrics)
        self.log.metrics(step, metrics)

    def _evaluate(self) -> None:
        """Background work is joined at fixed steps: when the next evaluation is submitted."""
        if self.scoreboard is None or self.scoreboard.has(self.step):
            return
        self._join()
        with self.meter.timing("evaluation"):
            self.scoreboard.submit()
        # A run must stop at the same step with any number of workers.
        if not self.settings.eval_workers or self.settings.stop_at is not None:
            self._join()

    def _join(self) -> None:
        if self.scoreboard is None:
            return
        best = self.scoreboard.best
        with self.meter.timing("evaluation"):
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
        if self.folder and self.scoreboard and self.scoreboard.best:
            self.scoreboard.best.save(self.folder.best)

    def _checkpoint(self) -> None:
        self.learner.engine.check_finite()
        if self.folder is None or self.checkpoints is None:
            return
        began, saves = perf_counter(), self.settings.checkpoint_every != 0 or bool(self._signal)
        with self.meter.timing("checkpoint"):
            if saves:
                self.checkpoints.save(self.step, self.state_dict(), self.histories)
                self._saved_at = self.step
            self.learner.policy.save(self.folder.policy)
            self._write_record()
        now = perf_counter()
        self._checkpoint_due = now + max(CHECKPOINT_SECONDS, (now - began) / CHECKPOINT_SHARE)
        if saves:
            self._callbacks.fire("on_checkpoint")

    def _write_record(self, **more: Any) -> None:
        if self.folder:
            backend = self.learner.engine.backend
            state = {"status": self.status, "step": self.step, "backend": backend}
            self.folder.write_record({**self.record, **state, **more})
