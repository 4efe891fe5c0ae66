"""What a loop computes for one element, as a tree of C++ fragments."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from canter.engine.native.memory import View

C_TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "word",
    torch.float32: "float",
    torch.float64: "double",
}
STORED_TYPES = C_TYPES | {torch.bool: "u8", torch.bfloat16: "unsigned short"}
_VECTORISED = frozenset({"exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf"})
_INSTRUCTIONS = frozenset({"sqrt", "fabs", "floor", "ceil", "rint", "trunc", "copysign"})


class UnsupportedError(Exception):
    """No loop is written for this call, so PyTorch makes it."""


def computed_as(dtype: torch.dtype) -> torch.dtype:
    if dtype not in STORED_TYPES:
        raise UnsupportedError
    return torch.float32 if dtype == torch.bfloat16 else dtype


def _binary(symbol: str, is_test: bool = False, reflected: bool = False) -> Any:
    def method(self: "Expr", other: Any) -> "Expr":
        both = self, self.like(other)
        dtype = torch.bool if is_test else self.dtype
        return Expr(f"{{}} {symbol} {{}}", dtype, both[::-1] if reflected else both)

    return method


@dataclass(frozen=True, eq=False)
class Expr:
    """``text`` with its ``args`` filled in, or with a ``view``, an element of that.

    An element's one argument, if it has any, is a further offset of at most ``reach``.
    """

    text: str
    dtype: torch.dtype
    args: tuple["Expr", ...] = ()
    view: View | None = None
    reach: int = 0
    number: Any = None
    is_scalar: bool = False
    """Whether it keeps a loop from being vectorised."""

    __add__, __radd__ = _binary("+"), _binary("+", reflected=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", reflected=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", reflected=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", reflected=True)
    __and__, __or__, __xor__ = _binary("&"), _binary("|"), _binary("^")
    __lt__, __le__, equals = _binary("<", True), _binary("<=", True), _binary("==", True)
    __gt__, __ge__, differs = _binary(">", True), _binary(">=", True), _binary("!=", True)

    def __neg__(self) -> "Expr":
        return Expr("-{}", self.dtype, (self,))

    def __invert__(self) -> "Expr":
        return Expr("!{}" if self.dtype == torch.bool else "~{}", self.dtype, (self,))

    def like(self, other: Any) -> "Expr":
        return other.to(self.dtype) if isinstance(other, Expr) else constant(other, self.dtype)

    def to(self, dtype: torch.dtype) -> "Expr":
        if dtype == torch.bfloat16:
            return Expr("to_bfloat16({})", torch.float32, (self.to(torch.float32),))
        if computed_as(dtype) == self.dtype:
            return self
        if self.text == _from_bool(self.dtype):
            return self.args[0].to(dtype)
        if self.dtype == torch.bool:
            return Expr(_from_bool(dtype), dtype, (self,))
        pair = {self.dtype, dtype}
        is_scalar = torch.int64 in pair and any(each.is_floating_point for each in pair)
        text = "{} != 0" if dtype == torch.bool else f"({C_TYPES[dtype]}){{}}"
        return Expr(text, dtype, (self,), is_scalar=is_scalar)

    def call(self, name: str, *others: Any) -> "Expr":
        """A function of C's ``math.h``."""
        if not self.dtype.is_floating_point:
            raise UnsupportedError
        is_single, args = self.dtype == torch.float32, (self, *map(self.like, others))
        if is_single and name in _VECTORISED:
            return Expr(f"{name}_({{}})", self.dtype, args)
        text = f"__builtin_{name}{'f' * is_single}({', '.join(['{}'] * len(args))})"
        return Expr(text, self.dtype, args, is_scalar=name not in _INSTRUCTIONS)

    def parts(self) -> Iterator["Expr"]:
        """Each once, and after its arguments."""
        return self._unseen(set())

    def _unseen(self, seen: set[int]) -> Iterator["Expr"]:
        if id(self) not in seen:
            seen.add(id(self))
            for argument in self.args:
                yield from argument._unseen(seen)
            yield self

    def with_views(self, change: Callable[[View], View]) -> "Expr":
        new: dict[int, Expr] = {}
        for part in self.parts():
            args = tuple(new[id(argument)] for argument in part.args)
            new[id(part)] = replace(part, args=args, view=part.view and change(part.view))
        return new[id(self)]


def _from_bool(dtype: torch.dtype) -> str:
    """GCC does not vectorise a plain cast of one to a float."""
    return f"pick({{}}, ({C_TYPES[dtype]})1, ({C_TYPES[dtype]})0)"


def constant(number: Any, dtype: torch.dtype) -> Expr:
    if isinstance(number, complex):
        raise UnsupportedError
    if dtype == torch.bfloat16:
        return constant(number, torch.float32).to(dtype)
    if computed_as(dtype) == torch.bool:
        text = "true" if number else "false"
    elif not dtype.is_floating_point:
        text = f"{int(number) % 2**64}ULL"
    elif math.isfinite(number):
        text = float(number).hex()
    else:
        text = "NOT_A_NUMBER" if math.isnan(number) else "INF" if number > 0 else "-INF"
    return Expr(f"({C_TYPES[dtype]}){text}", dtype, number=number)


def element(view: View, at: Expr | None = None, reach: int = 0) -> Expr:
    """Of a view that is broadcast over the loop."""
    dtype = computed_as(view.dtype)
    if view.buffer is not None and view.buffer.constant is not None and at is None:
        return constant(view.buffer.constant, view.dtype)
    return Expr("", dtype, () if at is None else (at,), view, reach)


def position(size: int, trailing: int = 0) -> Expr:
    """The index along an axis of the loop that has so many ``trailing`` axes after it."""
    return element(View(None, torch.int64, (size, *[1] * trailing), (1, *[0] * trailing)))


def checked(index: Expr, size: int) -> Expr:
    text = f"checked({{}}, {size}, failed)"
    return Expr(text, torch.int64, (index.to(torch.int64),), is_scalar=True)


def where(test: Expr, first: Any, second: Any) -> Expr:
    model = first if isinstance(first, Expr) else second
    args = test.to(torch.bool), model.like(first), model.like(second)
    return Expr("pick({}, {}, {})", model.dtype, args)


def maximum(a: Expr, b: Any) -> Expr:
    """NaN if either is, as in PyTorch."""
    b = a.like(b)
    return where((a < b) | b.differs(b), b, a)


def minimum(a: Expr, b: Any) -> Expr:
    b = a.like(b)
    return where((a > b) | b.differs(b), b, a)
