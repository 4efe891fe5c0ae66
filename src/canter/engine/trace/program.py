"""Turn a recorded graph into straight-line Python."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.engine import internals
from canter.engine.distributed.ranks import AVERAGE
from canter.engine.trace.planning import WRITERS, Allocation, allocate, last_uses
from canter.engine.trace.recording import (
    Call,
    Graph,
    UntraceableError,
    Value,
    aten,
    tags,
    values_in,
)
from canter.engine.trace.repeats import END
from canter.engine.trace.splitting import CUTS, split

# Tensor methods that take the same arguments as the operator of that name, and parse them in half
# the time that the generic operator call does.
_METHODS = frozenset(
    """abs add add_ addcdiv_ addcmul_ addmm all argmax clamp clamp_ copy_ div div_ eq exp expand
    gather ge gt index_select le lerp_ log lt masked_fill maximum mean minimum mm mul mul_ ne neg
    pow reciprocal relu relu_ select sigmoid sqrt squeeze sub sub_ sum t tanh transpose unsqueeze
    view""".split()  # noqa: SIM905
)
_RENAMING = aten.detach.default, aten.alias.default
_PLAIN = bool | int | float | complex | str | torch.dtype | torch.layout | torch.memory_format

Run = Callable[[], Any]


class Program:
    """A graph without its dead code, as source text over a list of input tensors."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.is_random = graph, graph.is_random
        # An operator that reshapes a tensor in place makes every alias matter.
        self._shapes_fixed = not any("inplace_view" in tags(call.operator) for call in graph.calls)
        calls = _without_detach(graph.calls) if self._shapes_fixed else graph.calls
        self.calls, used = _live(calls)
        self.names = [value for value in graph.inputs if value in used]
        self._constants = graph.constants
        self.inputs: list[Tensor] = [graph.inputs[value] for value in self.names]
        lines = [_line(call, f"torch.ops.{call.operator}") for call in self.calls]
        self.source = _function("step", self.names, [*lines, "return ()"])

    def same_as(self, other: "Program") -> bool:
        """Whether both make the same calls on the same memory and the same constants."""
        return self.source == other.source and all(
            torch.equal(ours, theirs) if name in self._constants else ours.is_set_to(theirs)
            for name, ours, theirs in zip(self.names, self.inputs, other.inputs, strict=True)
        )

    def in_parts(
        self, make: Callable[["Program"], Run], repeat: Callable[[Run, int], None] | None = None
    ) -> Run:
        """``make`` of each part that has no loop and never talks to another rank, run in turn."""
        if not any(call.operator in CUTS for call in self.calls):
            return make(self)
        if not self._shapes_fixed:
            raise UntraceableError("it reshapes a tensor in place")
        runs = []
        for graph, times, averaged in split(self._graph, self.calls):
            run = make(Program(graph))
            runs.append(run if times == 1 else partial(repeat or one_by_one, run, times))
            if averaged is not None:
                runs.append(partial(AVERAGE, averaged))
        return partial(_in_turn, runs)

    def as_function(self) -> Callable[..., Any]:
        """A function of the inputs, for a compiler."""
        return _define(self.source, {})

    def bind(self) -> Run:
        """The traced back end."""
        if any(call.operator is END for call in self.calls):
            return self.in_parts(Program.bind)
        with internals.inference_guard():  # writing to such buffers counts no versions
            calls = self.calls
            made = allocate(calls, self.names) if self._shapes_fixed else Allocation({}, [], calls)
        tensors = dict(zip(self.names, self.inputs, strict=True)) | made.buffers
        scope: dict[str, Any] = {value.name: tensor for value, tensor in tensors.items()}
        scope["guard"] = internals.inference_guard
        lines = []
        for number, call in enumerate([*made.once, *made.each_time]):
            in_buffer = isinstance(call.result, Value) and call.result in made.buffers
            scope[f"f{number}"] = WRITERS[call.operator] if in_buffer else _fastest(call)
            if _takes_a_number(call):
                # PyTorch would make the number a tensor, and convert its dtype, at every call.
                scope[f"c{number}"] = torch.tensor(call.args[1], dtype=torch.float32)
                call = replace(call, args=[call.args[0], Value(f"c{number}"), *call.args[2:]])
            lines.append(_line(replace(call, result=None) if in_buffer else call, f"f{number}"))
        once, each_time = lines[: len(made.once)], lines[len(made.once) :]
        for number, values in last_uses(made).items():
            each_time[number] += f"; del {', '.join(value.name for value in values)}"
        body = _function("step", [], ["with guard():", *(f"    {x}" for x in [*each_time, "pass"])])
        return _define("\n".join([*once, body]), scope)


def one_by_one(run: Run, times: int) -> None:
    for _ in range(times):
        run()


def _in_turn(runs: Sequence[Run]) -> None:
    for run in runs:
        run()


def _fastest(call: Call) -> Callable[..., Any]:
    namespace, name, *_ = str(call.operator).split(".")
    is_method = namespace == "aten" and name in _METHODS and "out" not in call.kwargs
    if is_method and isinstance(call.args[0], Value):
        return getattr(Tensor, name)
    return internals.direct_call(call.operator)


def _takes_a_number(call: Call) -> bool:
    namespace, name, overload = str(call.operator).split(".")
    return (
        namespace == "aten"
        and name.rstrip("_") in ("add", "sub", "mul", "div")
        and overload in ("Tensor", "Scalar")
        and getattr(call.args[0], "is_cpu_float32", False)
        and type(call.args[1]) in (int, float)
    )


def _without_detach(calls: Sequence[Call]) -> list[Call]:
    """Autograd has had its say by now, so ``detach`` is only another name for a tensor."""
    aliases: dict[Value, Value] = {}
    kept = []
    for call in calls:
        args = _renamed(call.args, aliases)
        if call.operator in _RENAMING:
            aliases[call.result] = args[0]
        else:
            kwargs = {key: _renamed(value, aliases) for key, value in call.kwargs.items()}
            kept.append(Call(call.operator, args, kwargs, call.result))
    return kept


def _renamed(tree: Any, aliases: dict[Value, Value]) -> Any:
    if isinstance(tree, list):
        return [_renamed(part, aliases) for part in tree]
    return aliases.get(tree, tree) if isinstance(tree, Value) else tree


def _live(calls: Sequence[Call]) -> tuple[list[Call], set[Value]]:
    """The calls that matter, and the values that they read."""
    needed: set[Value] = set()
    kept = []
    for call in reversed(calls):
        draws = "nondeterministic_seeded" in tags(call.operator)
        has_effect = draws or internals.writes_an_argument(call.operator)
        if has_effect or not needed.isdisjoint(values_in(call.result)):
            needed.update(call.reads)
            kept.append(call)
    return kept[::-1], needed


def _literal(value: Any) -> str:
    if isinstance(value, Value):
        return value.name
    if isinstance(value, list):
        return f"[{', '.join(_literal(part) for part in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if value is None or isinstance(value, _PLAIN):
        return repr(value)
    raise UntraceableError(f"it passes a {type(value).__name__} to an operator")


def _target(result: Any) -> str:
    if isinstance(result, list):
        return f"[{', '.join(_target(part) for part in result)}]"
    return result.name if result else "_"


def _line(call: Call, callee: str) -> str:
    arguments = [_literal(argument) for argument in call.args]
    arguments += [f"{key}={_literal(value)}" for key, value in call.kwargs.items()]
    return f"{_target(call.result)} = {callee}({', '.join(arguments)})"


def _function(name: str, parameters: Sequence[Value], lines: Sequence[str]) -> str:
    head = f"def {name}({', '.join(parameter.name for parameter in parameters)}):"
    return "\n    ".join([head, *lines])


def _define(source: str, scope: dict[str, Any]) -> Callable[..., Any]:
    scope["torch"] = torch
    exec(compile(source, "<canter traced step>", "exec"), scope)
    return scope.pop("step")  # left there, it and its tensors would be a cycle
