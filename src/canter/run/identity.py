"""What a run depends on beyond its config: the user's code, and the values and files it reads."""

import argparse
import dataclasses
import datetime
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from canter import tracking
from canter.config.config import Config, all_algorithms, signals_in
from canter.config.players import is_algorithm
from canter.core.errors import CanterError
from canter.core.launch import program_began
from canter.core.memories import KINDS
from canter.core.names import package_of, resolve_call
from canter.envs.kinds import code_behind, display_name
from canter.run.changes import FACTORIES, used_once
from canter.tracking import RunFolder, content_digest
from canter.tracking.code import MAX_ENTRIES
from canter.tracking.opened import noting_files
from canter.usercode.contents import CODE, atoms, attributes, digest, is_open
from canter.usercode.reach import Reach

_WATCHED = ("arguments", "variables", "callbacks")
_LEADS_TO = "the file of "
_FIELDS, _DEPTH = 200, 3
_VALUES = "env's values"
"""The part of a record's code under which a report sees that runs differ in those."""


def reaches(config: Config) -> dict[str, Reach]:
    """By the part of the run that it belongs to."""
    named = config.policies.values() if isinstance(config.policies, Mapping) else ()
    algorithms = all_algorithms(config)
    opponents = [x for x in (*named, config.eval_opponent) if not is_algorithm(x)]
    factories = [getattr(each, name, None) for each in algorithms for name in FACTORIES]
    parts: dict[str, list[Any]] = {
        "networks": [None if x in KINDS else x for x in factories],
        "algorithm": [type(each) for each in algorithms],
        "opponents": [x for x in opponents if _is_import_name(x) or _is_function(x)],
        "teacher": [x for x in [config.teacher] if _is_import_name(x) or _is_function(x)],
        "rewards": [type(each) for each in config.rewards],
    }
    for part, env in (("env", config.env), ("evaluation env", config.eval_env)):
        if env is not None:
            parts[part] = [*code_behind(env), *config.wrappers]
    found = {
        part: Reach(resolve_call(x) if isinstance(x, str) else x for x in things)
        for part, things in parts.items()
    }
    if "env" in found:
        found["env"].add_arguments(config.env_kwargs or {})
    return found


def _is_import_name(player: Any) -> bool:
    return isinstance(player, str) and ":" in player and not os.path.exists(player)


def _is_function(player: Any) -> bool:
    return callable(player) and not hasattr(player, "clock")


class Identity:
    """Take it before any env is made. What changes as the run goes is state, and is dropped."""

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        reached = reaches(config)
        self.code = {part: tracking.code_digest(x.code) for part, x in reached.items() if x.code}
        self._inputs = self._read(reached)
        self._opened: dict[Path, str | None] = {}
        self._kept: dict[str, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For while envs are made and tried: the files that they read count too."""
        found: set[Path] = set()
        with noting_files(found) if {"env", "evaluation env"} & self.code.keys() else nullcontext():
            yield
        self._opened = {x: content_digest(x) for x in sorted(found)[:MAX_ENTRIES]} | self._opened

    def _read(self, reached: Mapping[str, Reach]) -> dict[str, dict[str, str]]:
        """Digests by label: of what the call passes, of what the code looks up, of callbacks'
        attributes, and of what only the start of a run reads."""
        config = self._config
        inputs: dict[str, dict[str, str]] = {kind: {} for kind in (*_WATCHED, "start")}
        for callback in config.callbacks:
            if package_of(callback) not in ("canter", "builtins"):
                whose = f"the callback {type(callback).__name__}'s"
                for name, value in attributes(callback).items():
                    inputs["callbacks"][f"{whose} {name}"] = digest(value)
        for part, reach in reached.items():
            words = reach.names | reach.strings
            for whole, (held, home) in reach.variables.items():
                found = inputs["variables" if home else "arguments"]
                for name, value in _fields(whole, held, words):
                    found[label := f"{name}, in its {part},"] = digest(value)
                    found |= self._files(atoms(value), _LEADS_TO + label)
            for text in reach.strings:
                inputs["variables"] |= self._files([text], f"the file {Path(text).name}")
        for name in ("env", "eval_env"):
            if (env := getattr(config, name)) is not None:
                inputs["variables"][f"its {name}"] = digest(display_name(env).rpartition(":")[2])
        players = config.policies if isinstance(config.policies, Mapping) else {}
        given = {name: getattr(config, name) for name in ("init", "eval_opponent", "data")}
        given["teacher"] = config.teacher
        shown = {f"{type(x).__name__}'s data": getattr(x, "data", None) for x in config.rewards}
        for name, value in {
            **shown,
            "data": config.data if "data" in signals_in(config) else None,
        }.items():
            if found_in := _stored_in(value):
                inputs["arguments"][f"its {name}"] = found_in
        for name, value in {**players, **given}.items():
            if (name != "data" or name in used_once(config)) and (found_in := _stored_in(value)):
                inputs["start"][f"its {name}"] = found_in
        return inputs

    def _files(self, found: Iterable[Any], label: str) -> dict[str, str]:
        paths = _paths(found, self._folder)
        digests = [x or "" for path in paths if (x := content_digest(path)) or os.path.isfile(path)]
        return {label: digest(digests)} if digests else {}

    def record(self) -> dict[str, Any]:
        """Its entries in ``run.json``, as of now."""
        if self._kept:
            return self._kept
        self._drop_state(self._read(reaches(self._config)))
        self._opened = {x: then for x, then in self._opened.items() if content_digest(x) == then}
        opened = [[_relative(x, self._folder), str(x), y] for x, y in self._opened.items()]
        of_env = [x for each in self._inputs.values() for x in each.items() if "its env," in x[0]]
        values = {_VALUES: f":{digest(sorted(dict(of_env).items()))}"} if of_env else {}
        return {"code": self.code | values, "inputs": {**self._inputs, "opened": opened}}

    def _drop_state(self, now: Mapping[str, Mapping[str, str]]) -> None:
        """That is what has changed, and the name of a file that has, such as a log's."""
        for kind in _WATCHED:
            then, later = self._inputs[kind], now[kind]
            moved = {label for label in (*then, *later) if then.get(label) != later.get(label)}
            moved |= {label.removeprefix(_LEADS_TO) for label in moved}
            self._inputs[kind] = {label: x for label, x in then.items() if label not in moved}

    def check(self, past: Mapping[str, Any], *, by_name: bool) -> list[str]:
        """Refuse to take the run with that record for this one, or return how the two differ.

        A call that would otherwise begin a run never takes another. One that resumes a folder
        ``by_name`` may follow an edit, and so may any after a failure, but not other arguments.
        """
        if not past.get("step"):
            return []
        code = {part: x for part, x in past.get("code", {}).items() if part != _VALUES}
        edits = [f"the code of its {part}" for part in tracking.differing_parts([code, self.code])]
        edits += self._changed(past, "variables") + self._changed_files(past)
        arguments = self._changed(past, "arguments") + self._changed(past, "start") * (not by_name)
        has_failed = past["status"] == "failed"
        is_done = self._is_done(past) and not has_failed
        # Callbacks may change as a run goes on, but one that is over was made with the old ones.
        edits += self._changed(past, "callbacks") * (is_done and not by_name)
        refused = arguments if not (by_name and has_failed) else []
        refused = refused + edits * (is_done or not (by_name or has_failed))
        if refused and not self._config.accept_changes:
            raise tracking.another_experiment(self._folder, f"{refused[0]} has changed")
        return [f"{change} has changed" for change in (*arguments, *edits)]

    def go_on_from(self, past: Mapping[str, Any]) -> None:
        """What that run found to be state stays so."""
        if past.get("step") and "inputs" in past:
            for kind in _WATCHED:
                counted = self._inputs[kind].items()
                self._inputs[kind] = {k: x for k, x in counted if k in past["inputs"][kind]}
            self._inputs["start"] = past["inputs"]["start"]
            if self._is_done(past):  # it stays the run that it was
                self._kept = {name: past[name] for name in ("code", "inputs")}

    def _is_done(self, past: Mapping[str, Any]) -> bool:
        return past["step"] >= (self._config.steps or 0)

    def _changed_files(self, past: Mapping[str, Any]) -> list[str]:
        """Each is looked for where it lay from the run's folder, in case both have been moved."""
        changed = []
        for relative, absolute, then in past.get("inputs", {}).get("opened", ()):
            places = [Path(os.path.normpath(self._folder / relative)), Path(absolute)]
            if (path := next(filter(Path.is_file, places), None)) and content_digest(path) != then:
                changed.append(f"the file {path.name}")
        return changed

    def _changed(self, past: Mapping[str, Any], kind: str) -> list[str]:
        then = past.get("inputs", {}).get(kind, {})
        return [label for label, now in self._inputs[kind].items() if then.get(label, now) != now]


def check_folders(config: Config, folders: Iterable[Path]) -> None:
    """For the runs of a sweep's group or a search, to which this config's are to be added."""
    for path in folders:
        try:
            past, identity = RunFolder(path).read_record(), Identity(config, path)
        except CanterError:  # it never began; or with an executor, the env is not installed here
            continue
        identity.check(past, by_name=False)


def _relative(path: Path, folder: Path) -> str:
    """With slashes, which every system reads."""
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # they are on different drives
        return path.as_posix()


def _fields(name: str, value: Any, words: set[str], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """An object's parts each by itself, so that one that counts its calls hides no other.

    Of a bag of settings, only those count that the code names, if it names any.
    """
    parts: dict[str, Any] = {}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        parts = {f"{name}[{key!r}]": part for key, part in value.items()}
    elif is_open(value) and not isinstance(value, CODE):
        held = attributes(value)
        is_bag = isinstance(value, argparse.Namespace | SimpleNamespace)
        if (is_bag or dataclasses.is_dataclass(value)) and not depth and words & held.keys():
            held = {key: part for key, part in held.items() if key in words}
        parts = {f"{name}.{key}": part for key, part in held.items()}
    if 0 < len(parts) <= _FIELDS and depth < _DEPTH:
        yield name, [type(value), *sorted(parts)] if type(value) is dict else type(value)
        for label, part in parts.items():
            yield from _fields(label, part, words, depth + 1)
    elif not _is_now(value):
        yield name, value


def _is_now(value: Any) -> bool:
    """Whether it is a time since this program began, as that at which a script was started is."""
    if isinstance(value, datetime.datetime) and value.year > 2000:
        value = value.timestamp()
    return isinstance(value, float) and program_began() - 2 <= value <= time.time()


def _paths(found: Iterable[Any], run: Path) -> Iterator[Path]:
    """A folder that holds the run changes with it, and a bare word is seldom meant as a path."""
    for atom in found:
        is_named = isinstance(atom, str) and any(sign in atom for sign in (os.sep, "/", "."))
        if (is_named or isinstance(atom, os.PathLike)) and os.path.exists(os.path.abspath(atom)):
            path = Path(os.path.abspath(atom))
            if not run.is_relative_to(path) and path != Path.cwd():
                yield path


def _stored_in(given: Any) -> str | None:
    """The digest of a dataset's steps or a policy's weights, in memory or at a path."""
    if isinstance(given, str | os.PathLike):
        folder = RunFolder(given)
        return content_digest(folder.policy if folder.policy.exists() else folder.path)
    if hasattr(given, "fingerprint"):
        return given.fingerprint()
    policy = getattr(given, "policy", given)
    if hasattr(policy, "clock"):
        return digest(dict(policy.state_dict()))
    return digest(given) if hasattr(given, "__array__") or isinstance(given, list | tuple) else None
