"""Write a loop as a C++ function of the addresses that it reads and writes."""

from collections import defaultdict
from typing import NamedTuple

import torch

from canter.engine.native.expressions import C_TYPES, STORED_TYPES
from canter.engine.native.fusion import SHORT, Loop, Output
from canter.engine.native.lowering import SHARED_FROM, identity
from canter.engine.native.memory import Access

_COMBINED = {
    "sum": "{0} + {1}",
    "max": "pick(({0} < {1}) | ({1} != {1}), {1}, {0})",
    "min": "pick(({0} > {1}) | ({1} != {1}), {1}, {0})",
    "largest": "{0} < {1} ? {1} : {0}",
}
_CLAUSES = {"sum": "+", "max": "max", "min": "min", "largest": "max"}
_ACROSS_ROWS_FROM = 2048
"""Turns, from which it pays to compile a loop over short rows for several rows at once."""


class Kernel(NamedTuple):
    body: str
    """It finds the addresses in ``a``, and then the range that it takes, if it can be shared."""
    addresses: list[Access]
    shared: int
    """The size of the outermost axis, if threads can each take a part of it, or else 0."""
    grain: int


def kernel_of(loop: Loop, threads: int) -> Kernel:
    return _Writer(loop, threads).kernel()


class _Writer:
    """A value is computed at the outermost depth at which all that it depends on is known."""

    def __init__(self, loop: Loop, threads: int) -> None:
        self._loop, self._sizes, self._rank = loop, loop.sizes, len(loop.sizes)
        self._pointers: dict[Access, int] = {}
        self._names: dict[int, str] = {}
        self._before: dict[int, list[str]] = defaultdict(list)
        self._after: dict[int, list[str]] = defaultdict(list)
        self._totals: list[tuple[int, str]] = []
        outputs = loop.outputs.values()
        # An axis along which turns meet in memory must be taken in order, by one thread.
        self._in_order = {
            axis
            for each in outputs
            for axis, stride in enumerate(each.access.strides(self._sizes))
            if each.at is not None or (not stride and axis < self._depth(each.access))
        }
        is_apart = 0 not in self._in_order and all(self._depth(x.access) for x in outputs)
        self._is_shared = threads > 1 and is_apart and loop.count >= SHARED_FROM

    def kernel(self) -> Kernel:
        depths: dict[int, int] = {}
        for (text, dtype, args, access), number in self._loop.values.items():
            depth = max([self._depth(access) if access else 0, *(depths[x] for x in args)])
            names = [self._names[x] for x in args]
            if text.startswith("pick(") and depths[args[0]] < depth:
                text = "{} ? {} : {}"  # GCC vectorises no mask that is made outside the loop
            text = self._load(access, *names) if access else text.format(*names)
            self._names[number], depths[number] = f"v{len(self._names)}", depth
            self._before[depth].append(f"{C_TYPES[dtype]} {self._names[number]} = {text};")
        for output in self._loop.outputs.values():
            self._store(output)
        head = [
            f"auto p{number} = ({STORED_TYPES[access.dtype]}*)a[{number}];"
            for access, number in self._pointers.items()
        ]
        if self._is_shared:
            head.append(f"word first = a[{len(head)}], last = a[{len(head) + 1}];")
        body = "\n".join([*head, "int failed = 0;", *self._nest(0), "return failed;"])
        shared = self._sizes[0] if self._is_shared else 0
        return Kernel(body, list(self._pointers), shared, 16 if self._rank == 1 else 1)

    def _depth(self, access: Access) -> int:
        return max((axis + 1 for axis, x in enumerate(access.strides(self._sizes)) if x), default=0)

    def _place(self, access: Access, *more: str) -> str:
        terms = [f"{x} * i{axis}" for axis, x in enumerate(access.strides(self._sizes)) if x]
        offset = " + ".join([*terms, *more]) or "0"
        if access.buffer is None:
            return f"{access.start} + {offset}"
        start = access._replace(pattern=(), reach=0)
        return f"p{self._pointers.setdefault(start, len(self._pointers))}[{offset}]"

    def _load(self, access: Access, *more: str) -> str:
        text = {torch.bool: "{} != 0", torch.bfloat16: "widen({})"}.get(access.dtype, "{}")
        return text.format(self._place(access, *more))

    def _store(self, output: Output) -> None:
        access, value, depth = output.access, self._names[output.value], self._rank
        more = [] if output.at is None else [self._names[output.at]]
        if output.combine:
            kind = C_TYPES[access.dtype]
            combined = _COMBINED[output.combine]
            if not (more or access.dtype.is_floating_point or output.combine == "sum"):
                combined = f"{{0}} {'>' if output.combine == 'min' else '<'} {{1}} ? {{1}} : {{0}}"
            if not more and (depth := self._depth(access)) < self._rank:
                total, start = f"t{len(self._totals)}", identity(output.combine, access.dtype)
                self._totals.append((depth, f"reduction({_CLAUSES[output.combine]}:{total})"))
                self._before[depth].append(f"{kind} {total} = {start.text};")
                self._after[self._rank].append(f"{total} = {combined.format(total, value)};")
                value = total
            if output.accumulates:
                value = f"({kind})({combined.format(f'({self._load(access, *more)})', value)})"
        value = f"narrow({value})" if access.dtype == torch.bfloat16 else value
        self._after[depth].append(f"{self._place(access, *more)} = {value};")

    def _nest(self, axis: int) -> list[str]:
        if axis == self._rank:
            return self._before[axis] + self._after[axis]
        inner, index = self._nest(axis + 1), f"i{axis}"
        if axis == self._rank - 1 and self._across_rows():
            lines = [
                line
                for turn in range(self._sizes[axis])
                for line in (f"{{ constexpr word {index} = {turn};", *inner, "}")
            ]
        else:
            first, last = (
                ("first", "last") if self._is_shared and not axis else (0, self._sizes[axis])
            )
            lines = [f"for (word {index} = {first}; {index} < {last}; ++{index}) {{", *inner, "}"]
            is_innermost = self._loop.vectorises and axis == self._rank - 1
            if is_innermost or (axis == self._rank - 2 and self._across_rows()):
                clauses = [clause for depth, clause in self._totals if depth <= axis]
                lines.insert(0, " ".join(["#pragma omp simd", *clauses]))
        return self._before[axis] + lines + self._after[axis]

    def _across_rows(self) -> bool:
        """Whether the innermost axis is written out, so that the next can be vectorised."""
        loop = self._loop
        is_ragged = loop.count >= _ACROSS_ROWS_FROM and self._sizes[-1] < SHORT
        is_plain = all(each.combine in (None, "sum") for each in loop.outputs.values())
        can_fail = any("failed" in value.text for value in loop.values)
        return is_ragged and is_plain and not can_fail and self._rank - 2 not in self._in_order
