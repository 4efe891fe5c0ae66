"""How well a run has done, as far as it can know: against chance, its own best, and any goal.

Many symptoms are harmless where a task is solved, so they count only where this is poor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from canter.diagnosis.evidence import Evidence

LATE = 0.75
"""Where the end of a run begins."""
MIN_UPDATES = 10
MIN_STEPS = 1000
UNTRAINED = "its untrained policy"


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float
    """The mean's standard error."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate | None":
        if (count := len(values)) < 3:
            return None
        mean = sum(values) / count
        return cls(
            mean, math.sqrt(sum((x - mean) * (x - mean) for x in values) / (count - 1) / count)
        )

    def beats(self, other: "Estimate | None", errors: float = 2) -> bool:
        if other is None:
            return False
        rounding = 1e-6 * abs(other.mean)
        return self.mean - other.mean > errors * math.hypot(self.error, other.error) + rounding


class Outcome:
    def __init__(self, run: Evidence) -> None:
        self._run = run
        # A game's return may be the sum of rivals', and rewards that are learned or limited are
        # meant to trade the env's away.
        self.is_judged = not (
            run.is_game or run.setting("limits") or run.setting("env_reward") == 0
        )
        self.training = self.trained(LATE, 1)
        """The return of the latest training episodes."""
        root = math.sqrt(len(run.setting("eval_seeds") or ()) or run.setting("eval_episodes") or 10)
        spreads = dict(run.points("eval/return_std"))
        self.scores = {
            step: Estimate(mean, spreads.get(step, 0) / root)
            for step, mean in run.points("eval/return")
        }
        last = max(self.scores, default=0)
        self.score = self.scores[last] if last and last >= LATE * run.step else None
        self.is_one_task = not (run.setting("eval_env") and run.points("train/return"))
        """Whether evaluation and training can be compared."""
        self.chance, self.chance_is = (
            Estimate.of(run.chance),
            "random actions in its first episodes",
        )
        if self.chance is None and self.is_one_task and not run.setting("init"):
            self.chance, self.chance_is = self.scores.get(0), UNTRAINED
        self.chance = self.chance if self.is_judged else None

    def trained(self, start: float, end: float) -> Estimate | None:
        return Estimate.of(self._run.values("train/return", start, end))

    @cached_property
    def final(self) -> Estimate | None:
        """The better of the greedy policy and the one that explores."""
        known = [x for x in (self.training, self.score if self.is_one_task else None) if x]
        return max(known, key=lambda x: x.mean, default=None)

    @cached_property
    def is_solved(self) -> bool:
        run, goals = self._run, [self._run.facts.get("reward_threshold")]
        if run.setting("score_by") in (None, "return"):
            goals.append(run.setting("stop_at"))
        successes = run.values("eval/is_success")[-1:] or run.values("train/is_success", LATE)
        if successes and min(successes) >= 0.9:
            return True
        last = self.score or self.training
        return bool(last) and any(x is not None and last.mean >= x for x in goals)  # type: ignore[union-attr]

    @property
    def is_early(self) -> bool:
        run = self._run
        updates = max(run.of(name).updates for name in run.learners)
        return run.share_done < 0.5 or updates < MIN_UPDATES or run.step < MIN_STEPS

    @cached_property
    def has_learned(self) -> bool | None:
        """``None`` where it is too early to say, or nothing tells."""
        run, first, score = self._run, self.scores.get(0), self.score
        if self.is_early or not (self.is_judged and self.final and self.chance):
            return None
        if (training := self.training) and self._has_gained(training, self.chance):
            return True
        if score is None:
            return False
        # Noise that is correlated in time may solve a task by itself.
        is_plain = run.options.get("noise_process", "gaussian") == "gaussian"
        beats_chance = score.beats(self.chance) or not (self.is_one_task and is_plain)
        if beats_chance and first and not score.beats(first):  # an untrained policy may be lucky
            return False if training else None
        return beats_chance

    def _has_gained(self, training: Estimate, chance: Estimate) -> bool:
        """Clearly, and by enough to matter beside the spread of single episodes."""
        spread = chance.error * math.sqrt(len(self._run.chance))
        is_clear = training.beats(chance) or training.beats(self.trained(0, 0.25))
        return is_clear and training.mean - chance.mean > 0.3 * spread

    @cached_property
    def peak(self) -> tuple[int, Estimate] | None:
        """The best evaluation, if the run has since lost most of what it had gained by then."""
        floor = self.chance if self.is_one_task and self.chance else self.scores.get(0)
        if not (self.is_judged and self.score and floor) or self._run.share_done < 1:
            return None
        step, best = max(self.scores.items(), key=lambda item: item[1].mean)
        has_fallen = best.mean - self.score.mean > 0.6 * (best.mean - floor.mean)
        is_clear = all(best.beats(x, 4) for x in (self.score, floor, self.scores.get(0, floor)))
        return (step, best) if step and has_fallen and is_clear else None

    @cached_property
    def is_poor(self) -> bool:
        goal, chance, final = self._run.facts.get("reward_threshold"), self.chance, self.final
        if self.is_solved or self.has_learned is None or not (chance and final):
            return False
        is_far = goal is not None and final.mean - chance.mean < 0.25 * (goal - chance.mean)
        return not self.has_learned or is_far or self.peak is not None

    @cached_property
    def is_modest(self) -> bool:
        """Poor, or within half of chance's return. The task may allow no more than that."""
        chance, final = self.chance, self.final
        if self.has_learned is None or not (chance and final):
            return False
        return self.is_poor or final.mean - chance.mean < 0.5 * abs(chance.mean)
