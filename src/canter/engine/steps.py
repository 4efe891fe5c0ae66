"""A function of tensors, run on the fastest back end that can be trusted with it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError, first_line
from canter.core.schedules import Clock
from canter.engine.arguments import Arguments, describe
from canter.engine.cuda.graphs import as_cuda_graph
from canter.engine.diagnostics import Diagnostics, Tally
from canter.engine.distributed.ranks import AVERAGE, Ranks
from canter.engine.native.compiler import compile_program
from canter.engine.precision import Precision, using_precision
from canter.engine.spinning import SPINNING
from canter.engine.trace.capture import Captured, capture
from canter.engine.trace.guards import REMEDY, Guards
from canter.engine.trace.program import Program
from canter.engine.trace.recording import UntraceableError

MAX_GRAPHS = 16
MAX_FALSE_ALARMS = 8
"""How often a step is recorded again, only to find that a change made no difference to it."""
CHECK_WIRING_EVERY = 64
"""Updates. A whole check is too expensive to do before each small update."""


class Counts:
    def __init__(self) -> None:
        self.updates = 0
        self.calls = 0


class Host(Protocol):
    """What a step needs of its engine."""

    device: torch.device
    precision: Precision
    ranks: Ranks
    clock: Clock
    counts: Counts
    diagnostics: Diagnostics
    step_backends: list[str]

    @property
    def root(self) -> nn.Module: ...
    def enlist(self, step: "Step") -> int: ...
    def settle(self) -> None: ...
    def check_wiring(self, quickly: bool) -> None: ...
    def refresh_schedules(self) -> None: ...
    def training_mode(self) -> AbstractContextManager[None]: ...
    def own_randomness(
        self, advance: bool = True, users_code: bool = False
    ) -> AbstractContextManager[None]: ...
    def say(self, message: str) -> None: ...
    def say_eager(self, name: str, reason: str) -> None: ...


class _Variant:
    """One graph of a step: for one set of shapes, dtypes and keyword values."""

    def __init__(self, arguments: Arguments, keywords: dict[str, Any]) -> None:
        self.arguments = arguments
        self.keywords = keywords
        self.run: Callable[[], Any] | None = None  # None runs the function itself
        self.is_random = True
        self.program: Program | None = None
        self.guards = Guards()
        self.false_alarms = 0
        self.result: Any = None


class Step:
    """Positional arguments are data, and may change freely. Keywords choose between graphs."""

    def __init__(self, engine: Host, function: Callable[..., Any]) -> None:
        self.engine = engine
        self.function = function
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self._variants: dict[Any, _Variant] = {}
        self._number = engine.enlist(self)

    @property
    def backend(self) -> str:
        """What all its graphs run on: the lowest back end that any of them had to take."""
        return self.engine.step_backends[self._number]

    def stays_compiled(self) -> bool:
        """Whether its next call will run compiled, though a callback may just have had its turn."""
        stale = (variant for variant in self._variants.values() if variant.guards.broken())
        return self.backend == "inductor" and None not in map(self._renewed_guards, stale)

    def is_fixed(self) -> bool:
        """Whether its results follow from tensors alone: its graphs hold, and draw nothing."""
        variants = self._variants.values()
        return not any(x.run is None or x.is_random or x.guards.broken() for x in variants)

    def fall_back(self, backend: str) -> None:
        """Its graphs are made anew, as they would be in a resumed run."""
        self.engine.step_backends[self._number] = backend
        self.forget_graphs()

    def forget_graphs(self) -> None:
        self._variants.clear()

    def hold_weakly(self, owner: object) -> None:
        """If its function is a method of ``owner``, the two would otherwise be a cycle."""
        if isinstance(self.function, MethodType) and self.function.__self__ is owner:
            self.function = partial(_call_method, self.function.__func__, ref(owner))

    def release(self) -> None:
        """Its learner is gone. Its function and its guards may lead back to it."""
        engine = self.engine
        self.function = lambda *_, **__: engine.root  # which raises
        self.forget_graphs()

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
        if changed := variant.guards.broken():
            if (guards := self._renewed_guards(variant)) is None:
                self._give_up(f"{changed} changed; {REMEDY}")
            else:
                variant.guards, variant.false_alarms = guards, variant.false_alarms + 1
        engine = self.engine
        if variant.run is None:
            with engine.own_randomness(users_code=True):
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
            with self._trying():
                self._capture(variant)
        self._variants[key] = variant
        return variant

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Around trial runs."""
        yield

    def _record(self, variant: _Variant) -> Captured:
        engine, body = self.engine, partial(self._body, variant)
        watched = [engine.clock, engine.counts]
        return capture(body, self.function, variant.arguments, engine.root, watched, engine.device)

    def _renewed_guards(self, variant: _Variant) -> Guards | None:
        """Those that hold now, if the step still records as the graph that it has."""
        if variant.program and variant.false_alarms < MAX_FALSE_ALARMS:
            with self._trying(), suppress(Exception):  # which an eager run would raise again
                if variant.program.same_as((captured := self._record(variant)).program):
                    return Guards(captured.guards)
        return None

    def _capture(self, variant: _Variant) -> None:
        engine = self.engine
        try:
            captured = self._record(variant)
        except Exception as error:
            # If the function itself is at fault, the eager run that follows raises that again.
            self._give_up(str(error) if isinstance(error, UntraceableError) else first_line(error))
            return
        variant.guards = Guards(captured.guards)
        variant.run, variant.program = captured.traced, captured.program
        variant.is_random = captured.program.is_random
        if self.backend == "inductor":
            try:
                variant.run = self._lower(captured, compile_program)
            except Exception as error:
                self.fall_back("traced")
                engine.say(f"could not compile {self.name} ({first_line(error)}); it runs traced.")
        if self.backend == "traced" and engine.device.type == "cuda":
            try:
                variant.run = self._lower(captured, Program.bind)
            except UntraceableError as error:
                engine.say(f"{self.name} runs without a CUDA graph, since {error}.")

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
        self.engine.step_backends[self._number] = "eager"
        for variant in self._variants.values():
            variant.run, variant.program, variant.guards = None, None, Guards()
        self.engine.say_eager(self.name, reason)


def _call_method(
    method: Callable[..., Any], owner: ref[Any], /, *args: Any, **keywords: Any
) -> Any:
    return method(owner(), *args, **keywords)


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

    @contextmanager
    def _trying(self) -> Iterator[None]:
        before = self.engine.diagnostics.state_dict()
        with using_precision(self.engine.precision, self.engine.device):
            yield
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


class Procedure(Step):
    """Tensor code that reads and writes tensors which stay in place, and returns nothing."""

    def __call__(self, times: int = 1, /, **keywords: Any) -> None:
        """Compiled, the ``times`` that it runs in a row are one native call."""
        for _ in range(times):
            self._run((), keywords)

    def _body(self, variant: _Variant) -> None:
        with torch.no_grad():
            self.function(**variant.keywords)
