"""An operating-system lock on a folder, which dies with the process that holds it."""

import errno
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from canter.core.errors import StorageError, notice
from canter.storage.files import write_error

_held: dict["FolderLock", int] = {}
"""The descriptor of each lock that this process holds."""


class FolderLock:
    """Keeps out every other ``FolderLock`` on the folder, in this process or another."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / ".canter.lock"

    def acquire(self) -> None:
        while self not in _held:
            try:
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            except OSError as error:
                raise write_error(self._path, error) from error
            try:
                self._take(descriptor)
            except BaseException:
                os.close(descriptor)
                raise
            # The last holder may have removed the file between our opening and locking it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), self._path.stat()):
                    _held[self] = descriptor
            if self not in _held:
                os.close(descriptor)
        # The pid only words a refusal, so a full disk must not stop the lock from being taken.
        with suppress(OSError):
            os.lseek(_held[self], 0, os.SEEK_SET)
            os.write(_held[self], f"{os.getpid():<12}\n".encode())

    def release(self) -> None:
        descriptor = _held.pop(self, None)
        if descriptor is not None:
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), self._path.stat()):
                    self._path.unlink()
            os.close(descriptor)

    def _take(self, descriptor: int) -> None:
        try:
            _lock(descriptor)
        except (BlockingIOError, PermissionError):
            raise StorageError(
                f"{self._folder} is in use by {self._holder()}. Wait for it to finish, stop it, "
                "or choose another folder."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise write_error(self._path, error) from error
            notice(f"the disk of {self._folder} has no locks. Keep other runs out of that folder.")

    def _holder(self) -> str:
        time.sleep(0.05)  # One that has only just taken the lock has yet to write its pid.
        try:
            pid = int(self._path.read_bytes())
        except (OSError, ValueError):
            return "another process"
        return f"another run in this process ({pid})" if pid == os.getpid() else f"process {pid}"


def _drop_inherited() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death."""
    while _held:
        os.close(_held.popitem()[1])


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        # A locked byte cannot be read, so lock one beyond the pid.
        os.lseek(descriptor, 64, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        # Not lockf, which is lost when the process so much as copies the file.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    os.register_at_fork(after_in_child=_drop_inherited)
