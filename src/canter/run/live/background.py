"""A live agent's run in another process, while this one acts with a copy of the policy.

A thread would not do. Recording an update holds the interpreter's lock for seconds, and borrows the
global random generators, which the caller may be drawing from.
"""

import threading
import time
from collections import deque
from contextvars import Context, copy_context
from pickle import PicklingError
from typing import Any, NamedTuple

from canter.core.errors import CanterError, UsageError, first_line, notice
from canter.core.seeds import derive
from canter.core.spaces import Leaves
from canter.engine.threads import using_threads
from canter.engine.undisturbed import undisturbed
from canter.evaluation.evaluator import snapshot
from canter.processes.child import ChildDied
from canter.processes.remote import Remote, encode
from canter.run.live.learning import LocalLearning
from canter.run.live.plan import Plan
from canter.tracking import RunFolder
from canter.tracking.journal import Journal
from canter.training.live.actor import LiveActor
from canter.training.live.steps import Call, Row
from canter.training.live.streams import Streams

TURN_SECONDS = 0.02
"""Calls are sent over, and weights sent back, about this often."""
PAUSE_SECONDS = 0.1
FAR_BEHIND = 5000
"""Steps."""


class Report(NamedTuple):
    calls: int
    step: int
    is_over: bool
    metrics: dict[str, float]
    weights: dict[str, Any] | None


class LearningProcess:
    """Its methods are what the caller's process may ask for."""

    def __init__(self, plan: Plan) -> None:
        self._learning = LocalLearning(plan)
        self.close = self._learning.close
        self._records: deque[bytes] = deque()
        self._reported = self._learning.engine.updates

    def describe(self) -> tuple[Any, ...]:
        learning, actor = self._learning, self._learning.actor
        with learning.as_it_acts():
            acting = snapshot(actor.policy), actor.layout.spec, actor.random_steps, actor.on_policy
        return learning.facts, acting, learning.streams.state_dict(), self._report()

    def learn(self, records: list[bytes]) -> Report:
        """From these and those that were left over, for one turn."""
        self._records += records
        deadline = time.monotonic() + TURN_SECONDS
        while self._records and not self._learning.is_over and time.monotonic() < deadline:
            self._learning.take(Call.from_bytes(self._records.popleft()))
        return self._report()

    def finish(self) -> Report:
        self.close()
        return self._report()

    def _report(self) -> Report:
        learning, weights = self._learning, None
        if learning.engine.updates != self._reported or learning.is_over:
            self._reported = learning.engine.updates
            with learning.as_it_acts():
                state = learning.actor.policy.state_dict()
                weights = {name: x.cpu().numpy().copy() for name, x in state.items()}
        progress = learning.streams.calls, learning.step, learning.is_over
        return Report(*progress, learning.metrics, weights)


class BackgroundLearning:
    """One thread here passes calls on, takes weights in, and syncs the journal.

    So the caller's own thread never waits for the other process, or for the disk.
    """

    def __init__(self, plan: Plan) -> None:
        try:
            self._remote = Remote(LearningProcess, plan, explain=_failed)
        except (TypeError, PicklingError, UsageError) as error:
            raise UsageError(
                "with background=True, the settings go to another process, and one cannot be "
                "copied. Give callbacks by import name, and init as a folder or a policy."
            ) from error
        try:
            self._open()
        except BaseException:
            self._remote.close()
            raise
        self._outbox: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._is_closing = self._has_ended = self._said_behind = self.has_failed = False
        self._thread = threading.Thread(target=self._serve, name="canter-live", daemon=True)
        self._thread.start()

    def _open(self) -> None:
        self.facts, acting, streams, self._report = self._remote.call("describe")
        (policy, spec, random_steps, on_policy), self._sent = acting, self._report.calls
        seed = derive(policy.seed, "background", self._sent)  # so that no restart repeats its noise
        self.actor = LiveActor(policy, spec, random_steps, on_policy, seed)
        self.streams = Streams(self.actor.layout)
        self.streams.load_state_dict(streams)
        self._arrays = {name: x.numpy() for name, x in policy.state_dict().items()}
        self._weights: deque[dict[str, Any]] = deque(maxlen=1)
        self._has_masks = self.actor.layout.spec.mask is not None  # always, so one graph serves
        self._acting = _undisturbed_context()
        self._compile()
        path = None if self.is_over else self.facts.path
        self._journal = Journal(RunFolder(path)) if path else None

    def _compile(self) -> None:
        """Every graph that acting will need, so that no call waits for one."""
        clock, row = self.actor.policy.clock, self.actor.layout.new()
        step, clock.step, row["mask"] = clock.step, max(clock.step, self.actor.random_steps), True
        with using_threads(1):
            for is_greedy in (False, True):
                self.actor.choose(row, None, self._has_masks, is_greedy)
        clock.step = step

    @property
    def step(self) -> int:
        return self.actor.policy.clock.step

    @property
    def is_over(self) -> bool:
        return self._report.is_over or self.step >= self.facts.budget

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self._report.metrics)

    def _take_weights(self) -> None:
        if self._weights:
            weights = self._weights.pop()
            if weights.keys() == self._arrays.keys():  # in a tenth of load_weights's time
                for name, array in self._arrays.items():
                    array[...] = weights[name]
            else:  # a user's network has changed an attribute
                self.actor.policy.load_weights(weights)
                self._acting = _undisturbed_context()

    def check(self) -> None:
        if self._error is not None and not self.has_failed:
            self.has_failed = True
            raise self._error

    def choose(self, row: Row, before: Row | None, has_mask: bool) -> Leaves:
        if is_greedy := self.is_over:
            self._take_weights()
        with using_threads(1):
            return self._acting.run(self.actor.choose, row, before, self._has_masks, is_greedy)

    def take(self, call: Call) -> None:
        if self.is_over:
            self.streams.apply(call)
            return
        record = call.to_bytes()
        if self._journal:
            self._journal.append(self.streams.calls, record)
        try:
            self._outbox.append(record)
            self._sent += 1
            self.actor.policy.clock.step += self.streams.apply(call).paid is not None
        except BaseException:  # as Ctrl-C is, after which the two processes may disagree
            self.has_failed = True
            raise
        if call.has_mask:
            self.actor.require_masks()
        if call.kind != "act":  # which is the call that is in a hurry
            self._take_weights()

    def wait(self) -> None:
        with self._changed:
            while not self._has_ended and self._report.calls < self._sent:
                self._changed.wait(PAUSE_SECONDS)  # which Ctrl-C can interrupt on any system
        self._take_weights()
        self.check()

    def close(self, wait: bool = True) -> None:
        try:
            if wait and threading.current_thread() is not self._thread:
                self.wait()
        finally:
            self._is_closing = True
            if threading.current_thread() is not self._thread:  # where garbage may be collected
                self._thread.join()
            if self._journal:
                self._journal.close()
        self._take_weights()
        self.check()

    def _serve(self) -> None:
        try:
            while not (self._is_closing or self._report.is_over):
                if self._report.calls < (sent := self._sent):
                    self._ask("learn", [self._outbox.popleft() for _ in range(len(self._outbox))])
                    self._say_if_behind()
                if self._report.calls >= sent:
                    time.sleep(TURN_SECONDS)
                self._sync()
            self._ask("finish")
        except ChildDied as error:
            self._error = CanterError(f"learning in the background has ended: {error}.")
        except Exception as error:
            self._error = error
        finally:
            self._remote.close()
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def _ask(self, method: str, *arguments: Any) -> None:
        self._remote.send(encode(method, *arguments))
        while not self._remote.ready(PAUSE_SECONDS):
            self._sync()
        report = self._remote.receive()
        if report.weights is not None:
            self._weights.append(report.weights)
        with self._changed:
            self._report = report._replace(weights=None)
            self._changed.notify_all()

    def _sync(self) -> None:
        if self._journal:
            self._journal.sync()

    def _say_if_behind(self) -> None:
        if self.step - self._report.step > FAR_BEHIND and not self._said_behind:
            self._said_behind = True
            notice(
                f"learning is over {FAR_BEHIND:,} steps behind, so actions come from an old "
                "policy. Lower updates_per_step or epochs, or call wait() now and then."
            )


def _undisturbed_context() -> Context:
    """No callback has this copy of the policy, so its graphs need checking only once."""
    with undisturbed():
        return copy_context()


def _failed(error: Exception) -> CanterError:
    return CanterError(f"learning in the background failed: {first_line(error)}")
