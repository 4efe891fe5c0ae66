"""Between a body and an action that picks rows (Vinyals et al., 2015).

The body runs once for each *site*: a row, or none, of each table that is picked from. It sees those
rows after its other inputs, and gives the outputs that belong to them. So no weight belongs to any
one row, and a body of any kind serves.

Legend: B batch, S sites, R rows, D a row's width, F a body's other inputs, K numbers of an output.
"""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from canter.core.entity_tables import EntityTable

_A_ROW = -1


class ActionUse(NamedTuple):
    """How a network's outputs, or its inputs, follow the action's discrete choices."""

    kind: Literal["values", "combinations", "input"]
    """Its last outputs are for each choice's values in turn, or for their combinations; or its last
    inputs are each choice, one-hot."""
    choices: tuple[int, ...]
    each: int = 1
    """How many numbers make one output, as atoms or quantiles do."""


class Pointer(nn.Module):
    """Of a network's ``outputs``, the body gives ``body_outputs`` at each site."""

    rows_at: Tensor  # [tables, S], with R for none
    places: Tensor  # for each output, where it lies among those of all the sites

    def __init__(self, tables: Sequence[EntityTable], use: ActionUse, outputs: int) -> None:
        super().__init__()
        sites: dict[tuple[int, ...], int] = {}
        columns: dict[object, int] = {}
        found = []
        for number, values in enumerate(_values_of_outputs(use, outputs // use.each)):
            site, kind = [], dict(values)
            for table in tables:
                assert table.choice is not None
                row = values.get(table.choice, -1) - table.first
                site.append(row if 0 <= row < table.rows else table.rows)
                if 0 <= row < table.rows:
                    kind[table.choice] = _A_ROW
            column = columns.setdefault(tuple(kind.items()) or number, len(columns))
            found.append((sites.setdefault(tuple(site), len(sites)), column))
        places = [site * len(columns) + column for site, column in found]
        self.register_buffer("rows_at", torch.tensor([*sites]).T.contiguous(), persistent=False)
        self.register_buffer("places", torch.tensor(places), persistent=False)
        self.sites, self._columns = len(sites), len(columns)
        self.body_outputs = len(columns) * use.each

    def inputs(self, shared: Tensor, tables: Sequence[Tensor]) -> Tensor:
        """[B * S, F + ...] from [B, F], and each table's rows [B, R, D]."""
        parts = [shared[:, None].expand(-1, self.sites, -1)]
        for rows, index in zip(tables, self.rows_at, strict=True):
            parts.append(nn.functional.pad(rows, (0, 0, 0, 1)).index_select(1, index))
        return torch.cat(parts, 2).flatten(0, 1)

    def outputs(self, by_site: Tensor) -> Tensor:
        """[B * S, columns * K] to [B, outputs * K], for any K."""
        shape = -1, self.sites * self._columns, by_site.shape[1] // self._columns
        return by_site.reshape(shape).index_select(1, self.places).flatten(1)


def _values_of_outputs(use: ActionUse, outputs: int) -> list[dict[int, int]]:
    """For each output, the value of each choice that it is about."""
    if use.kind == "values":
        own = [{g: value} for g, count in enumerate(use.choices) for value in range(count)]
    else:
        own = [dict(enumerate(x)) for x in itertools.product(*map(range, use.choices))]
    return [{} for _ in range(outputs - len(own))] + own


def with_picked_rows(
    extra: Tensor, tables: Sequence[EntityTable], rows: Sequence[Tensor], choices: Sequence[int]
) -> Tensor:
    """``extra`` ends in one-hot choices. Where one says which row, that row takes its place."""
    spans = []
    for table, own in zip(tables, rows, strict=True):
        spans.append((extra.shape[1] - sum(choices[table.choice :]) + table.first, own))
    parts, done = [], 0
    for start, own in sorted(spans, key=lambda span: span[0]):
        stop = start + own.shape[1]
        parts += [extra[:, done:start], (extra[:, start:stop, None] * own).sum(1)]
        done = stop
    return torch.cat([part for part in (*parts, extra[:, done:]) if part.shape[1]], 1)
