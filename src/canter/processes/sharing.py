"""Memory that a process shares with its children, and that goes with the last of them.

``multiprocessing.shared_memory`` does the same on Windows. Elsewhere it needs one more process to
clean up after a kill, and on Linux it is bound by /dev/shm, which is 64 MB in a container.
"""

import contextlib
import mmap
import os
import tempfile


class SharedBlock:
    """Give ``fds`` to each child as it starts, and send it this object. The size can come later."""

    def __init__(self) -> None:
        self._name = f"canter-{os.urandom(16).hex()}"
        self._path = ""
        inherits_files = os.name == "posix" and hasattr(os, "fork")
        self.fds = [_nameless_file()] if inherits_files else []
        if not self.fds and not _has_named_memory():
            descriptor, self._path = tempfile.mkstemp(prefix="canter-")
            os.close(descriptor)

    def create(self, size: int) -> mmap.mmap:
        """For the parent, once. It must keep the result for as long as children may attach."""
        if self.fds or self._path:
            os.truncate(self._path or self.fds[0], size)
        return self.attach(size)

    def attach(self, size: int) -> mmap.mmap:
        if self.fds:
            return mmap.mmap(self.fds[0], size)
        if self._path:
            with open(self._path, "r+b") as file:
                return mmap.mmap(file.fileno(), size)
        return _named_memory(self._name, size)

    def close(self) -> None:
        """For the parent. What is mapped stays valid."""
        while self.fds:
            os.close(self.fds.pop())
        if self._path:
            with contextlib.suppress(OSError):
                os.unlink(self._path)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return os.memfd_create("canter-envs")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _named_memory(name: str | None, size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, tagname=name)  # type: ignore[call-arg, unused-ignore]


def _has_named_memory() -> bool:
    """Windows has."""
    try:
        _named_memory(None, 1).close()
    except TypeError:
        return False
    return True
