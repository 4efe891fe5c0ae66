"""What a worker process serves: some of the envs, which write their steps to shared memory."""

import pickle
from typing import Any

from canter.core.errors import first_line
from canter.core.specs import EnvSpec
from canter.envs.faults import Fault
from canter.envs.single.local import LocalEnvs
from canter.envs.single.step_arrays import StepArrays
from canter.processes.remote import KeepAlive
from canter.processes.sharing import SharedBlock

STATUS_WORDS = 16  # A cache line for each worker, which holds the env that it is in.
STATUS_BYTES = 4 * STATUS_WORDS
HEARTBEAT_SECONDS = 0.1


class Worker(LocalEnvs):
    def __init__(
        self, config: bytes, number: int, envs: range, shared: SharedBlock, status: SharedBlock
    ) -> None:
        super().__init__(pickle.loads(config), envs)
        self._shared, self._keep_alive = shared, KeepAlive(HEARTBEAT_SECONDS)
        block = status.attach((number + 1) * STATUS_BYTES)
        self._status = memoryview(block).cast("i")[number * STATUS_WORDS :]
        self.watch = self._watch

    def _watch(self, env: int) -> None:
        self._status[0] = env
        self._keep_alive()

    def share(self, spec: EnvSpec, side: int | None) -> None:
        arrays = StepArrays(spec, self._shared.attach)
        self._action = tuple(batch[self._envs.start : self._envs.stop] for batch in arrays.action)
        self.attach(arrays, side)

    def tick(self, side: int) -> list[Any] | None:
        return self.step(self._action, side) or None


def explain(env: int, error: Exception) -> Exception:
    if isinstance(error, Fault):
        return error
    text = f"passing data to or from its worker raised {first_line(error)}. Try workers=0."
    return Fault(env, text)
