"""``canter sweep``, ``canter tune`` and ``canter report``."""

import glob
import os
import re
from typing import Any

import canter
from canter.cli.flags import Flags, flag, parse, shown
from canter.cli.training import FORMS, RUN_FLAGS
from canter.config.auto import options_of
from canter.config.config import refuse_settings
from canter.config.presets import run_defaults, tuned
from canter.core.errors import UsageError
from canter.core.options import check_names
from canter.sweeps.slurm import slurm_executor
from canter.training.signals import result_of

_OUT = flag("out", str, "The folder for all the runs. Run the command again to finish it.")
_SLURM = flag(
    "slurm", dict[str, Any] | bool, "Make each run a SLURM job: partition=gpu time=MINUTES ..."
)
_LABELS = ("label", "env_label")


def sweep_command(arguments: list[str]) -> int:
    usage = "canter sweep ALGORITHM[,...] ENV [ENV ...] --out FOLDER [flags]"
    own = {
        **_OUT,
        **flag("seeds", tuple[int, ...], "How many seeds, or several seeds.", (5,), low=0),
        **flag("jobs", int, "Runs at once. By default 1, or all with --slurm.", low=1),
        **_SLURM,
        **flag("vary", tuple[str, ...], "A further group for each OPTION=VALUE: clip=0.1 clip=0.3"),
    }
    run_flags = {name: item for name, item in RUN_FLAGS.items() if name not in ("seed", *_LABELS)}
    more = "An algorithm's own flags, such as --lr, apply to every group that has them."
    sections = {"the sweep": own, "each run": run_flags}
    line = parse(arguments, usage, (1, None), sections, f"{more} {FORMS}")
    line.expect(1 if "data" in line.given else 2, None, usage)
    names = line.words[0].split(",")
    varied = line.given.pop("vary", [])
    groups: dict[str, Any] = {}
    known = {key: x for name in names for key, x in options_of(name).items()}
    for name in names:
        valid = options_of(name)
        others = {key: item for key, item in known.items() if key not in valid}
        chosen, settings, options, _ = line.read(own, run_flags, valid, others)
        groups[name] = (name, options)
        for text in varied:
            if (changes := _changes(text, known | valid)).keys() <= valid.keys():
                groups[f"{name} {_label(text)}"] = (name, options | changes)
    _choose_executor(chosen, usage)
    seeds = chosen.pop("seeds", (5,))
    envs = [env for word in line.words[1:] for env in word.split(",")] or None
    chosen["seeds"] = seeds[0] if len(seeds) == 1 else seeds
    result = result_of(lambda: canter.sweep(groups, envs, **chosen, **settings))
    print(result)
    return 128 + result.signal if result.signal else int(bool(result.failed))


def tune_command(arguments: list[str]) -> int:
    usage = "canter tune ALGORITHM ENV --out FOLDER [flags]"
    own = {
        **_OUT,
        **flag("trials", int, "Trials in the whole study.", 30, low=1),
        **flag(
            "space", tuple[str, ...], "OPTION=LOW:HIGH[:log] or OPTION=A/B/C ..., not the default."
        ),
        **flag("confirm_seeds", int, "Fresh seeds to check the winner on.", 5, low=0),
        **flag("prune", bool, "Stop trials that fall behind.", True),
        **flag("jobs", int, "Trials at once. By default 1, or 5 with --slurm.", low=1),
        **_SLURM,
    }
    run_flags = {name: item for name, item in RUN_FLAGS.items() if name not in _LABELS}
    line = parse(arguments, usage, (2, 2), {"the search": own, "each run": run_flags}, FORMS)
    name, env = line.words
    space = dict(map(_range_or_choices, line.given.pop("space", []))) or None
    chosen, settings, options = line.read(own, run_flags, options_of(name))
    _choose_executor(chosen, usage)
    settings = {**run_defaults(name, env, settings.get("steps")), **settings}
    algorithm = tuned(name, env, **options)
    result = result_of(lambda: canter.tune(algorithm, env, space=space, **chosen, **settings))
    if result.changes:
        print("winner:", *(f"{key}={shown(value)}" for key, value in result.changes.items()))
        print(f"config: {result.config}")
    if result.confirmation:
        print(result.confirmation)
    return 128 + result.signal if result.signal else 0


def report_command(arguments: list[str]) -> int:
    usage = "canter report FOLDER [FOLDER ...] [flags]"
    flags = {
        **flag("out", tuple[str, ...], "Files to write: .html, .svg, .png, .pdf, .csv, .tex."),
        **flag("groups", tuple[str, ...], "The groups to show, in order."),
        **flag("baseline", str, "The group that the others are compared with."),
        **flag(
            "metric", str, "What to compare: return, length, an info key or a metric.", "return"
        ),
        **flag(
            "at", int, "The step to compare at, if not the furthest that all groups reach.", low=0
        ),
        **flag("best", bool, "Score each run's best policy, not its last.", False),
    }
    line = parse(arguments, usage, (1, None), {"the report": flags})
    files = line.given.pop("out", [])
    groups = line.given.pop("groups", None)  # a label may hold a comma
    (settings,) = line.read(flags)
    made = canter.report(*_expanded(line.words), groups=groups, **settings)
    for file in files:
        made.save(file)
    print(made)
    return 0


def _choose_executor(chosen: dict[str, Any], usage: str) -> None:
    if "out" not in chosen:
        raise UsageError(f"--out is missing. Usage: {usage}")
    if (asked := chosen.pop("slurm", False)) is not False:
        chosen["executor"] = slurm_executor(chosen["out"], {} if asked is True else asked)


def _changes(text: str, valid: Flags) -> dict[str, Any]:
    """``clip=0.1``, or several at once: ``clip=0.1,hidden=32,32``."""
    changes = dict(_pair(part) for part in re.split(r",(?=[a-z_-]+=)(?!steps=)", text))
    refuse_settings(changes, valid)
    check_names("option", changes, valid)
    return {name: valid[name].convert(value) for name, value in changes.items()}


def _label(text: str) -> str:
    """``gae-lambda=0.5`` is the same group as ``gae_lambda=0.5``."""
    return re.sub(r"(?:^|,)[a-z_-]+=", lambda name: name[0].replace("-", "_"), text)


def _expanded(paths: list[str]) -> list[str]:
    """The shells of Windows leave ``runs/*`` to the program."""
    found = []
    for path in paths:
        is_pattern = "*" in path and not os.path.exists(path)
        matches = glob.glob(os.path.expanduser(path)) if is_pattern else []
        found += sorted(filter(os.path.isdir, matches)) or [path]
    return found


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"expected OPTION=VALUE, not {text!r}.")
    return name.replace("-", "_"), value


def _range_or_choices(text: str) -> tuple[str, Any]:
    name, value = _pair(text)
    return name, tuple(value.split(":")) if ":" in value and "/" not in value else value.split("/")
