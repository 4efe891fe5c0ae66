"""The rules, in the order of causes before their effects."""

import os
from collections.abc import Callable
from typing import Any

from canter.core.errors import UsageError
from canter.core.findings import Finding
from canter.diagnosis import learners, returns
from canter.diagnosis.evidence import Evidence, stored
from canter.diagnosis.outcome import Outcome
from canter.diagnosis.remedies import following
from canter.storage.files import FilePath
from canter.tracking import RunFolder

Rule = Callable[[Evidence, Outcome], Finding | None]

_OF_A_LEARNER: tuple[Rule, ...] = (
    learners.too_little_noise,
    learners.rate_too_high,
    learners.rate_too_low,
    learners.policy_frozen,
    learners.entropy_dominates,
    learners.critic_diverges,
    learners.dead_units,
    learners.saturation,
    learners.entropy_collapse,
    learners.critic_explains_nothing,
    learners.unlike_teacher,
)
_OF_THE_RUN: tuple[Rule, ...] = (
    returns.greedy_gap,
    returns.collapse,
    returns.like_chance,
    returns.still_improving,
)
_NEED_TIME = ("random", "limit")


def diagnose(run: Any) -> list[Finding]:
    """What is wrong with a ``Run``, or with the run in a folder, the most likely cause first.

    A healthy run has no findings. Nothing is played or trained.
    """
    if not isinstance(run, str | os.PathLike):
        if not isinstance(evidence := getattr(run, "_evidence", None), Evidence):
            raise UsageError(
                f"cannot diagnose a {type(run).__name__}. Pass what canter.train returned, or a "
                "run's folder."
            )
        return findings_in(evidence)
    folder = RunFolder(run)
    if not folder.exists:
        raise UsageError(
            f"{folder.path} holds no run. Give a folder with a run.json, or for all the runs "
            "under one, use canter status or canter.report(folder).findings."
        )
    return stored_findings(run)


def stored_findings(folder: FilePath) -> list[Finding]:
    """Those of the run in a folder, which may be under way. One that has not begun has none."""
    files = RunFolder(folder)
    return findings_in(stored(files)) if files.record.exists() else []


def findings_in(run: Evidence) -> list[Finding]:
    outcome = Outcome(run)
    found = [learners.failure(run, outcome)]
    if not outcome.is_solved:
        each = [run.of(name) for name in run.learners]
        # With no reward to learn from, whatever else is amiss follows from that.
        if starved := returns.no_reward(run, outcome):
            found.append(starved)
        else:
            found += [rule(own, outcome) for rule in _OF_A_LEARNER for own in each]
            found += [rule(run, outcome) for rule in _OF_THE_RUN]
    kept = [finding for finding in (*found, returns.over_limit(run, outcome)) if finding]
    # Training for longer is no remedy while something else holds the run back.
    return kept[:1] + [following(kept[0], x) if x.topic in _NEED_TIME else x for x in kept[1:]]


def unchecked(folder: FilePath) -> str:
    """What a diagnosis of that run has not looked at, and why."""
    outcome = Outcome(stored(RunFolder(folder)))
    if outcome.is_solved:
        return "It has reached its goal, or 90% successes, so it was not checked for faults."
    if not outcome.is_judged:
        return "With limits, several agents or no env reward, only a report can judge its return."
    return "It is too early to judge its return." * outcome.is_early
