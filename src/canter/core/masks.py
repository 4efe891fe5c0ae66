"""Action masks in their one flat form, from the forms in which people give them.

That form has an entry for each value of each choice. Where a choice depends on another, an entry
for each combination follows, and the first part says which values occur in a legal one.

All is for NumPy arrays and tensors alike. Legend: B batch, G choices, M values of them all, J their
combinations.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import and_
from typing import Any

import numpy as np

from canter.core.entity_tables import EntityTable
from canter.core.errors import UsageError
from canter.core.spaces import Leaves, Space

MAX_COMBINATIONS = 100_000


def _library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def parts_of(mask: Any, action: Space) -> Iterator[Any]:
    """A mask may come in parts, laid out as the actions are. They come back in that order."""
    if isinstance(mask, Mapping) and action.kind == "dict":
        for key, child in action.children.items():
            yield from parts_of(mask.get(key), child) if child.choices else ()
    elif _has_parts(mask):
        for index, part in enumerate(mask):
            yield from () if part is None else parts_of(part, action.children.get(index, action))
    else:
        yield mask


def _has_parts(mask: Any) -> bool:
    """A list of numbers, or of equally long lists, is one array."""
    if not isinstance(mask, tuple | list):
        return isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim == 1
    if any(hasattr(part, "detach") and part.ndim for part in mask):
        return True
    try:
        return np.asarray(mask).dtype == object
    except ValueError:
        return True


def combinations_in(mask: Any, choices: Sequence[int]) -> Any:
    """[B, J] of a flat mask [B, M + J]. ``None`` where no choice depends on another."""
    return None if mask is None or mask.shape[1] == sum(choices) else mask[:, sum(choices) :]


def unravelled(index: Any, choices: Sequence[int]) -> Any:
    """Combinations [B] as the value [B, G] of each choice."""
    values = [index // math.prod(choices[g + 1 :]) % count for g, count in enumerate(choices)]
    return _library(index).stack(values, 1)


def axes_of_parts(shapes: Sequence[tuple[int, ...]], action: Space) -> list[tuple[int, ...]] | None:
    """For a mask in which a choice depends on others, the choice that each part's axes stand for.

    It is one table with an axis for each choice, or a part for each choice, whose last axis is that
    choice's own. ``None`` for a mask of any other shape.
    """
    choices, every = action.choices, range(len(action.choices))
    if sum(map(math.prod, shapes)) == sum(choices) or all(len(shape) < 2 for shape in shapes):
        return None
    if len(shapes) not in (1, len(choices)) or (len(shapes) == 1 and len(shapes[0]) != len(every)):
        return None
    found = []
    for own, shape in enumerate(shapes):
        fitting = [
            axes
            for axes in itertools.permutations(every, len(shape))
            if shape == tuple(choices[axis] for axis in axes)
            and (not shapes[1:] or axes[-1] == own)
        ]
        # Gymnasium sorts a Dict's keys, so there the order that the user has in mind is unknown.
        if fitting[1:] and action.kind != "dict":
            fitting = [axes for axes in fitting if list(axes) == sorted(axes)] or fitting
        if not fitting:
            return None
        if fitting[1:]:
            raise UsageError(
                f"the action mask has a part of shape {shape}, and {action} has several choices of "
                "those sizes, so it is unclear which axis is which. Give a part for each choice, "
                "with its own axis last, or make the action a Tuple and give one table for it all."
            )
        found.append(fitting[0])
    if math.prod(choices) > MAX_COMBINATIONS:
        raise UsageError(
            f"a mask in which one choice depends on another covers at most {MAX_COMBINATIONS:,} "
            f"combinations, and {action} has more. Make those choices in separate steps."
        )
    return found


class MaskLayout:
    """For an env whose choices are ``dependent`` or not, and which may pick from ``tables``."""

    def __init__(
        self, action: Space, dependent: bool = False, tables: Sequence[EntityTable] = ()
    ) -> None:
        self.action, self.choices, self.dependent = action, action.choices, dependent
        self.values = sum(self.choices)
        self.size = self.values + dependent * math.prod(self.choices)
        self._starts = [0, *itertools.accumulate(self.choices)]
        self._picked = [x for x in tables if x.choice is not None and x.present is not None]
        self.reads_obs = bool(self._picked)
        """Whether the observation says that some rows cannot be picked."""

    def flat(self, parts: Sequence[Any]) -> Any:
        """From boolean parts [B, ...]. ``None`` if they do not fit."""
        shapes, count = [tuple(part.shape[1:]) for part in parts], parts[0].shape[0]
        if self.dependent and shapes == [self.choices]:
            return self.of_table(parts[0])
        if self.dependent and (axes := axes_of_parts(shapes, self.action)):
            return self.of_table(reduce(and_, map(self._spread, parts, axes)))
        rows = [part.reshape(count, -1) for part in parts]
        mask = rows[0] if len(rows) == 1 else _library(rows[0]).concatenate(rows, 1)
        if self.dependent and mask.shape[1] == self.values:
            pairs = enumerate(itertools.pairwise(self._starts))
            return self.of_table(
                reduce(and_, (self._spread(mask[:, a:b], (g,)) for g, (a, b) in pairs))
            )
        return mask if mask.shape[1] == self.size else None

    def _spread(self, part: Any, axes: Sequence[int]) -> Any:
        """With an axis for every choice, in their order."""
        moved = [1 + sorted(axes).index(axis) for axis in axes]
        part = _library(part).moveaxis(part, tuple(range(1, len(axes) + 1)), tuple(moved))
        return part.reshape(-1, *(n if g in axes else 1 for g, n in enumerate(self.choices)))

    def of_table(self, table: Any) -> Any:
        """From [B, *choices] or [B, J]."""
        legal = table.reshape(-1, self.size - self.values)
        values = [self._along(legal, g).any(3).any(1) for g in range(len(self.choices))]
        return _library(legal).concatenate([*values, legal], 1)

    def _along(self, legal: Any, choice: int) -> Any:
        before, after = self.choices[:choice], self.choices[choice + 1 :]
        return legal.reshape(-1, math.prod(before), self.choices[choice], math.prod(after))

    def among_present(self, mask: Any, obs: Leaves) -> Any:
        """So that it allows no row which ``obs`` [B, ...] lacks. ``None`` allows all the rest."""
        for table in self._picked:
            assert table.present is not None and table.choice is not None
            flags = obs[table.present].reshape(-1, table.rows)
            library = _library(flags)
            present = flags != 0 if library is np else flags.bool()
            if mask is None:
                always = present[:, :1] | ~present[:, :1]
                mask = library.broadcast_to(always, (present.shape[0], self.size))
            legal, start = mask[:, None, :, None], self._starts[table.choice] + table.first
            if self.dependent:
                legal, start = self._along(mask[:, self.values :], table.choice), table.first
            stop = start + table.rows
            rows = legal[:, :, start:stop] & present[:, None, :, None]
            pieces = [x for x in (legal[:, :, :start], rows, legal[:, :, stop:]) if x.shape[2]]
            legal = library.concatenate(pieces, 2)
            mask = self.of_table(legal) if self.dependent else legal[:, 0, :, 0]
        return mask

    def possible(self, mask: Any) -> list[Any]:
        """For each choice, whether any of its values is legal, [B, 1]."""
        return [mask[:, a:b].any(1)[:, None] for a, b in itertools.pairwise(self._starts)]

    def allows(self, mask: Any, action: Any) -> Any:
        """[B], for NumPy actions whose last columns are the choices, counted from 0."""
        chosen = action[:, -len(self.choices) :].astype(np.intp)
        columns = chosen + self._starts[:-1]
        if self.dependent:
            columns = self.values + np.ravel_multi_index(tuple(chosen.T), self.choices)[:, None]
        return np.take_along_axis(mask, columns, 1).all(1)

    def at_the_end(self, mask: Any) -> Any:
        """Once an episode has ended, a choice with nothing legal allows everything."""
        possible = self.possible(mask)
        if self.dependent:
            return mask | ~possible[0]
        pairs = zip(itertools.pairwise(self._starts), possible, strict=True)
        return _library(mask).concatenate([mask[:, a:b] | ~some for (a, b), some in pairs], 1)

    def for_users(self, mask: Any) -> Any:
        """One row, which for dependent choices is a table with an axis for each."""
        return mask[self.values :].reshape(self.choices) if self.dependent else mask
