"""A config file, as people write and save it, read and checked."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.config.auto import options_of
from canter.config.config import Config, make_config
from canter.config.paths import found_again, place_of
from canter.config.trust import check_trusted
from canter.config.writing import unnamed_in
from canter.core.errors import StorageError, UsageError, unknown
from canter.core.options import Declared, declared
from canter.storage.files import read_text
from canter.storage.migrations import CONFIG_VERSION, migrate_config
from canter.tracking import RunFolder

MAX_BYTES = 10**7


def _read_argument(value: Any) -> Any:
    if isinstance(value, list):
        return [_read_argument(part) for part in value]
    if not isinstance(value, dict):
        return value
    if value == {"python": "None"}:
        return None
    if value.get("python") == "Path" and value.keys() == {"python", "path"}:
        return Path(str(value["path"]))
    if value.get("python") == "tuple" and value.keys() == {"python", "items"}:
        return tuple(_read_argument(value["items"]))
    return {key: _read_argument(part) for key, part in value.items()}


@dataclass
class ConfigFile:
    """A file's values, checked but not yet combined with a preset or with flags."""

    path: Path
    settings: dict[str, Any]
    algorithm: str | None
    options: dict[str, Any]
    text: str = ""
    version: int = CONFIG_VERSION
    implied: frozenset[str] = frozenset()
    """Options that its version lacked. They apply if the algorithm has them."""

    def config(
        self, settings: Mapping[str, Any], options: Mapping[str, Any] | None = None
    ) -> Config:
        """With ``settings`` and algorithm ``options`` in place of the file's own."""
        merged = {"algorithm": self.algorithm, "env": None, **self.settings, **settings}
        algorithm, env = merged.pop("algorithm"), merged.pop("env")
        if algorithm is None:
            raise UsageError(f'{self.path} names no algorithm. Add [algorithm] with name = "ppo".')
        changes = {**self.options, **(options or {})} if isinstance(algorithm, str) else {}
        named = algorithm if isinstance(algorithm, str) else ""
        if missing := unnamed_in({**merged, "env": env, "algorithm": {"name": named, **changes}}):
            raise self.lacking(missing)
        if named:
            valid = options_of(named)
            for key, value in self.options.items():
                if key in self.implied and key not in valid:
                    del changes[key]
                elif key not in (options or {}):
                    changes[key] = self.checked(key, value, valid)
        return make_config(algorithm, env, merged, changes if named else None)

    @property
    def table(self) -> dict[str, Any]:
        return {**self.settings, "algorithm": [self.algorithm, self.options]}

    def check_trusted(self, allow: Iterable[str], replaced: Iterable[str] = ()) -> None:
        """For a file that Canter wrote, and so maybe for someone else."""
        used = {name: value for name, value in self.table.items() if name not in set(replaced)}
        check_trusted(used, self.path.absolute().parent, allow)

    def lacking(self, names: list[str]) -> UsageError:
        saved = names[0] in ("data", "init")
        way = "save it and give its path" if saved else "put it in a module and give module:name"
        return UsageError(
            f"{self.path} could not store {', '.join(names)}, which had no import name. Pass it "
            f"again, as in canter.resume(folder, {names[0]}=...), or {way}."
        )

    def checked(self, key: str, value: Any, valid: Mapping[str, Declared]) -> Any:
        try:
            if key not in valid:
                raise self._misplaced(key, valid)
            return valid[key].convert(value)
        except UsageError as error:
            raise UsageError(f"{self.where(key)}: {error}") from None

    def where(self, key: str) -> str:
        spelling = re.escape(key).replace("_", "[_ -]")
        pattern = re.compile(rf"""[\s\[]*["']?{spelling}["']?\s*[=.\]]""", re.I)
        lines = [n for n, line in enumerate(self.text.splitlines(), 1) if pattern.match(line)]
        return f"{self.path}, line {lines[0]}" if lines else str(self.path)

    def _misplaced(self, key: str, valid: Mapping[str, Declared]) -> UsageError:
        if key in declared(Config):
            return UsageError(f"{key} belongs to the run. Move it above [algorithm].")
        name = self.algorithm if valid is declared(Config) else None
        # Only a built-in one is looked up, since reading a file imports nothing.
        if name and ":" not in name and key in options_of(name):
            return UsageError(f"{key} belongs to the algorithm. Move it under [algorithm].")
        return unknown("key", key, valid)


def read_config(path: str | os.PathLike[str]) -> ConfigFile:
    path = Path(path)
    text = _read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. {_advice(text, error)}") from None
    file = ConfigFile(path, {}, None, {}, text)
    table = _folded(file, table)
    version = table.pop("version", CONFIG_VERSION)
    if not str(version).strip().isdigit():
        raise UsageError(
            f"{file.where('version')}: version must be {CONFIG_VERSION}, not {version!r}."
        )
    if int(version) > CONFIG_VERSION:
        raise StorageError(
            f"{path} has version {version}, and this Canter reads up to {CONFIG_VERSION}. "
            "Upgrade Canter."
        )
    algorithm, file.version = table.get("algorithm", {}), int(version)
    written = _folded(file, algorithm if isinstance(algorithm, dict) else {"name": algorithm})
    table = migrate_config({**table, "algorithm": written}, file.version)
    if _has_moved(RunFolder(path.parent)):
        table = found_again(table, path.absolute().parent)
    file.options = table.pop("algorithm")
    file.implied = frozenset(file.options.keys() - written.keys())
    name = file.options.pop("name", None)
    file.algorithm = None if name is None else str(name).strip()
    for key, value in table.items():
        file.settings[key] = file.checked(key, value, declared(Config))
    if isinstance(table.get("loggers"), dict):
        file.settings["loggers"] = (table["loggers"],)
    for key in ("env", "eval_env", "data", "init", "eval_opponent", "teacher"):
        if isinstance(value := file.settings.get(key), str):
            file.settings[key] = None if value.strip().lower() == "none" else value.strip()
    if file.settings.get("env_kwargs"):
        file.settings["env_kwargs"] = _read_argument(file.settings["env_kwargs"])
    return file


def _advice(text: str, error: tomllib.TOMLDecodeError) -> str:
    """A character that cannot be seen, as text copied from a page has, is named."""
    number = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1 if number else -1]
    for character in line:
        if not character.isascii() and unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cf"):
            name = unicodedata.name(character).lower()
            return f"That line has a {name} (U+{ord(character):04X}). Type a plain space there."
    if count := re.search(r"=\s*(\d[\d_.]*[kmb])\b", line, re.I):
        return f'Put that count in quotes: "{count[1]}".'
    return "Put text in straight quotes, and write true and false in lower case."


def _has_moved(folder: RunFolder) -> bool:
    with suppress(StorageError):
        return folder.read_record().get("place") != place_of(folder.path)
    return False


def is_stored_config(path: Path) -> bool:
    """Whether Canter wrote this file, going by its first line."""
    return path.is_file() and path.read_bytes().startswith(b"version = ")


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES // 10**6} MB, so it is not a config file.")
        text = read_text(path)
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}.") from None
    except StorageError as error:
        raise UsageError(str(error)) from None
    if not text.strip():
        raise UsageError(f"{path} is empty. A config needs at least an env and an algorithm.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _folded(file: ConfigFile, table: Mapping[str, Any]) -> dict[str, Any]:
    """Keys in any letter case, with dashes or underscores."""
    folded: dict[str, Any] = {}
    for key, value in table.items():
        name = re.sub(r"[ -]", "_", key.strip().lower())
        if name in folded:
            raise UsageError(f"{file.where(name)}: {name} is given twice. Keep one.")
        folded[name] = value
    return folded
