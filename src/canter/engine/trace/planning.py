"""Decide what the traced back end does once, and what it does at every call.

A call's time goes mostly to making tensors. So a small result on the CPU is written into a buffer
that stays in place. Views of what stays in place are then taken once, as are constants.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.engine import internals
from canter.engine.trace.recording import Call, Place, Value, aten, values_in

MAX_BUFFER = 1 << 20
"""Bytes. A larger result is made at each call, and freed as soon as it has served."""


def _operators(names: str) -> list[Any]:
    parts = (name.partition(".") for name in names.split())
    return [getattr(getattr(aten, name), overload or "default") for name, _, overload in parts]


WRITERS: dict[Any, Callable[..., Any]] = {
    operator: getattr(torch, str(operator).split(".")[1])
    for operator in _operators(
        """abs add.Tensor addmm argmax cat clamp clamp.Tensor div.Tensor eq.Tensor exp gather
        ge.Scalar ge.Tensor gt.Scalar gt.Tensor index_select le.Scalar le.Tensor log logical_and
        lt.Scalar lt.Tensor maximum minimum mm mul.Tensor neg pow.Tensor_Scalar reciprocal sigmoid
        sqrt stack sub.Tensor sum.dim_IntList tanh where.self"""
    )
}
"""For each operator, a function that runs the same kernel and writes to ``out``."""
WRITERS[aten.sum.default] = partial(torch.sum, dim=None)
_GRADIENTS = {
    each.default: each.grad_input for each in (aten.tanh_backward, aten.threshold_backward)
}
WRITERS |= {operator: internals.direct_call(into) for operator, into in _GRADIENTS.items()}

_FILLED = frozenset(
    _operators("full full_like new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like")
)
"""They read no tensor's values."""


@dataclass
class Allocation:
    buffers: dict[Value, Tensor] = field(default_factory=dict)
    once: list[Call] = field(default_factory=list)
    each_time: list[Call] = field(default_factory=list)


def allocate(calls: Sequence[Call], inputs: Collection[Value]) -> Allocation:
    """No call may reshape a tensor in place. A result in ``buffers`` is for one of ``WRITERS``."""
    # Storages go by their recorded address, since not every operator declares what it aliases.
    last_use: dict[int, int] = {}
    written: set[int] = set()
    for number, call in enumerate(calls):
        arguments = {value.place.address for value in call.reads if value.place}
        last_use |= dict.fromkeys(arguments | _addresses(call.result), number)
        if internals.writes_an_argument(call.operator):
            written |= arguments
    made, fixed = Allocation(), set(inputs)
    spare: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
    released: dict[int, list[Tensor]] = defaultdict(list)
    for number, call in enumerate(calls):
        result = call.result
        if fixed >= set(values_in(call.args)) and _never_changes(call, written):
            fixed.update(values_in(result))
            made.once.append(call)
        elif call.operator in WRITERS and _is_small(place := result.place):
            free = spare[place.length, place.dtype]
            flat = (
                free.pop() if free else torch.empty(place.length, dtype=place.dtype, device="cpu")
            )
            released[last_use[place.address]].append(flat)
            made.buffers[result] = flat.as_strided(place.shape, place.stride)
            fixed.add(result)
            target = "grad_input" if call.operator in _GRADIENTS else "out"
            made.each_time.append(replace(call, kwargs={**call.kwargs, target: result}))
        else:
            made.each_time.append(call)
        for flat in released.pop(number, ()):
            spare[len(flat), flat.dtype].append(flat)
    return made


def last_uses(made: Allocation) -> dict[int, list[Value]]:
    """By number in ``each_time``, the large results that no later call reads."""
    last: dict[Value, int] = {}
    for number, call in enumerate(made.each_time):
        results = [x for x in values_in(call.result) if x.place and _size(x.place) > MAX_BUFFER]
        last |= dict.fromkeys([*results, *(x for x in call.reads if x in last)], number)
    ended = defaultdict(list)
    for value, number in last.items():
        ended[number].append(value)
    return ended


def _size(place: Place) -> int:
    return place.length * place.dtype.itemsize


def _addresses(tree: Any) -> set[int]:
    return {value.place.address for value in values_in(tree) if value.place}


def _never_changes(call: Call, written: set[int]) -> bool:
    """Whether the result can serve every call, if the arguments stay in place."""
    if call.operator in _FILLED:
        return _is_small(call.result.place) and call.result.place.address not in written
    # Such operators as reshape count as views, and yet may copy.
    of = _addresses(call.args)
    return call.operator.is_view and (not of or of >= _addresses(call.result))


def _is_small(place: Place) -> bool:
    is_whole = place.length == math.prod(place.shape) and place.offset == 0
    return is_whole and place.device.type == "cpu" and 0 < _size(place) <= MAX_BUFFER
