"""The kind and version that each of Canter's files carries, and telling other files from ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from canter.core.errors import CanterError, StorageError, first_line

_PICKLE = "a pickle, which Canter never opens because it could run code"
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive (from torch.save, or for canter.from_sb3 to read)",
    b"PK\x05\x06": "a zip archive",
    b"\x93NUMPY": "a NumPy array file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip archive",
    b"version https://git-lfs": "a Git LFS pointer (git lfs pull fetches the real file)",
    **{bytes([0x80, protocol]): _PICKLE for protocol in range(2, 6)},
}


class NewerFormatError(StorageError):
    """A file is intact, but in a format that only a later release of Canter can read."""


def stamp(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"canter.{kind}", "version": version}


def check_stamp(name: str, stored: Any, kind: str, version: int) -> None:
    """Refuse a file of another kind, or of a version above ``version``."""
    found = stored.get("format") if isinstance(stored, dict) else None
    if not (isinstance(found, str) and found.startswith("canter.") and found.isprintable()):
        raise foreign(name, "another program's JSON", kind)
    if found != f"canter.{kind}":
        raise StorageError(
            f"{name} is a Canter {found.removeprefix('canter.')} file, where a {kind} file is "
            "needed. Check the path."
        )
    found_version = stored.get("version")
    if type(found_version) is not int or found_version < 1:
        raise damaged(name, f"its format version is {found_version!r}")
    if found_version > version:
        raise NewerFormatError(
            f"{name} was written by a newer Canter: its format version is {found_version}, and "
            f"this release reads up to {version}. Upgrade Canter to open it."
        )


def identify(data: bytes) -> str | None:
    """What a file is, where its first bytes give that away."""
    return next((what for start, what in _SIGNATURES.items() if data.startswith(start)), None)


def foreign(name: str, what: str, kind: str) -> StorageError:
    return StorageError(f"{name} is not a Canter {kind} file: it is {what}. Check the path.")


def damaged(name: str, how: str) -> StorageError:
    return StorageError(f"{name} is damaged: {how}. Use another copy of it.")


@contextmanager
def read_as(path: object, kind: str, *failures: type[Exception]) -> Iterator[None]:
    """Words the ``failures`` of a library that reads another program's format."""
    try:
        yield
    except CanterError:
        raise
    except failures as error:
        raise StorageError(
            f"cannot read {path} as {kind} ({first_line(error)}). Check that it is whole and of "
            "that format."
        ) from error
