"""The files that the user's code opens, under whatever name it has put together."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from canter.usercode.contents import is_installed

_OPENED: ContextVar[set[str] | None] = ContextVar("opened", default=None)
_PYTHON = (sys.prefix, sys.base_prefix)
_SYSTEM = (
    *("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/run"),
    *("/System/Library", "/private/etc", os.environ.get("SYSTEMROOT", "C:/Windows"), *_PYTHON),
)
_CODE = (".py", ".pyc", ".so", ".pyd", ".dll", ".dylib")


@functools.cache
def _listen() -> None:
    """Python has no way to take a hook away again, so it is as brief as can be."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _OPENED.get()) is not None:
            path, _, flags = arguments
            if not (isinstance(path, int) or flags & (os.O_WRONLY | os.O_RDWR)):
                opened.add(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(hook)


@contextmanager
def noting_files(found: set[Path]) -> Iterator[None]:
    """Adds the data files that are read meanwhile. Code, caches and the system's do not count."""
    _listen()
    token = _OPENED.set(opened := set[str]())
    try:
        yield
    finally:
        _OPENED.reset(token)
    for path in map(Path, opened):
        is_other = is_installed(path) or any(map(path.is_relative_to, _SYSTEM))
        is_hidden = any(part.startswith((".", "__pycache__")) for part in path.parts[-3:])
        if not (is_other or is_hidden or path.suffix in _CODE) and path.is_file():
            found.add(path)
