"""A live agent's run, taken on by one call at a time."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import Context
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from canter.core.errors import keeping_notices, notice
from canter.core.spaces import Leaves, Space
from canter.engine.threads import using_threads
from canter.envs.step_keys import matches
from canter.nets.statistics import Standardizer, blind_until_measured
from canter.run.live.assembly import LiveAssembly
from canter.run.live.plan import Plan
from canter.run.train import prepared
from canter.tracking import RunFolder
from canter.tracking.journal import Journal, prune_journal, read_journal
from canter.training.live.actor import LiveActor
from canter.training.live.steps import Call, Row
from canter.training.live.streams import Streams


class Facts(NamedTuple):
    """What was settled as the run was opened."""

    path: Path | None
    budget: int
    given_obs: Space
    frame_stack: int
    step_keys: tuple[str, ...]
    limits: tuple[str, ...]


class Learning(Protocol):
    """What an agent asks of its run, in this process or in another."""

    facts: Facts
    actor: LiveActor
    streams: Streams

    @property
    def step(self) -> int: ...

    @property
    def is_over(self) -> bool:
        """Whether the run takes no more calls. The streams are still followed."""

    @property
    def has_failed(self) -> bool: ...

    @property
    def metrics(self) -> dict[str, float]: ...

    def check(self) -> None:
        """Raise an error that has yet to reach the caller."""

    def choose(self, row: Row, before: Row | None, has_mask: bool) -> Leaves: ...

    def take(self, call: Call) -> None: ...

    def wait(self) -> None: ...

    def close(self, wait: bool = True) -> None: ...


class LocalLearning:
    """In the background, it is this that the other process has, and its caller keeps the journal.

    Between calls, it leaves nothing of the process changed, so any thread may make the next.
    """

    def __init__(self, plan: Plan) -> None:
        self._stack, self._context = ExitStack(), Context()
        self._journal: Journal | None = None
        self._folder: RunFolder | None = None
        self._threads: int | None = None
        self.is_over = self.has_failed = False
        self._run(self._open, plan)

    def _open(self, plan: Plan) -> None:
        stack, assemble = self._stack, partial(LiveAssembly, plan)
        stack.enter_context(keeping_notices())
        parts: Any
        parts, trainer = prepared(plan.config, plan.out, plan.if_exists, stack, None, assemble)
        self._trainer, self._collector, self.engine = trainer, parts.collector, parts.learner.engine
        self.actor, self.streams = parts.collector.actor, parts.collector.streams
        self._folder, self._threads = trainer.checkpointer.folder, parts.resources.threads
        config = parts.config
        given = parts.given_obs, config.frame_stack, config.step_keys, tuple(config.limits or ())
        self.facts = Facts(trainer.path, trainer.budget, *given)
        modules = self.actor.policy.modules()
        self._standardizers = [part for part in modules if isinstance(part, Standardizer)]
        self._covered = {trainer.step: self.streams.calls}
        """How many calls each checkpoint holds, by its step."""
        trainer.checkpointer.on_saved = self._prune
        stack.enter_context(trainer.running())
        stack.callback(self._say_unseen_keys)
        self._advance()
        self._recover()
        if self._folder and not (plan.background or self.is_over):
            self._journal = Journal(self._folder)
            stack.callback(self._journal.close)

    def _recover(self) -> None:
        """Take the calls since the checkpoint again, and save, so that that is done only once."""
        if self._folder is None or self.is_over:
            return
        began, layout = self.streams.calls, self.actor.layout
        for call in map(Call.from_bytes, read_journal(self._folder, began)):
            if call.kind == "act":  # for the random numbers that it drew
                before = self.streams.latest(call.key)
                self.choose(layout.fill(layout.new(), call), before and before.row, call.has_mask)
            self._advance(call)
            if self.is_over:
                return
        if self.streams.calls > began:
            self._trainer.checkpoint()

    @property
    def step(self) -> int:
        return self._trainer.step

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self._trainer.metrics.latest)

    def as_it_acts(self) -> AbstractContextManager[None]:
        """Inside, the policy is as the loop's own collectors see it."""
        return nullcontext() if self.engine.updates else blind_until_measured(self._standardizers)

    def choose(self, row: Row, before: Row | None, has_mask: bool) -> Leaves:
        has_mask |= self.actor.policy.spec.mask is not None
        # For one row, waking a second thread takes longer than it saves.
        with using_threads(1), self.as_it_acts(), self._trainer.metrics.timing("acting"):
            return self.actor.choose(row, before, has_mask, self.is_over)

    def take(self, call: Call) -> None:
        if self.is_over:
            self.streams.apply(call)
            return
        if self._journal:
            self._journal.append(self.streams.calls, call.to_bytes())
        self._run(self._advance, call)

    def _advance(self, call: Call | None = None) -> None:
        if self._journal:
            self._journal.sync()
        self._collector.call = call
        for _ in self._trainer.advance():
            pass
        if not self._trainer.goes_on:
            self._end()

    def _prune(self) -> None:
        assert self._folder is not None
        self._covered[self.step] = self.streams.calls
        keep = self._trainer.settings.keep_checkpoints
        self._covered = dict([*self._covered.items()][-keep:])
        if len(self._covered) == keep:  # or the oldest is one that an earlier process saved
            prune_journal(self._folder, min(self._covered.values()))

    def _say_unseen_keys(self) -> None:
        given = self._collector.sums.given
        for key in self.facts.step_keys if self.step else ():
            if not any(matches(key, name) for name in given):
                notice(f"no info has had the step key {key!r}, so its sum is 0.")

    def check(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def close(self, wait: bool = True) -> None:
        if not self.is_over:
            self._run(self._end)

    def _end(self) -> None:
        self.is_over = True
        self._stack.close()

    def _run(self, work: Callable[..., None], *arguments: Any) -> None:
        """After a failure, the learner may be in mid-update, so the run ends with no checkpoint."""
        with using_threads(self._threads):  # which also undoes what opening the run sets
            try:
                self._context.run(work, *arguments)
            except BaseException:
                self.is_over = self.has_failed = True
                self._context.run(self._stack.__exit__, *sys.exc_info())
                raise
