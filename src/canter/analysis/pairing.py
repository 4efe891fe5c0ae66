"""Each group against the baseline group and each stored baseline, episode by episode."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from canter.analysis.budgets import HELD_OUT, Scored
from canter.analysis.env_names import scoring_env
from canter.analysis.options import varied
from canter.analysis.phrases import counted, listed
from canter.analysis.reading import StoredRun
from canter.analysis.result_files import Played
from canter.analysis.statistics import Estimate, Floats, estimate_contrast, estimate_difference
from canter.tracking import differing_parts

BETTER, WORSE, UNDECIDED, OTHER_ENV = "better", "worse", "undecided", "not comparable"


class Pairing(NamedTuple):
    env: str
    group: str
    baseline: str
    seeds: int
    difference: Estimate
    """Of the means: the group's, less the baseline's."""
    verdict: str
    differences: Floats | None
    """[seeds, episodes], if both played those episodes."""
    caveats: list[str]

    @property
    def episodes(self) -> int:
        """How many both have played."""
        return 0 if self.differences is None else self.differences.shape[1]


def episodes_of(scored: Scored, best: bool) -> Played | None:
    """Those behind its score, unless that was read from a curve."""
    return of_policy(scored.run.played, best) if scored.source == HELD_OUT else None


def of_policy(played: Mapping[str, Played], best: bool) -> Played | None:
    return played.get("best" if best else "last") or played.get("last")


def task_of(run: StoredRun) -> str:
    """Equal for the runs on one env that were scored with the same arguments of it."""
    return repr(scoring_env(run) or sorted(run.env_kwargs.items()))


def contrast(
    names: tuple[str, str, str],
    ours: Sequence[Scored],
    theirs: Sequence[Scored],
    best: bool,
    sign: int,
) -> Pairing | None:
    """Two groups of runs, if all have held-out episodes in common. Their seeds are not paired."""
    everyone = [*ours, *theirs]
    played = [each for s in everyone if (each := episodes_of(s, best))]
    if len(played) < len(everyone) or len({task_of(s.run) for s in everyone}) > 1:
        return None
    if not (shared := _common(played)):
        return None
    own, other = np.split(np.array([each.on(shared) for each in played]), [len(ours)])
    estimate, differences = estimate_contrast(own, other), own - other.mean(axis=0)
    seeds = min(len(ours), len(theirs))
    return Pairing(*names, seeds, estimate, _verdict(estimate, sign), differences, [])


def pair(
    names: tuple[str, str, str], ours: Sequence[Scored], theirs: Scored, best: bool, sign: int
) -> Pairing:
    """``names`` are the env's, the group's and the baseline's. ``sign`` is -1 for a cost."""
    runs, fixed = [s.run for s in ours], theirs.run.played["last"]
    played = [each for s in ours if (each := episodes_of(s, best))]
    other_env = sorted({key for run in runs for key in _other_settings(run, theirs.run)})
    differences, caveats = None, []
    if len(played) < len(ours):
        estimate = Estimate(float(np.mean([s.value for s in ours])) - theirs.value, None, None)
        caveats.append(
            "were not scored on the same episodes, since not every run has held-out ones at this "
            "step. The difference has no interval."
        )
    else:
        shared = [] if other_env else _common([fixed, *played])
        most = max(len(each.seeds) for each in played)
        if len(shared) >= min(2, most):
            differences = np.array([each.on(shared) for each in played]) - fixed.on(shared)
            estimate = estimate_difference(differences)
            if len(shared) < most:
                caveats.append(
                    "played the same episodes only in part, so the difference is over "
                    f"{len(shared)} of {most}. Evaluate the baseline with the run as its env."
                )
        else:
            estimate = _unpaired(played, fixed)
            if not other_env:
                caveats.append(
                    "did not play the same episodes, so the difference is not paired, and its "
                    "interval is wider. Evaluate the baseline with the run as its env."
                )
        caveats += _doubts(runs, theirs.run, [fixed, *played])
    verdict = _verdict(estimate, sign)
    if other_env:
        verdict = OTHER_ENV
        caveats = [f"differ in {listed(other_env)}, so they did not play the same episodes."]
    return Pairing(*names, len(ours), estimate, verdict, differences, caveats)


def pairing_warnings(pairings: Sequence[Pairing]) -> list[str]:
    """Each caveat once, with the groups that it holds for."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for each in pairings:
        for caveat in each.caveats:
            groups.setdefault((each.env, each.baseline, caveat), []).append(each.group)
    return [
        f"On {env}, the baseline {baseline} and {listed(names)} {caveat}"
        for (env, baseline, caveat), names in groups.items()
    ]


def _common(played: Sequence[Played]) -> list[int | None]:
    shared = set.intersection(*(set(each.seeds) for each in played)) - {None}
    return [seed for seed in dict.fromkeys(played[0].seeds) if seed in shared]


def _unpaired(played: Sequence[Played], fixed: Played) -> Estimate:
    # Where runs have no seeds in common, taking their episodes in order does no harm.
    count = min(len(each.values) for each in played)
    return estimate_difference(np.array([each.values[:count] for each in played]), fixed.values)


def _verdict(difference: Estimate, sign: int) -> str:
    _, low, high = difference
    if low is None or high is None or low <= 0 <= high:
        return UNDECIDED
    return BETTER if sign * low > 0 else WORSE


def _other_settings(one: StoredRun, other: StoredRun) -> list[str]:
    """What makes the two envs different tasks."""
    if (name := scoring_env(one)) and name != other.env_source:
        return ["eval_env"]
    return [f"env_kwargs.{k}" for k in varied([{} if name else one.env_kwargs, other.env_kwargs])]


def _doubts(runs: Sequence[StoredRun], other: StoredRun, played: Sequence[Played]) -> Iterator[str]:
    """What may or may not change an episode: a wrapper may only reshape observations."""
    everyone = [other, *runs]
    settings = [{"wrappers": "[]"} | run.options for run in everyone]
    differing = [key for key in varied(settings) if key in ("wrappers", "eval_opponent")]
    if "wrappers" not in differing and not any(map(scoring_env, runs)):
        parts = differing_parts(run.code for run in everyone)
        differing += ["the env's code"] * ("env" in parts)
        differing += ["the values that the env reads"] * ("env's values" in parts)
    if differing:
        yield (
            f"differ in {listed(differing)}. If that changes starts or rewards, they did not play "
            "the same episodes."
        )
    caps = {int(x) for run in everyone if (x := run.options.get("eval_max_steps", "")).isdigit()}
    if len(caps) > 1 and max(each.longest for each in played) >= min(caps):
        yield (
            f"did not play the same episodes to their ends: one has a cap of "
            f"{counted(min(caps), 'step')}."
        )
