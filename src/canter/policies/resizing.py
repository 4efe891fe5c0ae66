"""A policy's spaces with other numbers of entities, on which none of its weights depend."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from canter.core import ragged
from canter.core.entities import MAX_EDGES, MAX_ROWS
from canter.core.entity_tables import EntityTable, resize, with_more_values
from canter.core.errors import UsageError
from canter.core.frames import is_mask
from canter.core.masks import parts_of
from canter.core.spaces import MASK_KEY, Space
from canter.core.specs import EnvSpec

Shape = tuple[int, ...]


def with_shapes_of(spec: EnvSpec, envs: EnvSpec) -> EnvSpec:
    """With the rows of those envs. Any other difference is left for a check to find."""
    theirs = {path: leaf.shape for path, leaf in envs.obs.named_leaves}
    return _resized(spec, [theirs.get(path, leaf.shape) for path, leaf in spec.obs.named_leaves])


def spec_to_read(spec: EnvSpec, obs: Any, mask: Any) -> EnvSpec:
    """With the rows that ``obs`` has. It is ``spec`` itself where that fits, or nothing can.

    A ``Sequence`` or a ``Graph`` that is picked from gets as many as a ``mask`` has entries for.
    """
    shapes = [leaf.shape for leaf in spec.obs.leaves]
    with suppress(KeyError, IndexError, TypeError, ValueError):
        shapes = _shapes(spec.obs, obs)
        mask = obs[MASK_KEY] if mask is None and spec.mask == "obs" else mask
        for table in spec.tables:
            if mask is not None and table.is_ragged and table.choice is not None:
                rows = table.rows + _more_values(spec, mask, table.choice)
                shapes[table.columns[0]] = (max(rows, 1),)
    for table in spec.tables if mask is None else ():
        if table.is_ragged and shapes[table.columns[0]][0] > table.rows and _has_last(spec, table):
            raise UsageError(
                f"there are more than {table.rows} rows, so the actions that come after the rows "
                "have other numbers. Pass the env's mask=, or act with policy.resized(env, ...)."
            )
    return _resized(spec, shapes)


def _has_last(spec: EnvSpec, table: EntityTable) -> bool:
    return table.choice is not None and table.first + table.rows < spec.action.choices[table.choice]


def _more_values(spec: EnvSpec, mask: Any, choice: int) -> int:
    choices, parts = spec.action.choices, [np.shape(x) for x in parts_of(mask, spec.action)]
    if len(parts) == len(choices):
        return parts[choice][-1] - choices[choice]
    if spec.dependent_mask:
        return parts[0][choice - len(choices)] - choices[choice]
    return parts[0][-1] - sum(choices)


def _shapes(space: Space, value: Any) -> list[Shape]:
    own = [leaf.shape for leaf in space.leaves]
    if space.is_text or value is None:
        return own
    if space.is_leaf:
        shape = tuple(np.shape(value))
        return [shape[len(shape) - len(own[0]) :]] if len(shape) >= len(own[0]) else own
    if space.is_ragged and not ragged.is_padded(space, value):
        rows, edges = ragged.sizes(space, value)
        counts = [
            edges if "edge" in path.partition(".")[0] else rows for path, _ in space.named_leaves
        ]
        return [(max(count, x[0]), *x[1:]) for count, x in zip(counts, own, strict=True)]
    parts = (
        _shapes(child, value.get(key) if isinstance(value, Mapping) else value[key])
        for key, child in space.children.items()
    )
    return [shape for part in parts for shape in part]


def _resized(spec: EnvSpec, shapes: Sequence[Shape]) -> EnvSpec:
    leaves, action, entities = list(spec.obs.leaves), spec.action, list(spec.entities)
    for number, table in enumerate(spec.tables):
        rows, edges = _sizes(table, shapes)
        resize(leaves, table, rows, edges)
        if table.choice is not None and rows and rows != table.rows:
            action = with_more_values(action, table.choice, rows - table.rows)
        if number < len(entities) and table.is_ragged:
            entities[number] = replace(table.entities, max_rows=None, max_edges=None)
    if all(new is old for new, old in zip(leaves, spec.obs.leaves, strict=True)):
        return spec
    for index, (path, leaf) in enumerate(spec.obs.named_leaves):
        if is_mask(path) and action is not spec.action:
            leaves[index] = Space("box", shapes[index], leaf.dtype, 0, 1)
    obs = spec.obs.with_leaves(leaves) or spec.obs
    return replace(spec, obs=obs, action=action, entities=tuple(entities))


def _sizes(table: EntityTable, shapes: Sequence[Shape]) -> tuple[int | None, int | None]:
    rows = next(iter(shapes[table.columns[0]]), None)
    edges = None if table.links is None else shapes[table.links][0]
    if (rows or 0) > MAX_ROWS or (edges or 0) > MAX_EDGES or rows == 0:
        raise UsageError(
            f"a table of entities takes from 1 to {MAX_ROWS:,} rows, and a graph up to "
            f"{MAX_EDGES:,} edges. {table.entities.key or 'The observation'} has {rows:,} rows"
            + (f" and {edges:,} edges." if edges else ".")
        )
    return rows, edges


def share_weights(policy: nn.Module, twin: nn.Module) -> None:
    """Whatever moves the weights or the statistics of one then moves the other's."""
    weights, places = policy.state_dict(), twin.state_dict(keep_vars=True)
    for name, place in places.items():
        if name not in weights or weights[name].shape != place.shape:
            raise UsageError(
                f"this policy's {name} depends on the number of entities, so it takes only as many "
                "rows as it was trained with. Pad the observation to those, or train anew."
            )
    twin.load_state_dict(weights, assign=True)
