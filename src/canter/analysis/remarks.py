"""Warnings about the runs themselves: too few seeds, nothing learned, and their own notices."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from canter.analysis.budgets import EnvScores
from canter.analysis.groups import Groups, settings_of
from canter.analysis.phrases import listed
from canter.analysis.reading import StoredRun
from canter.analysis.result_files import NO_SERIES

ENOUGH_SEEDS = 10

# By number of seeds, on one env, from benchmarks/interval_coverage.py: the lowest and the highest
# coverage of the 95% interval, and how often two equal groups appear to differ, in percent.
_MEASURED = {2: (46, 52, 32), 3: (70, 75, 19), 5: (83, 90, 9)}


def too_few_seeds(by_env: Mapping[str, EnvScores]) -> str | None:
    counts = {
        f"{group} on {env}": len(runs)
        for env, on_env in by_env.items()
        for group, runs in on_env.groups.items()
    }
    fewest = min(counts.values(), default=ENOUGH_SEEDS)
    if fewest >= ENOUGH_SEEDS:
        return None
    worst = [name for name, count in counts.items() if count == fewest]
    where = "" if len(worst) == len(counts) else f" for {listed(worst)}"
    remedy = f"Train {ENOUGH_SEEDS} or more."
    if fewest == 1:
        return (
            f"Too few seeds to tell: 1{where}. One seed gives no interval, and any difference "
            f"may be luck. {remedy}"
        )
    seeds = max(count for count in _MEASURED if count <= fewest)
    low, high, alarms = _MEASURED[seeds]
    return (
        f"Too few seeds to tell: {fewest}{where}. In simulations with {seeds} seeds on one env, a "
        f"95% interval held the true value {low}% to {high}% of the time, and two equal groups "
        f"appeared to differ {alarms}% of the time. {remedy}"
    )


def untrained_runs(groups: Groups) -> list[str]:
    return [
        f"{name} on {env} learned nothing with {_seeds(untrained)}: the budget ended before an "
        "update could change the policy. The score is that of the untrained policy."
        for env, members in groups.items()
        for name, runs in members.items()
        if (untrained := [run for run in runs if run.status == "untrained"])
    ]


def over_limits(by_env: Mapping[str, EnvScores], best: bool) -> list[str]:
    def is_over(run: StoredRun) -> bool:
        costs = ((run.mean_cost(key, best), limit) for key, limit in run.limits.items())
        return not run.is_baseline and any(x is not None and x > limit for x, limit in costs)

    return [
        f"{name} on {env} is over its limits in the mean of its {over[0].episodes} held-out "
        f"episodes with {_seeds(over)}. The table of limits says whether that may be luck."
        for env, on_env in by_env.items()
        for name, scored in on_env.groups.items()
        if (over := [s.run for s in scored if is_over(s.run)])
    ]


def identical_groups(by_env: Mapping[str, EnvScores]) -> list[str]:
    """Runs that took different updates never have the same losses, to the last digit."""

    def are_twins(one: StoredRun, other: StoredRun) -> bool:
        ours, theirs = (x.diagnostics.get("loss/critic", NO_SERIES).values for x in (one, other))
        return bool(one.held_out == other.held_out and ours.any() and np.array_equal(ours, theirs))

    found = []
    for env, on_env in by_env.items():
        seeds = {name: {s.run.seed: s.run for s in own} for name, own in on_env.groups.items()}
        for (first, ours), (second, theirs) in itertools.combinations(seeds.items(), 2):
            both = ours.keys() & theirs.keys()
            if both and all(are_twins(ours[seed], theirs[seed]) for seed in both):
                one, other = (next(iter(each.values())) for each in (ours, theirs))
                why = "so what sets them apart has had no effect on learning"
                why = (
                    "since their options are equal"
                    if settings_of(one) == settings_of(other)
                    else why
                )
                found.append(
                    f"{first} and {second} on {env} have identical losses and scores on each seed, "
                    f"{why}."
                )
    return found


def notices(groups: Groups) -> list[str]:
    """Each text once, with the runs that gave it."""
    givers: dict[str, list[str]] = {}
    for env, members in groups.items():
        for name, runs in members.items():
            for text in dict.fromkeys(text for run in runs for text in run.notices):
                seeds = _seeds(run for run in runs if text in run.notices)
                trains = not runs[0].is_baseline
                givers.setdefault(text, []).append(f"{name} on {env}" + f" ({seeds})" * trains)
    return [f"A notice from {listed(runs)}: {text}" for text, runs in givers.items()]


def _seeds(runs: Iterable[StoredRun]) -> str:
    seeds = [run.seed for run in runs]
    return f"seed{'s' * (len(seeds) > 1)} {listed(seeds)}"
