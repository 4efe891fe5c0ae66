"""The words that say what a report's tables hold, and how to read them."""

from canter.analysis.baselines import StoredBaseline
from canter.analysis.budgets import HELD_OUT
from canter.analysis.comparison import ALL_ENVS, Comparison
from canter.analysis.phrases import counted, listed


def headline(c: Comparison) -> str:
    used = sum(not s.run.is_baseline for on_env in c.by_env.values() for s in on_env.scored)
    count, fixed = (
        sum(not run.is_baseline for run in c.runs),
        {*c.groups} & {*c.stored},
    )
    runs = counted(count, "run") if used == count else f"{used} of {counted(count, 'run')}"
    parts = [f"{runs} in {counted(len(c.groups) - len(fixed), 'group')}"] * bool(count)
    parts += [counted(len(fixed), "baseline")] * bool(fixed)
    return f"{' and '.join(parts)} on {counted(len(c.by_env), 'env')}"


def method(c: Comparison) -> list[str]:
    """How to read the table."""
    lines = [
        f"IQM is the interquartile mean of {c.metric} over training seeds, with a 95% "
        f"bootstrap interval.{' Lower is better.' * (c.sign < 0)}{_protocol(c)}"
    ]
    if len(c.groups) > 1:
        rival = "a run of " * (c.groups[0] not in c.stored) + c.groups[0]
        if any(result.rival not in (None, c.groups[0]) for result in c.results):
            rival = "the first group with its env_kwargs,"
        lines.append(
            f"P(better) is the chance that a run beats {rival} on the same env; 0.5 is no "
            "difference."
        )
    if c.stored.keys() & {*c.groups}:
        lines.append(
            "A baseline's score is its mean over the runs' episodes, if it played them all."
        )
    if c.limited:
        lines.append(f"{listed(c.limited)}: the mean over seeds of an episode's sum.")
    if c.aggregated:
        lines.append(f"Over {ALL_ENVS}, scores are normalised: {scaling(c)}.")
    return lines


def pairing_method(c: Comparison) -> list[str]:
    lines = [
        f"The difference is a group's mean {c.metric} less the baseline's. Its interval "
        "allows for the luck of the training seeds and of the episodes, and the verdict is "
        "undecided while it includes 0. More episodes or more seeds narrow it."
    ]
    if any(x.seeds == 1 and x.group not in c.stored for x in c.pairings):
        lines.append("With one seed, the verdict is on that policy, not on its algorithm.")
    return lines


def limits_method() -> list[str]:
    return [
        "The mean is of an episode's sum, over seeds and held-out episodes, with an interval that "
        "allows for the luck of both. The verdict is undecided while that includes the limit."
    ]


def scaling(c: Comparison) -> str:
    given = [env for env in c.shared if c.scales[env].given]
    observed = "0 is the untrained policies' mean (or the worst run, if worse), 1 the best run"
    if not given:
        return f"on each env {observed}"
    if len(given) == len(c.shared):
        return "0 and 1 are each env's reference scores"
    return f"0 and 1 are the reference scores on {listed(given)}; elsewhere {observed}"


def _protocol(c: Comparison) -> str:
    scored = (s for on_env in c.by_env.values() for s in on_env.scored)
    held_out = (s.run for s in scored if s.source == HELD_OUT)
    if not (runs := [run for run in held_out if not isinstance(run, StoredBaseline)]):
        return ""
    counts = " to ".join(dict.fromkeys(str(f(run.episodes for run in runs)) for f in (min, max)))
    greedy = {run.options.get("eval_deterministic") != "False" for run in runs}
    how = " or ".join("greedily" if each else "with exploration" for each in sorted(greedy))
    return (
        f" Held-out scores are those of each run's {'best' if c.best else 'last'} policy, "
        f"played {how} for {counts} episode{'s' * (counts != '1')}."
    )
