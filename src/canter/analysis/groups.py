"""Which runs are seeds of one experiment, and which options tell the experiments apart."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from canter.analysis.env_names import env_names, scoring_env
from canter.analysis.options import UNSET, assignments, split, varied
from canter.analysis.phrases import counted, listed
from canter.analysis.reading import StoredRun
from canter.tracking import differing_parts

Groups = dict[str, dict[str, list[StoredRun]]]
"""Runs by env, then by group."""

# These change how closely a run is measured, not what it learns or how it is played.
MEASURING = frozenset(("eval_every", "eval_episodes", "eval_seeds", "info_keys"))
_PROTOCOL = ("eval_seeds", "eval_deterministic", "eval_max_steps", "eval_env")


class Difference(NamedTuple):
    """An option that differs between groups on these envs, and its value in each group."""

    option: str
    envs: tuple[str, ...]
    values: dict[str, str]


def group_runs(everyone: Sequence[StoredRun], warnings: list[str]) -> Groups:
    """Sort runs into envs and groups, with one run for each seed. A baseline is a group of one."""
    envs, runs = env_names(everyone), [run for run in everyone if not run.is_baseline]
    names = _group_names(runs, envs)
    groups: Groups = {}
    for env in sorted(set(envs.values()), key=natural):
        members = split((run for run in runs if envs[run] == env), names.__getitem__)
        groups[env] = {}
        for name in sorted(members, key=natural):
            where = f"{name} on {env}"
            if mixed := varied(map(_experiment, members[name])):
                warnings.append(
                    f"{where} mixes runs that differ in {listed(mixed)}. They count as seeds of "
                    "one experiment; if they are not, give them different labels."
                )
            if edited := differing_parts(run.code for run in members[name]):
                warnings.append(f"{where} mixes runs whose code differs in its {listed(edited)}.")
            groups[env][name] = _one_per_seed(members[name], where, warnings)
        settings = [settings_of(run) for group in groups[env].values() for run in group]
        is_own = not all(scoring_env(run) for group in groups[env].values() for run in group)
        scored_by = (*_PROTOCOL, *["env_kwargs."] * is_own)  # an eval_env takes none of those
        if unlike := [key for key in varied(settings) if key.startswith(scored_by)]:
            warnings.append(
                f"Runs on {env} differ in {listed(unlike)}, so they were not scored on the same "
                "episodes."
            )
        if "env" in differing_parts(_env_code(groups[env])):
            warnings.append(f"The groups on {env} differ in the code of that env.")
    baselines = [each for each in everyone if each.is_baseline]
    for baseline in sorted(baselines, key=lambda each: -each.episodes):
        name = f"{baseline.label}{' (baseline)' * (baseline.label in names.values())}"
        for env in _homes(baseline, runs, envs):
            if (kept := groups[env].setdefault(name, [baseline])[0]) is not baseline:
                warnings.append(
                    f"Two baselines on {env} have the label {name}. {kept.path} is shown, and "
                    f"{baseline.path} is left out."
                )
    return {env: members for env, members in groups.items() if members}


def trained(groups: Groups) -> Groups:
    """Without the baselines."""
    return {
        env: {name: runs for name, runs in members.items() if not runs[0].is_baseline}
        for env, members in groups.items()
    }


def _homes(
    baseline: StoredRun, runs: Sequence[StoredRun], envs: Mapping[StoredRun, str]
) -> set[str]:
    """Its own env; or those on which runs know it by a label, or as their ``eval_env``."""

    def is_scored_there(run: StoredRun) -> bool:
        if name := scoring_env(run):
            return name == baseline.env_source
        is_alike = (run.env_source, run.env_kwargs) == (baseline.env_source, baseline.env_kwargs)
        return is_alike and not differing_parts([run.code, baseline.code])

    own = {envs[baseline]}
    return own & {envs[run] for run in runs} | {envs[x] for x in runs if is_scored_there(x)} or own


def differences(groups: Groups) -> list[Difference]:
    """Compared within each env, since a preset sets one algorithm's options by env."""
    found: dict[tuple[str, tuple[tuple[str, str], ...]], list[str]] = {}
    for env, members in groups.items():
        settings = {name: [settings_of(run) for run in runs] for name, runs in members.items()}
        for key in dict.fromkeys(k for group in settings.values() for s in group for k in s):
            default = {"env_kwargs": UNSET}.get(key.partition(".")[0])
            # An option that only one algorithm has is covered by the difference in algorithm.
            values = {
                name: " / ".join(sorted({s.get(key, UNSET) for s in group}, key=natural))
                for name, group in settings.items()
                if default or any(key in s for s in group) or _has_peer(key, group, settings)
            }
            if len(set(values.values())) > 1:
                found.setdefault((key, tuple(values.items())), []).append(env)
    rows = [Difference(key, tuple(envs), dict(values)) for (key, values), envs in found.items()]
    return sorted(rows, key=lambda row: (row.option != "algorithm", row.option))


def natural(text: str) -> list[str | int]:
    """A sort key that puts ``n2`` before ``n10``."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", text))]


def _env_code(members: Mapping[str, Sequence[StoredRun]]) -> list[dict[str, str]]:
    """Of each group, unless they differ in their wrappers, which are listed as an option."""
    runs = [group[0] for group in members.values()]
    return [] if "wrappers" in varied(run.options for run in runs) else [run.code for run in runs]


def _has_peer(
    key: str, group: list[dict[str, str]], settings: Mapping[str, list[dict[str, str]]]
) -> bool:
    """Whether another group of the same algorithm sets this option."""
    algorithm = group[0]["algorithm"]
    return any(key in s and s["algorithm"] == algorithm for g in settings.values() for s in g)


def settings_of(run: StoredRun) -> dict[str, str]:
    env_kwargs = {f"env_kwargs.{key}": value for key, value in run.env_kwargs.items()}
    return {"algorithm": run.algorithm, **run.options, **env_kwargs}


def _experiment(run: StoredRun) -> dict[str, str]:
    options = {key: value for key, value in run.options.items() if key not in MEASURING}
    return {"algorithm": run.algorithm, **options}


def _group_names(runs: Sequence[StoredRun], envs: Mapping[StoredRun, str]) -> dict[StoredRun, str]:
    names = {run: run.label for run in runs if run.label is not None}
    labels = set(names.values())
    unlabelled = (run for run in runs if run.label is None)
    for algorithm, members in split(unlabelled, lambda run: run.algorithm).items():
        for run, variant in _variants(list(split(members, envs.__getitem__).values())).items():
            name = f"{algorithm} {variant}".rstrip()
            names[run] = f"{name} (no label)" if name in labels else name
    return names


def _variants(by_env: Sequence[Sequence[StoredRun]]) -> dict[StoredRun, str]:
    """One algorithm's runs, named by the options that vary within an env."""
    keys = sorted({key for runs in by_env for key in varied(map(_experiment, runs))})
    variants = {run: assignments(run.options, keys) for runs in by_env for run in runs}
    present = [{variants[run] for run in runs} for runs in by_env]
    if not keys:
        return variants
    # When a change is tried against the preset, each env is left with one variant of its own.
    shared = set.intersection(*(names for names in present if len(names) > 1))
    rest = [run for run, variant in variants.items() if variant not in shared]
    if rest and all(len(names - shared) <= 1 for names in present):
        by_preset = dict.fromkeys(varied(run.options for run in rest), "(by env)")
        variants |= dict.fromkeys(rest, assignments(rest[0].options | by_preset, keys))
    return variants


def _one_per_seed(runs: Sequence[StoredRun], where: str, warnings: list[str]) -> list[StoredRun]:
    kept: dict[int, StoredRun] = {}
    for run in sorted(runs, key=lambda run: (run.seed, -run.reach, not run.held_out)):
        kept.setdefault(run.seed, run)
    if repeats := [run.path for run in runs if kept[run.seed] is not run]:
        warnings.append(
            f"{where} has {counted(len(repeats), 'run')} with the same seed as another. A seed "
            f"counts once, by its longest run. Left out: {listed(repeats)}."
        )
    return list(kept.values())
