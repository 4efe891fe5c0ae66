"""Cut a graph where its ranks average a gradient, so that each part can be compiled."""

from collections.abc import Sequence

import torch
from torch import Tensor

from canter.engine.distributed.ranks import AVERAGE
from canter.engine.trace.recording import (
    Call,
    Graph,
    Place,
    Value,
    address,
    aten,
    values_in,
    view_calls,
)


def split(whole: Graph, calls: Sequence[Call]) -> list[tuple[Graph, Tensor | None]]:
    """Parts to run in turn, each with the tensor to average after it.

    What one part makes and a later one reads is copied into a tensor that both have as an input.
    """
    inputs = dict(whole.inputs)
    by_address = {address(tensor): value for value, tensor in inputs.items()}
    parts = [Graph(inputs, whole.constants)]
    made: dict[int, tuple[Graph, Value]] = {}  # by whom, and as what, each storage was first made
    known: set[Value] = set(inputs)

    def kept(place: Place) -> Value:
        if place.address not in by_address:
            maker, first = made[place.address]
            by_address[place.address] = copy = Value(f"k{len(inputs)}")
            inputs[copy] = torch.zeros(place.length, dtype=place.dtype, device=place.device)
            target = Value(f"{copy.name}_as_made", place=first.place)
            maker.calls += [
                *view_calls(copy, target),
                Call(aten.copy_.default, [target, first], {}, None),
            ]
        return by_address[place.address]

    averaged: list[Tensor | None] = []
    for call in calls:
        if call.operator is AVERAGE:
            place = call.args[0].place
            averaged.append(inputs[kept(place)].as_strided(place.shape, place.stride, place.offset))
            parts.append(Graph(inputs, whole.constants))
            known = set(inputs)
            continue
        for value in call.reads:
            if value not in known:
                parts[-1].calls += view_calls(kept(value.place), value)
                known.add(value)
        parts[-1].calls.append(call)
        for value in values_in(call.result):
            known.add(value)
            if value.place:
                made.setdefault(value.place.address, (parts[-1], value))
    return list(zip(parts, [*averaged, None], strict=True))
