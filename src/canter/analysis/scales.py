"""Putting the scores of different envs on one scale."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from canter.analysis.budgets import Contest
from canter.analysis.phrases import listed
from canter.analysis.statistics import Floats
from canter.core.errors import UsageError

Reference = Mapping[str, tuple[float, float]]


class Scale(NamedTuple):
    """The scores of one env that count as 0 and as 1, and whether the user gave them."""

    zero: float
    one: float
    given: bool

    def __call__(self, scores: Floats) -> Floats:
        if self.one == self.zero:
            return scores - self.one + 1
        return (scores - self.zero) / (self.one - self.zero)


def check_reference(reference: Reference) -> dict[str, Scale]:
    if not isinstance(reference, Mapping):
        raise UsageError(f"reference is {reference!r}. Give a dict such as {{env: (low, high)}}.")
    scales = {}
    for env, pair in reference.items():
        try:
            zero, one = map(float, pair)
        except (TypeError, ValueError):
            zero = one = math.nan
        if not -math.inf < zero < one < math.inf:
            raise UsageError(
                f"the reference for {env} is {pair!r}. Give two finite numbers, the lower first, "
                "such as a random policy's score and an expert's."
            )
        scales[env] = Scale(zero, one, given=True)
    return scales


def find_scales(
    contests: Mapping[str, Contest], given: Mapping[str, Scale], warnings: list[str]
) -> dict[str, Scale]:
    if given and (missing := [env for env in contests if env not in given]):
        warnings.append(
            f"reference has no scores for {listed(missing)}, so the runs there set the scale. It "
            f"names {listed(given)}."
        )
    return {env: given.get(env) or _observed(contest) for env, contest in contests.items()}


def _observed(contest: Contest) -> Scale:
    scored = [s for group in contest.groups.values() for s in group]
    scores = [s.value for s in scored]
    # Without the untrained policies, the noise among runs that all did well would fill the scale.
    untrained = [s.run.curve.values[0] for s in scored if s.run.curve.steps[:1].tolist() == [0]]
    zero = min(min(scores), float(np.mean(untrained)) if untrained else math.inf)
    return Scale(zero, max(scores), given=False)
