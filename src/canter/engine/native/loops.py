"""Write a loop as a C++ function of the addresses that it reads and writes."""

from typing import NamedTuple

import torch

from canter.engine.native.expressions import STORED_TYPES
from canter.engine.native.fusion import SHORT, Loop, Value
from canter.engine.native.lowering import SHARED_FROM
from canter.engine.native.memory import Access
from canter.engine.native.nests import Nest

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


class _Writer(Nest):
    def __init__(self, loop: Loop, threads: int) -> None:
        super().__init__(loop)
        self._pointers: dict[Access, int] = {}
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
        lines = self.lines()
        head = [
            f"auto p{number} = ({STORED_TYPES[access.dtype]}*)a[{number}];"
            for access, number in self._pointers.items()
        ]
        if self._is_shared:
            head.append(f"word first = a[{len(head)}], last = a[{len(head) + 1}];")
        body = "\n".join([*head, "int failed = 0;", *lines, "return failed;"])
        shared = self._sizes[0] if self._is_shared else 0
        return Kernel(body, list(self._pointers), shared, 16 if self._rank == 1 else 1)

    def _formula(self, value: Value, depth: int) -> str:
        if value.text.startswith("pick(") and self._depths[value.args[0]] < depth:
            return "{} ? {} : {}"  # GCC vectorises no mask that is made outside the loop
        return value.text

    def _element(self, access: Access, offset: str) -> str:
        start = access._replace(pattern=(), reach=0)
        return f"p{self._pointers.setdefault(start, len(self._pointers))}[{offset}]"

    def _load(self, access: Access, *more: str) -> str:
        text = super()._load(access, *more)
        return f"widen({text})" if access.dtype == torch.bfloat16 else text

    def _stored(self, access: Access, value: str) -> str:
        return f"narrow({value})" if access.dtype == torch.bfloat16 else value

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
                clauses = [
                    f"reduction({_CLAUSES[combine]}:{total})"
                    for depth, combine, total in self._totals
                    if depth <= axis
                ]
                lines.insert(0, " ".join(["#pragma omp simd", *clauses]))
        return self._before[axis] + lines + self._after[axis]

    def _across_rows(self) -> bool:
        """Whether the innermost axis is written out, so that the next can be vectorised."""
        loop = self._loop
        is_ragged = loop.count >= _ACROSS_ROWS_FROM and self._sizes[-1] < SHORT
        is_plain = all(each.combine in (None, "sum") for each in loop.outputs.values())
        can_fail = any("failed" in value.text for value in loop.values)
        return is_ragged and is_plain and not can_fail and self._rank - 2 not in self._in_order
