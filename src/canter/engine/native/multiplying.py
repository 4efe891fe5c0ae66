"""Turn a product into the arguments of the runtime's functions."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from canter.engine.native.memory import Access, Pattern, View, pattern_of
from canter.engine.native.work import Product

B_ACROSS, B_DOWN, C_ACROSS, ACCUMULATE, RELU, PAIRS = (1 << bit for bit in range(6))
_LANES = 16
"""The most that any processor has. Columns that come in runs of this many fill whole vectors."""
_ROWS, _WIDEST = 6, 64
"""Of a tile."""
SLABS_FROM = 1 << 15
"""Numbers in a first factor that lies column by column, from which a copy of it pays."""
Argument = int | Access | NDArray[np.int32]


class Part(NamedTuple):
    function: str
    arguments: list[Argument]


def parts_of(work: Product, count: int) -> list[Part]:
    """Up to ``count`` calls that can run at once, and together make the product."""
    work = _turned(work)
    m, n, k = work.sizes
    rows, sums = work.row_axes, len(work.a.shape) - work.row_axes
    a_rows, a_sums = _patterns(work.a, rows)
    b_sums, b_columns = _patterns(work.b, sums)
    c_rows, c_columns = _patterns(work.c, rows)
    run, stride = c_columns[-1] if c_columns else (1, 1)
    flags = (
        B_ACROSS * (b_columns == ((n, 1),))
        + B_DOWN * (b_sums == ((k, 1),))
        + C_ACROSS * (stride == 1 and (run == n or run % _LANES == 0))
        + ACCUMULATE * work.accumulates
        + RELU * work.relu
        + PAIRS * work.in_pairs
    )
    if min(m, n) <= 2 and k >= _LANES and a_sums == b_sums == ((k, 1),) and not work.in_pairs:
        function = "by_dots"
    elif m <= 4 and n % _WIDEST == 0 and flags & B_ACROSS and not work.in_pairs:
        function = "by_rows"
    elif a_rows and a_rows[-1][1] == 1 and n >= _WIDEST and m * k >= SLABS_FROM:
        function = "by_slabs"
    else:
        function = "by_tiles"
    by_rows = work.accumulates or m >= n
    grain = m // work.c.shape[0] if work.accumulates else _ROWS if by_rows else _WIDEST
    parts = []
    for share in shares(m if by_rows else n, count, grain):
        down, across = (share, range(n)) if by_rows else (range(m), share)
        bias = work.bias and replace(work.bias, offset=work.bias.offset + across.start)
        views = work.a, work.b, work.c, bias, work.gate
        tables = [
            _offsets(a_rows)[down.start :],
            _offsets(a_sums),
            _offsets(b_sums),
            _offsets(b_columns)[across.start :],
            _offsets(c_rows)[down.start :],
            _offsets(c_columns)[across.start :],
        ]
        addresses = [view.access() if view else 0 for view in views]
        arguments: list[Argument] = [*addresses, *tables, len(down), len(across), k, flags]
        parts.append(Part(function, arguments))
    return parts


def shares(size: int, count: int, grain: int) -> list[range]:
    """Up to ``count`` ranges of about one length, which begin at multiples of ``grain``."""
    bounds = sorted(
        {min(round(size * part / count / grain) * grain, size) for part in range(count)}
    )
    return [each for each in map(range, bounds, [*bounds[1:], size]) if each]


def _turned(work: Product) -> Product:
    """Transposed, where few columns would leave the vectors part empty and many rows fill them."""
    m, n, k = work.sizes
    is_plain = len(work.c.shape) == len(work.a.shape) == 2 and not work.bias
    if not (is_plain and n % 8 and n < 32 <= min(m, k) and work.a.strides[0] == 1):
        return work
    a, b, c = (view.permute((1, 0)) for view in (work.b, work.a, work.c))
    return replace(work, a=a, b=b, c=c)


def _patterns(view: View, first: int) -> tuple[Pattern, Pattern]:
    return pattern_of(view.axes[:first]), pattern_of(view.axes[first:])


@functools.lru_cache(maxsize=256)
def _offsets(pattern: Pattern) -> NDArray[np.int32]:
    offsets = np.zeros(1, np.int32)
    for size, stride in pattern:
        offsets = np.add.outer(offsets, stride * np.arange(size, dtype=np.int32)).ravel()
    return offsets
