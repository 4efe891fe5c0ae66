"""One end of a connection between two processes.

It is a socket, since that is the only kind of stream that every system can wait on with a timeout.
"""

import contextlib
import pickle
import select
import selectors
import socket
from collections.abc import Iterable
from typing import Any

_LENGTH_BYTES = 8
_JOINED_UP_TO = 2**14
"""Bytes. A longer message is not copied just to send it in one call with its length."""


def _selector(sockets: Iterable[socket.socket]) -> selectors.BaseSelector:
    """Only Windows lets ``select`` take a descriptor above 1,023, and it has no ``poll``."""
    selector = selectors.PollSelector() if hasattr(select, "poll") else selectors.SelectSelector()
    for each in sockets:
        selector.register(each, selectors.EVENT_READ)
    return selector


class Channel:
    """Carries whole messages. Reading raises ``EOFError`` once the other end has closed."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the program has set
        if end.family == socket.AF_INET:  # Windows' pairs are TCP, which holds small writes back
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.closed = end, False
        self._selector = _selector([end])

    def poll(self, timeout: float = 0.0) -> bool:
        """Whether a message, or the end, has come."""
        if self.closed:  # its descriptor may be another file's by now
            raise OSError("the channel is closed")
        return bool(self._selector.select(timeout))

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
    _selector(channel.socket for channel in channels).select(timeout)
