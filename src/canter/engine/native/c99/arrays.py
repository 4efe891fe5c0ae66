"""The C array that each buffer lies in: an argument, a constant, or a part of the scratch."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from canter.engine.native.c99.dialect import TYPES, literals
from canter.engine.native.fusion import Loop
from canter.engine.native.memory import Access, Buffer
from canter.engine.native.scheduling import packed
from canter.engine.native.work import Product
from canter.engine.trace.recording import UntraceableError, address

BYTES = {"int64_t": 8, "float": 4, "int32_t": 4, "int16_t": 2, "int8_t": 1, "uint8_t": 1}
"""The widest come first, so that a struct in this order has no gaps."""
_PER_LINE = 6


class Argument(NamedTuple):
    """The C converts each element, so its type need not be the tensor's."""

    name: str
    type: str
    tensor: Tensor


def scratch_name(kind: str) -> str:
    return f"{kind.removesuffix('_t')}s"


class Arrays:
    """Scratch has an array for each type, since C lets no memory be read as two."""

    def __init__(self, work: Sequence[Loop | Product], arguments: Mapping[int, Argument]) -> None:
        self._arguments = arguments
        self.used: set[str] = set()
        """The names of those arguments that have been asked for."""
        self._constants: dict[Buffer, tuple[str, str, Any]] = {}
        self._starts: dict[Buffer, int] = {}
        self.scratch: dict[str, int] = {}
        """How many elements of each type."""
        touched = [[x for x in each.reads + each.writes if x.buffer] for each in work]
        dtypes = {x.buffer: x.dtype for accesses in touched for x in accesses}
        dtypes |= {x: x.tensor.dtype for x in dtypes if x and x.tensor is not None}
        if any(dtypes[x.buffer] != x.dtype for accesses in touched for x in accesses):
            raise UntraceableError("it reads one storage as two dtypes")
        for kind in BYTES:
            starts, size = packed([_scratch_sizes(accesses, kind) for accesses in touched])
            self._starts |= starts
            self.scratch |= {kind: size} if size else {}

    def element(self, access: Access, offset: str) -> str:
        name, _, start = self._array(access)
        terms = [term.removeprefix("1 * ") for term in (str(start), *offset.split(" + "))]
        return f"{name}[{' + '.join(term for term in terms if term != '0') or 0}]"

    def type(self, access: Access) -> str:
        return self._array(access)[1]

    def literal(self, access: Access) -> str | None:
        """For a constant whose elements are all the same, which then takes no memory."""
        tensor = access.buffer.tensor if access.buffer else None
        if tensor is None or address(tensor) in self._arguments or (tensor != tensor[0]).any():
            return None
        return literals(tensor[:1].numpy())[0]

    def _array(self, access: Access) -> tuple[str, str, int]:
        buffer, start = access.buffer, access.start // access.dtype.itemsize
        assert buffer is not None
        if buffer.tensor is None:
            kind = TYPES[access.dtype]
            return scratch_name(kind), kind, self._starts[buffer] + start
        if argument := self._arguments.get(address(buffer.tensor)):
            self.used.add(argument.name)
            return argument.name, argument.type, start
        if buffer not in self._constants:
            numbers = buffer.tensor.numpy()
            self._constants[buffer] = f"$w{len(self._constants)}", _narrowest(numbers), numbers
        return *self._constants[buffer][:2], start

    @property
    def constant_bytes(self) -> int:
        return sum(BYTES[kind] * len(numbers) for _, kind, numbers in self._constants.values())

    def definitions(self) -> list[str]:
        """Of the constants that have been asked for."""
        found = []
        for name, kind, numbers in self._constants.values():
            words = literals(numbers)
            rows = (", ".join(words[i : i + _PER_LINE]) for i in range(0, len(words), _PER_LINE))
            body = textwrap.indent(",\n".join(rows), "  ")
            found.append(f"static const {kind} {name}[{len(words)}] = {{\n{body}\n}};")
        return found


def _scratch_sizes(accesses: Sequence[Access], kind: str) -> dict[Buffer, int]:
    return {
        x.buffer: x.buffer.size // x.dtype.itemsize
        for x in accesses
        if x.buffer and x.buffer.tensor is None and TYPES[x.dtype] == kind
    }


def _narrowest(numbers: Any) -> str:
    if numbers.dtype.kind == "f":
        return "float"
    low, high = int(numbers.min()), int(numbers.max())
    ranges = [np.iinfo(name) for name in ("uint8", "int8", "int16", "int32", "int64")]
    return next(f"{each.dtype}_t" for each in ranges if each.min <= low and high <= each.max)
