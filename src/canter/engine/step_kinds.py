"""The kinds of step: an update, a forward pass, an estimate, and a procedure."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from canter.core.batches import Draw, Draws, each_array
from canter.core.errors import UsageError
from canter.engine.arguments import tensors_in
from canter.engine.diagnostics import Tally
from canter.engine.guidance import Guidance
from canter.engine.precision import using_precision
from canter.engine.steps import Step, Variant
from canter.engine.undisturbed import current_stretch

CHECK_WIRING_EVERY = 64
"""Updates. A whole check is too expensive to do before each small update."""
CHUNK_ROWS, CHUNK_OF_WIDE_ROWS, WIDE_ROW = 256, 16, 4096
"""So that a chunk's activations stay in the cache. A wide row, in scalars, is an image."""


class Update(Step):
    """A gradient step. Its function returns its diagnostics, as a dict of scalar tensors."""

    _tally: Tally
    _wholly_checked_at = 0
    guidance: Guidance | None = None

    def __call__(self, *args: Any, **keywords: Any) -> None:
        self._take(args, keywords)

    def over(
        self, draws: Iterable[Draw], until: Callable[[dict[str, float]], bool] | None = None
    ) -> bool:
        """An update on each draw in turn. Compiled, all but the first are one native call.

        Returns true if it ended early, since ``until`` held of an update's ``latest``.
        """
        for draw in draws:
            variant = self._take((draw,), {})
            if until is not None:
                if until(self.latest):
                    return True
            elif isinstance(draws, Draws) and (native := variant.native):
                rest = [*map(np.ascontiguousarray, draws.rest())]
                feeds = list(zip(variant.arguments.arrays, rest, strict=True))
                done = native.repeat(len(rest[0]), feeds, watched=self._tally.readable)
                self.engine.counts.calls += done
                self._count(done)
        return False

    def _take(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Variant:
        self.engine.refresh_schedules()
        variant = self._run(args, keywords)
        self._tally = variant.result
        self._count(1)
        return variant

    def _count(self, updates: int) -> None:
        self.engine.counts.updates += updates
        self._tally.count_update(updates)

    def _check(self) -> None:
        updates = self.engine.counts.updates
        is_recent = 0 < updates - self._wholly_checked_at < CHECK_WIRING_EVERY
        self.engine.check_wiring(quickly=is_recent)
        self._wholly_checked_at = self._wholly_checked_at if is_recent else updates
        super()._check()

    @property
    def latest(self) -> dict[str, float]:
        """The diagnostics of the last call. On a GPU, this waits for it.

        With several ranks they are the mean of all, so that each takes the same decisions.
        """
        tally, ranks = self._tally, self.engine.ranks
        if ranks.size == 1:
            return tally.read()
        return dict(zip(tally.names, ranks.mean_(tally.latest.clone()).tolist(), strict=True))

    @contextmanager
    def _trying(self) -> Iterator[None]:
        before = self.engine.diagnostics.state_dict()
        with using_precision(self.engine.precision, self.engine.device):
            yield
        self.engine.diagnostics.load_state_dict(before)  # the trials may have made a new tally

    def _body(self, variant: Variant) -> None:
        with self.engine.training_mode(), torch.enable_grad():
            arguments = variant.arguments.resolve()
            guided: Any = self.guidance.of(arguments) if self.guidance else nullcontext({})
            with guided as added:
                values = self.function(*arguments, **variant.keywords)
        if values is not None and not (
            isinstance(values, Mapping)
            and all(isinstance(x, Tensor) and x.numel() == 1 for x in values.values())
        ):
            raise UsageError(
                f"{self.name} must return what to log as a dict of tensors of one number each, "
                "such as {'loss/actor': loss.mean()}, without .item()."
            )
        values = {**(values or {"updates": torch.ones((), device=self.engine.device)}), **added}
        variant.result = self.engine.diagnostics.tally(tuple(values))
        variant.result.add(values)


class SideUpdate(Update):
    """That of a model beside the learner, which does not count among the learner's own."""

    def _count(self, updates: int) -> None:
        self._tally.count_update(updates)


class Function(Step):
    """A forward pass that returns one tensor, which the next call overwrites."""

    differentiates = False
    _latest: Variant | None = None

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        self._latest = self._run(args, keywords)
        return self._latest.result

    def forget_graphs(self) -> None:
        self._latest = None
        super().forget_graphs()

    def shortcut(self) -> tuple[list[NDArray[Any]], Callable[[], None]] | None:
        """The arrays that hold the last call's arguments, and a way to run it again on them.

        They serve for the rest of this undisturbed stretch. None if each call needs its checks.
        """
        variant, counts = self._latest, self.engine.counts
        if variant is None or variant.checked_in is not current_stretch():
            return None
        arrays, again = variant.arguments.arrays, variant.again

        def run() -> None:
            counts.calls += 1
            again()

        return None if any(x is None for x in arrays) else (arrays, run)

    def _body(self, variant: Variant) -> None:
        with torch.set_grad_enabled(self.differentiates):
            result = self.function(*variant.arguments.resolve(), **variant.keywords)
        with torch.no_grad():
            if variant.result is None or variant.result.shape != result.shape:
                variant.result = torch.empty_like(result, memory_format=torch.contiguous_format)
            variant.result.copy_(result)


class RowFunction(Function):
    """A forward pass of each row by itself, over any number of rows, in chunks of one size."""

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        columns, calls = [*tensors_in(args)], self.engine.counts.calls
        count, width = len(columns[0]), sum(math.prod(x.shape[1:]) for x in columns)
        size = CHUNK_ROWS if width <= WIDE_ROW else CHUNK_OF_WIDE_ROWS
        start, whole, results = 0, count - count % size, []
        while start < count:
            rows = slice(start, start + size) if start < whole else _padded(start, count, size)
            variant = self._run(each_array(itemgetter(rows), args), keywords)
            results.append(variant.result.clone())
            if (start := start + size) < whole and (native := variant.native):
                chunks = [x[start:whole].unflatten(0, (-1, size)).contiguous() for x in columns]
                feeds = zip(variant.arguments.arrays, map(Tensor.numpy, chunks), strict=True)
                rest = variant.result.new_empty(len(chunks[0]), *variant.result.shape)
                native.repeat(len(rest), [*feeds], [(variant.result.numpy(), rest.numpy())])
                results.append(rest.flatten(0, 1))
                start = whole
        self.engine.counts.calls = calls  # as on the back ends that have no such step
        return torch.cat(results)[:count]


def _padded(start: int, stop: int, size: int) -> Tensor:
    return torch.arange(start, start + size).clamp(max=stop - 1)


class Estimate(Function):
    """A mean over a batch and over ranks, such as a gradient, that changes nothing."""

    differentiates = True

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        self.engine.refresh_schedules()
        return self.engine.ranks.mean_(self._run(args, keywords).result.clone())


class Procedure(Step):
    """Tensor code that reads and writes tensors which stay in place, and returns nothing."""

    def __call__(self, times: int = 1, /, **keywords: Any) -> None:
        """Compiled, the ``times`` that it runs in a row are one native call."""
        if times < 1:
            return
        variant = self._run((), keywords)
        if times > 1 and (native := variant.native):
            self.engine.counts.calls += native.repeat(times - 1)
        else:
            for _ in range(times - 1):
                self._run_checked(variant)

    def _body(self, variant: Variant) -> None:
        with torch.no_grad():
            self.function(**variant.keywords)
