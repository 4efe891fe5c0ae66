"""From a path or an id to the reader for its format."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from canter.core.errors import StorageError, UsageError
from canter.core.options import check_names
from canter.data.datasets import Dataset
from canter.data.formats.d4rl import read_hdf5, read_npz
from canter.data.formats.folders import read_folder
from canter.data.formats.minari_store import read_minari, read_minari_folder
from canter.data.formats.tables import read_table
from canter.storage.files import FilePath

_ARRAY_READERS = {".npz": read_npz, ".h5": read_hdf5, ".hdf5": read_hdf5}
_TABLES = (".csv", ".tsv", ".txt", ".parquet", ".pq")
_CHOICES = "a dataset folder, an .npz, .h5, .hdf5, .csv, .tsv or .parquet file, or a Minari id"


def load(source: FilePath, options: Mapping[str, Any]) -> Dataset:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(f"cannot load a dataset from {source!r:.60}. Give {_CHOICES}.")
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if suffix in _TABLES and not path.is_dir():
        return load_table(path, options)
    check_names(f"option for {source}:", options, ["spec"])
    spec = options.get("spec")
    if path.is_file() and suffix in _ARRAY_READERS:
        return _named(_ARRAY_READERS[suffix](path, spec), path, options)
    if path.is_file():
        raise UsageError(f"cannot tell the format of {source} from its name. Give {_CHOICES}.")
    if (path / "data" / "metadata.json").is_file():
        dataset = _named(read_minari_folder(path), path, options)
    elif path.is_dir():
        dataset = read_folder(path)
    elif isinstance(source, str) and re.fullmatch(r"\w[-\w/]*-v\d+", source):
        dataset = read_minari(source)
    else:
        raise UsageError(f"{source} does not exist. Give {_CHOICES} such as mine/walk-v0.")
    return dataset if spec is None else replace(dataset.for_spec(spec), source=None)


def load_table(source: FilePath, options: Mapping[str, Any]) -> Dataset:
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"a table is read from a path, not from a {type(source).__name__}. Save it as Parquet "
            "or CSV, or give its columns to Dataset.from_arrays."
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
    return _named(dataset, path, options) if path.suffix.lower() in _TABLES else dataset


def _named(dataset: Dataset, path: Path, options: Mapping[str, Any]) -> Dataset:
    plain = all(value is None for value in options.values())
    return replace(dataset, source=os.path.abspath(path) if plain else None)
