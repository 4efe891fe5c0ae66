"""Encoders of a table of like things, to which the order and the number of rows are all one.

Legend: B batch, R rows, E edges, F a row's features, C the context's, D the width, H heads.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from canter.core.entity_tables import EntityTable
from canter.core.spaces import Leaves, Space
from canter.nets.distributions import masked

WIDTH, GRAPH_WIDTH = 64, 32
GRAPH_LAYERS = 4
_LARGEST_MESSAGE = 30.0


def pooled(rows: Tensor, present: Tensor) -> Tensor:
    """[B, 2 * D]: the mean and the largest of ``rows`` [B, R, D], which are never negative.

    ``present`` is [B, R, 1], and the other rows are zero.
    """
    return torch.cat([rows.sum(1) / present.sum(1).clamp(min=1), rows.amax(1)], 1)


class Pooling(nn.Module):
    """Each row beside what all of them have in common (Zaheer et al., 2017)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own, self.common = nn.Linear(width, width), nn.Linear(2 * width, width, bias=False)

    def forward(self, rows: Tensor, present: Tensor) -> Tensor:
        return rows + (self.own(rows) + self.common(pooled(rows, present))[:, None]).relu()


class Attention(nn.Module):
    """A transformer's block, in which each row attends to those that are present."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._heads = math.gcd(width, 4)
        self.norm, self.inputs = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width)
        layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, rows: Tensor, present: Tensor) -> Tensor:
        inputs = self.inputs(self.norm(rows)).unflatten(2, (3, self._heads, -1))
        query, key, value = inputs.permute(2, 0, 3, 1, 4).unbind()  # [B, H, R, D / H] each
        scores = query @ key.transpose(2, 3) * key.shape[3] ** -0.5
        weights = masked(scores, present[:, None, None, :, 0] > 0).softmax(3)
        rows = rows + self.output((weights @ value).transpose(1, 2).flatten(2))
        return (rows + self.mlp(rows)).relu()


class MessagePassing(nn.Module):
    """Each node hears from its neighbours, along the edges and against them (Gilmer et al., 2017).

    Messages are joined by a smooth maximum, which can both pick the best and count them.
    """

    def __init__(self, width: int, edge_features: int) -> None:
        super().__init__()
        self.from_node = nn.Linear(width, 2 * width)
        self.from_edge = nn.Linear(edge_features, 2 * width, bias=False) if edge_features else None
        self.update = nn.Linear(3 * width, width)

    def forward(self, rows: Tensor, edges: Tensor | None, ends: Tensor, real: Tensor) -> Tensor:
        """``ends`` [B, E, 2] number the whole batch's nodes, and ``real`` [B, E, 1] is 0 or 1."""
        width = rows.shape[2]
        directions = torch.arange(2, device=rows.device)
        senders, receivers = ((2 * x + directions).flatten() for x in (ends, ends.flip(2)))
        said = self.from_node(rows).reshape(-1, width)
        messages = said.index_select(0, senders).reshape(-1, ends.shape[1], 2 * width)
        if self.from_edge is not None:
            messages = messages + self.from_edge(edges)
        weights = (messages.float().clamp(max=_LARGEST_MESSAGE).exp() * real).reshape(-1, width)
        places = receivers[:, None].expand(-1, width)
        heard = torch.ones_like(said, dtype=weights.dtype).scatter_add(0, places, weights).log()
        heard = heard.reshape(-1, rows.shape[1], 2 * width)
        return rows + self.update(torch.cat([rows, heard], 2)).relu()


class TableEncoder(nn.Module):
    """Prepared leaves to a summary, ``size`` wide, and then any rows that an action picks from.

    Those are ``row_size`` wide, and zero where they are absent. Each also sees a ``context``.
    """

    def __init__(self, table: EntityTable, prepared: Sequence[Space], context: int) -> None:
        super().__init__()
        self.table = table
        features, of_edges = (
            sum(prepared[index].shape[1] for index in leaves)
            for leaves in (table.columns, table.edge_columns)
        )
        width, depth = _width(table), _depth(table)
        self.size, self.row_size = 2 * width + 1, width + features
        self.first, self.second = nn.Linear(features, width), nn.Linear(width, width)
        self.from_context = nn.Linear(context, width, bias=False) if context else None
        if table.links is not None:
            self.layers = nn.ModuleList(MessagePassing(width, of_edges) for _ in range(depth))
        elif table.entities.encoder == "attention":
            self.layers = nn.ModuleList(Attention(width) for _ in range(depth))
        else:
            self.layers = nn.ModuleList(Pooling(width) for _ in range(depth - 1))

    def forward(self, prepared: Leaves, context: Tensor | None) -> Tensor:
        table = self.table
        features, present = _used(prepared, table.columns, table.present)
        assert features is not None
        rows = self.first(features)
        if self.from_context is not None:
            rows = rows + self.from_context(context)[:, None]
        rows = self.second(rows.relu()).relu() * present
        around = (present,) if table.links is None else self._edges(prepared)
        for layer in self.layers:
            rows = layer(rows, *around) * present
        parts = [pooled(rows, present), (1 + present.sum(1)).log()]
        if table.choice is not None:
            parts.append(torch.cat([rows, features], 2).flatten(1))
        return torch.cat(parts, 1)

    def _edges(self, prepared: Leaves) -> tuple[Tensor | None, Tensor, Tensor]:
        table = self.table
        assert table.links is not None
        edges, real = _used(prepared, table.edge_columns, table.edge_present)
        links = prepared[table.links].long().clamp(0, table.rows - 1)
        starts = table.rows * torch.arange(links.shape[0], device=links.device)
        return edges, links + starts[:, None, None], real


def _used(
    prepared: Leaves, columns: Sequence[int], flags: int | None
) -> tuple[Tensor | None, Tensor]:
    """Those leaves side by side, zeroed in the rows that are absent, and the flags [B, R, 1]."""
    parts = [prepared[index] for index in columns]
    features = torch.cat(parts, 2) if parts[1:] else next(iter(parts), None)
    if flags is None:
        return features, torch.ones_like(parts[0][:, :, :1])
    present = prepared[flags].flatten(1)[:, :, None] != 0
    return None if features is None else features.where(present, 0), present.float()


def _width(table: EntityTable) -> int:
    return table.entities.width or (WIDTH if table.links is None else GRAPH_WIDTH)


def _depth(table: EntityTable) -> int:
    return table.entities.layers or (1 if table.links is None else GRAPH_LAYERS)


def multiply_adds_of(tables: Sequence[EntityTable], hidden: Sequence[int]) -> int:
    """Roughly what they add for one observation, with a body that runs for each row to pick."""
    total = 0
    for table in tables:
        is_pooled = table.links is None and table.entities.encoder == "pooling"
        each = _width(table) ** 2 * _depth(table) * (1 if is_pooled else 6)
        body = sum(a * b for a, b in pairwise([3 * _width(table), *hidden]))
        total += table.rows * (each + body * (table.choice is not None))
    return total
