"""Where each table of entities lies in an env's spaces, and those spaces with other rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from canter.core.entities import Entities
from canter.core.errors import UsageError, unknown
from canter.core.ragged import EDGE_PRESENT, EDGES, LINKS, PRESENT
from canter.core.spaces import Space


@dataclass(frozen=True)
class EntityTable:
    """Leaves go by their positions in the observation."""

    entities: Entities
    rows: int
    columns: tuple[int, ...]
    """The leaves with each row's features."""
    present: int | None = None
    is_ragged: bool = False
    """Whether the env gives a ``Sequence`` or a ``Graph``, which is padded."""
    links: int | None = None
    edge_columns: tuple[int, ...] = ()
    edge_present: int | None = None
    choice: int | None = None
    """The position, among the action's discrete choices, of the one that picks a row."""
    first: int = 0
    """That choice's values for the rows begin here, counted from its lowest."""

    @property
    def by_row(self) -> tuple[int, ...]:
        return self.columns if self.present is None else (*self.columns, self.present)

    @property
    def by_edge(self) -> tuple[int, ...]:
        return tuple(
            x for x in (*self.edge_columns, self.links, self.edge_present) if x is not None
        )

    @property
    def leaves(self) -> tuple[int, ...]:
        return *self.by_row, *self.by_edge


def find_tables(obs: Space, action: Space, entities: Sequence[Entities]) -> list[EntityTable]:
    """Those that ``entities`` name, and then every other ``Sequence`` and ``Graph``."""
    tables = [_picked(_table(obs, each), action) for each in entities]
    named = {table.entities.key for table in tables}
    unnamed = [path for path, part in _parts(obs) if part.is_ragged and path not in named]
    tables += [_table(obs, Entities(path)) for path in unnamed]
    columns = [leaf for table in tables for leaf in table.columns]
    picking = [table.choice for table in tables if table.choice is not None]
    if len(set(columns)) < len(columns) or len(set(picking)) < len(picking):
        raise UsageError("entities names one table, or one action that picks, twice. Keep one.")
    return tables


def shows(obs: Space, entities: Entities) -> bool:
    """Whether the observation has that key at all."""
    return entities.key in ("obs", *dict(_parts(obs)))


def padded_for(obs: Space, action: Space, entities: Sequence[Entities]) -> Space:
    """With room in each ``Sequence`` and ``Graph`` for as many rows as ``entities`` ask.

    By default, one that is picked from has a row for each of the action's values from 0 on.
    """
    leaves = list(obs.leaves)
    for table in filter(lambda x: x.is_ragged, (_table(obs, each) for each in entities)):
        rows, edges = table.entities.max_rows, table.entities.max_edges
        if rows is None and table.entities.picked_by is not None:
            _, low, count = _choice(action, table.entities)
            rows = count + min(low, 0)
        resize(leaves, table, rows, edges)
    return obs.with_leaves(leaves) or obs


def resize(leaves: list[Space], table: EntityTable, rows: int | None, edges: int | None) -> None:
    """Give the table's ``leaves`` those sizes, in place. ``None`` keeps one."""
    for indices, count in ((table.by_row, rows), (table.by_edge, edges)):
        for index in indices:
            if count not in (None, leaves[index].shape[0]):
                leaves[index] = row_of(leaves[index]).repeated(count or 0)
    if table.links is not None and rows and rows != table.rows:
        leaves[table.links] = replace(leaves[table.links], high=rows - 1)


def with_more_values(action: Space, choice: int, more: int) -> Space:
    """The action space where one of its choices has that many more values."""
    leaves, before = list(action.leaves), 0
    for index, leaf in enumerate(leaves):
        if 0 <= choice - before < len(leaf.choices):
            added = more * (np.arange(leaf.size) == choice - before).reshape(leaf.shape)
            leaves[index] = replace(leaf, high=leaf.high + added)
        before += len(leaf.choices)
    return action.with_leaves(leaves) or action


def row_of(leaf: Space) -> Space:
    """The space of any one row of a table's leaf."""
    kind = "discrete" if leaf.kind == "multi_discrete" and len(leaf.shape) == 1 else leaf.kind
    return Space(kind, leaf.shape[1:], leaf.dtype, leaf.low.min(0), leaf.high.max(0))


def _parts(space: Space, path: str = "") -> Iterator[tuple[str, Space]]:
    yield path, space
    for key, child in () if space.is_ragged else space.children.items():
        yield from _parts(child, f"{path}.{key}" if path else str(key))


def _find(obs: Space, key: str, what: str) -> tuple[str, Space]:
    parts = dict(_parts(obs))
    path = "" if key == "obs" and key not in parts else key
    if path not in parts:
        raise unknown(f"{what} of Entities:", key, [name or "obs" for name in parts])
    return path, parts[path]


def _leaves_in(obs: Space, *path: str) -> tuple[int, ...]:
    start = "".join(f"{part}." for part in path if part)
    return tuple(i for i, (name, _) in enumerate(obs.named_leaves) if f"{name}.".startswith(start))


def _table(obs: Space, entities: Entities) -> EntityTable:
    path, part = _find(obs, entities.key, "key")
    entities, name = replace(entities, key=path), repr(path) if path else "the observation"
    if any(leaf.frames > 1 for leaf in part.leaves):
        raise UsageError(
            f"{name} is a table of entities, whose rows need not be the same things from frame to "
            "frame. Leave frame_stack out, and use memory=."
        )
    if entities.max_edges and part.form != "graph":
        raise UsageError(f"max_edges is for a Graph, and {name} is {part}. Leave it out.")
    if part.is_ragged:
        return _ragged_table(obs, entities, part, name)
    if entities.max_rows:
        raise UsageError(f"max_rows is for a Sequence or a Graph, and {name} is {part}. Drop it.")
    present = None
    if entities.present is not None:
        inside = f"{path}.{entities.present}"
        where = inside if inside in dict(_parts(obs)) else entities.present
        where, flags = _find(obs, where, "present")
        entities, present = replace(entities, present=where), _leaves_in(obs, where)[0]
    columns = tuple(index for index in _leaves_in(obs, path) if index != present)
    counts = {obs.leaves[index].shape[:1] for index in columns}
    if len(counts) != 1 or () in counts or any(x.is_ragged or x.is_text for _, x in _parts(part)):
        raise UsageError(
            f"{name} is {part}, which is no table. As entities, give an array whose first axis is "
            "the rows, or a Dict of such arrays with equally many."
        )
    ((rows,),) = counts
    if present is not None and not (flags.is_leaf and flags.shape in ((rows,), (rows, 1))):
        raise UsageError(
            f"{name} has {rows} rows, but present={entities.present!r} is {flags}. Give one flag "
            f"for each row, as MultiBinary({rows})."
        )
    return EntityTable(entities, rows, columns, present)


def _ragged_table(obs: Space, entities: Entities, part: Space, name: str) -> EntityTable:
    if entities.present is not None:
        raise UsageError(f"{name} is {part}, all of whose rows are present. Leave present out.")
    if part.form == "graph" and entities.encoder != "pooling":
        raise UsageError(f"{name} is a Graph, whose nodes pass messages. Leave encoder out.")
    at = {key: _leaves_in(obs, entities.key, key) for key in part.children}
    rows, columns = part[PRESENT].shape[0], next(iter(at.values()))
    table = EntityTable(entities, rows, columns, at[PRESENT][0], is_ragged=True)
    if part.form != "graph":
        return table
    links, present = at[LINKS][0], at[EDGE_PRESENT][0]
    return replace(table, links=links, edge_columns=at.get(EDGES, ()), edge_present=present)


def _choice(action: Space, entities: Entities) -> tuple[int, int, int]:
    """The position of the choice that picks, its lowest value, and how many values it has."""
    names: list[str] = []
    lows: list[int] = []
    for path, leaf in action.named_leaves:
        places = range(leaf.size) if leaf.shape else [""]
        names += [f"{path}.{place}".strip(".") for place in places if leaf.kind != "box"]
        lows += leaf.low.ravel().tolist() if leaf.kind != "box" else []
    if not names:
        raise UsageError(f"picked_by needs a discrete action, and the env's are {action}.")
    name = names[0] if action.is_leaf and len(names) == 1 else entities.picked_by
    if name not in names:
        raise unknown("picked_by of Entities:", str(name), names)
    return (choice := names.index(name)), int(lows[choice]), action.choices[choice]


def _picked(table: EntityTable, action: Space) -> EntityTable:
    if table.entities.picked_by is None:
        return table
    choice, low, count = _choice(action, table.entities)
    if count < table.rows:
        raise UsageError(
            f"{table.entities.key or 'the observation'} has {table.rows} rows, but the action "
            f"{table.entities.picked_by!r} has only {count} values. Give it one for each row."
        )
    return replace(table, choice=choice, first=min(max(-low, 0), count - table.rows))
