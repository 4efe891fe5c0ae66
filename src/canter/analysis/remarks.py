"""What a report passes on about single runs: that they learned nothing, and their notices."""

from collections.abc import Iterable

from canter.analysis.groups import Groups
from canter.analysis.phrases import listed
from canter.analysis.reading import StoredRun


def untrained_runs(groups: Groups) -> list[str]:
    return [
        f"{name} on {env} learned nothing with {_seeds(untrained)}: the budget ended before an "
        "update could change the policy. The score is that of the untrained policy."
        for env, members in groups.items()
        for name, runs in members.items()
        if (untrained := [run for run in runs if run.status == "untrained"])
    ]


def notices(groups: Groups) -> list[str]:
    """Each text once, with the runs that gave it."""
    givers: dict[str, list[str]] = {}
    for env, members in groups.items():
        for name, runs in members.items():
            for text in dict.fromkeys(text for run in runs for text in run.notices):
                seeds = _seeds(run for run in runs if text in run.notices)
                givers.setdefault(text, []).append(f"{name} on {env} ({seeds})")
    return [f"A notice from {listed(runs)}: {text}" for text, runs in givers.items()]


def _seeds(runs: Iterable[StoredRun]) -> str:
    seeds = [run.seed for run in runs]
    return f"seed{'s' * (len(seeds) > 1)} {listed(seeds)}"
