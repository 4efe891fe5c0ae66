"""Everything that a report states, worked out from the runs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from canter.analysis.budgets import HELD_OUT, EnvScores, score_env
from canter.analysis.groups import Groups, differences, group_runs, natural
from canter.analysis.phrases import counted, listed, printable
from canter.analysis.reading import StoredRun
from canter.analysis.remarks import notices, over_limits, too_few_seeds, untrained_runs
from canter.analysis.scales import Scale, find_scales
from canter.analysis.statistics import (
    Band,
    Estimate,
    Floats,
    estimate_improvement,
    estimate_iqm,
    estimate_profile,
)
from canter.core.errors import UsageError, unknown

ALL_ENVS = "all envs"
BAND_RESAMPLES = 2000
"""The most that a band gets: more would not move it by a pixel."""


class Result(NamedTuple):
    """One group on one env or, where ``step`` is ``None``, over the envs that all groups share."""

    env: str
    group: str
    seeds: int
    step: int | None
    score: Estimate
    improvement: Estimate | None
    source: str


class Comparison:
    """The arguments are those of ``report``. ``chosen`` has the name to show for each group."""

    def __init__(
        self,
        runs: Sequence[StoredRun],
        warnings: list[str],
        *,
        metric: str,
        baseline: str | None,
        chosen: Mapping[str, str] | None,
        best: bool,
        at: int | None,
        reference: Mapping[str, Scale],
        resamples: int,
        seed: int,
    ) -> None:
        self.metric, self.best, self.resamples, self.seed = metric, best, resamples, seed
        grouped = group_runs(runs, warnings)
        if chosen is not None:
            grouped = _renamed(grouped, chosen)
            baseline = baseline and chosen.get(baseline, baseline)
            runs = [
                run for on_env in grouped.values() for group in on_env.values() for run in group
            ]
        self.runs, self.differences = runs, differences(grouped)
        self.by_env: dict[str, EnvScores] = {}
        for env, members in grouped.items():
            if on_env := score_env(env, members, best=best, at=at, warnings=warnings):
                self.by_env[env] = on_env

        known = {name for members in grouped.values() for name in members}
        if baseline is not None and baseline not in known:
            raise unknown("baseline", baseline, sorted(known, key=natural))
        order = sorted(known, key=_usual_place) if chosen is None else list(chosen.values())
        self.palette = sorted(order, key=lambda name: name != baseline)
        """Every group, with a score or not, so that each keeps its colour from metric to metric."""
        self.groups = [g for g in self.palette if any(g in c.groups for c in self.by_env.values())]
        """Those with a score. The baseline comes first."""
        self.shared = [env for env, c in self.by_env.items() if len(c.groups) == len(self.groups)]
        """The envs on which every group has a score."""
        self.aggregated = len(self.shared) > 1

        warnings += self._gaps()
        self.scales = find_scales(self.by_env, reference, warnings)
        if self.aggregated and (level := [env for env in self.shared if self.scales[env].is_level]):
            warnings.append(
                f"All runs score alike on {listed(level)}, with no gain from training, so there "
                f"each counts as 0 over {ALL_ENVS}. reference sets another scale."
            )
        found = [too_few_seeds(self.by_env), *warnings, *untrained_runs(grouped), *notices(grouped)]
        found += over_limits(self.by_env, best)
        self.warnings = [printable(warning) for warning in found if warning]

    @cached_property
    def results(self) -> list[Result]:
        rows = [
            self._result(env, group, [env], on_env.step)
            for env, on_env in self.by_env.items()
            for group in self.groups
            if group in on_env.groups
        ]
        if self.aggregated:
            rows += [self._result(ALL_ENVS, group, self.shared, None) for group in self.groups]
        return rows

    @cached_property
    def limited(self) -> list[str]:
        """The step keys on which any run has a limit."""
        return sorted({key for run in self.runs for key in run.limits} - {self.metric})

    def cost(self, result: Result, key: str) -> float | None:
        """Its mean over the same runs and policies as that score, where all those are held out."""
        scored = [] if result.step is None else self.by_env[result.env].groups[result.group]
        sums = [s.run.sums.get(key, {}).get("best" if self.best else "last") for s in scored]
        is_known = scored and None not in sums and result.source == HELD_OUT
        return float(np.mean(np.array(sums))) if is_known else None

    @property
    def headline(self) -> str:
        used = sum(len(on_env.scored) for on_env in self.by_env.values())
        runs = counted(len(self.runs), "run")
        return (
            f"{runs if used == len(self.runs) else f'{used} of {runs}'} in "
            f"{counted(len(self.groups), 'group')} on {counted(len(self.by_env), 'env')}"
        )

    @property
    def method(self) -> list[str]:
        """How to read the table."""
        lines = [
            f"IQM is the interquartile mean of {self.metric} over training seeds, with a 95% "
            f"bootstrap interval.{self._protocol()}"
        ]
        if len(self.groups) > 1:
            lines.append(
                f"P(better) is the chance that a run beats a run of {self.groups[0]} on the same "
                "env; 0.5 is no difference."
            )
        if self.limited:
            lines.append(f"{listed(self.limited)}: the mean over seeds of an episode's sum.")
        if self.aggregated:
            lines.append(f"Over {ALL_ENVS}, scores are normalised: {self.scaling}.")
        return lines

    @property
    def scaling(self) -> str:
        given = [env for env in self.shared if self.scales[env].given]
        observed = "0 is the untrained policies' mean (or the worst run, if lower), 1 the best run"
        if not given:
            return f"on each env {observed}"
        if len(given) == len(self.shared):
            return "0 and 1 are each env's reference scores"
        return f"0 and 1 are the reference scores on {listed(given)}; elsewhere {observed}"

    def profiles(self) -> dict[str, Band]:
        """Each group's performance profile over the shared envs."""
        if not self.shared:
            return {}
        strata = {group: self._normalised(group, self.shared) for group in self.groups}
        scores = np.concatenate([stratum for group in strata.values() for stratum in group])
        low, high = min(0.0, scores.min()), max(1.0, scores.max())
        margin = 0.02 * (high - low)
        # A profile changes only at a score, so these thresholds draw it exactly.
        thresholds = np.unique([low - margin, *scores, high + margin])
        resamples = min(self.resamples, BAND_RESAMPLES)
        return {g: estimate_profile(s, thresholds, resamples, self.seed) for g, s in strata.items()}

    def _gaps(self) -> Iterator[str]:
        groups = self.groups
        if groups and groups[0] != self.palette[0]:
            yield f"The baseline {self.palette[0]} has no score, so {groups[0]} takes its place."
        gaps = [
            f"{g} on {env}" for env, c in self.by_env.items() for g in groups if g not in c.groups
        ]
        if gaps:
            yield f"There is no score for {listed(gaps)}. " + (
                f"The rows for {ALL_ENVS} cover only {listed(self.shared)}."
                if self.aggregated
                else "The groups share too few envs for a score over all of them."
            )

    def _protocol(self) -> str:
        scored = (s for on_env in self.by_env.values() for s in on_env.scored)
        if not (runs := [s.run for s in scored if s.source == HELD_OUT]):
            return ""
        counts = " to ".join(
            dict.fromkeys(str(f(run.episodes for run in runs)) for f in (min, max))
        )
        greedy = {run.options.get("eval_deterministic") != "False" for run in runs}
        how = " or ".join("greedily" if each else "with exploration" for each in sorted(greedy))
        return (
            f" Held-out scores are those of each run's {'best' if self.best else 'last'} policy, "
            f"played {how} for {counts} episode{'s' * (counts != '1')}."
        )

    def _normalised(self, group: str, envs: Sequence[str]) -> list[Floats]:
        return [self.scales[env](self.by_env[env].scores(group)) for env in envs]

    def _result(self, name: str, group: str, envs: Sequence[str], step: int | None) -> Result:
        by_env, baseline = [self.by_env[env] for env in envs], self.groups[0]
        scores = [on_env.scores(group) for on_env in by_env]
        strata = self._normalised(group, envs) if step is None else scores
        improvement = None
        if group != baseline and all(baseline in on_env.groups for on_env in by_env):
            theirs = [on_env.scores(baseline) for on_env in by_env]
            improvement = estimate_improvement(scores, theirs, self.resamples, self.seed)
        score = estimate_iqm(strata, self.resamples, self.seed)
        sources = " + ".join(sorted({s.source for c in by_env for s in c.groups[group]}))
        return Result(name, group, min(map(len, scores)), step, score, improvement, sources)


def _usual_place(name: str) -> tuple[bool, bool, list[str | int]]:
    """A built-in algorithm comes before a user's, which is named ``module:Class``."""
    return name not in ("base", "baseline"), ":" in name.partition(" ")[0], natural(name)


def _renamed(grouped: Groups, chosen: Mapping[str, str]) -> Groups:
    known = sorted({name for members in grouped.values() for name in members}, key=natural)
    for name in chosen:
        if name not in known:
            raise unknown("group", name, known)
    if not chosen or len(set(chosen.values())) < len(chosen):
        raise UsageError(f"groups needs one or more of {listed(known)}, each under its own name.")
    renamed = {
        env: {shown: members[name] for name, shown in chosen.items() if name in members}
        for env, members in grouped.items()
    }
    return {env: members for env, members in renamed.items() if members}
