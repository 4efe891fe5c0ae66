"""Record a step and prove, on trial runs that are then undone, that the graph can replace it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from canter.engine import internals
from canter.engine.arguments import Arguments
from canter.engine.distributed.ranks import alone
from canter.engine.randomness import seeded
from canter.engine.trace.agreement import within_noise
from canter.engine.trace.guards import Guard
from canter.engine.trace.program import Program
from canter.engine.trace.recording import Graph, Undo, UntraceableError, record
from canter.engine.trace.watching import Watch

TRIALS = 3
EXACT_ON = ("cpu",)
"""The devices on which the same code always gives the same bits."""


@dataclass
class Captured:
    program: Program
    traced: Callable[[], None]
    guards: list[Guard]
    undo: Undo
    has_users_code: bool


class _Trials:
    def __init__(self, arguments: Arguments, root: nn.Module, device: torch.device) -> None:
        self._arguments, self._device = arguments, device
        self.undo = Undo(read_only=arguments.tables)
        for tensor in (*root.parameters(), *root.buffers(), *arguments.tensors):
            self.undo.keep(tensor)

    def __call__(
        self, *runs: Callable[[], object], read: Callable[[Undo], list[Any]] = Undo.checksums
    ) -> list[Any]:
        """What these leave behind, each run on other inputs. All is then undone."""
        with seeded(0, self._device), internals.unvalidated_distributions(), alone():
            try:
                for run in runs:
                    run()
                    self._arguments.vary()
                return read(self.undo)
            finally:
                self.undo.restore()


def capture(
    body: Callable[[], None],
    function: object,
    arguments: Arguments,
    root: nn.Module,
    watched: Sequence[object],
    device: torch.device,
) -> Captured:
    """``body`` calls ``function``. Raises ``UntraceableError``, or whatever ``body`` raises.

    All state is left as it was, but for caches that the step fills.
    """
    trials = _Trials(arguments, root, device)
    graphs: list[Graph] = []
    watches: list[Watch] = []

    def record_once() -> None:
        graphs.append(record(body, trials.undo))

    def record_watched() -> None:
        watches.append(watch := Watch(root, watched, function))
        on_failure.callback(watch.undo)
        with watch.looking():
            record_once()

    with ExitStack() as on_failure:
        # The first run also makes the tensors that hold the results, so it is not the pattern.
        first = trials(record_watched)
        if changes := watches[0].changes():
            # To fill a cache is harmless, if the step does the same with it full.
            is_cache = all(guard.was_filled for guard in changes) and not graphs[0].is_random
            if not (is_cache and first == trials(record_watched)[: len(first)]):
                watches[0].require_no_change()
            watches[-1].require_no_change()
        trials(record_once, record_once)
        watches[-1].require_no_change()
        if not Program(graphs[-2]).same_as(program := Program(graphs[-1])):
            raise UntraceableError(
                "it does not do the same each time: it uses a Python number that changes, or "
                "rebinds a tensor; keep that in a buffer and change it in place"
            )
        traced = program.bind()
        _compare(trials, body, traced, device.type in EXACT_ON)
        watches[-1].require_no_change()
        on_failure.pop_all()
    return Captured(program, traced, watches[-1].guards, trials.undo, watches[0].saw_users_code)


def _compare(
    trials: _Trials, body: Callable[[], None], traced: Callable[[], None], exactly: bool
) -> None:
    if trials(*[body] * TRIALS) == trials(*[traced] * TRIALS):
        return
    copies = (trials(*[run] * TRIALS, read=Undo.current) for run in (body, body, traced))
    if exactly or not within_noise(trials.undo.current(), *copies):
        raise UntraceableError("its graph does not give the same result as the code itself")
