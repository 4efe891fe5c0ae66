"""Observations whose size changes, as arrays whose size does not, and back.

A ``Sequence`` or a ``Graph`` becomes a dict of padded arrays, with flags for the rows in use.
Text becomes its bytes in UTF-8, and then zeros. Each ``space`` here is a ``Space``.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from canter.core.errors import UsageError

ROWS, NODES, EDGES, LINKS = "rows", "nodes", "edges", "edge_links"
PRESENT, EDGE_PRESENT = "present", "edge_present"


def is_padded(space: Any, value: Any) -> bool:
    if space.is_text:
        return "int" in str(getattr(value, "dtype", ""))
    return isinstance(value, Mapping) and value.keys() == space.children.keys()


def sizes(space: Any, value: Any) -> tuple[int, int]:
    """The rows and the edges of one value of a ``Sequence`` or a ``Graph``."""
    if space.form == "graph":
        nodes, _, links = value
        return len(nodes), 0 if links is None else len(links)
    return len(space[ROWS].flatten(value)[0] if space.form == "stacked" else value), 0


def padded(space: Any, value: Any) -> tuple[Any, ...]:
    """The leaves of one value as the env gives it."""
    if space.is_text:
        return (_encoded(space, value),)
    try:
        rows, edges = sizes(space, value)
    except (KeyError, IndexError, TypeError, ValueError):
        raise UsageError(f"the observation holds {value!r:.60}, which is no {space}.") from None
    present = _flags(space[PRESENT], rows, "nodes" if space.form == "graph" else "rows", "max_rows")
    if space.form == "stacked":
        return *_filled(space[ROWS], space[ROWS].flatten(value), rows), present
    if space.form == "sequence":
        columns = zip(*map(space[ROWS].flatten, value), strict=True)
        return *_filled(space[ROWS], list(columns), rows), present
    nodes, features, links = value
    edge_present = _flags(space[EDGE_PRESENT], edges, "edges", "max_edges")
    if edges and np.shape(links) != (edges, 2):
        raise UsageError(f"a graph's edge_links has shape {np.shape(links)}. Give [edges, 2].")
    (ends,) = _filled(space[LINKS], [links], edges)
    if edges and not 0 <= ends.min() <= ends.max() < rows:
        stray = ends.min() if ends.min() < 0 else ends.max()
        raise UsageError(f"a graph of {rows} nodes has an edge to node {stray}. Count them from 0.")
    of_nodes = _filled(space[NODES], space[NODES].flatten(nodes) if rows else (), rows)
    of_edges = []
    if EDGES in space.children:
        of_edges = _filled(space[EDGES], space[EDGES].flatten(features) if edges else (), edges)
    return *of_nodes, present, *of_edges, ends.astype(space[LINKS].dtype), edge_present


def unpadded(space: Any, value: Any) -> Any:
    """One value of any space, laid out by ``unflatten``, as the env gave it."""
    if space.is_text:
        return bytes(value).rstrip(b"\0").decode()
    if space.is_leaf:
        return value
    if not space.is_ragged:
        parts = {key: unpadded(child, value[key]) for key, child in space.children.items()}
        return parts if space.kind == "dict" else tuple(parts.values())

    def part(key: str, where: Any) -> Any:
        return space[key].unflatten([x[where] for x in space[key].flatten(value[key])])

    present = np.flatnonzero(value[PRESENT])
    if space.form == "graph":
        edges = np.flatnonzero(value[EDGE_PRESENT])
        features = part(EDGES, edges) if EDGES in space.children else None
        return GraphInstance(part(NODES, present), features, part(LINKS, edges))
    return part(ROWS, present) if space.form == "stacked" else tuple(part(ROWS, x) for x in present)


def _encoded(space: Any, text: Any) -> Any:
    if not isinstance(text, str):
        raise UsageError(f"the observation holds {text!r:.60}, where its space has text.")
    data, room = text.encode(), space.shape[0]
    if len(data) > room:
        raise UsageError(
            f"the text {text[:40]!r}... takes {len(data):,} bytes, and its space has room for "
            f"{room:,}. Declare it as a Text with a larger max_length."
        )
    return np.frombuffer(data.ljust(room, b"\0"), np.uint8)


def _flags(leaf: Any, count: int, what: str, limit: str) -> Any:
    if count > leaf.shape[0]:
        raise UsageError(
            f"the observation has {count:,} {what}, and there is room for {leaf.shape[0]:,}. Make "
            f"more with entities=[canter.Entities(KEY, {limit}=...)], or --entities KEY {limit}=N."
        )
    return np.arange(leaf.shape[0]) < count


def _filled(space: Any, columns: Any, count: int) -> list[Any]:
    """The rest of each leaf holds the value that is nearest to 0."""
    filled = []
    for index, leaf in enumerate(space.leaves):
        whole = np.clip(0, leaf.low, leaf.high).astype(leaf.dtype)
        if count:
            try:
                rows = np.asarray(columns[index]).reshape(count, *leaf.shape[1:])
                whole = np.concatenate([rows, whole[count:]])
            except (TypeError, ValueError):
                raise UsageError(
                    f"the observation holds {columns[index]!r:.60}, where its space has {count} "
                    f"rows of shape {leaf.shape[1:]}. Make the two agree."
                ) from None
        filled.append(whole)
    return filled
