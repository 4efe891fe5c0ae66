"""Which line of a loop's source goes at which depth. C++ kernels and exported C share this."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping

import torch

from canter.engine.native.expressions import C_TYPES, Expr
from canter.engine.native.fusion import Loop, Output, Value
from canter.engine.native.lowering import identity
from canter.engine.native.memory import Access

_COMBINED = {
    "sum": "{0} + {1}",
    "max": "pick(({0} < {1}) | ({1} != {1}), {1}, {0})",
    "min": "pick(({0} > {1}) | ({1} != {1}), {1}, {0})",
    "largest": "{0} < {1} ? {1} : {0}",
}


class Nest(ABC):
    """A value is computed at the outermost depth at which all that it depends on is known."""

    types: Mapping[torch.dtype, str] = C_TYPES
    combined: Mapping[str, str] = _COMBINED

    def __init__(self, loop: Loop) -> None:
        self._loop, self._sizes, self._rank = loop, loop.sizes, len(loop.sizes)
        self._names: dict[int, str] = {}
        self._depths: dict[int, int] = {}
        self._before: dict[int, list[str]] = defaultdict(list)
        self._after: dict[int, list[str]] = defaultdict(list)
        self._totals: list[tuple[int, str, str]] = []
        """The depth, the reduction and the name of each that is kept in a register."""

    def lines(self) -> list[str]:
        for value, number in self._loop.values.items():
            access, names = value.access, [self._names[x] for x in value.args]
            depth = max(
                [self._depth(access) if access else 0, *(self._depths[x] for x in value.args)]
            )
            if access:
                text = self._load(access, *names)
            else:
                text = self._formula(value, depth).format(*names)
            self._names[number], self._depths[number] = f"v{len(self._names)}", depth
            self._before[depth].append(f"{self.types[value.dtype]} {self._names[number]} = {text};")
        for output in self._loop.outputs.values():
            self._store(output)
        return self._nest(0)

    @abstractmethod
    def _nest(self, axis: int) -> list[str]:
        """The lines before, in and after the loop along that axis, whose index is ``i{axis}``."""

    @abstractmethod
    def _formula(self, value: Value, depth: int) -> str:
        """With a pair of braces for each argument."""

    @abstractmethod
    def _element(self, access: Access, offset: str) -> str:
        """The place in memory that lies so many elements after its start."""

    @abstractmethod
    def _stored(self, access: Access, value: str) -> str:
        """A value as that memory holds it."""

    def _constant(self, constant: Expr) -> str:
        return constant.text

    def _depth(self, access: Access) -> int:
        return max((axis + 1 for axis, x in enumerate(access.strides(self._sizes)) if x), default=0)

    def _place(self, access: Access, *more: str) -> str:
        terms = [f"{x} * i{axis}" for axis, x in enumerate(access.strides(self._sizes)) if x]
        offset = " + ".join([*terms, *more]) or "0"
        return self._element(access, offset) if access.buffer else f"{access.start} + {offset}"

    def _load(self, access: Access, *more: str) -> str:
        return self._place(access, *more) + " != 0" * (access.dtype == torch.bool)

    def _store(self, output: Output) -> None:
        access, value, depth = output.access, self._names[output.value], self._rank
        more = [] if output.at is None else [self._names[output.at]]
        if output.combine:
            kind, combined = self.types[access.dtype], self.combined[output.combine]
            if not (more or access.dtype.is_floating_point or output.combine == "sum"):
                combined = f"{{0}} {'>' if output.combine == 'min' else '<'} {{1}} ? {{1}} : {{0}}"
            if not more and (depth := self._depth(access)) < self._rank:
                total, start = f"t{len(self._totals)}", identity(output.combine, access.dtype)
                self._totals.append((depth, output.combine, total))
                self._before[depth].append(f"{kind} {total} = {self._constant(start)};")
                self._after[self._rank].append(f"{total} = {combined.format(total, value)};")
                value = total
            if output.accumulates:
                value = f"({kind})({combined.format(f'({self._load(access, *more)})', value)})"
        self._after[depth].append(f"{self._place(access, *more)} = {self._stored(access, value)};")
