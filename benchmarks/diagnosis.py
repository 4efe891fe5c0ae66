"""How often `canter.diagnose` names a planted cause first, and how often it cries wolf.

    python benchmarks/diagnosis.py FOLDER

Runs that FOLDER holds already are not trained again. A command has improved a run if its score on
the held-out episodes is higher by more than twice the standard error of the difference.
"""

import contextlib
import csv
import io
import json
import math
import shlex
import shutil
import sys
import zlib
from pathlib import Path
from statistics import mean, variance

from diagnosis_cases import HEALTHY, PLANTED
from records import RESULTS

import canter
from canter.cli.main import main as command
from canter.diagnosis import Finding
from canter.diagnosis.evidence import stored
from canter.diagnosis.findings import findings_in
from canter.tracking import RunFolder

FIRST_SEED = 100


def train(arguments: list[str], out: Path) -> Path:
    if not (out / "run.json").exists():
        with contextlib.redirect_stdout(io.StringIO()):
            command([*arguments, "--out", str(out), "--no-progress"])
    return out


def returns(folder: Path) -> list[float]:
    """Of the last policy. A run that diverged has none."""
    with open(folder / "scores.csv", newline="") as file:
        return [float(row["return"]) for row in csv.DictReader(file) if row["policy"] == "last"]


def follow(finding: Finding, folder: Path) -> list[float]:
    """The returns after the command that it offers. The run itself is left as it is."""
    name, *arguments = shlex.split(finding.command or "")[1:]
    out = folder.with_name(f"{folder.name}-{zlib.crc32(shlex.join(arguments).encode()):08x}")
    if name == "eval":
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            command([name, *arguments, "--json"])
        return json.loads(printed.getvalue())["returns"]
    if name == "train":
        return returns(train([name, *arguments], out))
    if not out.exists():
        shutil.copytree(folder, out)
        with contextlib.redirect_stdout(io.StringIO()):
            command([name, str(out), *arguments[1:]])
    return returns(out)


def is_better(after: list[float], before: list[float]) -> bool:
    if not (after and before):
        return bool(after)
    error = math.sqrt(variance(after) / len(after) + variance(before) / len(before))
    return mean(after) - mean(before) > 2 * error


def without_goal(folder: Path) -> list[Finding]:
    """As if the env were a user's own, which names no score that solves it."""
    run = stored(RunFolder(folder))
    run.record["task"].pop("reward_threshold", None)
    return findings_in(run)


def main(root: Path) -> None:
    rows = []
    for seed, (cause, line) in enumerate([*PLANTED, *(("", x) for x in HEALTHY)], FIRST_SEED):
        folder = train(["train", *line.split(), "--seed", str(seed)], root / str(seed))
        findings, before = canter.diagnose(folder), returns(folder)
        after = follow(findings[0], folder) if cause and findings else []
        rows.append(
            {
                "run": line,
                "seed": seed,
                "cause": cause,
                "findings": "; ".join(x.topic for x in findings),
                "without_goal": "; ".join(x.topic for x in without_goal(folder)),
                "score": f"{mean(before):.4g}" if before else "",
                "tried": findings[0].command.replace(str(folder), "RUN") if after else "",
                "score_after": f"{mean(after):.4g}" if after else "",
                "improved": is_better(after, before) if cause else "",
            }
        )
        print(*rows[-1].values(), sep=" | ", flush=True)
    with open(RESULTS / "diagnosis.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    planted, healthy = rows[: len(PLANTED)], rows[len(PLANTED) :]
    print(f"the command improved {sum(x['improved'] for x in planted)} of {len(planted)}")
    for column in ("findings", "without_goal"):
        named = sum(x[column].split("; ")[0] == x["cause"] for x in planted)
        alarms = sum(bool(x[column]) for x in healthy)
        print(f"{column}: cause first in {named} of {len(planted)}", end="; ")
        print(f"false alarms in {alarms} of {len(healthy)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
