"""``config.toml``: a ``Config`` as text, and back."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from canter.core.errors import StorageError, UsageError, unknown
from canter.core.names import import_name
from canter.core.options import Declared, declared
from canter.core.schedules import Linear
from canter.experiments.config import Config, make_config
from canter.experiments.registry import algorithm_class, algorithm_name
from canter.runs import describe_logger

VERSION = 1
UNNAMED = "<unnamed"
MAX_BYTES = 10**7
# TOML itself would want quotes around a count such as 1M.
_BARE_COUNT = re.compile(
    r"^([ \t]*[\w-]+[ \t]*=[ \t]*)(\d[\d_.]*[kmb])(?=[ \t]*(?:#.*)?$)", re.I | re.M
)
_CODE = ("env", "eval_env", "wrappers", "encoder", "actor", "critic")


@dataclass(frozen=True)
class Lost:
    """An argument that had no name, and that a resumed run no longer needs."""

    text: str


def to_table(config: Config) -> dict[str, Any]:
    """Plain TOML values. What has no name that another process could find is marked so."""
    table: dict[str, Any] = {"version": VERSION}
    for name in sorted(declared(Config), key=lambda name: name not in ("env", "steps", "seed")):
        table[name] = written(name, getattr(config, name))
    # An object is not stored: a run can go on without it, and says so if it had state.
    table["callbacks"] = [each for each in config.callbacks if isinstance(each, str)]
    table["loggers"] = [
        described for described in map(describe_logger, config.loggers) if described
    ]
    algorithm = config.algorithm
    del table["algorithm"]
    table["algorithm"] = {
        "name": algorithm_name(algorithm) or _unnamed(algorithm),
        **{
            f.name: written(f.name, getattr(algorithm, f.name))
            for f in dataclasses.fields(algorithm)
        },
    }
    return table


def to_text(config: Config) -> str:
    return tomli_w.dumps(to_table(config))


def unnamed_in(table: Mapping[str, Any]) -> list[str]:
    """The arguments that have to be passed again."""
    options = {
        "algorithm" if key == "name" else key: x for key, x in table.get("algorithm", {}).items()
    }
    return [
        name for name, value in {**table, "algorithm": "", **options}.items() if _has_unnamed(value)
    ]


def _has_unnamed(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_unnamed, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.startswith(UNNAMED)


def _unnamed(value: Any) -> str:
    return f"{UNNAMED}: {getattr(value, '__name__', type(value).__name__).strip('<>')}>"


def written(name: str, value: Any) -> Any:
    if isinstance(value, Lost):
        return value.text
    if name == "env_kwargs" and value is not None:
        return {key: _argument(part) for key, part in value.items()}
    if name == "init" and value is not None:
        path = getattr(value, "path", value)
        return os.path.abspath(path) if isinstance(path, str | os.PathLike) else _unnamed(value)
    if name == "data" and value is not None:
        source = getattr(value, "source", value)
        if not isinstance(source, str | os.PathLike):
            return _unnamed(value)
        return os.path.abspath(source) if os.path.exists(source) else os.fspath(source)
    if value is None:
        return "none"
    if isinstance(value, Linear):
        return str(value)
    if isinstance(value, tuple | list):
        return [written(name, part) for part in value]
    if isinstance(value, bool | int | float | str):
        return value
    return (import_name(value) if name in _CODE else None) or _unnamed(value)


def _argument(value: Any) -> Any:
    """An argument of the user's env. It must come back as it was, and TOML lacks two types."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None:
        return {"python": "None"}
    if isinstance(value, list | tuple):
        parts = [_argument(part) for part in value]
        return {"python": "tuple", "items": parts} if isinstance(value, tuple) else parts
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _argument(part) for key, part in value.items()}
    return value if type(value) in (bool, int, float, str) else _unnamed(value)


def _read_argument(value: Any) -> Any:
    if isinstance(value, list):
        return [_read_argument(part) for part in value]
    if not isinstance(value, dict):
        return value
    if value == {"python": "None"}:
        return None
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
            valid = declared(algorithm_class(named))
            for key, value in self.options.items():
                if key not in (options or {}):
                    changes[key] = self.checked(key, value, valid)
        return make_config(algorithm, env, merged, changes)

    def lacking(self, names: list[str]) -> UsageError:
        return UsageError(
            f"{self.path} could not store {', '.join(names)}, which had no import name. Pass it "
            f"again, as in canter.resume(folder, {names[0]}=...), or put it in a module and name "
            "it as module:name."
        )

    def checked(self, key: str, value: Any, valid: Mapping[str, Declared]) -> Any:
        try:
            if key not in valid:
                raise self._misplaced(key, valid)
            return valid[key].convert(value)
        except UsageError as error:
            raise UsageError(f"{self.where(key)}: {error}") from None

    def where(self, key: str) -> str:
        pattern = re.compile(
            rf"""[\s\[]*["']?{re.escape(key).replace("_", "[_ -]")}["']?\s*[=.\]]""", re.I
        )
        lines = [n for n, line in enumerate(self.text.splitlines(), 1) if pattern.match(line)]
        return f"{self.path}, line {lines[0]}" if lines else str(self.path)

    def _misplaced(self, key: str, valid: Mapping[str, Declared]) -> UsageError:
        if key in declared(Config):
            return UsageError(f"{key} belongs to the run. Move it above [algorithm].")
        if (
            self.algorithm
            and valid is declared(Config)
            and key in declared(algorithm_class(self.algorithm))
        ):
            return UsageError(f"{key} belongs to the algorithm. Move it under [algorithm].")
        return unknown("key", key, valid)


def read_config(path: str | os.PathLike[str]) -> ConfigFile:
    path = Path(path)
    text = _read_text(path)
    try:
        table = tomllib.loads(_BARE_COUNT.sub(r'\1"\2"', text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Put text in straight "
            "quotes, and write true and false in lower case."
        ) from None
    file = ConfigFile(path, {}, None, {}, text)
    table = _folded(file, table)
    version = table.pop("version", VERSION)
    if not str(version).strip().isdigit():
        raise UsageError(f"{file.where('version')}: version must be {VERSION}, not {version!r}.")
    if int(version) > VERSION:
        raise StorageError(
            f"{path} has version {version}, and this Canter reads up to {VERSION}. Upgrade Canter."
        )
    algorithm = table.pop("algorithm", {})
    file.options = _folded(file, algorithm if isinstance(algorithm, dict) else {"name": algorithm})
    name = file.options.pop("name", None)
    file.algorithm = None if name is None else str(name).strip()
    for key, value in table.items():
        file.settings[key] = file.checked(key, value, declared(Config))
    if isinstance(table.get("loggers"), dict):
        file.settings["loggers"] = (table["loggers"],)
    for key in ("env", "eval_env", "data", "init"):
        if isinstance(value := file.settings.get(key), str):
            file.settings[key] = None if value.strip().lower() == "none" else value.strip()
    if file.settings.get("env_kwargs"):
        file.settings["env_kwargs"] = _read_argument(file.settings["env_kwargs"])
    return file


def is_stored_config(path: Path) -> bool:
    """Whether Canter wrote this file, going by its first line."""
    return path.is_file() and path.read_bytes().startswith(b"version = ")


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES // 10**6} MB, so it is not a config file.")
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UsageError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8."
        ) from None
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
