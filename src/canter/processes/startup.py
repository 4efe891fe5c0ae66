"""How a child is started, and what it does first: it takes its socket, ties its life to its
parent's, and leaves stop signals to the parent. This module imports little, so that all of that
happens early.
"""

import contextlib
import ctypes
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from canter.core.names import resolve
from canter.core.stops import STOP_SIGNALS, mask_signals
from canter.processes.channel import Channel

Process = subprocess.Popen[bytes]

SIGKILL = 9
"""Windows has no name for it."""
_PR_SET_PDEATHSIG = 1
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from canter.processes.startup import _serve; _serve()"
)


def launch(target: str, end: socket.socket, fds: Sequence[int]) -> Process:
    """A new interpreter that calls ``target`` with its own copy of that socket."""
    if threading.current_thread() is threading.main_thread():
        return _start(target, end, fds)
    # Linux kills the child when the thread that started it ends, so that thread must last.
    started: Future[Process] = Future()

    def keep() -> None:
        try:
            started.set_result(_start(target, end, fds))
        except Exception as error:
            started.set_exception(error)
        else:
            started.result().wait()

    threading.Thread(target=keep, daemon=True).start()
    return started.result()


def _start(target: str, end: socket.socket, fds: Sequence[int]) -> Process:
    """The socket is the child's standard input. On Windows, that carries a ticket for it."""
    python, variables = _interpreter()
    path = json.dumps([str(entry) for entry in sys.path])
    share = getattr(end, "share", None)
    # The inherited mask shields the child until it has set its handlers. On Windows, a process
    # group of its own keeps Ctrl-C from it.
    before = mask_signals("SIG_BLOCK", STOP_SIGNALS)
    try:
        process = subprocess.Popen(
            [python, "-c", _BOOTSTRAP, path, target, str(os.getpid())],
            stdin=subprocess.PIPE if share else end.fileno(),
            env=variables,
            pass_fds=fds,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    finally:
        mask_signals("SIG_SETMASK", before)
    if share and process.stdin:
        with contextlib.suppress(OSError), process.stdin:  # The first read reports an early death.
            process.stdin.write(share(process.pid))
    return process


def _interpreter() -> tuple[str, dict[str, str] | None]:
    """A venv's python.exe only starts the real one, which would then not be our own child.

    ``multiprocessing`` gets around it in the same way.
    """
    real = getattr(sys, "_base_executable", sys.executable)
    if sys.executable.lower().endswith(".exe") and real != sys.executable:
        return real, {**os.environ, "__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, None


def _serve() -> None:
    target, parent = sys.argv[2:]
    del sys.argv[1:]
    _ignore_stop_signals()
    die_with(int(parent))
    channel = Channel(_take_socket())
    with contextlib.suppress(EOFError, ConnectionError):
        with collecting_nothing():
            function, args = resolve(target), channel.recv()
        function(channel, *args)
    # Windows resets a connection that is left open at exit, and what is unread of it is lost.
    channel.close()
    gc.collect()
    gc.freeze()


def _take_socket() -> socket.socket:
    if hasattr(socket, "fromshare"):
        end = socket.fromshare(sys.stdin.buffer.read())
    else:
        end = socket.socket(fileno=os.dup(0))
    end.set_inheritable(False)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return end


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    mask_signals("SIG_UNBLOCK", STOP_SIGNALS)
    # Unlike SIG_IGN, a handler is not inherited by a simulator that the env starts and stops.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        if hasattr(signal, "siginterrupt"):
            signal.siginterrupt(number, False)


def die_with(parent: int) -> None:
    # The kernel's signal also ends a child that hangs while it holds the interpreter lock.
    has_signal = sys.platform == "linux" and hasattr(signal, "SIGKILL")
    if not has_signal or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, SIGKILL) != 0:
        _watch(parent)
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    """An orphan gets a new parent, except on Windows, where it keeps the dead one's id."""
    import psutil

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while os.getppid() == parent and process.is_running():
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def collecting_nothing() -> Iterator[None]:
    """For imports. PyTorch's makes a million objects that never die, and scanning them, over and
    over as they are made and again at exit, takes a quarter of a short life."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation
        gc.enable()
