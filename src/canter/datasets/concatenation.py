"""Several datasets as one."""

from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.errors import UsageError, notice
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.datasets.columns import chunks, piled
from canter.datasets.fitting import fit, require_repeat
from canter.datasets.transitions import TREES, Transitions, ordered_rows, with_order

_LOGGED = (*TREES, "reward", "terminated", "mask", "next_mask")
_ZERO_IF_ABSENT = ("truncated", "cut", "done", "incomplete", "first", "final_reward")


def concatenate(parts: list[Transitions]) -> Transitions:
    if not parts or not all(isinstance(part, Transitions) for part in parts):
        raise UsageError("concatenate takes a list of Datasets. Open files with Dataset.load.")
    tables = [part.origin for part in parts if part.origin.headings]
    for other in tables[1:]:
        first = tables[0]
        if other.headings != first.headings and sorted(other.headings) == sorted(first.headings):
            raise UsageError(
                f"{other.file} has the columns of {first.file} in another order. Load both with "
                "the same obs=[...] and action=[...]."
            )
    spec = _shared_spec([part.spec for part in parts])
    for number, part in enumerate(parts):
        require_repeat(_named(part, number), spec.action_repeat)
    doubts = {topic: x for part in reversed(parts) for topic, x in part.doubts.items()}
    parts = [_sealed(fit(_named(part, i), spec), parts) for i, part in enumerate(parts)]
    doubts = {topic: x for part in reversed(parts) for topic, x in part.doubts.items()} | doubts
    columns: dict[str, Any] = {"extras": _shared_extras(parts)}
    for name in _LOGGED:
        values = [getattr(part, name) for part in parts]
        lacking = [i for i, value in enumerate(values) if value is None]
        if not lacking and name in TREES:
            columns[name] = tuple(_join(leaves) for leaves in zip(*values, strict=True))
        elif not lacking:
            columns[name] = _join(values)
        elif len(lacking) < len(parts) and name != "next_mask":  # that goes with next_obs
            remedy = "Call with_next_obs() on it" if name == "next_obs" else f"Give it {name}="
            reason = f"dataset {lacking[0]} of those concatenated has no {name}, which values need"
            doubts.setdefault(name, f"{reason}. {remedy} first, or leave it out")
    for name in _ZERO_IF_ABSENT:
        if name == "truncated" or any(getattr(part, name) is not None for part in parts):
            columns[name] = _join([part.flag(name) for part in parts])
    if any(part.order is not None for part in parts):
        starts = np.cumsum([0, *map(len, parts[:-1])])
        orders = [start + ordered_rows(part) for start, part in zip(starts, parts, strict=True)]
        columns["order"] = np.concatenate(orders)
    clip_actions = any(part.clip_actions for part in parts)
    all_legal = all(part.all_legal for part in parts)
    return Transitions(
        spec, **columns, doubts=doubts, clip_actions=clip_actions, all_legal=all_legal
    )


def _shared_spec(specs: list[EnvSpec]) -> EnvSpec:
    if games := [(spec.game.state is not None, i) for i, spec in enumerate(specs) if spec.game]:
        return specs[min(games)[1]]  # a state that some lack is left out
    return replace(
        specs[0],
        obs=_cover([spec.obs for spec in specs], "obs"),
        action=_cover([spec.action for spec in specs], "action"),
        mask=next((spec.mask for spec in specs if spec.mask), None),
    )


def _shared_extras(parts: list[Transitions]) -> dict[str, Any]:
    """What a part did not log is unknown, and zeros in its place would be learned from."""
    names = sorted({name for part in parts for name in part.extras})
    shared = [name for name in names if all(name in part.extras for part in parts)]
    if lost := [name for name in names if name not in shared]:
        notice(f"left out the extras that not every dataset has: {', '.join(lost):.200}.")
    return {name: _join([part.extras[name] for part in parts]) for name in shared}


def _named(part: Transitions, number: int) -> Transitions:
    file = part.origin.file or f"dataset {number}"
    return replace(part, origin=replace(part.origin, file=file))


def _sealed(part: Transitions, parts: list[Transitions]) -> Transitions:
    """With a mark on each last row that holds whichever columns the whole ends up with."""
    part = with_order(part)
    order, cut = ordered_rows(part), part.flag("cut") | part.flag("terminated")
    cut[order[-1]] = True
    if any(other.next_obs is None for other in parts):
        cut[order] |= part.in_order.ends
    if part.done is not None and any(other.terminated is not None for other in parts):
        part = replace(part, terminated=part.flag("terminated"))
    return replace(part, cut=cut)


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
