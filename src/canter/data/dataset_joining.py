"""Several datasets as one."""

from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.errors import UsageError, notice
from canter.core.specs import Space
from canter.data.dataset_columns import TREES, chunks, piled
from canter.data.datasets import Dataset


def concatenate(parts: list[Dataset]) -> Dataset:
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise UsageError("concatenate takes a list of Datasets. Open files with Dataset.load.")
    tables = [part.origin for part in parts if part.origin.headings]
    for other in tables[1:]:
        first = tables[0]
        if other.headings != first.headings and sorted(other.headings) == sorted(first.headings):
            raise UsageError(
                f"{other.file} has the columns of {first.file} in another order. Load both with "
                "the same obs=[...] and action=[...]."
            )
    spec = replace(
        parts[0].spec,
        obs=_cover([part.spec.obs for part in parts], "obs"),
        action=_cover([part.spec.action for part in parts], "action"),
        mask=next((part.spec.mask for part in parts if part.spec.mask), None),
    )
    parts = [_sealed(part.for_spec(spec)) for part in parts]
    columns: dict[str, Any] = {}
    for name in (*TREES, "reward", "terminated", "truncated", "mask", "next_mask", "cut"):
        values = [getattr(part, name) for part in parts]
        lacking = [i for i, value in enumerate(values) if value is None]
        if not lacking and name in TREES:
            columns[name] = tuple(_join(leaves) for leaves in zip(*values, strict=True))
        elif not lacking:
            columns[name] = _join(values)
        elif len(lacking) < len(parts):
            notice(f"dataset {lacking[0]} has no {name}, so the concatenated one has none.")
    return Dataset(spec, **columns)


def _sealed(part: Dataset) -> Dataset:
    """With a mark on each last row that holds whichever columns the whole ends up with."""
    truncated = np.zeros(len(part), bool) if part.truncated is None else part.truncated
    cut = np.zeros(len(part), bool) if part.cut is None else np.array(part.cut)
    if part.terminated is not None:
        cut |= part.terminated
    cut[-1] = True
    return replace(part, truncated=truncated, cut=cut)


def _join(columns: Any) -> Any:
    dtype = np.result_type(*(column.dtype for column in columns))
    return piled(chunk.astype(dtype, copy=False) for x in columns for chunk in chunks(x))


def _cover(spaces: list[Space], name: str) -> Space:
    """The smallest space that holds them all, since inferred bounds differ from log to log."""
    first = spaces[0]
    outlines = [{path: (x.kind, x.shape) for path, x in space.named_leaves} for space in spaces]
    for i, outline in enumerate(outlines):
        if outline != outlines[0]:
            raise UsageError(
                f"the {name} of dataset {i} is {spaces[i]}, but that of dataset 0 is {first}. "
                "Give them one env's spaces with for_spec."
            )
    leaves = []
    for path, leaf in first.named_leaves:
        alike = [dict(space.named_leaves)[path] for space in spaces]
        low, high = np.min([x.low for x in alike], 0), np.max([x.high for x in alike], 0)
        dtype = np.result_type(*(x.dtype for x in alike)).name
        leaves.append(replace(leaf, low=low, high=high, dtype=dtype))
    return first.with_leaves(leaves) or first
