"""Which of the code that a run folder names may be run. People share run folders.

Nothing needs ``allow`` that the user wrote, that is an env or a wrapper of an env package, or that
the user has trained with on this machine.
"""

import functools
import hashlib
import importlib.machinery
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from canter.config.writing import UNNAMED
from canter.core.errors import UsageError
from canter.core.names import is_allowed, is_on_a_drive, resolve, without_arguments
from canter.core.toolchain import cache_folder
from canter.tracking import content_digest
from canter.usercode.contents import is_installed, is_the_users

NAMING = (
    *("env", "eval_env", "wrappers", "callbacks", "policies", "eval_opponent", "algorithm"),
    *("teacher", "rewards"),
)
_ENV_PACKAGES = ("gymnasium", "pettingzoo")
_GAME_FACTORIES = ("env", "parallel_env", "raw_env")


def names_in(value: Any) -> Iterator[str]:
    """The import names in a setting or a table."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from names_in(part)
    elif isinstance(value, str) and _is_code(value.strip()):
        yield value.strip()


def _is_code(text: str) -> bool:
    """As opposed to a path, or a schedule such as ``1e-3:0``."""
    is_schedule = re.fullmatch(r"[-+.\d][-+.\d_ekmb\s]*(:\s*[-+.\d][-+.\d_ekmb\s]*)+", text, re.I)
    is_path = text.startswith(("/", "\\")) or is_on_a_drive(text)  # folders move between systems
    return ":" in text and not (is_schedule or is_path or text.startswith(UNNAMED))


def check_trusted(table: Mapping[str, Any], folder: Path, allow: Iterable[str]) -> None:
    """``table`` holds those settings of the folder's config that are about to be used."""
    allow = [allow] if isinstance(allow, str) else list(allow)
    for setting in NAMING:
        for name in names_in(table.get(setting)):
            arguments = _arguments(table, setting)
            bare = without_arguments(name)
            if not (is_allowed(bare, allow) or is_trusted(name, folder, arguments)):
                module = name.partition(":")[0]
                why = (
                    "is neither an env package's nor"
                    if bare == name
                    else "has arguments, and is not"
                )
                raise UsageError(
                    f"the config in {folder} names {name!r} as its {setting}, which {why} your "
                    f"own. If you trust it, pass allow={module!r} (--allow {module})."
                )
    for logger in table.get("loggers", ()):
        is_open = isinstance(logger, Mapping) and "settings" in logger and "wandb" not in allow
        if is_open and not _receipt("wandb", None, logger["settings"]).exists():
            raise UsageError(
                f"the config in {folder} has settings for wandb, which can send your key to any "
                "server. If you trust them, pass allow='wandb' (--allow wandb), or other loggers."
            )


def is_trusted(name: str, folder: Path, arguments: Any = None) -> bool:
    return any(map(Path.exists, _receipts(name, arguments))) or _is_harmless(name, folder)


def remember(table: Mapping[str, Any], folder: Path) -> None:
    """Note what the user has asked for, so that their own folder needs no ``allow`` here."""
    receipts = [
        receipt
        for setting in NAMING
        for name in names_in(table.get(setting))
        if not _is_harmless(name, folder)
        for receipt in _receipts(name, _arguments(table, setting))
    ]
    for logger in table.get("loggers", ()):
        if isinstance(logger, Mapping) and "settings" in logger:
            receipts.append(_receipt("wandb", None, logger["settings"]))
    for receipt in receipts:
        with suppress(OSError):  # then it needs allow
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


def _arguments(table: Mapping[str, Any], setting: str) -> Any:
    return table.get("env_kwargs") or None if setting == "env" else None


def _receipts(name: str, arguments: Any) -> list[Path]:
    """By its module's place and by its text, so that it may be edited, or else moved."""
    file = _file_of(name)
    return [_receipt(name, mark, arguments) for mark in (file, file and content_digest(file))]


def _receipt(name: str, file: Path | str | None, arguments: Any) -> Path:
    text = ascii([name, file, sorted(dict(arguments or {}).items())])
    return cache_folder() / "trusted" / hashlib.sha256(text.encode()).hexdigest()


def _file_of(name: str) -> Path | None:
    """That of its module, found without importing anything."""
    module = name.partition(":")[0]
    if file := getattr(sys.modules.get(module), "__file__", None):
        return Path(file).resolve()
    top, *below = module.split(".")
    finders = (x for x in sys.meta_path if hasattr(x, "find_spec"))
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    spec = spec or importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
    for part in below:
        places = list(getattr(spec, "submodule_search_locations", None) or ())
        spec = importlib.machinery.PathFinder.find_spec(part, places) if part else None
    return Path(spec.origin).resolve() if spec and spec.has_location and spec.origin else None


def _is_harmless(name: str, folder: Path) -> bool:
    name, has_arguments = without_arguments(name), name != without_arguments(name)
    module, _, attribute = name.partition(":")
    top, file = module.partition(".")[0], _file_of(name)
    if top in sys.stdlib_module_names or top == "canter" or "__" in name:
        return False
    if file is None:  # it is missing, which the import will say; or only importing would find it
        return _file_of(top) is None and not os.path.isdir(top)
    is_own = not is_installed(file)
    # With arguments, even Gymnasium's wrappers can write files anywhere.
    if _came_with(file, folder) if is_own else has_arguments or not _is_env_package(top):
        return False
    if not re.fullmatch(r"[\w.]+", attribute):  # an id, which the module registers
        return True
    try:
        found = resolve(name)
    except UsageError:  # an id with no version, or a mistake that whatever uses it will name
        return True
    while isinstance(found, functools.partial):
        found = found.func
    home = getattr(found, "__module__", "builtins")
    return (is_own and is_the_users(home)) or (_makes_envs(found, attribute) and not has_arguments)


def _came_with(file: Path, folder: Path) -> bool:
    """Whether it lies in the run's folder, or below the current one on the way there."""
    folder, here = folder.resolve(), Path.cwd().resolve()
    if folder.is_relative_to(here) and folder != here:
        folder = here / folder.relative_to(here).parts[0]
    return file.is_relative_to(folder)


def _is_env_package(top: str) -> bool:
    if top in (*_ENV_PACKAGES, "ale_py", "minatar"):
        return True
    owners = importlib.metadata.packages_distributions().get(top, ())  # which reads every package
    needs = (line for owner in owners for line in importlib.metadata.requires(owner) or ())
    return any(line.lower().startswith(_ENV_PACKAGES) for line in needs)


def _makes_envs(found: Any, attribute: str) -> bool:
    if isinstance(found, type):
        kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in found.__mro__}
        bases = ("Env", "VectorWrapper", "AECEnv", "ParallelEnv")
        return any(package in _ENV_PACKAGES and name in bases for package, name in kinds)
    return callable(found) and attribute in _GAME_FACTORIES
