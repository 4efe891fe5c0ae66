"""Record a step and prove, on trial runs that are then undone, that the graph can replace it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from canter.engine import internals
from canter.engine.arguments import Arguments
from canter.engine.guards import (
    REMEDY,
    Guard,
    attributes_restored,
    broken,
    buffer_guards,
    watching_reads,
)
from canter.engine.program import Program
from canter.engine.randomness import seeded
from canter.engine.ranks import alone
from canter.engine.recording import Undo, UntraceableError, record

TRIALS = 3


@dataclass
class Captured:
    program: Program
    traced: Callable[[], None]
    guards: list[Guard]
    undo: Undo


def capture(
    body: Callable[[], None],
    arguments: Arguments,
    root: nn.Module,
    watched: Sequence[object],
    device: torch.device,
) -> Captured:
    """Raises ``UntraceableError``, or whatever ``body`` raises. All state is left as it was."""
    modules = list(root.modules())
    undo = Undo(read_only=arguments.tables)
    for tensor in (*root.parameters(), *root.buffers(), *arguments.tensors):
        undo.keep(tensor)

    def trials(run: Callable[[], object]) -> list[torch.Tensor]:
        with (
            attributes_restored(modules),
            seeded(0, device),
            internals.unvalidated_distributions(),
            alone(),
        ):
            try:
                for _ in range(TRIALS):
                    run()
                    arguments.vary()
                return undo.current()
            finally:
                undo.restore()

    programs: list[Program] = []

    def record_once() -> None:
        programs.append(Program(record(body, undo)))
        if name := broken(guards):
            raise UntraceableError(f"it changes {name}; {REMEDY}")

    with watching_reads([*modules, *watched]) as guards:
        trials(record_once)
    # The first run also makes the tensors that hold the results, so it is not the pattern.
    program = programs[1]
    if not program.same_as(programs[2]):
        raise UntraceableError(
            "it does not do the same each time: it uses a Python number that changes, or rebinds "
            "a tensor; keep that in a buffer and change it in place"
        )
    traced = program.bind()
    for eager, replayed in zip(trials(body), trials(traced), strict=True):
        # Some CUDA kernels add in no fixed order, so there even eager differs from itself.
        if device.type == "cpu" and not torch.equal(eager, replayed):
            raise UntraceableError("its graph does not give the same bits as the code itself")
    return Captured(program, traced, guards + buffer_guards(modules), undo)
