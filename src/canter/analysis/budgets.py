"""One score for each run on an env, all taken at the same budget."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from canter.analysis.phrases import counted, listed
from canter.analysis.reading import EVALUATIONS, LOGGED, TRAINING, StoredRun
from canter.analysis.statistics import Floats

HELD_OUT = "held-out"
At = int | Literal["end"] | None
"""The step to compare at: a given one, each run's last, or the usual."""
_BEST_EVALUATION = "best evaluation"
_FALLBACKS = {
    EVALUATIONS: "the periodic evaluations",
    _BEST_EVALUATION: "the best periodic evaluation, which is biased in its favour",
    TRAINING: "the latest training episodes, which include exploration",
}


class Scored(NamedTuple):
    run: StoredRun
    value: float
    source: str


@dataclass(frozen=True)
class EnvScores:
    """The groups on one env, and the budget at which they are compared."""

    step: int
    groups: dict[str, list[Scored]]
    at_ends: bool = False
    """Whether each run has its final score instead. ``step`` is then the furthest of those."""

    def step_of(self, group: str) -> int:
        return min(s.run.reach for s in self.groups[group]) if self.at_ends else self.step

    @property
    def scored(self) -> list[Scored]:
        return [scored for group in self.groups.values() for scored in group]

    def scores(self, group: str) -> Floats:
        return np.array([scored.value for scored in self.groups[group]])


def score_env(
    env: str,
    groups: Mapping[str, Sequence[StoredRun]],
    *,
    best: bool,
    at: At,
    sign: int,
    warnings: list[str],
) -> EnvScores | None:
    """Score the runs at one step, warning of each departure from a held-out final score."""
    everyone = [run for runs in groups.values() for run in runs]
    measured = [run for run in everyone if len(run.curve.steps) or (run.ended and run.held_out)]
    # A run that has only just started would pull the comparison back to the untrained policies.
    started = {run for run in measured if run.reach > 0} or set(measured)
    if at == "end":
        step = max((run.reach for run in started), default=0)
    else:
        step = _usual_step(groups.values(), started) if at is None else at
    scored: dict[str, list[Scored]] = {}
    for name, runs in groups.items():
        steps = {run: run.reach if at == "end" and run in started else step for run in runs}
        results = {run: _score(run, x, best, sign) for run, x in steps.items() if run.reach >= x}
        kept = [s for s in results.values() if s is not None and math.isfinite(s.value)]
        if kept:
            scored[name] = kept
        if left := [run for run in runs if all(run is not s.run for s in kept)]:
            warnings.append(_left_out(f"{name} on {env}", left, step, results))
    if not scored:
        return None
    on_env = EnvScores(step, scored, at == "end")
    warnings.extend(_caveats(env, on_env.scored, step, at, best))
    return on_env


def _usual_step(groups: Iterable[Sequence[StoredRun]], started: set[StoredRun]) -> int:
    """The furthest that half of each group has reached: one early crash should not decide it.

    Nor should a group that has only crashed, which says nothing about the others.
    """
    begun = [own for runs in groups if (own := [run for run in runs if run in started])]
    sound = [runs for runs in begun if any(run.status != "failed" for run in runs)] or begun
    return min((sorted(run.reach for run in x)[len(x) // 2] for x in sound), default=0)


def _score(run: StoredRun, step: int, best: bool, sign: int) -> Scored | None:
    at_end = run.ended and step >= (run.step if run.met_target else run.reach)
    # A run that was given more steps keeps its old final scores until it ends again.
    if at_end and (policy := "best" if best else "last") in run.held_out:
        return Scored(run, run.held_out[policy], HELD_OUT)
    steps, values = run.curve
    if not len(steps):
        # With no periodic evaluation to choose by, the best policy is the last one.
        return Scored(run, run.held_out["last"], HELD_OUT) if at_end and run.held_out else None
    if not at_end and step < steps[0]:
        return None
    value = float(values[-1] if at_end else np.interp(step, steps, values))
    if best and run.source == EVALUATIONS:
        so_far = [value, *values[steps <= step].tolist()]
        return Scored(run, max(so_far, key=lambda x: sign * x), _BEST_EVALUATION)
    if at_end and "last" in run.held_out:
        return Scored(run, run.held_out["last"], HELD_OUT)
    return Scored(run, value, run.source)


def _left_out(
    where: str, runs: Sequence[StoredRun], step: int, results: Mapping[StoredRun, Scored | None]
) -> str:
    def why(run: StoredRun) -> str:
        if results.get(run) is not None:
            return "its score is not finite"
        if run.problems and not len(run.curve.steps):
            return f"{run.status}, with a damaged file"
        if not run.held_out and not len(run.curve.steps):
            lack = "did not log this metric" if run.source == LOGGED else "never evaluated"
            return f"{run.status}, {lack}"
        return f"{run.status}, scored up to step {run.reach:,}" if run.reach else run.status

    message = (
        f"{where} leaves out {counted(len(runs), 'run')} with no score"
        f"{f' at step {step:,}' if step else ''}: "
        f"{listed(f'seed {run.seed} ({why(run)})' for run in runs)}."
    )
    if any(run.status == "failed" or results.get(run) is not None for run in runs):
        message += " Leaving out failures flatters a group."
    elif any(run.reach > step and run.held_out for run in runs):
        message += " To compare final policies, pass at='end', or --at end."
    return message


def _budgets(env: str, runs: Sequence[StoredRun], step: int, at: At) -> Iterator[str]:
    budgets, is_common = sorted({run.budget for run in runs}), at != "end"
    if unfinished := [run for run in runs if not run.complete]:
        statuses = [run.status for run in unfinished]
        kinds = ", ".join(f"{statuses.count(kind)} {kind}" for kind in sorted(set(statuses)))
        compared = f" All runs are compared at step {step:,}." * is_common
        yield f"{env} has {counted(len(unfinished), 'unfinished run')} ({kinds}).{compared}"
    if len(budgets) > 1:
        yield f"Runs on {env} have unequal budgets ({budgets[0]:,} to {budgets[-1]:,} steps). " + (
            f"All are compared at step {step:,}, where a longer run's schedules have not run out. "
            "To compare their final policies, pass at='end', or --at end."
            if is_common
            else "Each is scored at its own end."
        )
    elif at is None and not unfinished and budgets != [step]:
        yield f"Runs on {env} are compared at step {step:,}, as far as one group got."


def _caveats(env: str, scored: list[Scored], step: int, at: At, best: bool) -> list[str]:
    runs = [s.run for s in scored]
    caveats = list(_budgets(env, runs, step, at))
    if early := [run.step for run in runs if run.met_target and run.step < min(step, run.budget)]:
        caveats.append(
            f"{counted(len(early), 'run')} on {env} met stop_at, the first at step {min(early):,}. "
            "The score at the stop stands for the whole budget."
        )
    if best and (untrained := [run for run in runs if run.best_step == 0]):
        caveats.append(
            f"In {len(untrained)} of {counted(len(runs), 'run')} on {env}, the best policy is the "
            "untrained one."
        )
    for source in sorted({s.source for s in scored} - {HELD_OUT, LOGGED}):
        fallen = [s.run for s in scored if s.source == source]
        caveats.append(
            f"{len(fallen)} of {counted(len(runs), 'run')} on {env} had no held-out score"
            f"{' for the best policy' * best}{f' at step {step:,}' * (at != 'end')}. Used instead: "
            f"{_FALLBACKS[source]}."
        )
    from_curves = [s.run for s in scored if s.source != HELD_OUT and not s.run.met_target]
    gaps = [np.abs(run.curve.steps - step).min() for run in from_curves]
    if max(gaps, default=0) > 0.05 * step and at != "end":
        caveats.append(
            f"Some runs on {env} were not measured within {max(gaps):,.0f} steps of step {step:,}. "
            "Their scores are interpolated, or carried on from their last measurement."
        )
    return caveats
