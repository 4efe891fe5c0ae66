"""What a worker process does: it holds a group of envs, and answers the pool's requests."""

import mmap
import os
import pickle
import select
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from canter.core.errors import CanterError, first_line
from canter.core.specs import EnvSpec
from canter.envs.faults import Fault
from canter.envs.single.groups import Description, Group
from canter.envs.single.step_arrays import StepArrays
from canter.processes.pickling import dumps

STEP = (b"\0", b"\1")  # By side.
MESSAGE, DONE = b"m", b"."
STATUS_WORDS = 16  # A cache line for each worker: the env that it is in, and a heartbeat.
_SPIN_SECONDS = 0.0005
_REST_STEPS = 32


class _Servant:
    """The worker's side."""

    def __init__(self, number: int, envs: range, memory: int, status: int) -> None:
        self._envs, self._memory = envs, memory
        self._status = memoryview(mmap.mmap(status, 0)).cast("i")[number * STATUS_WORDS :]
        self.group: Any = None

    def _watch(self, env: int) -> None:
        self._status[0] = env
        self._status[1] = (self._status[1] + 1) & 0xFFFFFFF

    def start(self, plan: bytes) -> Description:
        self.group = Group(pickle.loads(plan), self._envs)
        self.group.watch = self._watch
        return self.group.start()

    def attach(self, spec: EnvSpec, side: int | None) -> None:
        board = StepArrays(spec, lambda size: mmap.mmap(self._memory, size))
        self._action = tuple(batch[self._envs.start : self._envs.stop] for batch in board.action)
        self.group.attach(board, side)

    def answer(self, command: bytes, message: bytes) -> bytes | None:
        try:
            if command != MESSAGE:
                events = self.group.step(self._action, command[0])
                return pickle.dumps((events, None)) if events else None
            name, args = pickle.loads(message)
            target = self if name in ("start", "attach") else self.group
            result = getattr(target, name)(*args)
            return None if result is None else dumps((result, None))
        except Exception as error:
            trace = "".join(traceback.format_exception(error.__cause__ or error))
            if isinstance(error, Fault | CanterError):
                return pickle.dumps((error, trace))
            text = f"passing data to or from its worker raised {first_line(error)}. Try workers=0."
            return pickle.dumps((Fault(self._envs[0], text), trace))


def _spin(waiting: Any) -> bool:
    """Stay awake for a moment: the next step often follows at once, and waking a core takes longer.

    Returns false where other work took the core meanwhile. Then a sleeper gets it back sooner.
    """
    start = time.perf_counter()
    while True:
        os.sched_yield()
        spent = time.perf_counter() - start
        if waiting.poll(0) or spent > _SPIN_SECONDS:
            return spent < 3 * _SPIN_SECONDS


def serve(connection: Connection, number: int, envs: range, memory: int, status: int) -> None:
    servant, descriptor = _Servant(number, envs, memory, status), connection.fileno()
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    rest = 0
    try:
        while True:
            if rest:
                rest -= 1
            elif not _spin(waiting):
                rest = _REST_STEPS
            command = os.read(descriptor, 1)
            if not command:
                return
            reply = servant.answer(command, connection.recv_bytes() if command == MESSAGE else b"")
            os.write(descriptor, DONE if reply is None else MESSAGE)
            if reply is not None:
                connection.send_bytes(reply)
    finally:
        if servant.group is not None:
            servant.group.close()
