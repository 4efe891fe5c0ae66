"""``canter sweep``, ``canter tune`` and ``canter report``."""

import glob
import os
import re
from typing import Any, Literal

import canter
from canter.cli.flags import CommandLine, Flags, flag, parse, shown
from canter.cli.training import FORMS, RUN_FLAGS
from canter.config.auto import options_of
from canter.config.config import Config
from canter.config.presets import run_defaults, tuned
from canter.core.errors import UsageError, notice
from canter.core.options import declared
from canter.sweeps.slurm import slurm_executor
from canter.sweeps.variants import check_variable
from canter.training.signals import result_of

_OUT = flag("out", str, "The folder for all the runs. Run the command again to finish it.")
_SLURM = flag(
    "slurm", dict[str, Any] | bool, "Make each run a SLURM job: partition=gpu time=MINUTES ..."
)
_NAME = r"(?:env[_-]kwargs\.\w+|[a-z_-]+)"
_LABELS = ("label", "env_label")


def sweep_command(arguments: list[str]) -> int:
    usage = "canter sweep ALGORITHM[,...] ENV [ENV ...] --out FOLDER [flags]"
    own = {
        **_OUT,
        **flag("seeds", tuple[int, ...], "How many seeds, or several seeds.", (5,), low=0),
        **flag("jobs", int, "Runs at once. By default 1, or all with --slurm.", low=1),
        **_SLURM,
        **flag(
            "vary",
            tuple[str, ...],
            "A further group for each value of an option, a setting or an argument of the env: "
            "clip=0.1 n_envs=4 n_envs=16 env_kwargs.size=7",
        ),
        **flag("grid", bool, "Make a group of each combination of those values instead.", False),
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
        for text in () if chosen.get("grid") else varied:
            if not (changes := _changes(text, known | valid)).keys() & others.keys():
                groups[f"{name} {_label(text)}"] = (name, options | changes)
    _remark_on_lists(varied, known)
    if chosen.pop("grid", False):
        chosen["vary"] = _grid(varied, known)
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
        **flag("figure", str, "Which figure an image shows: curves, seeds, varied, ...", "curves"),
        **flag("groups", tuple[str, ...], "The groups to show, in order."),
        **flag("baseline", str, "The group that the others are compared with."),
        **flag(
            "metric", str, "What to compare: return, length, an info key or a metric.", "return"
        ),
        **flag("lower_is_better", bool, "For a cost. A key with a limit is one by default."),
        **flag(
            "at",
            int | Literal["end"],
            "The step to compare at, if not the furthest that all groups reach; or each run's end.",
            low=0,
        ),
        **flag("best", bool, "Score each run's best policy, not its last.", False),
    }
    line = parse(arguments, usage, (1, None), {"the report": flags})
    files = line.given.pop("out", [])
    groups = line.given.pop("groups", None)  # a label may hold a comma
    (settings,) = line.read(flags)
    kind = settings.pop("figure", None)
    images = [file for file in files if file.lower().endswith((".svg", ".png", ".pdf"))]
    if kind and not images:
        raise UsageError("--figure is for an image. Give --out a .svg, .png or .pdf file.")
    made = canter.report(*_expanded(line.words), groups=groups, **settings)
    for file in files:
        made.save(file, kind if file in images else None)
    print(made)
    return 0


def _choose_executor(chosen: dict[str, Any], usage: str) -> None:
    if "out" not in chosen:
        raise UsageError(f"--out is missing. Usage: {usage}")
    if (asked := chosen.pop("slurm", False)) is not False:
        chosen["executor"] = slurm_executor(chosen["out"], {} if asked is True else asked)


def _changes(text: str, valid: Flags) -> dict[str, Any]:
    """``clip=0.1``, or several at once: ``clip=0.1,hidden=32,32``."""
    return {name: _converted(name, value, valid) for name, value in _pairs(text)}


def _remark_on_lists(texts: list[str], valid: Flags) -> None:
    """An env's arguments have no declared types, so nothing else would catch ``size=5,7``."""
    pairs = [pair for text in texts for pair in _pairs(text)]
    for name, value in pairs:
        is_alone = [other for other, _ in pairs].count(name) == 1 and "." in name
        if is_alone and isinstance(values := _converted(name, value, valid), tuple | list):
            words = " ".join(f"{name}={each}" for each in values)
            notice(f"{name}={value} is one value, a list. To try each, write --vary {words}.")


def _grid(texts: list[str], valid: Flags) -> dict[str, dict[str, Any]]:
    """Each name's values, under the text that they were given as."""
    if not texts:
        raise UsageError("--grid combines the values of --vary. Give those too.")
    grid: dict[str, dict[str, Any]] = {}
    for name, value in (pair for text in texts for pair in _pairs(text)):
        grid.setdefault(name, {})[value] = _converted(name, value, valid)
    return grid


def _pairs(text: str) -> list[tuple[str, str]]:
    """A comma inside brackets, as in a schedule or a wrapper's arguments, is part of a value."""
    parts: list[str] = []
    for part in re.split(rf",(?={_NAME}=)", text):
        last = parts[-1] if parts else ""
        if sum(map(last.count, "([{")) > sum(map(last.count, ")]}")):
            parts[-1] += f",{part}"
        else:
            parts.append(part)
    return [_pair(part) for part in parts]


def _converted(name: str, value: str, valid: Flags) -> Any:
    """As the flag of that name would read it."""
    check_variable([name], valid)
    if name in valid:
        return valid[name].convert(value)
    setting, _, key = name.partition(".")
    line = CommandLine(given={setting: [f"{key}={value}" if key else value]})
    found = line.read(declared(Config))[0][setting]
    return found[key] if key else found


def _label(text: str) -> str:
    """``gae-lambda=0.5`` is the same group as ``gae_lambda=0.5``."""
    return re.sub(rf"(?:^|,){_NAME}=", lambda name: name[0].replace("-", "_"), text)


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
