"""A function of tensors, run on the fastest back end that can be trusted with it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any, Protocol
from weakref import ref

import torch
from torch import nn

from canter.core.errors import first_line
from canter.core.pauses import LISTENERS
from canter.core.schedules import Clock
from canter.engine.arguments import Arguments, describe
from canter.engine.cuda.graphs import as_cuda_graph
from canter.engine.diagnostics import Diagnostics
from canter.engine.distributed.ranks import Ranks
from canter.engine.native.compiler import compile_program
from canter.engine.native.executable import Executable
from canter.engine.native.libraries import CompilerError
from canter.engine.precision import Precision
from canter.engine.spinning import SPINNING
from canter.engine.trace.capture import Captured, capture
from canter.engine.trace.guards import REMEDY, Guards
from canter.engine.trace.program import Program, Run, one_by_one
from canter.engine.trace.recording import UntraceableError
from canter.engine.undisturbed import current_stretch

MAX_GRAPHS = 16
MAX_FALSE_ALARMS = 8
"""How often a step is recorded again, only to find that a change made no difference to it."""
_UNCHECKED = object()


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
    lends_numpy: bool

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


class Variant:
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
        self.has_users_code = True
        self.checked_in: object = _UNCHECKED
        """The undisturbed stretch, if any, for the rest of which it needs no more checks."""
        self.again: Any = None

    @property
    def native(self) -> Executable | None:
        """Its compiled form, if that can run many times in a row with no Python between."""
        run = self.run
        return run if isinstance(run, Executable) and not run.foreign else None


class Step:
    """Positional arguments are data, and may change freely. Keywords choose between graphs."""

    def __init__(self, engine: Host, function: Callable[..., Any]) -> None:
        self.engine = engine
        self.function = function
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self._variants: dict[Any, Variant] = {}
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

    def _body(self, variant: Variant) -> None:
        raise NotImplementedError

    def _run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Variant:
        SPINNING.follow_load()
        engine = self.engine
        leaves: list[Any] = []
        key = describe(args, leaves), *keywords.items()
        variant = self._variants.get(key)
        if variant is not None and variant.checked_in is current_stretch():
            variant.arguments.fill(leaves)
            engine.counts.calls += 1
            variant.again()
            return variant
        self._check()
        if variant is None:
            variant = self._add_variant(key, args, keywords, leaves)
        variant.arguments.fill(leaves)
        if changed := variant.guards.broken():
            if (guards := self._renewed_guards(variant)) is None:
                self._give_up(f"{changed} changed; {REMEDY}")
            else:
                variant.guards, variant.false_alarms = guards, variant.false_alarms + 1
        self._run_checked(variant)
        is_plain = not (variant.is_random or variant.has_users_code or engine.lends_numpy)
        if variant.run is not None and is_plain and (stretch := current_stretch()) is not None:
            run = variant.run
            variant.checked_in = stretch
            variant.again = run.again if isinstance(run, Executable) else run
        return variant

    def _check(self) -> None:
        """Before any call that may follow the user's code."""
        self.engine.settle()

    def _run_checked(self, variant: Variant) -> None:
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

    def _add_variant(
        self, key: Any, args: tuple[Any, ...], keywords: dict[str, Any], leaves: list[Any]
    ) -> Variant:
        if len(self._variants) >= MAX_GRAPHS:
            if self.backend != "eager":
                self._give_up(
                    f"it was called in over {MAX_GRAPHS} ways; pad batches to one size, and pass "
                    "numbers by position"
                )
            self._variants.clear()
        variant = Variant(Arguments(args, self.engine.device), keywords)
        if self.backend != "eager":
            variant.arguments.fill(leaves)
            with self._trying():
                self._capture(variant)
            for listener in LISTENERS:
                listener.on_prepared()
        self._variants[key] = variant
        return variant

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Around trial runs."""
        yield

    def _record(self, variant: Variant) -> Captured:
        engine, body = self.engine, partial(self._body, variant)
        watched = [engine.clock, engine.counts]
        return capture(body, self.function, variant.arguments, engine.root, watched, engine.device)

    def _renewed_guards(self, variant: Variant) -> Guards | None:
        """Those that hold now, if the step still records as the graph that it has."""
        if variant.program and variant.false_alarms < MAX_FALSE_ALARMS:
            with self._trying(), suppress(Exception):  # which an eager run would raise again
                if variant.program.same_as((captured := self._record(variant)).program):
                    return Guards(captured.guards)
        return None

    def _capture(self, variant: Variant) -> None:
        engine = self.engine
        try:
            captured = self._record(variant)
        except Exception as error:
            # If the function itself is at fault, the eager run that follows raises that again.
            self._give_up(_cause(error))
            return
        variant.guards = Guards(captured.guards)
        variant.run, variant.program = captured.traced, captured.program
        variant.is_random = captured.program.is_random
        variant.has_users_code = captured.has_users_code
        if self.backend == "inductor":
            try:
                variant.run = self._lower(captured, compile_program)
            except Exception as error:
                self.fall_back("traced")
                engine.say(f"could not compile {self.name} ({_cause(error)}); it runs traced.")
        if self.backend == "traced" and engine.device.type == "cuda":
            try:
                variant.run = self._lower(captured, Program.bind)
            except UntraceableError as error:
                engine.say(f"{self.name} runs without a CUDA graph, since {error}.")

    def _lower(self, captured: Captured, make: Callable[[Program], Run]) -> Run:
        """Each part through ``make``, and on a GPU into a CUDA graph."""

        def lowered(part: Program) -> Run:
            run = make(part)
            if self.engine.device.type == "cuda":
                try:
                    with self.engine.own_randomness(advance=False):
                        return as_cuda_graph(run, captured.undo, self.engine.device)
                except Exception as error:
                    self.engine.say(f"{self.name} runs without a CUDA graph ({first_line(error)}).")
            return run

        return captured.program.in_parts(lowered, _repeat)

    def _give_up(self, reason: str) -> None:
        self.engine.step_backends[self._number] = "eager"
        for variant in self._variants.values():
            variant.run, variant.program, variant.guards = None, None, Guards()
            variant.checked_in = _UNCHECKED
        self.engine.say_eager(self.name, reason)


def _repeat(run: Run, times: int) -> None:
    if isinstance(run, Executable) and not run.foreign:
        run.follow_inputs()
        run.repeat(times)
    else:
        one_by_one(run, times)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, CompilerError | UntraceableError) else first_line(error)


def _call_method(
    method: Callable[..., Any], owner: ref[Any], /, *args: Any, **keywords: Any
) -> Any:
    return method(owner(), *args, **keywords)
