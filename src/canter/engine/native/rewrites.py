"""Operators restated so that Inductor can fuse them into its loops on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from canter.engine import internals
from canter.engine.trace.recording import aten

# A minimax fit of tanh(x) / x as a ratio of polynomials in x², highest power first.
_ABOVE = (1.341982229e-08, 2.066126247e-05, 3.498996055e-03, 1.338398025e-01, 1.0)
_BELOW = (7.804729417e-07, 3.291038348e-04, 2.589020628e-02, 4.671730173e-01, 1.0)
_SATURATED = 9.0
_FEW_CHANNELS = 16
_BLOCK = 32
_FEW_TERMS = 16


def tanh(x: Tensor) -> Any:
    """Within a relative 4e-7, and with no call into a library from inside a loop."""
    if x.dtype != torch.float32:
        return NotImplemented
    x = x.clamp(-_SATURATED, _SATURATED)
    square = x * x
    return (x * _polynomial(_ABOVE, square) / _polynomial(_BELOW, square)).clamp(-1, 1)


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = torch.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = internals.multiply_add(total, x, torch.full_like(x, coefficient))
    return total


def mm(a: Tensor, b: Tensor) -> Any:
    """An outer product, as the gradient of a layer with one output is, needs no sum."""
    return a * b if a.shape[1] == 1 else NotImplemented


def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """Scaling is left to the loops around the product."""
    if beta == alpha == 1:
        return NotImplemented
    return alpha * (a @ b) + beta * bias if beta else alpha * (a @ b)


def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """With one index to a row, as in the gradient of a chosen action, no two additions meet."""
    row = [1 if axis == dim % max(x.ndim, 1) else size for axis, size in enumerate(x.shape)]
    if not (x.ndim and list(index.shape) == list(source.shape) == row):
        return NotImplemented
    columns = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return torch.where(columns == index, x + source, x)


def clone(x: Tensor, *, memory_format: torch.memory_format | None = None) -> Any:
    """Planes of bytes are interleaved one by one: a loop over few channels does not vectorise."""
    is_image = x.dtype == torch.uint8 and x.ndim == 4 and x.shape[3] <= _FEW_CHANNELS
    if is_image and x.stride(3) > 1 and memory_format == torch.contiguous_format:
        return torch.stack(x.unbind(3), 3)
    return NotImplemented


def sum_rows(x: Tensor, dim: Any, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """A bias's gradient over a tall batch, by blocks of rows that stay in one core's cache."""
    if x.ndim != 2 or dim != [0] or dtype or len(x) < 8 * _BLOCK or len(x) % _BLOCK:
        return NotImplemented
    return x.unflatten(0, (-1, 1, _BLOCK)).sum(2).sum(0 if keepdim else (0, 1))


def cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    """A running count over a few steps, as in an n-step return, by masked sums. It is exact."""
    if dtype or x.dtype not in (torch.bool, torch.int64) or not x.ndim or x.shape[dim] > _FEW_TERMS:
        return NotImplemented
    places = torch.arange(x.shape[dim])
    terms = x.movedim(dim, -1)[..., None, :] * (places <= places[:, None])
    return terms.sum(-1).movedim(-1, dim).contiguous()


REWRITES: dict[Any, Any] = {
    aten.tanh.default: tanh,
    aten.mm.default: mm,
    aten.addmm.default: addmm,
    aten.scatter_add.default: scatter_add,
    aten.clone.default: clone,
    aten.sum.dim_IntList: sum_rows,
    aten.cumsum.default: cumsum,
}
