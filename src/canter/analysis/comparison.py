"""Everything that a report states, worked out from the runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from canter.analysis.baselines import StoredBaseline
from canter.analysis.budgets import HELD_OUT, At, EnvScores, Scored, score_env
from canter.analysis.findings import Found, Topic, by_topic, findings_of
from canter.analysis.groups import Groups, differences, group_runs, natural, trained
from canter.analysis.limits import compliance
from canter.analysis.pairing import (
    OTHER_ENV,
    Pairing,
    contrast,
    episodes_of,
    pair,
    pairing_warnings,
    task_of,
)
from canter.analysis.phrases import listed, printable
from canter.analysis.reading import LOGGED, StoredRun
from canter.analysis.remarks import (
    identical_groups,
    notices,
    over_limits,
    too_few_seeds,
    untrained_runs,
)
from canter.analysis.scales import Scale, find_scales
from canter.analysis.statistics import (
    Band,
    Estimate,
    Floats,
    estimate_improvement,
    estimate_iqm,
    estimate_paired_improvement,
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
    rival: str | None
    """The group that ``improvement`` is over."""
    source: str


class Comparison:
    """The arguments are those of ``report``. ``chosen`` has the name to show for each group."""

    def __init__(
        self,
        runs: Sequence[StoredRun],
        warnings: list[str],
        *,
        metric: str,
        sign: int,
        baseline: str | None,
        chosen: Mapping[str, str] | None,
        best: bool,
        at: At,
        reference: Mapping[str, Scale],
        resamples: int,
        seed: int,
    ) -> None:
        self.metric, self.best, self.resamples, self.seed = metric, best, resamples, seed
        self.sign = sign
        """1, or -1 where lower is better."""
        grouped = group_runs(runs, warnings)
        if chosen is not None:
            grouped = _renamed(grouped, chosen)
            baseline = baseline and chosen.get(baseline, baseline)
            shown = (run for on_env in grouped.values() for x in on_env.values() for run in x)
            runs = list(dict.fromkeys(shown))
        self._trained = trained(grouped)
        self.runs, self.differences = runs, differences(self._trained)
        self.by_env: dict[str, EnvScores] = {}
        for env, members in self._trained.items():
            if on_env := score_env(env, members, best=best, at=at, sign=sign, warnings=warnings):
                self.by_env[env] = on_env
        of_runs = dict(self.by_env)
        self.stored: dict[str, StoredBaseline] = {}
        """The groups that are stored baselines."""
        for env, members in grouped.items():
            for name, (first, *_) in members.items():
                if isinstance(first, StoredBaseline) and first.is_baseline:
                    self.stored[name] = first
                    self._add(env, name, first, of_runs, warnings)

        known = {name for members in grouped.values() for name in members}
        if baseline is not None and baseline not in known:
            raise unknown("baseline", baseline, sorted(known, key=natural))
        order = sorted(known, key=self._usual_place) if chosen is None else list(chosen.values())
        self.palette = sorted(order, key=lambda name: name != baseline)
        """Every group, with a score or not, so that each keeps its colour from metric to metric."""
        self.groups = [g for g in self.palette if any(g in c.groups for c in self.by_env.values())]
        """Those with a score. The baseline comes first."""
        self._needed = [g for g in self.groups if g not in self.stored] or self.groups
        self.shared = [env for env, c in self.by_env.items() if c.groups.keys() >= {*self._needed}]
        """The envs on which every group has a score, or every one that has trained."""
        self.overall = [g for g in self.groups if self._is_on(g, self.shared)]
        """The groups that have a score on all of those."""
        self.aggregated = len(self.shared) > 1

        self._is_baseline_given = baseline is not None
        self.pairings = list(self._pairings())
        self.compliance = list(compliance(self.by_env, self.groups, best))
        warnings += [*pairing_warnings(self.pairings), *self._gaps()]
        self.scales = find_scales(self.by_env, reference, sign, warnings)
        if self.aggregated and (level := [env for env in self.shared if self.scales[env].is_level]):
            warnings.append(
                f"All runs score alike on {listed(level)}, with no gain from training, so there "
                f"each counts as 0 over {ALL_ENVS}. reference sets another scale."
            )
        found = [too_few_seeds(of_runs), *warnings, *untrained_runs(grouped), *notices(grouped)]
        found += [*over_limits(self.by_env, best), *identical_groups(of_runs)]
        self.warnings = [printable(warning) for warning in found if warning]

    @cached_property
    def results(self) -> list[Result]:
        rows = [
            self._result(env, group, [env], on_env.step_of(group))
            for env, on_env in self.by_env.items()
            for group in self.groups
            if group in on_env.groups
        ]
        if self.aggregated:
            rows += [self._result(ALL_ENVS, group, self.shared, None) for group in self.overall]
        return rows

    @cached_property
    def findings(self) -> list[Found]:
        return findings_of(self._trained)

    @property
    def topics(self) -> list[Topic]:
        return by_topic(self.findings, self._trained)

    @cached_property
    def limited(self) -> list[str]:
        """The step keys on which any run has a limit."""
        return sorted({key for run in self.runs for key in run.limits} - {self.metric})

    def cost(self, result: Result, key: str) -> float | None:
        """Its mean over the same runs and policies as that score, where all those are held out."""
        scored = [] if result.step is None else self.by_env[result.env].groups[result.group]
        sums = [s.run.mean_cost(key, self.best) for s in scored]
        is_known = scored and None not in sums and result.source == HELD_OUT
        return float(np.mean(np.array(sums))) if is_known else None

    @property
    def scored_as(self) -> str:
        return self.metric + " (lower is better)" * (self.sign < 0)

    def profiles(self) -> dict[str, Band]:
        """Each group's performance profile over the shared envs."""
        if not self.shared:
            return {}
        strata = {group: self._normalised(group, self.shared) for group in self.overall}
        scores = np.concatenate([stratum for group in strata.values() for stratum in group])
        low, high = min(0.0, scores.min()), max(1.0, scores.max())
        margin = 0.02 * (high - low)
        # A profile changes only at a score, so these thresholds draw it exactly.
        thresholds = np.unique([low - margin, *scores, high + margin])
        resamples = min(self.resamples, BAND_RESAMPLES)
        return {g: estimate_profile(s, thresholds, resamples, self.seed) for g, s in strata.items()}

    def _add(
        self,
        env: str,
        name: str,
        baseline: StoredBaseline,
        of_runs: Mapping[str, EnvScores],
        warnings: list[str],
    ) -> None:
        """Its score is over the episodes of the runs beside it, if it has played those."""
        beside = of_runs[env].scored if env in of_runs else []
        played = filter(None, (episodes_of(scored, self.best) for scored in beside))
        baseline = baseline.over({seed for each in played for seed in each.seeds})
        if baseline.held_out:
            on_env = self.by_env.get(env, EnvScores(0, {}))
            own = [Scored(baseline, baseline.held_out["last"], HELD_OUT)]
            self.by_env[env] = replace(on_env, groups={**on_env.groups, name: own})
            if of_runs and not self._trained[env]:
                warnings.append(
                    f"No run is on {env}, so none is compared with the baseline {name} there. If "
                    "that is the runs' env, evaluate the baseline with a run as its env."
                )
        elif any(scored.source != LOGGED for scored in beside) or not beside:
            warnings.append(
                f"The baseline {name} on {env} has no {self.metric}. Evaluate it with that among "
                "its info_keys or step_keys."
            )

    def _is_on(self, group: str, envs: Iterable[str]) -> bool:
        return all(group in self.by_env[env].groups for env in envs)

    def _usual_place(self, name: str) -> tuple[float, bool, list[str | int]]:
        """A rule that all can be set against is first. Chance is, if there is no other rival."""
        rank: float = 0 if name in ("base", "baseline") else 3
        if name in self.stored:
            rivals = {group for members in self._trained.values() for group in members}
            rank = (2 if len(rivals) < 2 else 5) if self.stored[name].is_chance else min(rank, 1)
            rank += 0.5 * bool(self.stored[name].notices)  # as of a mask that it broke
            rank = rank if self._is_on(name, self.by_env) else max(rank, 4)
        # A built-in algorithm comes before a user's, which is named module:Class.
        return rank, ":" in name.partition(" ")[0], natural(name)

    def _pairings(self) -> Iterator[Pairing]:
        """Two baselines are paired once. The one to beat is chance, or else the first."""
        for env, on_env in self.by_env.items():
            present = [group for group in self.groups if group in on_env.groups]
            fixed = [group for group in present if group in self.stored]
            fixed.sort(key=lambda name: self.stored[name].is_chance)
            learned = [group for group in present if group not in fixed]
            for group in learned:
                if rival := self._rival(group, env, learned):
                    scored = on_env.groups[group], on_env.groups[rival]
                    if found := contrast((env, group, rival), *scored, self.best, self.sign):
                        yield found
            ranked = sorted(fixed, key=lambda name: not self.stored[name].is_chance)
            for baseline in fixed:
                above = ranked[: ranked.index(baseline) + 1]
                pairs = [self._pair(env, x, baseline) for x in present if x not in above]
                # Where an argument of the env is varied, a baseline belongs to one of its values.
                yield from [each for each in pairs if each.verdict != OTHER_ENV] or pairs

    def _rival(self, group: str, env: str, among: Sequence[str]) -> str | None:
        """The first of those groups, or in a grid over the env's arguments, the first alike."""
        on_env, first = self.by_env[env].groups, among[0]
        tasks = {name: task_of(on_env[name][0].run) for name in among if name in on_env}
        alike = [name for name, task in tasks.items() if task == tasks[group]]
        is_grid = len({*tasks.values()}) < len(tasks) or self._is_elsewhere(first, env)
        rival = alike[0] if is_grid and not self._is_baseline_given else first
        is_known = rival == first or first in tasks or self._is_elsewhere(first, env)
        return rival if is_known and rival != group and rival in tasks else None

    def _is_elsewhere(self, group: str, env: str) -> bool:
        """Whether it is not on this env only because it is defined by other arguments of it."""
        own = [s.run for x in self.by_env.values() for s in x.groups.get(group, ())]
        here = self.by_env[env].scored[0].run
        return len({*map(task_of, own)}) == 1 and all(
            run.env == here.env and task_of(run) != task_of(here) for run in own
        )

    def _pair(self, env: str, group: str, baseline: str) -> Pairing:
        scored = self.by_env[env].groups
        return pair(
            (env, group, baseline), scored[group], scored[baseline][0], self.best, self.sign
        )

    def _gaps(self) -> Iterator[str]:
        groups = self.groups
        if groups and groups[0] != self.palette[0] and self.palette[0] not in self.stored:
            yield f"The baseline {self.palette[0]} has no score, so {groups[0]} takes its place."
        envs = [env for env, c in self.by_env.items() if c.groups.keys() & {*self._needed}]
        absent = [(g, env) for env in envs for g in self._needed if not self._is_on(g, [env])]
        if gaps := [f"{g} on {env}" for g, env in absent if not self._is_elsewhere(g, env)]:
            yield f"There is no score for {listed(gaps)}. " + (
                f"The rows for {ALL_ENVS} cover only {listed(self.shared)}."
                if self.aggregated
                else "The groups share too few envs for a score over all of them."
            )

    def _normalised(self, group: str, envs: Sequence[str]) -> list[Floats]:
        return [self.scales[env](self.by_env[env].scores(group)) for env in envs]

    def _result(self, name: str, group: str, envs: Sequence[str], step: int | None) -> Result:
        by_env = [self.by_env[env] for env in envs]
        scores = [on_env.scores(group) for on_env in by_env]
        strata = self._normalised(group, envs) if step is None else scores
        rivals = {self._rival(group, env, self.groups) for env in envs}
        rival = rivals.pop() if len(rivals) == 1 else None
        improvement = self._improvement(group, rival, envs) if rival else None
        score = estimate_iqm(strata, self.resamples, self.seed)
        sources = " + ".join(sorted({s.source for c in by_env for s in c.groups[group]}))
        return Result(name, group, min(map(len, scores)), step, score, improvement, rival, sources)

    def _improvement(self, group: str, baseline: str, envs: Sequence[str]) -> Estimate:
        if baseline in self.stored or group in self.stored:
            way = 1 if baseline in self.stored else -1
            pairs = [self._pair(env, *(group, baseline)[::way]).differences for env in envs]
            strata = [way * self.sign * each for each in pairs if each is not None]
            if len(strata) == len(envs):
                return estimate_paired_improvement(strata, self.resamples, self.seed)
        ours, theirs = (
            [self.sign * self.by_env[env].scores(name) for env in envs]
            for name in (group, baseline)
        )
        return estimate_improvement(ours, theirs, self.resamples, self.seed)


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
