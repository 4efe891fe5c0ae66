"""Rules that read a run's returns. Each gives a finding, or nothing."""

import math
from statistics import fmean
from typing import Any

from canter.core.findings import Finding
from canter.diagnosis.evidence import Evidence
from canter.diagnosis.outcome import LATE, MIN_STEPS, UNTRAINED, Outcome
from canter.diagnosis.remedies import again, figure, longer, sampled


def no_reward(run: Evidence, outcome: Outcome) -> Finding | None:
    returns, scores = run.values("train/return"), run.values("eval/return")
    if not outcome.is_judged or len(returns) < 3 or run.share_done < 0.25:
        return None
    if not run.updates or run.step < MIN_STEPS:
        return None
    lengths, goal = run.values("train/length"), run.facts.get("reward_threshold")
    all_run_out = len(set(lengths)) == 1
    if len(set(returns)) == 1 and (returns[0] == 0 or (returns[0] < 0 and all_run_out)):
        seen = f"every training episode returned {figure(returns[0])}"
        if max(scores, default=returns[0]) > returns[0] + 1e-6 * abs(returns[0]):
            return None
    elif all_run_out and goal is not None and max(returns + scores) <= 0 < goal:
        seen = f"every episode ran out of time with a return of 0 or less, and {goal:g} solves it"
    else:
        return None
    evidence = (
        f"{seen}, so exploration has not met the reward in {run.step:,} steps. Reward progress, "
        "start nearer the goal, give demonstrations, or explore more widely."
    )
    return again(run, "no reward", evidence, **_wider_exploration(run))


def _wider_exploration(run: Evidence) -> dict[str, Any]:
    """Actions that are held carry an agent further than ones that cancel out."""
    length = max(run.values("train/length"), default=0)
    is_tied = run.setting("data") or run.setting("init") or run.setting("teacher")
    if is_tied or run.setting("rewards") or run.option("hindsight") or "live" in run.record:
        return _longer_budget(run)
    if length >= 40 and not run.setting("action_repeat"):
        return {"action_repeat": int(min(length // 20, 16))}
    return {"rewards": "rnd"}


def _longer_budget(run: Evidence) -> dict[str, Any]:
    return {"steps": 4 * max(run.step, run.setting("steps") or 0)}


def greedy_gap(run: Evidence, outcome: Outcome) -> Finding | None:
    greedy, exploring, chance = outcome.score, outcome.training, outcome.chance
    if not (
        greedy
        and exploring
        and chance
        and outcome.is_one_task
        and run.setting("eval_deterministic")
    ):
        return None
    before = [x for step, x in outcome.scores.items() if step >= LATE * run.step]
    gap = exploring.mean - max(x.mean for x in before)
    scale = max(abs(exploring.mean - chance.mean), 0.5 * abs(exploring.mean))
    if run.share_done < 0.5 or gap < 0.5 * scale or not exploring.beats(greedy, 4):
        return None
    if not exploring.beats(chance) and gap < 0.9 * abs(exploring.mean):
        return None  # any policy that has learned nothing may be worse than chance
    evidence = (
        f"the greedy policy scores {figure(greedy.mean)}, and the one that samples its actions in "
        f"training {figure(exploring.mean)}. It may get stuck where noise frees it, as when two "
        "states look alike. Act with deterministic=False, or add frame_stack or a memory."
    )
    return sampled(run, "greedy", evidence)


def collapse(run: Evidence, outcome: Outcome) -> Finding | None:
    if not (outcome.peak and outcome.score and (rate := run.option("lr"))):
        return None
    step, best = outcome.peak
    evidence = (
        f"eval/return was {figure(best.mean)} at step {step:,}, and fell to "
        f"{figure(outcome.score.mean)}. The best policy is kept, and smaller updates may hold it."
    )
    if kl := run.kl_option:
        halved: dict[str, Any] = {kl: (run.option(kl) or 0) / 2}
        return again(run, "collapse", evidence, **halved)
    return again(run, "collapse", evidence, lr=f"{rate / 2:.2g}:0")


def over_limit(run: Evidence, outcome: Outcome) -> Finding | None:
    """Costs swing about their limit, so it takes all of the latest evaluations to be well over."""
    limits = run.setting("limits")
    if not isinstance(limits, dict) or run.share_done < 0.5 or not run.updates:
        return None
    for key, limit in limits.items():
        name = f"eval/{key}" if run.values(f"eval/{key}", 0.6) else f"train/{key}"
        if (late := run.values(name, 0.6)) and min(late) > limit + 0.1 * abs(limit):
            evidence = (
                f"{name} has been {figure(min(late))} or more for the last two fifths of the run, "
                f"over its limit of {limit:g}. Check that a simple rule can keep to that. If so, "
                "the multiplier needs longer to enforce it."
            )
            return longer(run, "limit", evidence)
        trained = [cost for step, cost in run.points(f"eval/{key}") if step]
        if len(trained) > 2 and min(trained) > limit and run.share_done == 1:
            evidence = (
                f"eval/{key} has never come below {figure(min(trained))} since training began, so "
                f"no trained policy was within its limit of {limit:g}."
            )
            return longer(run, "limit", evidence)
    return None


def like_chance(run: Evidence, outcome: Outcome) -> Finding | None:
    final, chance = outcome.final, outcome.chance
    if outcome.has_learned is not False or not (final and chance) or final.beats(chance, 3):
        return None
    spread = chance.error * math.sqrt(len(run.chance))
    if final.mean - chance.mean > max(spread, 0.5 * abs(chance.mean)):
        return None  # too far above it for the words to be of use, however unsure
    if not (final.error or chance.error) and final.mean == chance.mean > 0:
        return None  # chance does as well as can be seen
    seen = "eval/return ended at" if final is outcome.score else "train/return has lately been"
    how = "worse than" if chance.beats(final) else "not clearly better than"
    check = "that the policy sees what the reward depends on, and that a simple rule scores more"
    if run.setting("teacher"):
        check = "that the teacher scores more, with canter eval"
    elif run.has_own_code:
        check = f"whether the built-in algorithm and networks learn; if not, {check}"
    evidence = (
        f"{seen} {figure(final.mean)} (standard error {figure(final.error, 3)}) after "
        f"{run.step:,} steps, {how} the {figure(chance.mean)} ({figure(chance.error, 3)}) of "
        f"{outcome.chance_is}. Check {check}. If all is well, it may need longer."
    )
    return again(run, "random", evidence, **_longer_budget(run))


def still_improving(run: Evidence, outcome: Outcome) -> Finding | None:
    if run.record.get("status") != "finished" or not outcome.has_learned:
        return None
    # Training's return also rises as exploration fades, when the policy has long stood still.
    is_scored = len(outcome.scores) > 4 and outcome.score and outcome.score.beats(outcome.chance)
    is_scored = is_scored or (len(outcome.scores) > 4 and not outcome.is_one_task)
    seen = _rising_scores(run, outcome) if is_scored else _rising_returns(outcome)
    return longer(run, "improving", f"it was still improving at its end: {seen}.") if seen else None


def _rising_scores(run: Evidence, outcome: Outcome) -> str | None:
    last, scores = outcome.score, outcome.scores
    start = outcome.chance if outcome.is_one_task else scores.get(0)
    if not (last and start and last.beats(start)):
        return None
    if not last.error and any(x.error for x in scores.values()):
        return None  # every episode has come to the same return, which looks like the most
    earlier, lately = (
        max((x.mean for step, x in scores.items() if step <= end * run.step), default=last.mean)
        for end in (0.65, 0.85)
    )
    gain, rates = last.mean - start.mean, run.values("schedule/lr") or [1]
    before, late = run.values("train/return", 0.5, 0.8), run.values("train/return", 0.8)
    if last.mean - earlier < 0.2 * gain or (before and late and fmean(late) <= fmean(before)):
        return None
    if last.mean - lately < 0.05 * gain:
        # A rate that has run down ends progress too. Training then tells whether there was more.
        is_rising = (
            before and late and fmean(late) - fmean(before) > 0.2 * (fmean(late) - start.mean)
        )
        if not (is_rising and rates[-1] < 0.2 * rates[0] and max(late) < last.mean - 0.1 * gain):
            return None
    whose = outcome.chance_is if outcome.is_one_task else UNTRAINED
    return (
        f"eval/return rose from {figure(earlier)} to {figure(last.mean)} in the last third of the "
        f"run, against {figure(start.mean)} for {whose}"
    )


def _rising_returns(outcome: Outcome) -> str | None:
    before, late, start = outcome.trained(0.6, 0.8), outcome.trained(0.8, 1), outcome.chance
    if not (before and late and start and late.beats(before) and late.beats(start)):
        return None
    if late.mean - before.mean < 0.2 * (late.mean - start.mean):
        return None
    return (
        f"train/return rose from {figure(before.mean)} to {figure(late.mean)} between the last two "
        f"fifths of the run, against {figure(start.mean)} for {outcome.chance_is}"
    )
