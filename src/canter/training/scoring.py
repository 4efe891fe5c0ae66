"""A run's evaluations: when each is joined, where its score goes, and which policy is the best."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from canter.config.trainer_settings import TrainerSettings
from canter.core.errors import notice
from canter.core.protocols import State
from canter.core.scores import Score
from canter.evaluation.periodic import PeriodicEvaluation, episode_metrics
from canter.training.callbacks import Callbacks
from canter.training.checkpointing import Checkpointer
from canter.training.metrics import Metrics
from canter.training.offline import HeldOut


class Scoring:
    """With no ``evaluation``, it reports only the losses on what is ``held_out``, if anything."""

    def __init__(
        self,
        evaluation: PeriodicEvaluation | None,
        held_out: HeldOut,
        settings: TrainerSettings,
        metrics: Metrics,
        callbacks: Callbacks,
        checkpointer: Checkpointer,
    ) -> None:
        self.evaluation, self._held_out, self._settings = evaluation, held_out, settings
        self._metrics, self._callbacks, self._checkpointer = metrics, callbacks, checkpointer
        self._context = callbacks.context
        self.latest_mean: float | None = None
        self.finals: tuple[Score | None, Score | None] = (None, None)
        """Of the last policy and of the best, on the held-out seeds."""
        self.on_failure: Callable[[Exception], None] | None = None

    def evaluate(self) -> None:
        """Background work is joined at fixed steps: when the next evaluation is submitted."""
        step = self._context.step
        with self._metrics.timing("evaluation"):
            if losses := self._held_out.losses():
                self._metrics.write(step, losses)
        if self.evaluation is None or self.evaluation.has(step):
            return
        self.join()
        with self._evaluating():
            self.evaluation.submit()
        # A run must stop at the same step with any number of workers.
        if not self._settings.eval_workers or self._settings.stop_at is not None:
            self.join()

    def join(self) -> None:
        if self.evaluation is None:
            return
        best = self.evaluation.best
        with self._evaluating():
            scores = self.evaluation.join()
        if self.evaluation.best is not best:
            self.save_best()
        for score in scores:
            metrics = episode_metrics("eval", score)
            metrics.update({"eval/return_std": score.std, "eval/capped": score.capped})
            self._metrics.log.evaluation(score)
            self._metrics.write(score.step, metrics)
            self._context.score, self.latest_mean = score, score.mean
            self._callbacks.fire("on_evaluation")
        self.stop_if_good_enough()

    def take_finals(self, trained: bool) -> None:
        if self.evaluation:
            with self._metrics.timing("evaluation"):
                self.finals = last, best = self.evaluation.final_scores()
            self._metrics.log.final(last, best, trained=trained)
            self._say_if_over_limits(self.evaluation, best)

    def _say_if_over_limits(self, evaluation: PeriodicEvaluation, best: Score) -> None:
        limits = (self._settings.limits or {}).items()
        over = [f"{k} is {best.value(k):.4g}, over {x:g}" for k, x in limits if best.value(k) > x]
        if evaluation.best_excess:
            found = f" On held-out episodes its {' and '.join(over)}." if over else ""
            notice(
                f"no policy was within the limits, so the best is the one that came nearest.{found}"
            )
        elif limits and not best.step and len(evaluation.scores) > 1:
            notice("within the limits, no policy did better than the first. Train for longer.")
        elif over:
            notice(
                f"the best policy was within the limits, but on held-out episodes its "
                f"{' and '.join(over)}."
            )

    def stop_if_good_enough(self) -> None:
        goal, scores = self._settings.stop_at, self.evaluation.scores if self.evaluation else []
        if goal is None or not (self.evaluation and scores) or self.evaluation.excess(scores[-1]):
            return
        if scores[-1].value(self._settings.score_by) >= goal:
            self._context.stop()

    def save_best(self) -> None:
        self._checkpointer.save_policy(self.evaluation and self.evaluation.best, best=True)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        try:
            with self._metrics.timing("evaluation"):
                yield
        except Exception as error:
            if self.on_failure:
                self.on_failure(error)
            raise

    def state_dict(self) -> State | None:
        return self.evaluation.state_dict() if self.evaluation else None

    def load_state_dict(self, state: State | None) -> None:
        if self.evaluation and state:
            self.evaluation.load_state_dict(state)
            self._context.score = self.evaluation.scores[-1] if self.evaluation.scores else None
