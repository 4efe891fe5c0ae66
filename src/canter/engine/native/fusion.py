"""Merge statements into loops, put all work in an order, and drop what nothing reads.

Work has a level, one above that of all that must come before it. A statement joins a loop of as
many turns if, wherever the two touch the same memory, they do so at the same turn.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch

from canter.engine.native.expressions import Expr
from canter.engine.native.memory import Access, Buffer
from canter.engine.native.work import Combine, Foreign, Product, Statement

SHORT = 8
"""An axis that is shorter than this does not fill a vector."""
SIDE_BY_SIDE = 1024
"""Loops of up to so many turns are merged even where they have nothing in common."""


class Value(NamedTuple):
    """As an ``Expr``, with the numbers of earlier values as its arguments."""

    text: str
    dtype: torch.dtype
    args: tuple[int, ...]
    access: Access | None


class Output(NamedTuple):
    access: Access
    value: int
    combine: Combine | None
    accumulates: bool
    at: int | None


@dataclass
class Loop:
    """At each turn it computes all its values from memory as it was, and then stores outputs."""

    count: int
    vectorises: bool
    cuts: set[int] = field(default_factory=set)
    """How many turns one step of each axis takes."""
    values: dict[Value, int] = field(default_factory=dict)
    outputs: dict[Access, Output] = field(default_factory=dict)

    @property
    def sizes(self) -> list[int]:
        cuts = sorted({1, self.count, *self.cuts}, reverse=True)
        return [outer // inner for outer, inner in pairwise(cuts)]

    @property
    def reads(self) -> list[Access]:
        loads = [value.access for value in self.values if value.access and value.access.buffer]
        return loads + [each.access for each in self.outputs.values() if each.accumulates]

    @property
    def writes(self) -> list[Access]:
        return list(self.outputs)

    def admits(self, other: "Loop") -> bool:
        if (self.count, self.vectorises) != (other.count, other.vectorises):
            return False
        return all(outer % inner == 0 for inner, outer in pairwise(sorted(self.cuts | other.cuts)))

    def add(self, statement: Statement, cuts: set[int]) -> None:
        numbers: dict[int, int] = {}
        for part in statement.parts:
            access = part.view.access(part.reach) if part.view else None
            if access in self.outputs:
                numbers[id(part)] = self.outputs[access].value
            else:
                value = Value(
                    part.text, part.dtype, tuple(numbers[id(x)] for x in part.args), access
                )
                numbers[id(part)] = self.values.setdefault(value, len(self.values))
        (target,), at = statement.writes, numbers[id(statement.at)] if statement.at else None
        value_number, how = numbers[id(statement.value)], (statement.combine, statement.accumulates)
        self.outputs[target] = Output(target, value_number, *how, at)
        self.cuts |= cuts

    def keep_only(self, outputs: Sequence[Access]) -> None:
        self.outputs = {access: self.outputs[access] for access in outputs}
        needed = {x for each in self.outputs.values() for x in (each.value, each.at)}
        for value, number in reversed(self.values.items()):
            needed.update(value.args if number in needed else ())
        self.values = {value: number for value, number in self.values.items() if number in needed}


@dataclass(eq=False)
class Node:
    work: Loop | Product | Foreign
    level: int
    after: set["Node"] = field(default_factory=set)


class _Touch(NamedTuple):
    node: Node
    access: Access
    is_direct: bool
    """Whether a loop reads or writes one element at each turn, with no index and no reduction."""


class _Fusion:
    def __init__(self, has_vectors: bool) -> None:
        self._has_vectors = has_vectors
        self.nodes: list[Node] = []
        self._loops: dict[tuple[int, int], list[Node]] = defaultdict(list)  # by level and count
        self._reads: dict[Buffer | None, list[_Touch]] = defaultdict(list)
        self._writes: dict[Buffer | None, list[_Touch]] = defaultdict(list)
        self._foreign: Node | None = None

    def add(self, work: Statement | Product | Foreign) -> None:
        is_statement = isinstance(work, Statement)
        stores = isinstance(work, Statement) and not work.combine and work.at is None
        reads = [(access, is_statement and not access.reach) for access in work.reads]
        writes = [(access, stores) for access in work.writes]
        before: dict[Node, bool] = {}  # whether it could share a loop with each
        for ours, theirs in (reads + writes, self._writes), (writes, self._reads):
            for access, is_direct in ours:
                for other in theirs[access.buffer]:
                    if access.overlaps(other.access):
                        in_step = is_direct and other.is_direct and access == other.access
                        before[other.node] = in_step and before.get(other.node, True)
        if isinstance(work, Foreign) and self._foreign:  # they may draw random numbers
            before[self._foreign] = False
        level = 1 + max((node.level for node in before), default=0)
        if isinstance(work, Statement):
            node = self._place(work, level, before)
        else:
            self.nodes.append(node := Node(work, level))
            self._foreign = node if isinstance(work, Foreign) else self._foreign
        node.after |= before.keys() - {node}
        for touched, history in (reads, self._reads), (writes, self._writes):
            for access, is_direct in touched:
                history[access.buffer].append(_Touch(node, access, is_direct))

    def _place(self, statement: Statement, level: int, before: dict[Node, bool]) -> Node:
        vectorises = self._has_vectors and _vectorises(statement)
        own = Loop(statement.target.count, vectorises, set(_cuts(statement)))
        last = [node for node in before if node.level == level - 1]
        candidates = last if len(last) == 1 and before[last[0]] else []
        loads = {access for access in statement.reads if access.pattern != ((own.count, 0),)}
        for node in self._loops[level, own.count]:
            if own.count <= SIDE_BY_SIDE or not loads.isdisjoint(node.work.reads):
                candidates.append(node)
        for node in candidates:
            if isinstance(node.work, Loop) and node.work.admits(own):
                node.work.add(statement, own.cuts)
                return node
        own.add(statement, own.cuts)
        self.nodes.append(node := Node(own, level))
        self._loops[level, own.count].append(node)
        return node


def _cuts(statement: Statement) -> Iterator[int]:
    for view in (statement.target, *(part.view for part in statement.parts if part.view)):
        turns = 1
        for size, _ in reversed(view.pattern):
            yield (turns := turns * size)


def _vectorises(statement: Statement) -> bool:
    """Whether along its innermost axis, all is contiguous or the same."""
    short = min(SHORT, statement.target.count)  # four envs fill the narrowest vector
    if short % 4 or statement.at is not None:
        return False
    size, stride = statement.target.pattern[-1]
    minds_nan = statement.combine in ("max", "min") and statement.value.dtype.is_floating_point
    if size < short or stride > 1 or (minds_nan and not stride):
        return False
    varying: set[Expr] = set()
    for part in statement.parts:
        follows = not varying.isdisjoint(part.args)
        size, stride = part.view.pattern[-1] if part.view else (SHORT, 0)
        if size < short or stride > 1 or (follows and (part.is_scalar or part.view)):
            return False
        if follows or stride:
            varying.add(part)
    return True


def fuse(work: Sequence[Statement | Product | Foreign], has_vectors: bool = True) -> list[Node]:
    """In the order of the graph's calls, as far as merging allows.

    For a target that ``has_vectors``, loops that can use them stay apart from those that cannot.
    """
    fusion = _Fusion(has_vectors)
    for each in work:
        fusion.add(each)
    return _without_unread(_in_order(fusion.nodes))


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    waiting = [len(node.after) for node in nodes]
    followers = defaultdict(list)
    for number, node in enumerate(nodes):
        for earlier in node.after:
            followers[earlier].append(number)
    ready, ordered = [number for number, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(node := nodes[heapq.heappop(ready)])
        for number in followers[node]:
            waiting[number] -= 1
            if not waiting[number]:
                heapq.heappush(ready, number)
    return ordered


def _without_unread(nodes: Sequence[Node]) -> list[Node]:
    read: dict[Buffer | None, set[Access]] = defaultdict(set)
    kept = []
    for node in reversed(nodes):
        needed = [
            access
            for access in node.work.writes
            if (access.buffer and access.buffer.tensor is not None)
            or any(map(access.overlaps, read[access.buffer]))
        ]
        if isinstance(node.work, Loop):
            node.work.keep_only(needed)
        if needed or isinstance(node.work, Foreign):
            kept.append(node)
            for access in node.work.reads:
                read[access.buffer].add(access)
    return kept[::-1]
