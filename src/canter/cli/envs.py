"""``canter envs`` and ``canter check``."""

from canter.cli.flags import parse
from canter.cli.training import RUN_FLAGS
from canter.envs import Finding, check_env
from canter.envs.registry import PORTS
from canter.run.suitability import suitable_algorithms


def envs_command(arguments: list[str]) -> int:
    parse(arguments, "canter envs", (0, 0), {}).read()
    for name, original in PORTS.items():
        print(f"{name:33}Gymnasium's {original}, as a TorchEnv")
    print("\nAny Gymnasium id works too, as does module:callable.")
    return 0


def check_command(arguments: list[str]) -> int:
    usage = "canter check ENV [flags]"
    flags = {name: RUN_FLAGS[name] for name in ("env_kwargs", "wrappers", "entities")}
    closing = "Exits with 1 if training could not go ahead."
    line = parse(arguments, usage, (1, 1), {"the env": flags}, closing)
    report = check_env(line.words[0], **line.read(flags)[0])
    print(report)
    if report.spec is not None and report.ok:
        advice = f"{report.workers} workers suit 8 envs on this machine"
        if any(finding.topic == "compiling" for finding in report.findings):
            advice = "that is one env, stepped from Python, and not the compiled loop"
        if report.steps_per_second:  # a real system takes no step
            print(Finding("ok", "speed", f"{report.steps_per_second:,.0f} steps/s; {advice}"))
        print(Finding("ok", "algorithms", ", ".join(suitable_algorithms(report.spec))))
    return 0 if report.ok else 1
