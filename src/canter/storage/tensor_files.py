"""A tree of JSON values and arrays in one safetensors file.

Each array is stored under its path in the tree. The rest is JSON under the metadata key
``canter``: ``format``, ``version``, ``tree`` (with null for each array), ``arrays`` (each name's
place in the tree) and ``checksum``. That envelope is the same in every version of every kind,
which is how a newer file is told from a damaged one.
"""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from canter.core.errors import StorageError
from canter.storage.files import FilePath, read_bytes, write_bytes
from canter.storage.formats import check_stamp, damaged, foreign, identify, stamp
from canter.storage.migrations import migrate
from canter.storage.trees import Place, join, place_name, split

# One key only: safetensors writes several in an order that changes from one process to the next.
_KEY = "canter"
_MAX_HEADER = 100_000_000  # safetensors reads no more


def save(path: FilePath, tree: Any, *, kind: str, version: int) -> None:
    """Write ``tree`` atomically. The same tree always gives the same bytes."""
    skeleton, by_place = split(tree)
    places = _name(by_place)
    arrays = {name: by_place[place] for name, place in places.items()}
    envelope = {**stamp(kind, version), "tree": skeleton, "arrays": places}
    text = _dump({**envelope, "checksum": _checksum(envelope, arrays)})
    # In the header each quote and backslash is escaped, and each array has an entry of its own.
    entries = sum(len(name) + 200 for name in arrays)
    if len(text) + text.count('"') + text.count("\\") + entries > _MAX_HEADER:
        raise StorageError(
            f"cannot write {os.fspath(path)}: its values other than arrays take over 100 MB. "
            "Store long lists as arrays."
        )
    write_bytes(path, safetensors.numpy.save(arrays, {_KEY: text}))


def load(path: FilePath, *, kind: str, version: int) -> Any:
    """The tree in a file of this kind and at most this version, with writable NumPy arrays."""
    name, data = os.fspath(path), read_bytes(path)
    header = _read_header(name, data, kind)
    try:
        envelope = json.loads(header["__metadata__"][_KEY])
        expected = envelope.pop("checksum")
        arrays = safetensors.numpy.load(data)
        intact = _checksum(envelope, arrays) == expected
        by_place = {tuple(place): arrays[key] for key, place in envelope["arrays"].items()}
        tree = join(envelope["tree"], by_place)
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(name, "its header does not describe its contents") from error
    if not intact:
        claimed = envelope.get("version")
        newer = isinstance(claimed, int) and claimed > version
        doubt = f", and it claims a newer format version, {claimed}" if newer else ""
        raise damaged(name, f"its checksum does not match its contents{doubt}")
    check_stamp(name, envelope, kind, version)
    return migrate(kind, envelope["version"], tree)


def _name(places: Iterable[Place]) -> dict[str, Place]:
    """A distinct name for each place. Two can read alike, since a key may hold a slash."""
    named: dict[str, Place] = {}
    for place in places:
        name = place_name(place) or "value"
        while name in named or name == "__metadata__":
            name += "~"
        named[name] = place
    return named


def _dump(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(envelope: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> str:
    """A CRC, since it guards against accidents and is several times faster than a secure hash."""
    crc = zlib.crc32(_dump(envelope).encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(_dump([name, array.dtype.str, array.shape]).encode(), crc)
        crc = zlib.crc32(array.reshape(-1).data, crc)
    return f"crc32:{crc:08x}"


def _read_header(name: str, data: bytes, kind: str) -> dict[str, Any]:
    """The safetensors header, once it is known to be Canter's and the file to be whole."""
    length = int.from_bytes(data[:8], "little")
    if length > _MAX_HEADER or data[8:9] not in (b"{", b""):
        if data.startswith(b'"__metadata__":{"canter"', 9):
            raise damaged(name, "its header cannot be read")
        raise foreign(name, identify(data) or "in some format other than safetensors", kind)
    if len(data) < 8 + length:
        raise damaged(name, f"it is truncated, and ends within its header at byte {len(data):,}")
    try:
        header = json.loads(data[8 : 8 + length])
        ours = _KEY in (header.get("__metadata__") or {})
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        size = 8 + length + max(ends, default=0)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(name, "its header cannot be read") from error
    if not ours:
        raise foreign(name, "another program's safetensors file", kind)
    if len(data) < size:
        raise damaged(name, f"it is truncated, with {len(data):,} of its {size:,} bytes")
    return header
