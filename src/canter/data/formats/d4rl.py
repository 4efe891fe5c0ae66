"""Flat arrays under D4RL's names, in an NPZ or HDF5 file."""

import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import CanterError, StorageError, UsageError, first_line, require
from canter.core.specs import EnvSpec
from canter.data import dataset_columns
from canter.data.dataset_checks import Origin
from canter.data.dataset_columns import chunks, piled, spans
from canter.data.datasets import Dataset
from canter.data.formats.logs import from_log

NAMES = {
    "obs": ("observations", "observation", "obs", "states"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "next_states"),
    "terminated": ("terminals", "terminations", "terminated", "terminateds", "terminal"),
    "truncated": ("timeouts", "truncations", "truncated", "truncateds", "timeout"),
    "done": ("dones", "done"),
    "mask": ("action_masks", "action_mask"),
    "next_mask": ("next_action_masks", "next_action_mask"),
}


def read_npz(path: Path, spec: EnvSpec | None) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            arrays = _gather(path, keys, lambda key: _member(path, archive, key))
    except CanterError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise _unreadable(path, "NPZ", error) from error
    return from_log(arrays, Origin(str(path)), spec)


def read_hdf5(path: Path, spec: EnvSpec | None) -> Dataset:
    h5py = require("h5py", "offline")
    keys: list[str] = []
    try:
        with h5py.File(path, "r") as file:
            file.visititems(lambda key, x: keys.append(key) if hasattr(x, "shape") else None)
            arrays = _gather(path, keys, lambda key: _stored(path, file[key]))
    except OSError as error:
        raise _unreadable(path, "HDF5", error) from error
    return from_log(arrays, Origin(str(path)), spec)


def _gather(path: Path, keys: Collection[str], read: Callable[[str], Any]) -> dict[str, Any]:
    """The arrays by Canter's names. Keys such as ``observations/goal`` make a dict."""
    tops = {key.partition("/")[0] for key in keys}

    def tree(prefix: str) -> Any:
        if prefix in keys:
            return read(prefix)
        inside = {key[len(prefix) + 1 :] for key in keys if key.startswith(f"{prefix}/")}
        return {top: tree(f"{prefix}/{top}") for top in {key.partition("/")[0] for key in inside}}

    found = {field: [name for name in names if name in tops] for field, names in NAMES.items()}
    for field in ("obs", "action"):
        if not found[field]:
            raise UsageError(
                f"{path} has no array named {NAMES[field][0]!r}. It has: "
                f"{', '.join(sorted(tops)) or 'nothing':.200}. Rename one, or use "
                "Dataset.from_arrays."
            )
    return {field: tree(names[0]) for field, names in found.items() if names}


def _member(path: Path, archive: zipfile.ZipFile, key: str) -> Any:
    """``np.load`` maps nothing inside an archive, so a large member is opened here."""
    member = archive.getinfo(f"{key}.npy")
    with archive.open(member) as file:
        short = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
        if dtype.hasobject:
            raise UsageError(
                f"{key!r} in {path} holds pickled Python objects, which Canter never opens. Save "
                "it as one array of numbers, with a row for each step."
            )
        size = math.prod(shape) * dtype.itemsize
        if size != member.file_size - file.tell():
            raise ValueError(f"{key} is not as long as its shape {shape} says")
        if size > dataset_columns.IN_MEMORY_BYTES and member.compress_type == zipfile.ZIP_STORED:
            offset = _data_offset(path, member) + file.tell()
            return np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")
        if size > dataset_columns.IN_MEMORY_BYTES and not fortran:
            row, outline = size // shape[0], np.broadcast_to(0, shape)
            parts = (file.read(row * (span.stop - span.start)) for span in spans(outline))
            return piled(np.frombuffer(part, dtype).reshape(-1, *shape[1:]) for part in parts)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _data_offset(path: Path, member: zipfile.ZipInfo) -> int:
    """A zip's local header is 30 bytes, ending with the lengths of the two fields after it."""
    with open(path, "rb") as file:
        file.seek(member.header_offset)
        return member.header_offset + 30 + sum(struct.unpack("<26xHH", file.read(30)))


def _stored(path: Path, array: Any) -> Any:
    if array.dtype.kind not in "biuf" or not array.shape or not array.size:
        raise UsageError(f"{array.name} in {path} must be numbers, with a row for each step.")
    if array.nbytes <= dataset_columns.IN_MEMORY_BYTES:
        return array[()]
    offset = array.id.get_offset()  # None where it is chunked or compressed
    if offset is None:
        return piled(chunks(array))
    return np.memmap(path, array.dtype, "r", offset, array.shape)


def _unreadable(path: Path, kind: str, error: Exception) -> StorageError:
    return StorageError(
        f"cannot read {path} as {kind} ({first_line(error)}). Check that it is whole and of that "
        "format."
    )
