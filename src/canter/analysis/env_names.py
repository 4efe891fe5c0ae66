"""Which runs are on one env, however each has named it, and what a report calls that env."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from canter.analysis.options import UNSET, assignments, split, varied
from canter.analysis.reading import StoredRun
from canter.core.errors import CanterError
from canter.tracking import differing_parts

_UNNAMED = "<unnamed"
_VERSION = re.compile(r"-v\d+$")


class _Origin(NamedTuple):
    module: str
    """Empty where a run does not say: for an id, an instance, a script's own class or a label."""
    name: str


def env_names(runs: Sequence[StoredRun]) -> dict[StoredRun, str]:
    origins = {run: _origin(run) for run in runs}
    present = {origin.name for origin in origins.values()}
    ids = {name: _with_version(name, present) for name in present}

    def short_name(run: StoredRun) -> str:
        module, name = origins[run]
        return name if module or _UNNAMED in run.env_source else ids[name]

    names: dict[StoredRun, str] = {}
    for name, namesakes in split(runs, short_name).items():
        by_module = _by_module(namesakes, lambda run: origins[run].module)
        for module, members in by_module.items():
            shown = f"{module}:{name}" if module else name
            if len(by_module) == 1:
                spellings = {run.env for run in members}
                shown = spellings.pop() if len(spellings) == 1 else name
            names |= _by_settings(shown, members)
    return names


def env_settings(run: StoredRun) -> dict[str, str]:
    """What makes a run's env another one of the same name."""
    wrappers = run.options.get("wrappers", "[]")
    return {**run.env_kwargs, "wrappers": UNSET if wrappers == "[]" else wrappers}


def scoring_env(run: StoredRun) -> str | None:
    """The env that it was scored on, if that is not the one that it trained on."""
    return None if (name := run.options.get("eval_env", UNSET)) == UNSET else name


def _origin(run: StoredRun) -> _Origin:
    module, _, name = run.env_source.rpartition(":")
    own = name.rpartition(".")[2] if module else name
    # A sweep labels each env with its own name. Any other label is the user's word on what is one.
    if run.env_source.startswith(_UNNAMED) or run.env not in (run.env_source, own):
        return _Origin("", run.env)
    if "/" in name or "-" in name:  # an id, which that module registers
        own = name
    return _Origin("" if module == "gymnasium" else module, own)


def _with_version(name: str, present: Iterable[str]) -> str:
    """An id with no version stands for the latest, which only Gymnasium's registry knows."""
    versions = [other for other in present if other != name == _VERSION.sub("", other)]
    if versions and ":" not in name:  # a colon would import what a run folder names
        from canter.envs.registry import find

        with suppress(CanterError):
            if (entry := find(name)) and entry.id in versions:
                return entry.id
    return name


def _by_module(
    runs: Sequence[StoredRun], module_of: Callable[[StoredRun], str]
) -> dict[str, list[StoredRun]]:
    """A run that names no module joins the only one that it can be from."""
    named = split(filter(module_of, runs), module_of)
    found: dict[str, list[StoredRun]] = {}
    for module in sorted(named):
        # A package may offer a class that one of its modules defines.
        above = (
            x for x in found if module.startswith(f"{x}.") and _fits(named[module][0], named[x])
        )
        found.setdefault(next(above, module), []).extend(named[module])
    homes = {}
    for run in (run for run in runs if not module_of(run)):
        fitting = [module for module in found if len(found) == 1 or _fits(run, found[module])]
        homes[run] = fitting[0] if len(fitting) == 1 else ""
    for run, module in homes.items():
        found.setdefault(module, []).append(run)
    return found


def _fits(run: StoredRun, others: Iterable[StoredRun]) -> bool:
    return any(not _other_code(run, other) for other in others)


def _other_code(one: StoredRun, other: StoredRun) -> bool:
    """Whether the code of their envs is known to differ. A digest covers the wrappers too."""
    if one.options.get("wrappers") != other.options.get("wrappers"):
        return False
    if ("env" in one.code) != ("env" in other.code):
        return True
    return "env" in differing_parts([one.code, other.code])


def _by_settings(name: str, runs: Sequence[StoredRun]) -> dict[StoredRun, str]:
    """Other settings make another env, unless they are what the labels set out to compare."""
    codes = _codes(runs)
    settings = {run: {**env_settings(run), "code": codes[run]} for run in runs}
    labels = split(runs, lambda run: run.label or "")
    if not any(varied(settings[run] for run in label) for label in labels.values()):
        return dict.fromkeys(runs, name)
    keys = varied(settings.values())
    return {run: f"{name} {assignments(settings[run], keys)}" for run in runs}


def _codes(runs: Sequence[StoredRun]) -> dict[StoredRun, str]:
    """What has no import name goes by its code. Under one name, other code is only an edit."""
    codes = dict.fromkeys(runs, UNSET)
    for members in split(runs, lambda run: repr(sorted(env_settings(run).items()))).values():
        known = [run for run in members if not _goes_by_code(run)]
        twins = {}
        for run in filter(_goes_by_code, members):
            alike = (x for x in known if not _other_code(run, x) or _is_an_edit(run, x))
            twins[run] = next(alike, run)
            known += [run] * (twins[run] is run)
        if any(_other_code(known[0], other) for other in known):
            for run, twin in twins.items():
                digest = twin.code.get("env", "").rpartition(":")[2][:6] or "installed"
                codes[run] = digest if _goes_by_code(twin) else UNSET
    return codes


def _is_an_edit(one: StoredRun, other: StoredRun) -> bool:
    """Seeds under one label, on a script's own class or function, which a report warns of."""
    said = {(run.label, run.env_source) for run in (one, other)}
    return one.label is not None and said == {(one.label, f"{_UNNAMED}: {one.env}>")}


def _goes_by_code(run: StoredRun) -> bool:
    texts = (run.env_source, *env_settings(run).values())
    return any(_UNNAMED in text for text in texts)
