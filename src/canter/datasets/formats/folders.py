"""Canter's own format: a folder of ``.npy`` columns, described by ``dataset.json``."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError, first_line
from canter.core.specs import EnvSpec, Game
from canter.datasets.columns import chunks
from canter.datasets.transitions import ARRAYS, TREES, Transitions
from canter.datasets.validation import Origin
from canter.storage import load_json, save_json
from canter.storage.files import FilePath, make_folder, temporary_in, write_error
from canter.storage.formats import damaged

INDEX = "dataset.json"
VERSION = 3
"""2 adds doubts, and 3 extras, games and entities. The oldest that holds a dataset is written."""
_SETTINGS = ("clip_actions", "all_legal")


def check_writable(folder: FilePath) -> None:
    """Fail now where ``write_folder`` would fail later."""
    with _staging(folder):
        pass


def write_folder(dataset: Transitions, folder: FilePath) -> None:
    with _staging(folder) as staging:
        columns = dataset.columns()
        for name, column in columns.items():
            header = {"descr": column.dtype.str, "fortran_order": False, "shape": column.shape}
            with open(staging / f"{name}.npy", "xb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(np.ascontiguousarray(chunk).data for chunk in chunks(column))
                file.flush()
                os.fsync(file.fileno())
        index = {"rows": len(dataset), "columns": list(columns), "spec": dataset.spec.to_json()}
        index |= {name: x for name in (*_SETTINGS, "doubts") if (x := getattr(dataset, name))}
        version = 3 if dataset.spec.action_repeat > 1 else 2 if dataset.doubts else 1
        if dataset.extras:
            index["extras"], version = list(dataset.extras), 3
        if dataset.spec.game:
            index["game"], version = dataset.spec.game.to_json(), 3
        if not all(map(_is_of_plain_spaces, dataset.spec.agent_specs)):
            version = 3
        save_json(staging / INDEX, index, kind="dataset", version=version)
        # Both refuse a folder that holds anything, so two writers cannot mix.
        path = Path(folder).expanduser().resolve()
        with suppress(FileNotFoundError):
            path.rmdir()  # Windows renames onto no folder, not even an empty one.
        staging.rename(path)


def _is_of_plain_spaces(spec: EnvSpec) -> bool:
    return not (spec.tables or spec.dependent_mask or any(x.form for x in spec.obs.leaves))


def read_folder(folder: FilePath) -> Transitions:
    """Every column is mapped. The values were checked before they were written."""
    path = Path(folder).expanduser()
    if not (path / INDEX).is_file():
        raise UsageError(
            f"{folder} is not a dataset: it has no {INDEX}. Name a data file, or make a dataset "
            "with canter record or Dataset.save."
        )
    index = load_json(path / INDEX, kind="dataset", version=VERSION)
    try:
        spec, rows, names = EnvSpec.from_json(index["spec"]), index["rows"], set(index["columns"])
        doubts = {topic: str(reason) for topic, reason in dict(index.get("doubts", {})).items()}
        extras = [str(name) for name in index.get("extras", ())]
        if "game" in index:
            spec = replace(spec, game=Game.from_json(index["game"]))
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(str(path / INDEX), first_line(error)) from error
    columns: dict[str, Any] = {}
    for name in TREES:
        if name != "next_obs" or "next_obs.0" in names:
            leaves = (spec.action if name == "action" else spec.obs).leaves
            columns[name] = tuple(
                _map(path / f"{name}.{i}.npy", (rows, *leaf.shape)) for i, leaf in enumerate(leaves)
            )
    for name in names.intersection(ARRAYS):
        shape = (rows, spec.mask_size) if name.endswith("mask") else (rows,)
        columns[name] = _map(path / f"{name}.npy", shape)
    shape = (rows, len(spec.game.agents)) if spec.game else (rows,)
    columns["extras"] = {key: _map(path / f"extras.{i}.npy", shape) for i, key in enumerate(extras)}
    columns |= {name: bool(index.get(name)) for name in _SETTINGS}
    source, origin = os.path.abspath(path), Origin(str(folder))
    return Transitions(spec, **columns, doubts=doubts, source=source, origin=origin)


def _map(path: Path, shape: tuple[int, ...]) -> Any:
    try:
        column = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise damaged(str(path), first_line(error)) from error
    if column.shape != shape or column.dtype.kind not in "biuf":
        raise damaged(str(path), f"it holds {column.dtype} {column.shape}, not numbers {shape}")
    return column


@contextmanager
def _staging(folder: FilePath) -> Iterator[Path]:
    """A hidden folder beside the final one, which is removed unless it was renamed."""
    path = Path(folder).expanduser().resolve()
    staging = temporary_in(path.parent)
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(
                f"{folder} already exists, and a dataset never overwrites. Name a new folder."
            )
        if path == Path.cwd():
            raise UsageError(f"{folder} is the current folder. Name a new folder inside it.")
        make_folder(path.parent)
        staging.mkdir()
        yield staging
    except OSError as error:
        raise write_error(folder, error) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
