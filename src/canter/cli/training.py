"""``canter train`` and ``canter resume``."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import canter
from canter.cli.flags import CommandLine, Flags, flag, parse, show_help
from canter.config.auto import is_auto, options_of
from canter.config.config import Config, make_config
from canter.config.presets import run_defaults, tuned
from canter.config.reading import is_stored_config, read_config
from canter.config.registry import NAMES
from canter.core.errors import DivergedError, UsageError
from canter.core.options import declared
from canter.diagnosis import diagnose
from canter.run.changes import FREE, check_changes
from canter.tracking import RunFolder
from canter.training.signals import result_of

RUN_FLAGS = {
    name: item
    for name, item in declared(Config).items()
    if name not in ("algorithm", "env", "chosen_by_auto")
}
FORMS = (
    "Counts may be written 1e6, 1_000_000 or 1M. A schedule is START:END, or START:END:STEPS. "
    "--no-NAME turns a switch off."
)
_AUTO = (
    "auto picks the algorithm and its options from the spaces, the episodes' length and --steps. "
    "A flag that its first choice lacks leads to an algorithm that has it."
)
ALLOW_FLAG = flag("allow", tuple[str, ...], "Modules whose code a folder or policy file may name.")
_FOLDER_FLAGS = {
    **ALLOW_FLAG,
    **flag("out", str | None, "The run folder. By default, a new one under runs/."),
    **flag("if_exists", Literal["error", "resume", "overwrite"], "If it holds a run.", "error"),
    **flag(
        "config", str, "A TOML file of settings, such as a run's config.toml. Flags override it."
    ),
}


def train_command(arguments: list[str]) -> int:
    usage = "canter train ALGORITHM ENV [flags], or canter train --config FILE [flags]"
    line = CommandLine.split(arguments, {**_FOLDER_FLAGS, **RUN_FLAGS})
    if "help" in line.given:
        _train_help(usage, line.words)
    file = read_config(" ".join(line.given["config"])) if line.given.get("config") else None
    if {"algo", "algorithm", "env"} & line.given.keys():
        raise UsageError(f"the algorithm and the env are words, not flags. Usage: {usage}")
    line.expect(0 if file else 1, 2, usage)
    named = dict(zip(("algorithm", "env"), line.words, strict=False))
    if file and (is_stored_config(file.path) or RunFolder(file.path.parent).record.exists()):
        allow = [name for word in line.given.get("allow", ()) for name in word.split(",")]
        file.check_trusted(allow, replaced={*line.given, *named} - {"algorithm"})
    algorithm = named.get("algorithm") or (file and file.algorithm)
    option_flags = options_of(algorithm) if algorithm else {}
    folder, settings, options = line.read(_FOLDER_FLAGS, RUN_FLAGS, option_flags)
    if file:
        config = file.config({**named, **settings}, options)
    else:
        config = make_config(algorithm, named.get("env"), settings, options)

    from canter.run.train import start

    under = None if "out" in folder else "runs"
    if_exists = folder.get("if_exists", "error")
    return _finish(lambda: start(config, folder.get("out"), if_exists, under=under))


def resume_command(arguments: list[str]) -> int:
    usage = "canter resume FOLDER [flags]"
    flags = {**{name: RUN_FLAGS[name] for name in (*FREE, "teacher", "data")}, **ALLOW_FLAG}
    closing = "--steps is the new total. --teacher and --data say where those are now, if moved."
    line = parse(arguments, usage, (1, 1), {"what may change": flags}, closing)
    check_changes({name.removeprefix("no_"): None for name in line.given if name != "allow"})
    (changes,) = line.read(flags)
    return _finish(lambda: result_of(lambda: canter.resume(line.words[0], **changes)))


def _train_help(usage: str, words: list[str]) -> NoReturn:
    sections: dict[str, Flags] = {"the folder": _FOLDER_FLAGS, "the run": RUN_FLAGS}
    if not words:
        names = f"ALGORITHM is auto, one of {', '.join(NAMES)}, or module:Class"
        show_help(usage, sections, f"{names}; canter train ppo --help adds its flags. {FORMS}")
    if is_auto(words[0]):
        sections["in place of auto's choices"] = options_of(words[0])
        show_help(usage, sections, f"{_AUTO} {FORMS}")
    env = words[1] if words[1:] else None
    algorithm = tuned(words[0], env)
    sections["the run"] = _with_defaults(RUN_FLAGS, run_defaults(words[0], env))
    sections[type(algorithm).__name__] = _with_defaults(declared(type(algorithm)), vars(algorithm))
    show_help(usage, sections, FORMS)


def _with_defaults(flags: Flags, defaults: dict[str, Any]) -> Flags:
    return {
        name: dataclasses.replace(item, default=defaults.get(name, item.default))
        for name, item in flags.items()
    }


def _finish(training: Callable[[], "canter.Run"]) -> int:
    try:
        run = training()
    except DivergedError as error:
        if failed := getattr(error, "result", None):
            _show_findings(failed)
        raise
    status = 128 + run.signal if run.signal else 0
    if run.learner.engine.ranks.rank:
        return status
    print(f"{run.status} at step {run.steps:,} on the {run.learner.engine.backend} back end")
    if run.score:
        count = len(run.score.episodes)
        print(f"score: {run.score.mean:.6g} ± {run.score.std:.3g} over {count} episodes")
        for key in run.score.info:
            print(f"{key}: {run.score.value(key):.6g}")
    if run.path:
        print(f"folder: {run.path}")
    _show_findings(run)
    return status


def _show_findings(run: "canter.Run") -> None:
    for finding in () if run.learner.engine.ranks.rank else diagnose(run):
        print(finding)
