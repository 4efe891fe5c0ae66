"""Share work out among threads, and give scratch buffers their places in one block of memory."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from canter.engine.native.fusion import Loop, Node
from canter.engine.native.loops import kernel_of
from canter.engine.native.memory import Buffer
from canter.engine.native.multiplying import Argument, parts_of, shares
from canter.engine.native.work import Foreign, Product

SHARED_FROM = 1 << 18
"""Multiply-adds, from which a product is worth sharing out."""
_LINE = 64

Stage = list[Loop | Product | Foreign]
"""Work of which no part needs another."""


class Task(NamedTuple):
    function: str
    """The body of a kernel, or the name of a function of the runtime."""
    is_kernel: bool
    arguments: list[Argument]
    thread: int
    waits: bool


def stages_of(nodes: Sequence[Node], threads: int) -> list[Stage]:
    """One thread follows the graph, and so finds its data in the cache. More go level by level."""
    if threads == 1:
        return [[node.work] for node in nodes]
    by_level = sorted(nodes, key=_stage_key)
    return [[node.work for node in same] for _, same in groupby(by_level, _stage_key)]


def _stage_key(node: Node) -> tuple[int, bool]:
    return node.level, isinstance(node.work, Foreign)  # a level has at most one of those


def tasks_of(stages: Sequence[Stage], threads: int) -> list[Task]:
    """Like products, as an ensemble's are, are dealt out whole: no core reads all the weights."""
    tasks: list[Task] = []
    was_shared = False
    for stage in stages:
        alike = defaultdict(list)
        for work in stage:
            if isinstance(work, Loop):
                kernel = kernel_of(work, threads)
                alike[kernel.body].append(kernel)
            elif isinstance(work, Product):
                alike[work.sizes, work.a.strides].append(work)  # type: ignore[arg-type, index]
        own = [task for same in alike.values() for task in _dealt(same, threads)]
        is_shared = any(task.thread for task in own)
        tasks += [own[0]._replace(waits=bool(tasks) and (is_shared or was_shared)), *own[1:]]
        was_shared = is_shared
    return tasks


def _dealt(alike: Sequence, threads: int) -> list[Task]:
    tasks, whole = [], len(alike) - len(alike) % threads
    for number, work in enumerate(alike):
        is_product = isinstance(work, Product)
        is_large = _effort(work) >= SHARED_FROM if is_product else bool(work.shared)
        count = threads if is_large and number >= whole else 1
        first = number % threads if is_large and number < whole else 0
        if is_product:
            parts = [(name, False, arguments) for name, arguments in parts_of(work, count)]
        elif work.shared:
            ranges = shares(work.shared, count, work.grain)
            parts = [(work.body, True, [*work.addresses, x.start, x.stop]) for x in ranges]
        else:
            parts = [(work.body, True, work.addresses)]
        tasks += [Task(*part, thread, False) for thread, part in enumerate(parts, first)]
    return tasks


def _effort(work: Product) -> int:
    """A thin product takes as long as one that fills the tiles."""
    return math.prod(max(size, 8) for size in work.sizes)


def places_of(stages: Sequence[Stage]) -> tuple[dict[Buffer, int], int]:
    """The byte at which each scratch buffer starts, and the size of the whole."""
    used = [
        {
            access.buffer: access.buffer.size + -access.buffer.size % _LINE
            for work in stage
            for access in work.reads + work.writes
            if access.buffer and access.buffer.tensor is None
        }
        for stage in stages
    ]
    return packed(used)


def packed(used: Sequence[Mapping[Buffer, int]]) -> tuple[dict[Buffer, int], int]:
    """From the buffers that each stage uses, with their sizes: their starts, and the whole size."""
    last = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
    places: dict[Buffer, int] = {}
    taken: dict[Buffer, range] = {}
    end = 0
    for number, buffers in enumerate(used):
        for buffer in (each for each in buffers if each not in places):
            start, size = 0, buffers[buffer]
            for other in sorted(taken.values(), key=lambda each: each.start):
                if start + size <= other.start:
                    break
                start = other.stop
            places[buffer], taken[buffer] = start, range(start, start + size)
            end = max(end, start + size)
        taken = {buffer: span for buffer, span in taken.items() if last[buffer] > number}
    return places, end
