"""Putting the scores of different envs on one scale."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from canter.analysis.budgets import EnvScores, Scored
from canter.analysis.phrases import listed
from canter.analysis.statistics import Floats
from canter.core.errors import UsageError

Reference = Mapping[str, tuple[float, float]]


class Scale(NamedTuple):
    """The scores of one env that count as 0 and as 1, and whether the user gave them."""

    zero: float
    one: float
    given: bool

    @property
    def is_level(self) -> bool:
        """Whether no run has shown that the env can be played any better."""
        return self.one == self.zero

    def __call__(self, scores: Floats) -> Floats:
        if self.is_level:
            return np.zeros_like(scores)
        return (scores - self.zero) / (self.one - self.zero)


def check_reference(reference: Reference, sign: int) -> dict[str, Scale]:
    if not isinstance(reference, Mapping):
        raise UsageError(f"reference is {reference!r}. Give a dict such as {{env: (low, high)}}.")
    scales = {}
    for env, pair in reference.items():
        try:
            zero, one = map(float, pair)
        except (TypeError, ValueError):
            zero = one = math.nan
        if not -math.inf < sign * zero < sign * one < math.inf:
            raise UsageError(
                f"the reference for {env} is {pair!r}. Give two finite numbers, the "
                f"{'lower' if sign > 0 else 'higher'} first, such as a random policy's score and "
                "an expert's."
            )
        scales[env] = Scale(zero, one, given=True)
    return scales


def find_scales(
    by_env: Mapping[str, EnvScores], given: Mapping[str, Scale], sign: int, warnings: list[str]
) -> dict[str, Scale]:
    envs: dict[str, set[str]] = {}
    for env, on_env in by_env.items():
        for scored in on_env.scored:
            envs.setdefault(scored.run.env, set()).add(env)
    # A reference goes by the report's name, or else by one under which runs know that env alone.
    names = [(name, min(x)) for name, x in envs.items() if len(x) == 1 and name not in by_env]
    names += [(env, env) for env in by_env]
    found = {env: given[name] for name, env in names if name in given}
    if given and (missing := [env for env in by_env if env not in found]):
        warnings.append(
            f"reference has no scores for {listed(missing)}, so the runs there set the scale. It "
            f"names {listed(given)}."
        )
    return {env: found.get(env) or _observed(c.scored, sign) for env, c in by_env.items()}


def _observed(scored: list[Scored], sign: int) -> Scale:
    scores = [sign * s.value for s in scored]
    # Without the untrained policies, the noise among runs that all did well would fill the scale.
    curves = [sign * s.run.curve.values for s in scored if s.run.curve.steps[:1].tolist() == [0]]
    zero = min(min(scores), float(np.mean([x[0] for x in curves])) if curves else math.inf)
    # Held-out episodes are other ones, so a gain over the untrained has to show in a curve too.
    gained = any(x.max() > x[0] and not _alike(x.max(), x[0]) for x in curves)
    if _alike(zero, max(scores)) or (_alike(min(scores), max(scores)) and not gained):
        zero = max(scores)
    return Scale(sign * zero, sign * max(scores), given=False)


def _alike(one: float, other: float) -> bool:
    """But for the order of a sum, or the digits that a spreadsheet keeps."""
    return math.isclose(one, other, rel_tol=1e-9)
