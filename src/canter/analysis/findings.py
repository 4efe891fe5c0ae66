"""What diagnosis finds in a report's runs, by topic."""

from contextlib import suppress
from typing import NamedTuple

from canter.analysis.groups import Groups
from canter.analysis.phrases import counted, listed, printable
from canter.analysis.reading import StoredRun
from canter.core.errors import StorageError
from canter.diagnosis import Finding, stored_findings


class Found(NamedTuple):
    env: str
    group: str
    run: StoredRun
    finding: Finding


class Topic(NamedTuple):
    """Ten seeds with one trouble are one entry, in the words of the first."""

    name: str
    runs: str
    example: str
    command: str | None


def findings_of(groups: Groups) -> list[Found]:
    found = []
    for env, members in groups.items():
        for name, runs in members.items():
            for run in (run for run in runs if not run.is_baseline):
                with suppress(StorageError):  # the report warns of a damaged file itself
                    found += [Found(env, name, run, each) for each in stored_findings(run.path)]
    return found


def by_topic(found: list[Found], groups: Groups) -> list[Topic]:
    topics = []
    for topic in dict.fromkeys(each.finding.topic for each in found):
        own = [each for each in found if each.finding.topic == topic]
        seeds: dict[tuple[str, str], set[int]] = {}
        for each in own:
            seeds.setdefault((each.env, each.group), set()).add(each.run.seed)
        runs = [
            f"{name} on {env} ({len(some)} of {counted(len(groups[env][name]), 'run')})"
            for (env, name), some in seeds.items()
        ]
        _, name, run, finding = own[0]
        message = finding.message.removesuffix(finding.command or "").strip()
        example = f"Seed {run.seed}{f' of {name}' * (len(seeds) > 1)}: {message}"
        command = finding.command and printable(finding.command)
        topics.append(Topic(printable(topic), listed(runs, 12), printable(example), command))
    return topics
