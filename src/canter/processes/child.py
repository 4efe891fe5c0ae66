"""Child processes that start the same way from any program and never outlive it.

A child is a new interpreter that imports only what it is told to, so a script needs no
``__main__`` guard and the ``multiprocessing`` start method plays no part.
"""

import contextlib
import ctypes
import gc
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, Self

from canter.core.errors import CanterError, UsageError
from canter.core.names import resolve
from canter.core.stops import STOP_SIGNALS
from canter.processes.pickling import dumps

SUPPORTED = os.name == "posix"

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from canter.processes.child import _serve; _serve()"
)
_PR_SET_PDEATHSIG = 1


class ChildDied(CanterError):
    """A child process has gone."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code

    def __str__(self) -> str:
        names = {-number.value: f" ({number.name})" for number in signal.Signals}
        return f"the process died with exit code {self.exit_code}{names.get(self.exit_code, '')}"


class Child:
    """Runs ``target(connection, *args)`` in a new process. ``target`` is ``module:function``.

    The child ignores SIGINT, SIGTERM and SIGUSR1, and is killed when this process dies.
    ``fds`` stay open in it under the same numbers.
    """

    def __init__(self, target: str, *args: Any, fds: Sequence[int] = ()) -> None:
        if not SUPPORTED:
            raise UsageError("worker processes need Linux or macOS. Use 0 workers here.")
        arguments = dumps(args)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # A default timeout that the program has set would make these non-blocking.
            ours.setblocking(True)
            theirs.setblocking(True)
            path = json.dumps([str(entry) for entry in sys.path])
            command = [sys.executable, "-c", _BOOTSTRAP, path, target]
            command += [str(theirs.fileno()), str(os.getpid())]
            self._process = _launch(command, [theirs.fileno(), *fds])
            self.connection: Connection = Connection(ours.detach())
        self.pid = self._process.pid
        self._finalizer = weakref.finalize(self, _end, self._process, self.connection, os.getpid())
        with contextlib.suppress(ConnectionError):  # The first recv reports an early death.
            self.connection.send_bytes(arguments)

    def send(self, obj: Any) -> None:
        message = dumps(obj)
        try:
            self.connection.send_bytes(message)
        except OSError:
            raise self.died() from None

    def poll(self, timeout: float = 0.0) -> bool:
        """Whether ``recv`` would return, or raise ``ChildDied``, at once."""
        return self.connection.poll(timeout) or self.exit_code is not None

    def recv(self, timeout: float | None = None) -> Any:
        """The child's next message. Raises ``ChildDied``, or ``TimeoutError``."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        # A process that the child started may hold the socket open, so its end is no sure sign.
        while not self.poll(max(0.0, min(0.5, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"process {self.pid} sent nothing for {timeout:g} s")
        try:
            if not self.connection.poll():
                raise EOFError
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            raise self.died() from None
        return pickle.loads(message)

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def died(self) -> ChildDied:
        """The error for a child whose connection has broken."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5.0)
        self._process.kill()
        return ChildDied(self._process.wait())

    def hang_up(self) -> None:
        """Close the connection, in such a way that no fork of this process keeps it open."""
        if not self.connection.closed:
            duplicate = socket.socket(fileno=os.dup(self.connection.fileno()))
            with duplicate, contextlib.suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)
            self.connection.close()

    def close(self, grace: float = 2.0) -> None:
        """Close the connection, give the child ``grace`` seconds to leave, and then kill it."""
        try:
            if self._finalizer.alive:
                self.hang_up()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(grace)
        finally:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _end(process: "subprocess.Popen[bytes]", connection: Connection, parent: int) -> None:
    if os.getpid() == parent:  # A fork of the parent runs its finalizers too.
        connection.close()
        process.kill()
        process.wait()


def _launch(command: list[str], fds: list[int]) -> "subprocess.Popen[bytes]":
    def start() -> "subprocess.Popen[bytes]":
        # The child inherits the mask, which shields it until it has set its handlers.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    if threading.current_thread() is threading.main_thread() or sys.platform != "linux":
        return start()
    # Linux kills the child when the thread that started it ends, so that thread must last.
    started: Future[subprocess.Popen[bytes]] = Future()

    def keep() -> None:
        try:
            started.set_result(start())
        except Exception as error:
            started.set_exception(error)
            return
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, started.result().pid, os.WEXITED | os.WNOWAIT)

    threading.Thread(target=keep, daemon=True).start()
    return started.result()


def die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    # The kernel's signal also ends a child that hangs while it holds the interpreter lock.
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL) != 0:
        threading.Thread(target=watch, daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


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


def _serve() -> None:
    target, descriptor, parent = sys.argv[2:]
    del sys.argv[1:]
    die_with(int(parent))
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # Unlike SIG_IGN, a handler is not inherited by a simulator that the env starts and stops.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        with collecting_nothing():
            function, args = resolve(target), connection.recv()
        function(connection, *args)
    gc.collect()
    gc.freeze()
