"""What a worker process serves: some of the envs, which write their steps to shared memory."""

import mmap
import pickle
from typing import Any

from canter.core.errors import first_line
from canter.core.specs import EnvSpec
from canter.envs.faults import Fault
from canter.envs.single.local import LocalEnvs
from canter.envs.single.step_arrays import StepArrays
from canter.processes.remote import KeepAlive

STATUS_WORDS = 16  # A cache line for each worker, which holds the env that it is in.
HEARTBEAT_SECONDS = 0.1


class Worker(LocalEnvs):
    def __init__(self, config: bytes, number: int, envs: range, shared: int, status: int) -> None:
        super().__init__(pickle.loads(config), envs)
        self._shared, self._keep_alive = shared, KeepAlive(HEARTBEAT_SECONDS)
        self._status = memoryview(mmap.mmap(status, 0)).cast("i")[number * STATUS_WORDS :]
        self.watch = self._watch

    def _watch(self, env: int) -> None:
        self._status[0] = env
        self._keep_alive()

    def share(self, spec: EnvSpec, side: int | None) -> None:
        arrays = StepArrays(spec, lambda size: mmap.mmap(self._shared, size))
        self._action = tuple(batch[self._envs.start : self._envs.stop] for batch in arrays.action)
        self.attach(arrays, side)

    def tick(self, side: int) -> list[Any] | None:
        return self.step(self._action, side) or None


def explain(env: int, error: Exception) -> Exception:
    if isinstance(error, Fault):
        return error
    text = f"passing data to or from its worker raised {first_line(error)}. Try workers=0."
    return Fault(env, text)
