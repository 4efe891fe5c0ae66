"""What a stored step would have paid under another goal, and whether it would have terminated.

Legend: B steps.
"""

from typing import Any, NamedTuple

import numpy as np

from canter.buffers.hindsight.goal_methods import (
    REWARD,
    TERMINATED,
    GoalMethod,
    goal_method,
    pays_as_computed,
)
from canter.core.errors import UsageError
from canter.core.spaces import Leaves, Space

_NUDGE = 1e-4
"""Rounding may have moved a stored goal by this share of its distance, and across a threshold."""
_ENOUGH = 10
"""This many steps that all show one thing are no chance."""


class GoalSteps(NamedTuple):
    """As they happened."""

    reached: Leaves  # [B, ...]
    wanted: Leaves  # [B, ...] before the step
    wanted_next: Leaves  # [B, ...] after it, since a goal may move on
    reward: Any  # [B]
    terminated: Any  # [B]

    def at(self, rows: Any) -> "GoalSteps":
        goals = (_at(side, rows) for side in (self.reached, self.wanted, self.wanted_next))
        return GoalSteps(*goals, self.reward[rows], self.terminated[rows])  # type: ignore[call-arg]


class Outcomes:
    """``seen`` holds counts and extremes of all the steps checked, and is kept up to date."""

    def __init__(self, env: Any, goal: Space, clip: bool, seen: dict[str, float]) -> None:
        reward, terminated = (goal_method(env, name) for name in (REWARD, TERMINATED))
        assert reward is not None
        self._reward = GoalMethod(REWARD, reward, goal)
        self._terminated = terminated and GoalMethod(TERMINATED, terminated, goal)
        self._clip, self._direct, self._seen = clip, pays_as_computed(env) and not clip, seen

    def under(self, steps: GoalSteps, goal: Leaves) -> tuple[Any, Any]:
        """[B] Rewards and terminations. What did not come from the step's own goal stays."""
        reward = self._computed(steps.reached, goal)
        ended = self._ends(steps.reached, goal, reward)
        if steps.terminated.any():
            ended[steps.terminated] |= ~self._goal_ended(steps.at(steps.terminated))
        if self._has_extras:
            reward = reward + self._own(steps)[1]
        return reward, ended

    def check_info(self, steps: GoalSteps) -> None:
        for method in filter(None, (self._reward, self._terminated)):
            method.check_info(steps.reached, steps.wanted)

    def take_in(self, steps: GoalSteps) -> None:
        """Learn how the env ends, and refuse one whose steps cannot be given another goal."""
        computed, extra = self._own(steps)
        self.check_info(steps)
        if extra.any() and not self._has_extras:
            row = np.flatnonzero(extra)[0]
            raise UsageError(
                f"the env paid {steps.reward[row]:g} for a step, but its compute_reward gives "
                f"{computed[row]:g}. For hindsight they must agree: move any shaping, scaling or "
                "penalty into compute_reward, and do not change it during the run."
            )
        there = computed == self._computed(steps.reached, steps.reached)
        distance = _distance(steps.reached, steps.wanted)
        if self._has_extras:
            self._check_extras(extra, there, distance)
        if self._terminated:
            self._check_terminated(steps)
        else:
            self._learn_endings(steps, computed, there, distance)

    @property
    def _has_extras(self) -> bool:
        """Whether what was paid beyond the goals' reward is known to have come from info."""
        return bool(self._reward.keys) and self._direct

    def _computed(self, reached: Leaves, wanted: Leaves) -> Any:
        reward = self._reward(reached, wanted)
        return np.sign(reward) if self._clip else reward

    def _own(self, steps: GoalSteps) -> tuple[Any, Any]:
        """[B] The reward for each step's own goal, and what was paid beyond it."""
        computed = self._computed(steps.reached, steps.wanted).copy()
        size = max(np.abs(computed).max(), np.abs(steps.reward).max())
        unsure = ~np.isclose(steps.reward, computed, rtol=1e-3, atol=1e-4 * size)
        for reached, wanted in _readings(steps):
            if len(rows := np.flatnonzero(unsure)):
                other = self._computed(_at(reached, rows), _at(wanted, rows))
                agrees = np.isclose(steps.reward[rows], other, rtol=1e-3, atol=1e-4 * size)
                computed[rows[agrees]], unsure[rows[agrees]] = other[agrees], False
        if self._has_extras:  # however small a penalty is
            unsure = ~np.isclose(steps.reward, computed, rtol=1e-6, atol=0)
        return computed, np.where(unsure, steps.reward - computed, 0).astype(np.float32)

    def _ends(self, reached: Leaves, wanted: Leaves, reward: Any) -> Any:
        if self._terminated:
            return self._terminated(reached, wanted) != 0
        # A goal ends the episode if its reward has only ever been paid at a termination.
        return reward >= self._seen.get("final_reward", np.inf)

    def _goal_ended(self, steps: GoalSteps) -> Any:
        """[B] Whether each step's own goal accounts for its termination."""
        if not self._terminated:
            return self._ends(steps.reached, steps.wanted, self._own(steps)[0])
        readings = [(steps.reached, steps.wanted), *_readings(steps)]
        return np.any([self._terminated(*goals) for goals in readings], 0)

    def _check_extras(self, extra: Any, there: Any, distance: Any) -> None:
        (low, high, count), (far_low, far_high, far_count) = (
            self._note("extra_there", extra[there]),
            self._note("extra_away", extra[~there]),
        )
        apart = min(count, far_count) >= _ENOUGH and (low > far_high or high < far_low)
        varied = min(len(np.unique(extra)), len(np.unique(distance))) >= _ENOUGH
        if apart or (varied and abs(np.corrcoef(extra, distance)[0, 1]) > 0.999):
            raise UsageError(
                f"what the env pays for info{sorted(self._reward.keys, key=str)} depends on the "
                "goal. For hindsight, work it out in compute_reward from the two goals."
            )

    def _check_terminated(self, steps: GoalSteps) -> None:
        assert self._terminated
        readings = [(steps.reached, steps.wanted), *_readings(steps)]
        if len(going_on := np.flatnonzero(~steps.terminated)):
            due = self._terminated(*(_at(side, going_on) for side in readings[0])) != 0
            for goals in readings[1:] if due.any() else ():
                due &= self._terminated(*(_at(side, going_on) for side in goals)) != 0
            if due.any():
                raise UsageError(
                    "the env's compute_terminated is true for a step that did not terminate. For "
                    "hindsight they must agree."
                )

    def _learn_endings(self, steps: GoalSteps, reward: Any, there: Any, distance: Any) -> None:
        terminated = steps.terminated
        best_going_on = self._note("going_on", reward[~terminated])[1]
        known = self._seen.pop("final_reward", np.inf)
        finals = np.r_[reward[terminated], known]
        if np.isfinite(best_going_on) and (above := finals[finals > best_going_on]).size:
            self._seen["final_reward"] = float(above.min())
        other = terminated & (reward < self._seen.get("final_reward", np.inf))
        ended_there = self._note("ended_there", reward[other & there])[2]
        nearest, _, ended_away = self._note("ended_away", distance[other & ~there])
        _, furthest, went_on = self._note("went_on_away", distance[~terminated & ~there])
        stayed = self._note("went_on_there", reward[~terminated & there])[2]
        on_staying = ended_there >= _ENOUGH and not ended_away and 0 < stayed < went_on
        # With one fixed goal, far from it is just a place, such as a cliff.
        sizes = _distance(steps.wanted, tuple(np.zeros_like(x) for x in steps.wanted))
        smallest, largest, _ = self._note("goal_size", sizes)
        on_straying = min(ended_away, went_on) >= _ENOUGH and nearest > furthest
        if on_staying or (on_straying and smallest < largest):
            raise UsageError(
                "the env terminates by its goal, but not just on reaching it. For hindsight, give "
                "it compute_terminated(achieved_goal, desired_goal, info)."
            )

    def _note(self, name: str, values: Any) -> tuple[float, float, float]:
        """The least, the greatest and the number of all such values so far."""
        seen, low, high = self._seen, f"{name}_low", f"{name}_high"
        seen[low] = float(values.min(initial=seen.get(low, np.inf)))
        seen[high] = float(values.max(initial=seen.get(high, -np.inf)))
        seen[name] = seen.get(name, 0) + len(values)
        return seen[low], seen[high], seen[name]


def _readings(steps: GoalSteps) -> list[tuple[Leaves, Leaves]]:
    """Other pairs of goals by which the env may have judged each step."""
    pairs = list(zip(steps.reached, steps.wanted, strict=True))
    nudged = [
        tuple((x + by * (x - y)).astype(x.dtype) if x.dtype.kind == "f" else x for x, y in pairs)
        for by in (_NUDGE, -_NUDGE)
    ]
    return [(steps.reached, steps.wanted_next), *((x, steps.wanted) for x in nudged)]


def _distance(reached: Leaves, wanted: Leaves) -> Any:
    gaps = [np.subtract(x, y, dtype=np.float64) for x, y in zip(reached, wanted, strict=True)]
    return np.linalg.norm(np.hstack([x.reshape(len(x), -1) for x in gaps]), axis=1)


def _at(leaves: Leaves, rows: Any) -> Leaves:
    return tuple(x[rows] for x in leaves)
