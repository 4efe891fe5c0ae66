"""The named arrays of an NPZ file, an HDF5 file or a dict."""

import math
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from canter.core.errors import UsageError, require
from canter.datasets import columns
from canter.datasets.columns import chunks, piled, spans
from canter.datasets.formats.arrays import read_arrays
from canter.datasets.transitions import Transitions
from canter.datasets.validation import as_column
from canter.storage.formats import read_as


def read_npz(path: Path, options: Mapping[str, Any]) -> Transitions:
    failures = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error
    with read_as(path, "NPZ", *failures), zipfile.ZipFile(path) as archive:
        keys = [x.removesuffix(".npy") for x in archive.namelist() if x.endswith(".npy")]
        shapes = {key: _shape(archive, key) for key in keys}
        return read_arrays(shapes, lambda key: _member(path, archive, key), str(path), options)


def read_hdf5(path: Path, options: Mapping[str, Any]) -> Transitions:
    h5py = require("h5py", "offline")
    shapes: dict[str, Any] = {}

    def note(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            shapes[key] = item.shape if _is_readable(item) else None

    with read_as(path, "HDF5", OSError), h5py.File(path, "r") as file:
        file.visititems(note)
        return read_arrays(shapes, lambda key: _stored(path, file[key]), str(path), options)


def read_mapping(mapping: Mapping[Any, Any], options: Mapping[str, Any]) -> Transitions:
    arrays = flattened(mapping)
    shapes = {key: None if x.dtype == object else x.shape for key, x in arrays.items()}
    return read_arrays(shapes, arrays.__getitem__, "the dict", options)


def flattened(mapping: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            arrays |= flattened(value, f"{prefix}{key}/")
            continue
        try:
            arrays[f"{prefix}{key}"] = as_column(value, str(key))
        except UsageError:  # labels, or a note that may never be asked for
            cells = np.asarray(value, object)
            is_text = all(isinstance(cell, str) for cell in cells.flat)
            arrays[f"{prefix}{key}"] = cells.astype(str) if is_text else cells
    return arrays


def _header(file: IO[bytes]) -> Any:
    short = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
    return read(file)


def _shape(archive: zipfile.ZipFile, key: str) -> Any:
    with archive.open(f"{key}.npy") as file:
        shape, _, dtype = _header(file)
    return None if dtype.hasobject else shape


def _member(path: Path, archive: zipfile.ZipFile, key: str) -> Any:
    """``np.load`` maps nothing inside an archive, so a large member is opened here."""
    member = archive.getinfo(f"{key}.npy")
    with archive.open(member) as file:
        shape, fortran, dtype = _header(file)
        if dtype.hasobject:
            raise UsageError(
                f"{key!r} in {path} holds pickled Python objects, which Canter never opens. Save "
                "it as one array of numbers, with a row for each step."
            )
        size = math.prod(shape) * dtype.itemsize
        if size != member.file_size - file.tell():
            raise ValueError(f"{key} is not as long as its shape {shape} says")
        if size > columns.IN_MEMORY_BYTES and member.compress_type == zipfile.ZIP_STORED:
            offset = _data_offset(path, member) + file.tell()
            return np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")
        if size > columns.IN_MEMORY_BYTES and not fortran:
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


def _is_readable(array: Any) -> bool:
    is_text = require("h5py", "offline").check_string_dtype(array.dtype)
    return bool((is_text or array.dtype.kind in "biuf") and array.shape and array.size)


def _stored(path: Path, array: Any) -> Any:
    if not _is_readable(array):
        raise UsageError(f"{array.name} in {path} must be numbers, with a row for each step.")
    if array.dtype.kind not in "biuf":
        return array[()].astype(bytes)  # labels
    if array.nbytes <= columns.IN_MEMORY_BYTES:
        return array[()]
    offset = array.id.get_offset()  # None where it is chunked or compressed
    if offset is None:
        return piled(chunks(array))
    return np.memmap(path, array.dtype, "r", offset, array.shape)
