"""``canter diagnose``."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from canter.analysis.phrases import counted, printable
from canter.cli.flags import parse
from canter.core.errors import StorageError, UsageError
from canter.core.shell import quoted
from canter.diagnosis import diagnose
from canter.diagnosis.findings import unchecked
from canter.status import Survey
from canter.tracking import RunFolder

_NOTHING = "no findings: nothing that the run has recorded shows a fault."


def diagnose_command(arguments: list[str]) -> int:
    closing = (
        "FOLDER is a run's, or holds runs. It reads what they have stored, and plays nothing. The "
        "likeliest cause comes first."
    )
    line = parse(arguments, "canter diagnose FOLDER", (1, 1), {}, closing)
    line.read()
    folder = RunFolder(line.words[0])
    if not folder.path.exists():  # such as a name in the table of canter status, which is no path
        above = quoted(str(next(x for x in folder.path.parents if x.is_dir())))
        raise UsageError(f"{folder.path} holds no run. For those near it: canter diagnose {above}")
    runs = [] if folder.exists else Survey(folder.path, diagnose_all=True).look()
    if not runs:
        findings = "\n".join(map(str, diagnose(folder.path)))
        print(findings or f"{_NOTHING} {unchecked(folder.path)}".strip())
        for text in _notices(folder.path):
            print(f"The run gave this notice: {text}")
        return 0
    for run in (run for run in runs if run.findings):
        print(printable(os.fspath(run.path)), *run.findings or (), "", sep="\n")
    print(f"findings in {sum(bool(x.findings) for x in runs)} of {counted(len(runs), 'run')}")
    quiet = [run.path for run in runs if not run.findings and RunFolder(run.path).record.exists()]
    remarks = Counter(filter(None, map(unchecked, quiet)))
    remarks.update(f"Notice: {text}" for run in runs for text in _notices(run.path))
    for text, count in remarks.items():
        print(f"{counted(count, 'run')}: {text}")
    return 0


def _notices(path: Path) -> list[str]:
    with suppress(StorageError):  # of which a finding tells
        if isinstance(notices := RunFolder(path).read_record().get("notices"), list):
            return [*map(printable, notices)]
    return []
