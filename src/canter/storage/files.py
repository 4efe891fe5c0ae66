"""Whole files: written so that a crash leaves the old one or the new, and read back."""

import codecs
import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from canter.core.errors import StorageError

FilePath = str | os.PathLike[str]
Result = TypeVar("Result")

TEMPORARY = ".canter-*.tmp"
"""Files still being written. They lack the final name, so that no other reader picks them up."""

WRITING_PATIENCE, READING_PATIENCE = 5.0, 0.2
"""Seconds for which a file that another program holds is waited for."""

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = (*_UNICODE, "cp1252", "latin-1")
_REMEDIES = {
    errno.ENOSPC: "Free some space on that disk, or write somewhere else.",
    errno.EDQUOT: "Free some of your disk quota, or write somewhere else.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or write somewhere else.",
    errno.EACCES: "Check the folder's permissions, and that no other program has the file open.",
    errno.EPERM: "Check the folder's permissions, or write somewhere else.",
    errno.EROFS: "Write to a disk that is not read-only.",
    errno.EISDIR: "Name a file, not a folder.",
    errno.ENOTDIR: "A file is in the way of that folder: move it, or choose another path.",
    errno.EEXIST: "A file is in the way of that folder: move it, or choose another path.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}
if os.name == "nt":  # which says no more than these of a name that it does not allow
    _REMEDIES[errno.EINVAL] = _REMEDIES[errno.ENOENT] = (
        'Choose a shorter name, with none of <>:"|?* in it, on a drive that exists.'
    )


def write_error(path: FilePath, error: OSError) -> StorageError:
    """The one-line form of a failed write."""
    remedy = _REMEDIES.get(error.errno or 0, "Check the path and the disk, then try again.")
    return StorageError(f"cannot write {os.fspath(path)}: {error.strerror or error}. {remedy}")


@contextmanager
def writing(path: FilePath) -> Iterator[None]:
    """Turns an ``OSError`` into ``write_error``."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def _patiently(act: Callable[[], Result], path: FilePath, seconds: float) -> Result:
    """Windows denies access to a file while it is being replaced, and will not replace or delete
    one that is open: in a report, a backup or a virus scanner. It says the same of a folder."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return act()
        except PermissionError as error:
            if os.path.isdir(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR)) from error
            if error.errno != errno.EACCES or time.monotonic() >= deadline:
                raise
        time.sleep(0.01)


def replace(new: Path, path: Path) -> None:
    """``os.replace`` for a file, which waits a while for those who read the old one."""
    _patiently(lambda: os.replace(new, path), path, WRITING_PATIENCE)


def open_to_append(path: Path) -> BinaryIO:
    """Unbuffered. It waits a while for a program that keeps writers out."""
    return _patiently(lambda: open(path, "ab", buffering=0), path, WRITING_PATIENCE)


def temporary_in(folder: Path) -> Path:
    """Not from tempfile, whose files only their owner may read."""
    return folder / TEMPORARY.replace("*", os.urandom(8).hex())


def make_folder(path: Path) -> None:
    """Create a folder and its parents, so that they outlast a power cut."""
    with writing(path):
        missing = [folder for folder in (path, *path.parents) if not folder.is_dir()]
        path.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            _sync_folder(folder.parent)


def write_bytes(path: FilePath, data: bytes) -> None:
    """Replace ``path`` with ``data`` atomically and durably, creating its folder if need be."""
    path = Path(path)
    if not os.path.isdir(path.parent):
        make_folder(path.parent)
    temporary = temporary_in(path.parent)
    with writing(path):
        try:
            with open(temporary, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            replace(temporary, path)
        except BaseException:
            with suppress(OSError):
                temporary.unlink()
            raise
        _sync_folder(path.parent)


def read_bytes(path: FilePath) -> bytes:
    """The contents of a file that should exist and hold something."""
    if not (data := _contents(path)):
        raise StorageError(f"{os.fspath(path)} is empty. Use another copy of it.")
    return data


def encoding_of(data: bytes) -> str:
    if data.isascii() and b"\0" not in data:  # loading chardet's models takes a fifth of a second
        return "utf-8"
    import chardet  # here, so that --help does not wait for it

    # Latin-1 keeps apart whatever an unknown code page does, and digits are the same in all.
    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding="latin-1"
    )
    return found["encoding"] or "utf-8"


def read_text(path: FilePath) -> str:
    """A file that a person may have saved, whatever its encoding. Line ends stay as they are."""
    data = _contents(path)
    try:
        # Incremental, since a file that is still being written may end inside a character.
        return codecs.getincrementaldecoder(encoding_of(data))().decode(data)
    except UnicodeError as error:
        raise StorageError(f"{os.fspath(path)} is not text. Save it as UTF-8.") from error


def _contents(path: FilePath) -> bytes:
    name = os.fspath(path)
    try:
        return _patiently(Path(path).read_bytes, path, READING_PATIENCE)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise StorageError(f"{name} does not exist. Check the path.") from error
    except IsADirectoryError as error:
        raise StorageError(f"{name} is a folder. Name a file inside it.") from error
    except OSError as error:
        raise StorageError(
            f"cannot read {name}: {error.strerror or error}. Check its permissions and the disk."
        ) from error


def remove(path: Path) -> None:
    """Delete a file, if it is there."""
    try:
        _patiently(lambda: path.unlink(missing_ok=True), path, WRITING_PATIENCE)
    except OSError as error:
        raise StorageError(
            f"cannot remove {path}: {error.strerror or error}. Check the folder's permissions."
        ) from error


def _sync_folder(path: Path) -> None:
    """Make a rename durable, wherever the file system lets a folder be synced."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # as always on Windows
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)
