"""The three kinds of work that a graph is lowered to."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from canter.engine.native.expressions import Expr
from canter.engine.native.memory import Access, View

Combine = Literal["sum", "max", "min", "largest"]
"""``largest`` may overlook a NaN, and so vectorises."""


@dataclass
class Statement:
    """``target = value`` for each element. All views have one shape, in the order of the loop.

    With ``combine``, the values that meet at one element of the target are reduced, and if it
    ``accumulates``, with what is there. ``at`` adds up to ``reach`` to the target's offset.
    """

    target: View
    value: Expr
    combine: Combine | None = None
    accumulates: bool = False
    at: Expr | None = None
    reach: int = 0

    @property
    def parts(self) -> list[Expr]:
        return [*self.value.parts(), *(self.at.parts() if self.at else ())]

    @property
    def reads(self) -> list[Access]:
        found = [x.view.access(x.reach) for x in self.parts if x.view and x.view.buffer]
        return found + self.writes * self.accumulates

    @property
    def writes(self) -> list[Access]:
        return [self.target.access(self.reach)]


@dataclass
class Product:
    """``c [*rows, *columns] = a [*rows, *sums] @ b [*sums, *columns]``, in float32."""

    a: View
    b: View
    c: View
    row_axes: int = 1
    bias: View | None = None
    """Contiguous along the columns."""
    accumulates: bool = False
    """Then only rows that differ in their first axis are sure to be apart in ``c``."""
    in_pairs: bool = False
    """Whether each element of the factors is two bfloat16, to be summed over."""
    relu: bool = False
    gate: View | None = None
    """Laid out like ``c``, which is 0 where this is not positive."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """How many rows, columns and terms."""
        rows = math.prod(self.c.shape[: self.row_axes])
        return rows, self.c.count // rows, self.a.count // rows

    @property
    def reads(self) -> list[Access]:
        views = self.a, self.b, self.bias, self.gate
        return [view.access() for view in views if view] + self.writes * self.accumulates

    @property
    def writes(self) -> list[Access]:
        return [self.c.access()]


@dataclass
class Foreign:
    """A call that PyTorch makes, with views in place of tensors."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[View | None]
    """Where each tensor that it returns is copied to, unless it is an argument."""
    arguments: list[View]
    writes_arguments: bool

    @property
    def reads(self) -> list[Access]:
        return [view.access() for view in self.arguments if view.count]

    @property
    def writes(self) -> list[Access]:
        made = [view.access() for view in self.results if view and view.count]
        return made + self.reads * self.writes_arguments
