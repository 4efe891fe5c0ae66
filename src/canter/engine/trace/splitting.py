"""Cut a graph around its loops and where its ranks meet, into parts that run straight through."""

from collections.abc import Sequence
from typing import NamedTuple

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
from canter.engine.trace.repeats import BEGIN, END

CUTS = AVERAGE, BEGIN, END


class Part(NamedTuple):
    graph: Graph
    times: int = 1
    averaged: Tensor | None = None
    """By the ranks, after it."""


def split(whole: Graph, calls: Sequence[Call]) -> list[Part]:
    """Parts to run in turn.

    What one part makes and a later one reads is copied into a tensor that both have as an input.
    """
    inputs = dict(whole.inputs)
    by_address = {address(tensor): value for value, tensor in inputs.items()}
    parts: list[Part] = []
    graph = Graph(inputs, whole.constants)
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

    for call in calls:
        if call.operator in CUTS:
            averaged, times = None, call.args[1] if call.operator is END else 1
            if call.operator is AVERAGE:
                place = call.args[0].place
                averaged = inputs[kept(place)].as_strided(place.shape, place.stride, place.offset)
            parts.append(Part(graph, times, averaged))
            graph, known = Graph(inputs, whole.constants), set(inputs)
            continue
        for value in call.reads:
            if value not in known:
                graph.calls += view_calls(kept(value.place), value)
                known.add(value)
        graph.calls.append(call)
        for value in values_in(call.result):
            known.add(value)
            if value.place:
                made.setdefault(value.place.address, (graph, value))
    return [*parts, Part(graph)]
