"""A function of tensors, run on the fastest back end that can be trusted with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from canter.core.errors import UsageError, first_line
from canter.engine.arguments import Arguments, describe
from canter.engine.capture import Captured, capture
from canter.engine.compiler import compile_program
from canter.engine.cuda_graphs import as_cuda_graph
from canter.engine.diagnostics import Tally
from canter.engine.guards import REMEDY, Guard, broken
from canter.engine.precision import using_precision
from canter.engine.program import Program
from canter.engine.ranks import AVERAGE
from canter.engine.recording import UntraceableError
from canter.engine.spinning import SPINNING

if TYPE_CHECKING:
    from canter.engine.engine import Engine

MAX_GRAPHS = 16
CHECK_WIRING_EVERY = 64
"""Updates. A whole check is too dear to do before each small update."""


class _Variant:
    """One graph of a step: for one set of shapes, dtypes and keyword values."""

    def __init__(self, arguments: Arguments, keywords: dict[str, Any]) -> None:
        self.arguments = arguments
        self.keywords = keywords
        self.run: Callable[[], Any] | None = None  # None runs the function itself
        self.is_random = True
        self.guards: list[Guard] = []
        self.result: Any = None


class Step:
    """Positional arguments are data, and may change freely. Keywords choose between graphs."""

    def __init__(self, engine: Engine, function: Callable[..., Any]) -> None:
        self.engine = engine
        self.function = function
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.backend = engine.chosen_backend
        """The lowest back end that any graph of this step had to take."""
        self._variants: dict[Any, _Variant] = {}

    def _body(self, variant: _Variant) -> None:
        raise NotImplementedError

    def _run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        SPINNING.follow_load()
        self.engine.settle()
        leaves: list[Any] = []
        key = describe(args, leaves), *keywords.items()
        variant = self._variants.get(key)
        if variant is None:
            variant = self._add_variant(key, args, keywords, leaves)
        variant.arguments.fill(leaves)
        if variant.guards and (name := broken(variant.guards)):
            self._give_up(f"{name} changed; {REMEDY}")
        engine = self.engine
        if variant.run is None:
            with engine.own_randomness():
                self._body(variant)
        elif variant.is_random:
            with engine.own_randomness():
                variant.run()
        else:
            engine.counts.calls += 1  # so that all back ends number their random draws alike
            variant.run()
        return variant.result

    def _add_variant(
        self, key: Any, args: tuple[Any, ...], keywords: dict[str, Any], leaves: list[Any]
    ) -> _Variant:
        if len(self._variants) >= MAX_GRAPHS:
            if self.backend != "eager":
                self._give_up(
                    f"it was called in over {MAX_GRAPHS} ways; pad batches to one size, and pass "
                    "numbers by position"
                )
            self._variants.clear()
        variant = _Variant(Arguments(args, self.engine.device), keywords)
        if self.backend != "eager":
            variant.arguments.fill(leaves)
            self._capture(variant)
        self._variants[key] = variant
        return variant

    def _capture(self, variant: _Variant) -> None:
        engine = self.engine
        watched = [engine.clock, engine.counts]
        try:
            captured = capture(
                lambda: self._body(variant), variant.arguments, engine.root, watched, engine.device
            )
        except Exception as error:
            # If the function itself is at fault, the eager run that follows raises that again.
            self._give_up(str(error) if isinstance(error, UntraceableError) else first_line(error))
            return
        variant.run, variant.guards = captured.traced, captured.guards
        variant.is_random = captured.program.is_random
        if self.backend == "inductor":
            try:
                variant.run = self._lower(captured, compile_program)
            except Exception as error:
                self.backend = "traced"
                engine.say(f"could not compile {self.name} ({first_line(error)}); it runs traced.")
        if self.backend == "traced" and engine.device.type == "cuda":
            with suppress(UntraceableError):
                variant.run = self._lower(captured, Program.bind)

    def _lower(
        self, captured: Captured, make: Callable[[Program], Callable[[], Any]]
    ) -> Callable[[], Any]:
        """Each part through ``make``, and on a GPU into a CUDA graph. Ranks meet between them."""
        runs = []
        for part, averaged in captured.program.parts():
            runs.append(make(part))
            if self.engine.device.type == "cuda":
                try:
                    with self.engine.own_randomness(advance=False):
                        runs[-1] = as_cuda_graph(runs[-1], captured.undo, self.engine.device)
                except Exception as error:
                    self.engine.say(f"{self.name} runs without a CUDA graph ({first_line(error)}).")
            if averaged is not None:
                runs.append(partial(AVERAGE, averaged))
        return runs[0] if len(runs) == 1 else lambda: [run() for run in runs]

    def _give_up(self, reason: str) -> None:
        self.backend = "eager"
        for variant in self._variants.values():
            variant.run, variant.guards = None, []
        self.engine.say_once("eager", f"{self.name} runs eagerly, which is slower, since {reason}.")


class Update(Step):
    """A gradient step. Its function returns its diagnostics, as a dict of scalar tensors."""

    _tally: Tally

    def __call__(self, *args: Any, **keywords: Any) -> None:
        self.engine.check_wiring(quickly=self.engine.counts.updates % CHECK_WIRING_EVERY > 0)
        self.engine.refresh_schedules()
        self._tally = self._run(args, keywords)
        self.engine.counts.updates += 1
        self._tally.count_update()

    @property
    def latest(self) -> dict[str, float]:
        """The diagnostics of the last call. On a GPU, this waits for it.

        With several ranks they are the mean of all, so that each takes the same decisions.
        """
        tally, ranks = self._tally, self.engine.ranks
        if ranks.size == 1:
            return tally.read()
        return dict(zip(tally.names, ranks.mean_(tally.latest.clone()).tolist(), strict=True))

    def _capture(self, variant: _Variant) -> None:
        before = self.engine.diagnostics.state_dict()
        with using_precision(self.engine.precision, self.engine.device):
            super()._capture(variant)
        self.engine.diagnostics.load_state_dict(before)  # the trials may have made a new tally

    def _body(self, variant: _Variant) -> None:
        with self.engine.training_mode(), torch.enable_grad():
            values = self.function(*variant.arguments.resolve(), **variant.keywords)
        if values is not None and not (
            isinstance(values, Mapping)
            and all(isinstance(x, Tensor) and x.numel() == 1 for x in values.values())
        ):
            raise UsageError(
                f"{self.name} must return what to log as a dict of tensors of one number each, "
                "such as {'loss/actor': loss.mean()}, without .item()."
            )
        values = values or {"updates": torch.ones((), device=self.engine.device)}
        variant.result = self.engine.diagnostics.tally(tuple(values))
        variant.result.add(values)


class Function(Step):
    """A forward pass that returns one tensor, which the next call overwrites."""

    differentiates = False

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        return self._run(args, keywords)

    def _body(self, variant: _Variant) -> None:
        with torch.set_grad_enabled(self.differentiates):
            result = self.function(*variant.arguments.resolve(), **variant.keywords)
        with torch.no_grad():
            if variant.result is None or variant.result.shape != result.shape:
                variant.result = torch.empty_like(result, memory_format=torch.contiguous_format)
            variant.result.copy_(result)


class Estimate(Function):
    """A mean over a batch and over ranks, such as a gradient, that changes nothing."""

    differentiates = True

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        self.engine.refresh_schedules()
        return self.engine.ranks.mean_(self._run(args, keywords).clone())
