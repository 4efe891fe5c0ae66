"""An operating-system lock on a folder, which dies with the process that holds it."""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.core.errors import StorageError, notice
from canter.storage.files import write_error
from canter.tracking.owners import this_process

if TYPE_CHECKING:
    from filelock import BaseFileLock

LOCK_NAME = ".canter.lock"
_held: dict["FolderLock", "BaseFileLock"] = {}
"""A ``FileLock`` that nothing refers to is released."""


class FolderLock:
    """Keeps out every other ``FolderLock`` on the folder, in this process or another."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / LOCK_NAME
        self._file: os.stat_result | None = None

    def acquire(self) -> None:
        from filelock import FileLock, SoftFileLock, Timeout  # here, so that --help need not wait

        if self in _held:
            return
        # Where Python has no locks, filelock's stand-in signs and removes the file by itself.
        sign = None if issubclass(FileLock, SoftFileLock) else self._sign
        lock = FileLock(self._path, thread_local=False, on_acquired=sign)
        try:
            lock.acquire(timeout=0.05)  # in which a new holder writes its pid
            _held[self] = lock
        except Timeout:
            raise StorageError(
                f"{self._folder} is in use by {self._holder()}. Wait for it to finish, stop it, "
                "or choose another folder."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise write_error(self._path, error) from error
            notice(f"the disk of {self._folder} has no locks. Keep other runs out of that folder.")

    def release(self) -> None:
        if (lock := _held.pop(self, None)) and lock.is_locked:  # which a forked child's is not
            with suppress(OSError):
                # The folder may have been replaced.
                if self._file and os.path.samestat(self._file, self._path.stat()):
                    self._path.unlink()
            lock.release()

    def _sign(self, descriptor: int) -> None:
        self._file = os.fstat(descriptor)
        with suppress(OSError):  # this only informs others, so a full disk does not matter
            os.write(descriptor, f" {os.getpid():<11}\n{json.dumps(this_process())}\n".encode())

    def signature(self) -> dict[str, Any] | None:
        """Who took it last and has not let go, alive or not. Reading this takes no lock.

        ``None`` if nobody has. An earlier release gave only its ``pid``, and a disk with no locks
        gives nothing.
        """
        owner: dict[str, Any] = {}
        try:
            with open(self._path, "rb", buffering=0) as file:
                file.seek(1 if os.name == "nt" else 0)  # There, the locked byte cannot be read.
                lines = file.read(4096).splitlines()
            owner["pid"] = int(lines[0])
            owner |= json.loads(lines[1])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, IndexError, TypeError):
            pass
        return owner

    def _holder(self) -> str:
        if not (pid := (self.signature() or {}).get("pid")):
            return "another process"
        return f"another run in this process ({pid})" if pid == os.getpid() else f"process {pid}"
