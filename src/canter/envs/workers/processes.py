"""Envs in worker processes, which are replaced when they die.

Actions and observations lie in shared memory, so a step costs one byte in each direction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from canter.core.errors import CanterError, first_line, notice
from canter.core.spaces import Leaves
from canter.envs.config import EnvConfig
from canter.envs.faults import Fault
from canter.envs.restore.journal import Begun, Call, Script
from canter.envs.single.local import Description, Replayed
from canter.envs.single.slots import require_alike
from canter.envs.single.step_arrays import StepArrays
from canter.envs.workers.worker import (
    HEARTBEAT_SECONDS,
    STATUS_BYTES,
    STATUS_WORDS,
    Worker,
    explain,
)
from canter.processes.child import ChildDied
from canter.processes.remote import TICK, Remote, encode
from canter.processes.sharing import SharedBlock

MAX_RESTARTS = 2
"""Of one worker, within one step or call."""
MAX_CRASHES, CRASH_WINDOW = 5, 10_000
"""Of one worker within that many steps. Kills from outside do not count."""
START_TIMEOUT = 120.0
"""The least time that a new worker gets for its imports, however short a step's timeout is."""

PlayScripts = Callable[[Sequence[Script], int], list[Replayed]]


@dataclass
class _Process:
    number: int
    envs: range
    remote: Remote = field(init=False)
    """One that a failure has left ``busy`` is replaced at the next request."""
    crashes: list[int] = field(default_factory=list)


class WorkerEnvs:
    """Stands in for ``LocalEnvs`` that would hold every env."""

    def __init__(self, config: EnvConfig, workers: int, timeout: float) -> None:
        self.workers = workers
        self.recover: Callable[[range, PlayScripts], dict[int, str]] | None = None
        """Replays a new worker's envs from the journal, and tells which failed, and why."""
        self._config = config.source.send(config)
        self._timeout = timeout
        self._steps = 0
        edges = [config.n_envs * number // workers for number in range(workers + 1)]
        self._workers = [_Process(k, range(edges[k], edges[k + 1])) for k in range(workers)]
        self._step_requests = [[request] * workers for request in TICK]
        self._blocks: list[SharedBlock] = []

    @property
    def pids(self) -> list[int]:
        return [worker.remote.child.pid for worker in self._workers]

    def open(self) -> tuple[Description, StepArrays]:
        self._blocks = steps, status = [SharedBlock(), SharedBlock()]
        self._status = memoryview(status.create(self.workers * STATUS_BYTES)).cast("i")
        for worker in self._workers:
            self._spawn(worker)
        try:
            descriptions = []
            for worker in self._workers:
                descriptions.append(self._receive(worker, max(self._timeout, START_TIMEOUT)))
                require_alike(worker.envs[0], descriptions[-1].spec, descriptions[0].spec)
            self._arrays = StepArrays(descriptions[0].spec, steps.create)
            for worker in self._workers:
                self._ask(worker, "share", self._arrays.spec, 0)
        except ChildDied as death:
            raise Fault(self._culprit(worker), f"in its worker, {death}.") from None
        return descriptions[0], self._arrays

    def _spawn(self, worker: _Process) -> None:
        self._status[worker.number * STATUS_WORDS] = worker.envs[0]
        arguments = self._config, worker.number, worker.envs, *self._blocks
        fds = [descriptor for block in self._blocks for descriptor in block.fds]
        failed = partial(explain, worker.envs[0])
        worker.remote = Remote(Worker, *arguments, explain=failed, spin=True, fds=fds)
        self._send(worker, encode("start"))

    def _culprit(self, worker: _Process) -> int:
        return self._status[worker.number * STATUS_WORDS]

    def _send(self, worker: _Process, request: bytes) -> None:
        try:  # noqa: SIM105, since suppress() would slow each step
            worker.remote.send(request)
        except ChildDied:
            pass  # which waiting for its reply will show

    def _receive(self, worker: _Process, timeout: float) -> Any:
        """Waits for as long as the worker's envs keep making progress."""
        if not worker.remote.ready(timeout + HEARTBEAT_SECONDS):
            worker.remote.close()
            raise Fault(
                self._culprit(worker),
                f"it hung, and its worker was killed after a timeout of {timeout:g} s. If it is "
                "only slow, raise worker_timeout.",
            )
        return worker.remote.receive() or ()

    def _ask(self, worker: _Process, name: str, *args: Any) -> Any:
        self._send(worker, encode(name, *args))
        return self._receive(worker, self._timeout)

    def _everywhere(self, requests: Sequence[bytes], replay: bool = True) -> list[Any]:
        """Every worker's answer, joined. All are heard out before a failure is raised."""
        stale = []
        for worker in self._workers:
            if worker.remote.busy:
                stale.append(worker.number)
            else:
                self._send(worker, requests[worker.number])
        results: list[Any] = []
        failure = None
        for worker in self._workers:
            try:
                death = None
                if worker.number not in stale:
                    try:
                        results += self._receive(worker, self._timeout)
                        continue
                    except ChildDied as error:
                        death = error
                if failure is None:
                    results += self._replace(worker, requests[worker.number], death, replay)
            except (Fault, CanterError) as error:
                failure = failure or error
        if failure is not None:
            raise failure
        return results

    def _replace(
        self, worker: _Process, request: bytes, death: ChildDied | None, replay: bool
    ) -> Any:
        """Start the worker anew, bring its envs back to this step, and repeat the request."""
        culprit, first_death = self._culprit(worker), death
        if death is not None and not death.was_killed:
            recent = [step for step in worker.crashes if step > self._steps - CRASH_WINDOW]
            worker.crashes = [*recent, self._steps]
        for _ in range(MAX_RESTARTS if len(worker.crashes) < MAX_CRASHES else 0):
            worker.remote.close(grace=0)
            try:
                self._spawn(worker)
                self._receive(worker, max(self._timeout, START_TIMEOUT))
                self._ask(worker, "share", self._arrays.spec, None)
                problems = self._replay_in(worker) if replay else {}
                self._send(worker, request)
                result = self._receive(worker, self._timeout)
            except ChildDied as error:
                death, culprit = error, self._culprit(worker)
                continue
            if first_death is not None:
                outcome = "Its envs were replayed, so nothing changes."
                if problems:
                    outcome = (
                        f"Envs {list(problems)} begin new episodes, so the run is no longer "
                        f"exact: {next(iter(problems.values()))}."
                    )
                notice(f"restarted the worker of env {culprit}, as {first_death}. {outcome}")
            return result
        worker.remote.busy, worker.crashes = True, []
        raise Fault(culprit, f"its worker keeps dying: {death}. Try workers=0 to debug the env.")

    def _replay_in(self, worker: _Process) -> dict[int, str]:
        assert self.recover is not None
        problems = self.recover(worker.envs, partial(self._ask, worker, "replay"))
        self._ask(worker, "abandon", list(problems))
        return problems

    def _broadcast(self, name: str, *args: Any) -> list[Any]:
        try:
            request = encode(name, *args)
        except Exception as error:
            text = f"the arguments cannot be sent to a worker ({first_line(error)})."
            raise Fault(0, text, usage=True) from error
        return self._everywhere([request] * self.workers)

    def step(self, action: Leaves, side: int) -> list[Any]:
        for position, shared in enumerate(self._arrays.action):
            shared[...] = action[position]
        self._steps += 1
        return self._everywhere(self._step_requests[side])

    def begin(self, starts: dict[int, tuple[int, int | None]], side: int) -> list[Begun]:
        return self._broadcast("begin", starts, side)

    def snapshots(self) -> list[Any]:
        """Replaces no worker: the journal can do without a snapshot, and closing must be quick."""
        found = []
        for worker in self._workers:
            if worker.remote.busy:
                raise Fault(worker.envs[0], "its worker is out of step")
            try:
                found += self._ask(worker, "snapshots")
            except ChildDied as death:
                worker.remote.busy = False  # So that the next step finds it dead, and says so.
                raise Fault(worker.envs[0], str(death)) from None
        return found

    def apply(self, call: Call) -> list[tuple[Any, bool]]:
        return self._broadcast("apply", call)

    def show_masks(self, side: int) -> None:
        self._broadcast("show_masks", side)

    def replay(self, scripts: Sequence[Script], side: int) -> list[Replayed]:
        shares = (scripts[worker.envs.start : worker.envs.stop] for worker in self._workers)
        return self._everywhere([encode("replay", share, side) for share in shares], False)

    def close(self) -> None:
        started = [worker for worker in self._workers if hasattr(worker, "remote")]
        # All see the end of their connections at once, and so close their envs side by side.
        for worker in started:
            worker.remote.child.hang_up()
        for worker in started:
            worker.remote.close(grace=10.0)
        self.recover = None
        while self._blocks:
            self._blocks.pop().close()
