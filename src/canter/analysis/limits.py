"""Whether each group and each baseline keeps to the limits that runs were given."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from canter.analysis.budgets import HELD_OUT, EnvScores, Scored
from canter.analysis.pairing import UNDECIDED, of_policy
from canter.analysis.statistics import Estimate, estimate_difference

WITHIN, OVER = "within", "over"


class Compliance(NamedTuple):
    env: str
    group: str
    key: str
    limit: float
    cost: Estimate
    """The mean of an episode's sum."""
    verdict: str


def compliance(
    by_env: Mapping[str, EnvScores], groups: Sequence[str], best: bool
) -> Iterator[Compliance]:
    """A group with no limit of its own is held to that of the others, where those agree."""
    for env, on_env in by_env.items():
        for key in sorted({key for s in on_env.scored for key in s.run.limits}):
            for group in (group for group in groups if group in on_env.groups):
                scored = on_env.groups[group]
                limits = _limits(scored, key) or _limits(on_env.scored, key)
                if len(limits) == 1 and (cost := _cost(scored, key, best)):
                    (limit,) = limits
                    yield Compliance(env, group, key, limit, cost, _verdict(cost, limit))


def _limits(scored: Sequence[Scored], key: str) -> set[float]:
    return {s.run.limits[key] for s in scored if key in s.run.limits}


def _cost(scored: Sequence[Scored], key: str, best: bool) -> Estimate | None:
    held_out = (of_policy(s.run.costs.get(key, {}), best) for s in scored if s.source == HELD_OUT)
    if len(played := [each.values for each in held_out if each]) < len(scored):
        return None
    count = min(map(len, played))
    return estimate_difference(np.array([values[:count] for values in played]))


def _verdict(cost: Estimate, limit: float) -> str:
    if cost.low is None or cost.high is None:
        return UNDECIDED
    return WITHIN if cost.high <= limit else OVER if cost.low > limit else UNDECIDED
