"""From a graph's calls to the work that stands for them.

Each tensor's shape and strides were recorded, so an operator that only takes a view costs nothing.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from canter.engine import internals
from canter.engine.native.expressions import STORED_TYPES, UnsupportedError
from canter.engine.native.lowering import Lowering
from canter.engine.native.memory import Buffer, View
from canter.engine.native.rules import RULES
from canter.engine.native.work import Foreign, Product, Statement
from canter.engine.trace.program import Program
from canter.engine.trace.recording import Call, UntraceableError, Value, values_in

Rules = Mapping[str, Callable[..., None]]
_BEYOND_STRIDES = frozenset({"_conj", "_neg_view", "resize_", "resize_as_", "set_"})


def translate(
    program: Program, threads: int, rules: Rules = RULES
) -> list[Statement | Product | Foreign]:
    views = {}
    for value, x in zip(program.names, program.inputs, strict=True):
        buffer = Buffer(x.numel() * x.itemsize, tensor=x)
        views[value] = View(buffer, x.dtype, tuple(x.shape), x.stride())
    working = [call for call in program.calls if _add_results(call, views)]
    lowering = Lowering(threads)
    for call in working:
        _lower(call, views, lowering, rules)
        for value in values_in(call.result):
            lowering.made_by.setdefault(views[value].buffer, len(lowering.work))
    return lowering.work


def _add_results(call: Call, views: dict[Value, View]) -> bool:
    """Returns whether the call does more than take views."""
    name = str(call.operator).split(".")[1]
    if name in _BEYOND_STRIDES:
        raise UntraceableError(f"it uses {name}")
    reads, makes = call.reads, False
    known = {x.place.address: views[x].buffer for x in reads if x.place and x.place.length}
    of_an_input = call.operator.is_view and not reads[0].place
    for value in values_in(call.result):
        if (place := value.place) is None:  # a slice on the way from an input to a view of it
            views[value] = views[reads[0]]
            continue
        buffer = views[reads[0]].buffer if of_an_input else known.get(place.address)
        if buffer is None:
            makes, buffer = makes or place.length > 0, Buffer(place.length * place.dtype.itemsize)
            known[place.address] = buffer if place.length else None
        elif call.operator.is_view and place.dtype != views[reads[0]].dtype:
            buffer.is_mutated = True  # so that it is not taken for a constant
        shape, strides = tuple(place.shape), tuple(place.stride)
        views[value] = View(buffer, place.dtype, shape, strides, place.offset)
    written = _written(call)
    if makes and any(x.place.length for x in written) and isinstance(call.result, Value):
        raise UntraceableError(f"{name} makes a tensor larger in place")
    if makes or written:
        for value in reads:
            if (buffer := views[value].buffer) is not None:
                buffer.readers += 1
                buffer.is_mutated |= value in written
    return makes or bool(written)


def _written(call: Call) -> list[Value]:
    return values_in(internals.written_arguments(call.operator, call.args, call.kwargs))


def _viewed(views: dict[Value, View], tree: Any) -> Any:
    if isinstance(tree, list):
        return [_viewed(views, part) for part in tree]
    return views[tree] if isinstance(tree, Value) else tree


def _lower(call: Call, views: dict[Value, View], lowering: Lowering, rules: Rules) -> None:
    viewed = partial(_viewed, views)
    namespace, name, overload = str(call.operator).split(".")
    args, kwargs = viewed([*call.args]), {key: viewed(x) for key, x in call.kwargs.items()}
    arguments, written = [views[value] for value in call.reads], _written(call)
    results = [views[value] for value in values_in(call.result)]
    in_place = name.endswith("_") and bool(written) and written == call.args[:1]
    name = name.removesuffix("_") if in_place and not name.startswith("__") else name
    rule = rules.get(f"{name}.{overload}") or rules.get(name)
    is_plain = all(view.dtype in STORED_TYPES for view in arguments + results)
    if rule and namespace == "aten" and is_plain and (in_place or not written):
        before = len(lowering.work)
        try:
            return rule(lowering, args[0] if in_place else viewed(call.result), *args, **kwargs)
        except UnsupportedError:
            del lowering.work[before:]
    given = {view.buffer for view in arguments}
    made = [None if view.buffer in given or not math.prod(view.shape) else view for view in results]
    lowering.work.append(Foreign(call.operator, args, kwargs, made, arguments, bool(written)))
