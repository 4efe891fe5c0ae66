"""A run's evaluations: those in flight, those done, and the best policy so far."""

import math
from typing import Any

from canter.config.trainer_settings import TrainerSettings
from canter.core.protocols import State
from canter.core.scores import Score
from canter.core.seeds import HELD_OUT_SEEDS, SELECTION_SEEDS
from canter.evaluation.evaluator import Evaluator, snapshot
from canter.policies.policy import Policy


def episode_metrics(prefix: str, score: Score) -> dict[str, float]:
    means = {f"{prefix}/{key}": score.value(key) for key in score.info}
    return {
        **means,
        f"{prefix}/return": score.mean,
        f"{prefix}/length": float(score.lengths.mean()),
    }


class PeriodicEvaluation:
    def __init__(self, policy: Policy, settings: TrainerSettings, periodic: bool) -> None:
        self.scores: list[Score] = []
        self.best: Policy | None = None
        self.best_value, self.best_excess = -math.inf, 0.0
        self._policy, self._settings = policy, settings
        self._in_flight: list[Policy] = []
        self._submitted = 0
        self._evaluator: Evaluator | None = None
        count = len(settings.eval_seeds or ()) or settings.eval_episodes
        self._held_out = list(HELD_OUT_SEEDS[:count])
        # With a single evaluation nothing is selected, so that one can be the held-out one.
        self.seeds = list(
            settings.eval_seeds or (SELECTION_SEEDS[:count] if periodic else self._held_out)
        )
        self._selects = periodic

    def submit(self) -> None:
        self._in_flight.append(snapshot(self._policy))
        self._send()

    def join(self) -> list[Score]:
        """Wait for the evaluations in flight, and take them into account."""
        self._send()
        scores = self._evaluator.wait() if self._evaluator else []
        for policy, score in zip(self._in_flight, scores, strict=True):
            value = score.value(self._settings.score_by)
            excess = self.excess(score)
            # Of equal scores the later wins: it has been trained for longer.
            if self.best is None or (-excess, value) >= (-self.best_excess, self.best_value):
                self.best, self.best_value, self.best_excess = policy, value, excess
        self.scores += scores
        self._in_flight, self._submitted = [], 0
        return scores

    def excess(self, score: Score) -> float:
        """By how much it is over the limits, in shares of each. Within them all, 0."""
        limits = (self._settings.limits or {}).items()
        return sum(max(score.value(key) - x, 0) / (abs(x) or 1) for key, x in limits)

    def has(self, step: int) -> bool:
        taken = [score.step for score in self.scores[-1:]]
        return step in (*taken, *(policy.clock.step for policy in self._in_flight))

    def final_scores(self) -> tuple[Score, Score]:
        """The last policy and the best, on seeds that played no part in choosing either."""
        assert self.best is not None
        if not self._selects and len(self.scores) == 1:
            return self.scores[0], self.scores[0]
        same = self.best.clock.step == self._policy.clock.step
        for policy in [self._policy] if same else [self._policy, self.best]:
            self._open().submit(policy, policy.clock.step, self._held_out)
        scores = self._open().wait()
        return scores[0], scores[-1]

    def close(self) -> None:
        if self._evaluator is not None:
            self._evaluator.close()
        self._evaluator, self._submitted = None, 0

    def state_dict(self) -> State:
        return {
            "scores": [score.to_json() for score in self.scores],
            "best": self.best and _stored(self.best),
            "best_value": self.best_value,
            "in_flight": [_stored(policy) for policy in self._in_flight],
        }

    def load_state_dict(self, state: State) -> None:
        self.close()
        self.scores = [Score.from_json(score) for score in state["scores"]]
        self.best, self.best_value = (
            state["best"] and self._revive(state["best"]),
            state["best_value"],
        )
        at_best = [x for x in self.scores if self.best and x.step == self.best.clock.step]
        self.best_excess = self.excess(at_best[-1]) if at_best else 0.0
        self._in_flight = [self._revive(stored) for stored in state["in_flight"]]

    def _open(self) -> Evaluator:
        settings = self._settings
        self._evaluator = self._evaluator or Evaluator(
            settings.eval_env,
            seeds=self.seeds,
            workers=settings.eval_workers,
            deterministic=settings.eval_deterministic,
            max_steps=settings.eval_max_steps,
            info_keys=settings.recorded_keys,
            transitions=settings.eval_transitions,
            opponent=settings.eval_opponent,
            worker_timeout=settings.worker_timeout,
        )
        return self._evaluator

    def _send(self) -> None:
        for policy in self._in_flight[self._submitted :]:
            self._open().submit(policy, policy.clock.step)
            self._submitted += 1

    def _revive(self, stored: dict[str, Any]) -> Policy:
        policy = snapshot(self._policy)
        policy.load_weights(stored["weights"])
        policy.clock.step, policy.clock.budget = stored["step"], stored["budget"]
        return policy


def _stored(policy: Policy) -> State:
    clock = policy.clock
    return {"step": clock.step, "budget": clock.budget, "weights": dict(policy.state_dict())}
