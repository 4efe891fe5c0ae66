"""A finding's last words: a command, or what to change where no command can repeat the run."""

import json
from dataclasses import replace
from typing import Any

from canter.core.findings import Finding, Level
from canter.core.shell import quoted
from canter.diagnosis.evidence import Evidence
from canter.tracking import RunFolder

_TRY = " Try: "


def again(
    run: Evidence, topic: str, evidence: str, level: Level = "warning", **changes: Any
) -> Finding:
    """To train anew, with those settings or options changed."""
    changes = {name: _rounded(value) for name, value in changes.items()}
    if not (_can_repeat(run) and run.path and run.options) or run.record.get("callbacks"):
        listed = ", ".join(f"{name}={value!r}" for name, value in changes.items())
        return _finding(run, level, topic, evidence, f"train again with {listed}.")
    words = ["train", "--config", str(RunFolder(run.path).config)]
    for name, value in changes.items():
        flag = name.replace("_", "-")
        words += (
            [f"--{'' if value else 'no-'}{flag}"]
            if type(value) is bool
            else [f"--{flag}", str(value)]
        )
    return _with_command(run, level, topic, evidence, words)


def longer(run: Evidence, topic: str, evidence: str) -> Finding:
    steps = 2 * run.step
    if (
        _can_repeat(run)
        and not run.record.get("callbacks")
        and run.setting("checkpoint_every") != 0
    ):
        words = ["resume", str(run.path), "--steps", str(steps)]
        return _with_command(run, "warning", topic, evidence, words)
    if run.path is None and "live" not in run.record:
        return _finding(run, "warning", topic, evidence, f"canter.resume(run, steps={steps})")
    return _finding(run, "warning", topic, evidence, f"train with steps={steps}.")


def sampled(run: Evidence, topic: str, evidence: str) -> Finding:
    if _can_repeat(run):
        words = ["eval", str(run.path), "--no-deterministic"]
        return _with_command(run, "warning", topic, evidence, words)
    advice = "canter.evaluate(policy, env, deterministic=False)"
    return _finding(run, "warning", topic, evidence, advice)


def by_hand(
    run: Evidence, topic: str, evidence: str, advice: str, level: Level = "warning"
) -> Finding:
    """Where the fault is in the user's code, which no option mends."""
    return _finding(run, level, topic, evidence, advice)


def following(cause: Finding, effect: Finding) -> Finding:
    """The first sentence of ``effect``, with the remedy of its ``cause``."""
    evidence, advice = effect.message.partition(". ")[0], cause.message.rpartition(_TRY)[2]
    return replace(effect, message=f"{evidence}.{_TRY}{advice}", command=cause.command)


def figure(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.{digits}g}"


def _can_repeat(run: Evidence) -> bool:
    """From the shell, which has only the names that the config holds."""
    config = run.record.get("config")
    is_named = bool(config) and '"<unnamed' not in json.dumps(config, default=str)
    is_plain = "live" not in run.record and run.record.get("ranks", 1) == 1
    return run.path is not None and is_named and is_plain


def _with_command(
    run: Evidence, level: Level, topic: str, evidence: str, words: list[str]
) -> Finding:
    command = " ".join(map(quoted, ["canter", *words]))
    return _finding(run, level, topic, evidence, command, command)


def _finding(
    run: Evidence, level: Level, topic: str, evidence: str, advice: str, command: str | None = None
) -> Finding:
    whose = f"for {run.learner!r}, " if run.learner else ""
    return Finding(level, topic, f"{whose}{evidence}{_TRY}{advice}", command)


def _rounded(value: Any) -> Any:
    return float(f"{value:.2g}") if isinstance(value, float) else value
