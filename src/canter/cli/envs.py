"""``canter check``."""

from contextlib import suppress

from canter.cli.flags import CommandLine, print_help
from canter.cli.training import RUN_FLAGS
from canter.core.errors import UsageError
from canter.core.options import declared
from canter.core.specs import EnvSpec
from canter.envs import check_env
from canter.experiments.registry import ALGORITHMS, algorithm_class


def check_command(arguments: list[str]) -> int:
    usage = "canter check ENV [flags]"
    flags = {name: RUN_FLAGS[name] for name in ("env_kwargs", "wrappers")}
    line = CommandLine.split(arguments, flags)
    if line.wants_help:
        return print_help(usage, {"the env": flags}, "Exits with 1 if training could not go ahead.")
    line.expect(1, 1, usage)
    report = check_env(line.words[0], **line.read(flags)[0])
    for finding in report.findings:
        print(f"{finding.level:8}{finding.topic + ':':14}{finding.message}")
    if report.spec is not None and report.ok:
        advice = f"{report.workers} workers suit 8 envs on this machine"
        print(f"{'ok':8}{'speed:':14}{report.steps_per_second:,.0f} steps/s; {advice}")
        print(f"{'ok':8}{'algorithms:':14}{', '.join(suitable_algorithms(report.spec))}")
    return 0 if report.ok else 1


def suitable_algorithms(spec: EnvSpec) -> list[str]:
    """The online algorithms that build for these spaces."""
    if game := spec.game:
        by_group = [suitable_algorithms(group.spec) for group in game.groups]
        shared = [name for name in by_group[0] if all(name in names for names in by_group)]
        as_a_team = ["vdn", "qmix"] if "dqn" in shared and not game.turn_based else []
        return [*shared, "mappo", *as_a_team]
    suitable = []
    for name in ALGORITHMS:
        if (kind := algorithm_class(name)).family == "offline":
            continue
        slim = {option: () for option in ("hidden", "critic_hidden") if option in declared(kind)}
        with suppress(UsageError):
            kind(**slim).build(spec, compile=False)
            suitable.append(name)
    return suitable
