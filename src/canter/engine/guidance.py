"""A further loss on a policy, in the updates of an algorithm that knows nothing of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from canter.core.batches import Batch
from canter.engine.optimizers import Optimizer

Loss = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]
"""Of an update's batch: what to add, and what to log."""


class Guidance:
    """Whenever that ``optimizer`` takes a step in an update, it minimises ``loss`` as well."""

    def __init__(self, optimizer: Optimizer, loss: Loss) -> None:
        self._optimizer, self._loss = optimizer, loss

    @contextmanager
    def of(self, arguments: Sequence[Any]) -> Iterator[dict[str, Tensor]]:
        """For an update with those ``arguments``. It fills the dict that it gives with logs."""
        report: dict[str, Tensor] = {}

        def added() -> Tensor:
            loss, logged = self._loss(next(Batch(x) for x in arguments if isinstance(x, dict)))
            report.update(logged)
            return loss

        self._optimizer.added_losses.append(added)
        try:
            yield report
        finally:
            self._optimizer.added_losses.pop()
