"""``canter diagnose``."""

from canter.cli.flags import parse
from canter.diagnosis import diagnose


def diagnose_command(arguments: list[str]) -> int:
    closing = "Reads what the run has stored, and plays nothing. The likeliest cause comes first."
    line = parse(arguments, "canter diagnose FOLDER", (1, 1), {}, closing)
    line.read()
    findings = "\n".join(map(str, diagnose(line.words[0])))
    print(findings or "no findings: nothing that the run has recorded shows a fault")
    return 0
