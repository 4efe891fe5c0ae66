"""Child processes that start the same way from any program and never outlive it.

A child is a new interpreter that imports only what it is told to, so a script needs no
``__main__`` guard and the ``multiprocessing`` start method plays no part.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import time
import weakref
from collections.abc import Sequence
from typing import Any, Self

from canter.core.errors import CanterError
from canter.processes.channel import Channel
from canter.processes.pickling import dumps
from canter.processes.startup import SIGKILL, Process, launch

_WINDOWS_FAULTS = 0xC0000000
"""Exit codes from here on are those of crashes, which are known by their hexadecimal form."""


class ChildDied(CanterError):
    """A child process has gone."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code

    @property
    def was_killed(self) -> bool:
        """From outside, as when memory is short. Windows does not tell that from a crash."""
        return self.exit_code == -SIGKILL

    def __str__(self) -> str:
        code = self.exit_code
        names = {-number.value: f" ({number.name})" for number in signal.Signals}
        name = f" (0x{code:X})" if code >= _WINDOWS_FAULTS else names.get(code, "")
        return f"the process died with exit code {code}{name}"


class Child:
    """Runs ``target(connection, *args)`` in a new process. ``target`` is ``module:function``.

    The child ignores the signals that stop a run, and is killed when this process dies.
    ``fds`` stay open in it under the same numbers.
    """

    def __init__(self, target: str, *args: Any, fds: Sequence[int] = ()) -> None:
        arguments = dumps(args)
        ours, theirs = socket.socketpair()
        self.connection = Channel(ours)
        with theirs:
            self._process = launch(target, theirs, fds)
        self.pid = self._process.pid
        self._finalizer = weakref.finalize(self, _end, self._process, self.connection, os.getpid())
        with contextlib.suppress(ConnectionError):  # The first recv reports an early death.
            self.connection.send_bytes(arguments)

    def send(self, obj: Any) -> None:
        message = dumps(obj)
        if self.exit_code is not None:  # On Windows, the first write to a dead one succeeds.
            raise self.died()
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
        self.connection.hang_up()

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


def _end(process: Process, connection: Channel, parent: int) -> None:
    if os.getpid() == parent:  # A fork of the parent runs its finalizers too.
        connection.close()
        process.kill()
        process.wait()
