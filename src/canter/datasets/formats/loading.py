"""From a path, an id or an object to the reader for its format."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from canter.core.errors import StorageError, UsageError
from canter.core.options import check_names
from canter.datasets.fitting import fit
from canter.datasets.formats import logs
from canter.datasets.formats.array_files import read_hdf5, read_mapping, read_npz
from canter.datasets.formats.folders import read_folder
from canter.datasets.formats.minari_store import read_minari, read_minari_folder
from canter.datasets.formats.tables import read_table
from canter.datasets.formats.typed_rows import is_frame
from canter.datasets.transitions import Transitions

_ARRAY_READERS = {".npz": read_npz, ".h5": read_hdf5, ".hdf5": read_hdf5}
_TABLES = (".csv", ".tsv", ".txt", ".parquet", ".pq")
_CHOICES = (
    "a DataFrame, a dict of arrays, a dataset folder, an .npz, .h5, .hdf5, .csv, .tsv or .parquet "
    "file, or a Minari id"
)
_FOR_ALL = ("spec", "clip_actions", "mask", "step_keys")
_FOR_MINARI = (*_FOR_ALL, "text")
_FOR_FOLDERS = (*_FOR_ALL, "terminated", "truncated", "time_limit", "next_obs", "text")


def load(source: Any, options: Mapping[str, Any]) -> Transitions:
    if is_frame(source):
        return read_table(source, options)
    if isinstance(source, Mapping):
        check_names("option for arrays:", options, logs.OPTIONS)
        return read_mapping(source, options)
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(f"cannot load a dataset from a {type(source).__name__}. Give {_CHOICES}.")
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if suffix in _TABLES and not path.is_dir():
        return load_table(path, options)
    if path.is_file() and suffix in _ARRAY_READERS:
        check_names(f"option for {source}:", options, logs.OPTIONS)
        return _named(_ARRAY_READERS[suffix](path, options), os.path.abspath(path), options)
    if path.is_file():
        raise UsageError(f"cannot tell the format of {source} from its name. Give {_CHOICES}.")
    if (path / "data" / "metadata.json").is_file():
        check_names(f"option for {source}:", options, _FOR_MINARI)
        dataset = read_minari_folder(path, str(path), options)
    elif path.is_dir():
        check_names(f"option for {source}:", options, _FOR_FOLDERS)
        dataset = logs.settled(read_folder(path), options)
    elif isinstance(source, str) and re.fullmatch(r"\w[-\w/]*-v\d+", source):
        return load_minari(source, options)
    else:
        raise UsageError(f"{source} does not exist. Give {_CHOICES} such as mine/walk-v0.")
    return _named(_fitted(dataset, options), os.path.abspath(path), options)


def load_table(source: Any, options: Mapping[str, Any]) -> Transitions:
    if is_frame(source) or isinstance(source, Mapping):
        return load(source, options)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"a table is read from a path or a pandas DataFrame, not from a "
            f"{type(source).__name__}. Convert it, or give its columns to Dataset.from_arrays."
        )
    path = Path(source).expanduser()
    if not path.is_file():
        raise UsageError(f"{source} does not exist, or is not a file. Check the path.")
    try:
        dataset = read_table(path, options)
    except OSError as error:
        raise StorageError(
            f"cannot read {source}: {error.strerror or error}. Check the file and its permissions."
        ) from error
    known = path.suffix.lower() in _TABLES
    return _named(dataset, os.path.abspath(path) if known else None, options)


def load_minari(source: Any, options: Mapping[str, Any]) -> Transitions:
    check_names("option for Minari:", options, _FOR_MINARI)
    dataset = _fitted(read_minari(source, options), options)
    return _named(dataset, source if isinstance(source, str) else None, options)


def _fitted(dataset: Transitions, options: Mapping[str, Any]) -> Transitions:
    """What every format's options do, for those that store their own spaces."""
    if options.get("mask") is not None and options["mask"] is not True:
        raise UsageError(f"{dataset.origin.name} has no columns to name. mask= takes only True.")
    if options.get("mask"):
        dataset = replace(dataset, all_legal=True).sure_of("mask")
    if options.get("clip_actions"):
        dataset = replace(dataset, clip_actions=True)
    if options.get("text") is False:
        dataset = dataset.sure_of("text")
    return dataset if options.get("spec") is None else fit(dataset, options["spec"])


def _named(dataset: Transitions, source: str | None, options: Mapping[str, Any]) -> Transitions:
    plain = all(value is None for value in options.values())
    return replace(dataset, source=source if plain else None)
