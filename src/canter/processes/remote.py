"""An object that lives in a child process, and the one loop that serves calls of its methods.

Each request and each reply begins with one byte. Most are followed by a pickle, but an env's step
is too short for that: a ``TICK`` and a reply of ``None`` are the byte alone.
"""

import contextlib
import os
import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from canter.core.errors import CanterError
from canter.processes.channel import Channel
from canter.processes.child import Child
from canter.processes.pickling import dumps

TICK = (b"\0", b"\1")
"""The requests that call ``tick(0)`` and ``tick(1)``."""
_PICKLE, _NONE, _ALIVE = b"p", b".", b"a"
_PAUSE_SECONDS = 0.1
_SPIN_SECONDS = 0.0005
_REST_REQUESTS = 32


class Served(Protocol):
    """Any of its methods may be called. This one is, when the parent hangs up."""

    def close(self) -> None: ...


class RemoteTraceback(Exception):
    """The cause of an error that was raised in a child process."""


def encode(method: str, /, *args: Any, **kwargs: Any) -> bytes:
    """A request for ``Remote.send``, which several children can be sent."""
    return dumps((method, args, kwargs))


class Remote:
    """``build(*args)`` in a new process, made at the first request. Requests go one at a time.

    A ``CanterError`` in the child is raised here, and for any other, what ``explain`` makes of it.
    With ``spin``, the child stays awake for a moment after each reply. ``fds`` stay open in it.
    """

    def __init__(
        self,
        build: Callable[..., Served],
        *args: Any,
        explain: Callable[[Exception], Exception],
        spin: bool = False,
        fds: Sequence[int] = (),
    ) -> None:
        self.child = Child(f"{__name__}:serve", build, args, explain, spin, fds=fds)
        self.busy = False
        """Whether a request is unanswered."""
        self._channel = self.child.connection
        self._header = b""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self.send(encode(method, *args, **kwargs))
        return self.receive()

    def send(self, request: bytes) -> None:
        """Send a ``TICK``, or what ``encode`` gave, and return at once."""
        if self._channel.closed:
            raise self.child.died()
        self.busy = True
        try:
            if len(request) == 1:
                self._channel.socket.send(request)
            else:
                self._channel.socket.send(_PICKLE)
                self._channel.send_bytes(request)
        except OSError:
            pass  # It is dead, which waiting for its reply will show.

    def ready(self, timeout: float | None = 0.0) -> bool:
        """Whether the reply has come, before ``timeout`` seconds pass with no ``keep_alive``.

        Raises ``ChildDied``.
        """
        silent = 0.0  # Counting pauses, not the clock, forgives time spent suspended.
        while not self._header:
            if self._channel.closed:
                raise self.child.died()
            if self._channel.poll(0 if timeout == 0 else _PAUSE_SECONDS):
                try:
                    header = self._channel.socket.recv(1)
                except OSError:
                    header = b""
                if not header:
                    raise self.child.died()
                self._header, silent = b"" if header == _ALIVE else header, 0.0
                continue
            # A process that the child started may hold the socket open, so its end is no sure sign.
            if self.child.exit_code is not None and not self._channel.poll():
                raise self.child.died()
            silent += _PAUSE_SECONDS
            if timeout is not None and silent >= timeout:
                return False
        return True

    def receive(self, timeout: float | None = None) -> Any:
        """The result of the request. Raises its error, ``ChildDied`` or ``TimeoutError``."""
        if not self.ready(timeout):
            raise TimeoutError(f"process {self.child.pid} sent nothing for {timeout:g} s")
        header, self._header = self._header, b""
        if header == _NONE:
            self.busy = False
            return None
        try:
            reply = self._channel.recv_bytes()
        except (EOFError, OSError):
            raise self.child.died() from None
        self.busy = False
        result, trace = pickle.loads(reply)
        if trace is not None:
            raise result from RemoteTraceback(f"\n{trace}")
        return result

    def close(self, grace: float = 2.0) -> None:
        """End the process: at once if it is busy, or else within ``grace`` seconds."""
        self.child.close(0 if self.busy else grace)


class KeepAlive:
    """Called in a served method as it makes progress, it restarts the parent's timeout.

    It speaks once in ``seconds`` at most, so the parent should allow that much more.
    """

    channel: Channel | None = None
    """This process's way to its parent, if it serves one."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._due = seconds, 0.0

    def __call__(self) -> None:
        if self.channel is not None and (now := time.monotonic()) >= self._due:
            self._due = now + self._seconds
            self.channel.socket.send(_ALIVE)


def serve(
    connection: Channel,
    build: Callable[..., Served],
    args: Sequence[Any],
    explain: Callable[[Exception], Exception],
    spin: bool,
) -> None:
    """The child's side: answers each request with its result, or with an error."""
    KeepAlive.channel, socket = connection, connection.socket
    spin = spin and hasattr(os, "sched_yield")
    served: Any = None
    rest = 0
    with contextlib.ExitStack() as stack:
        while True:
            if rest:
                rest -= 1
            elif spin and not _spin(connection):
                rest = _REST_REQUESTS
            if not (header := socket.recv(1)):
                return
            request = connection.recv_bytes() if header == _PICKLE else None
            try:
                if served is None:
                    served = stack.enter_context(contextlib.closing(build(*args)))
                if request is None:
                    result = served.tick(header[0])
                else:
                    method, arguments, keywords = pickle.loads(request)
                    result = getattr(served, method)(*arguments, **keywords)
                pack = pickle.dumps if request is None else dumps  # which is slow to start
                reply = None if result is None else pack((result, None))
            except Exception as error:
                trace = "".join(traceback.format_exception(error.__cause__ or error))
                own = isinstance(error, CanterError)  # made anew, without what it may hold
                reply = dumps((type(error)(*error.args) if own else explain(error), trace))
            socket.send(_NONE if reply is None else _PICKLE)
            if reply is not None:
                connection.send_bytes(reply)


def _spin(connection: Channel) -> bool:
    """Stay awake for a moment: the next step often follows at once, and waking a core takes longer.

    Returns false where other work took the core meanwhile. Then a sleeper gets it back sooner.
    """
    start = time.perf_counter()
    while True:
        os.sched_yield()
        spent = time.perf_counter() - start
        if connection.poll() or spent > _SPIN_SECONDS:
            return spent < 3 * _SPIN_SECONDS
