"""One end of a connection between two processes.

It is a socket, since that is the only kind of stream that every system can wait on with a timeout.
"""

import contextlib
import pickle
import select
import socket
from collections.abc import Callable, Iterable
from typing import Any

_LENGTH_BYTES = 8
_BUFFER_BYTES = 2**17
"""At least. With macOS's 8 kB, a first message would wait for the child's imports."""
_JOINED_UP_TO = 2**14
"""Bytes. A longer message is not copied just to send it in one call with its length."""


def _watcher(sockets: list[socket.socket]) -> Callable[[float], list[Any]]:
    """A function that waits so many seconds for any of them to be readable.

    Only Windows lets ``select`` take a descriptor above 1,023, and it has no ``poll``.
    """
    if not hasattr(select, "poll"):
        return lambda seconds: select.select(sockets, [], [], seconds)[0]
    watched = select.poll()
    for each in sockets:
        watched.register(each, select.POLLIN)
    return lambda seconds: watched.poll(1000 * seconds)


class Channel:
    """Carries whole messages. Reading raises ``EOFError`` once the other end has closed."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the program has set
        if end.family == socket.AF_INET:  # Windows' pairs are TCP, which holds small writes back
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            with contextlib.suppress(OSError):  # the other end has gone already
                if end.getsockopt(socket.SOL_SOCKET, buffer) < _BUFFER_BYTES:
                    end.setsockopt(socket.SOL_SOCKET, buffer, _BUFFER_BYTES)
        self.socket, self.closed = end, False
        self._readable = _watcher([end])

    def poll(self, timeout: float = 0.0) -> bool:
        """Whether a message, or the end, has come."""
        if self.closed:  # its descriptor may be another file's by now
            raise OSError("the channel is closed")
        return bool(self._readable(timeout))

    def send_bytes(self, message: bytes) -> None:
        length = len(message).to_bytes(_LENGTH_BYTES, "little")
        for part in [length + message] if len(message) <= _JOINED_UP_TO else [length, message]:
            self.socket.sendall(part)

    def recv_bytes(self) -> bytearray:
        return self._read(int.from_bytes(self._read(_LENGTH_BYTES), "little"))

    def send(self, obj: Any) -> None:
        self.send_bytes(pickle.dumps(obj))

    def recv(self) -> Any:
        return pickle.loads(self.recv_bytes())

    def hang_up(self) -> None:
        """Close it, in such a way that no fork of this process keeps it open."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        self.closed = True
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data


def wait(channels: Iterable[Channel], timeout: float) -> None:
    """Until one of them has something to read, or for ``timeout`` seconds."""
    _watcher([channel.socket for channel in channels])(timeout)
