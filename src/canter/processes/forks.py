"""A child that imports once, and gives each piece of work a fork of itself.

A fork starts in milliseconds, and whatever it does to its modules and globals ends with it.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

import numpy as np

from canter.processes.startup import die_with

_LIBRARIES = {"canter", "torch", "numpy", "chardet", "filelock", *sys.stdlib_module_names}
"""What one fork has imported of these, the next finds ready. Others may care when they are
imported: MuJoCo, for one, reads variables that an env's factory sets just before."""


class Forks:
    """Make it in a ``Child``, after Canter's imports and before the user's."""

    def __init__(self) -> None:
        self._unseeded = _generators()
        gc.freeze()  # A collection writes to each object that it scans, and so copies its page.

    def call(self, work: Callable[[], None]) -> None:
        """In a fork where that is safe, and else here. If the fork dies, so does this, alike."""
        if not _can_fork():
            work()
            return
        parent, known = os.getpid(), set(sys.modules)
        _flush()
        with tempfile.TemporaryFile() as imported:
            if not (pid := os.fork()):
                with _exiting():
                    die_with(parent)
                    self._reseed()
                    work()
                    new = [name for name in [*sys.modules] if name not in known]
                    imported.write(" ".join([__name__, *new]).encode())
                    imported.flush()
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            imported.seek(0)
            names = imported.read().decode().split()
        if not names:  # the work was cut short, whatever the status
            _die(code)
        for name in names:
            if name.partition(".")[0] in _LIBRARIES:
                with contextlib.suppress(Exception):  # some are made up by others as they run
                    importlib.import_module(name)

    def _reseed(self) -> None:
        """Global generators that the user's imports left alone are as random as a new process's."""
        now = _generators()
        if now["numpy"] == self._unseeded["numpy"]:
            np.random.seed()
        if "torch" in now and now["torch"] == self._unseeded.get("torch"):
            sys.modules["torch"].default_generator.seed()


def _generators() -> dict[str, object]:
    states: dict[str, object] = {"numpy": pickle.dumps(np.random.get_state())}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def system_forks() -> bool:
    """Windows has no forks, and macOS's libraries start hidden threads that make them unsafe."""
    return sys.platform == "linux" and hasattr(os, "fork")


def _can_fork() -> bool:
    """A fork would lack any other thread, and could not use CUDA again."""
    torch = sys.modules.get("torch")
    if not system_forks() or threading.active_count() > 1:
        return False
    if torch and torch.cuda.is_initialized():
        return False
    with contextlib.suppress(OSError):
        if len(os.listdir("/proc/self/task")) > 1:
            # Libraries that are ready for forks, as NumPy's BLAS is, end their threads for one.
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
        return len(os.listdir("/proc/self/task")) == 1
    return False


@contextlib.contextmanager
def _exiting() -> Iterator[None]:
    """Ends a fork as a program ends, but runs no exit handler of the process that it came from."""
    code = 1
    try:
        atexit._clear()
        try:
            yield
            code = 0
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else 1
        except KeyboardInterrupt:
            code = 128 + signal.SIGINT
        except BaseException:
            traceback.print_exc()
        atexit._run_exitfuncs()
        _flush()
    finally:
        os._exit(code)


def _flush() -> None:
    """Files that the user's code holds open: no fork may repeat their buffers, or lose its own."""
    files = [x for x in gc.get_objects() if issubclass(type(x), io.IOBase)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()
    ctypes.CDLL(None).fflush(None)


def _die(code: int) -> NoReturn:
    import resource  # Windows has none

    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the fork's is the one that tells
        signal.raise_signal(-code)
    os._exit(code if code >= 0 else 128 - code)
