"""A dataset's columns, made to agree with each other and with an env's spaces."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.core.actions import UNBOUNDED
from canter.core.errors import UsageError, notice
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import EnvSpec
from canter.datasets import validation as checks
from canter.datasets.columns import TREES, chunks, piled
from canter.datasets.masks import with_masks

if TYPE_CHECKING:
    from canter.datasets.dataset import Dataset

OVERSHOOT = 0.05
"""The share of its range by which an action may pass a bound, and still be in the env's units."""


def fit(dataset: Dataset, spec: EnvSpec) -> Dataset:
    changes: dict[str, Any] = {"mask": None, "next_mask": None}
    for name in TREES:
        if (leaves := getattr(dataset, name)) is not None:
            part = "action" if name == "action" else "obs"
            spaces = getattr(spec, part), getattr(dataset.spec, part)
            changes[name] = checks.fit(*spaces, leaves, name, dataset.origin)
    changes["action"] = _within_bounds(dataset, spec.action, changes["action"])
    fitted = replace(dataset, spec=spec, **changes).sure_of("text")
    if spec.mask:
        return with_masks(fitted, dataset.mask, dataset.next_mask)
    return fitted.sure_of("mask")


def _within_bounds(dataset: Dataset, space: Space, action: Leaves) -> Leaves:
    pairs = zip(space.named_leaves, action, strict=True)
    return tuple(
        _clipped(dataset, leaf, x, f"action.{path}".rstrip(".")) if leaf.kind == "box" else x
        for (path, leaf), x in pairs
    )


def _clipped(dataset: Dataset, leaf: Space, array: Any, name: str) -> Any:
    """Noise carries a logged action past a bound, where the env took the bound itself."""
    low, high = leaf.low, leaf.high
    sizes = np.maximum(1, np.nan_to_num(np.abs([low, high]), posinf=1))

    def is_beyond(x: Any, margins: Any) -> Any:
        return (x < low - margins[0]) | (x > high + margins[1])

    # A bound that went through float32 or through text is still the bound.
    if not (count := sum(is_beyond(chunk, 1e-5 * sizes).sum() for chunk in chunks(array))):
        return array
    if not dataset.clip_actions:
        margins = OVERSHOOT * np.where(high - low < UNBOUNDED, high - low, sizes) + 1e-5 * sizes
        complaint = (
            f"is outside {leaf}. Give it in the env's own units, or load the data with "
            "clip_actions=True if the env clipped it"
        )
        dataset.origin.refuse(name, array, lambda x: is_beyond(x, margins), complaint)
        notice(f"clipped {count:,} actions of {dataset.origin.name} that lie just outside {leaf}.")
    dtype = array.dtype if array.dtype.kind == "f" else np.float64
    return piled(chunk.clip(low, high).astype(dtype) for chunk in chunks(array))


def with_logged_masks(dataset: Dataset, mask: Any, next_mask: Any) -> Dataset:
    """With the masks as they were given, which ``fit`` then checks against the actions."""
    masks: dict[str, Any] = {}
    for name, value in {"mask": mask, "next_mask": next_mask}.items():
        if value is not None:
            masks[name] = checks.as_flags(checks.as_column(value, name), name, dataset.origin)
            _check_length(dataset, masks[name], name)
    return replace(dataset, **masks)


def spec_for(dataset: Dataset, given: EnvSpec | None) -> EnvSpec:
    """The spaces that were given, or else those that the rows imply, with any masks."""
    spec = given or _widened_spec(dataset)
    if dataset.mask is None or spec.mask:
        return spec
    return replace(spec, mask="obs" if MASK_KEY in spec.obs.children else "info")


def _widened_spec(dataset: Dataset) -> EnvSpec:
    """Make room for states that only ``next_obs`` reaches, and for actions never taken."""
    obs, action = dataset.spec.obs, dataset.spec.action
    if dataset.next_obs is not None:
        leaves: list[Space] = [
            replace(leaf, low=min(leaf.low, np.min(x)), high=max(leaf.high, np.max(x)))
            if leaf.kind == "discrete"
            else leaf
            for leaf, x in zip(obs.leaves, dataset.next_obs, strict=True)
        ]
        obs = obs.with_leaves(leaves) or obs
    if dataset.mask is not None and action.kind == "discrete":
        action = replace(action, high=max(action.high, action.low + dataset.mask.shape[-1] - 1))
    return EnvSpec(obs, action)


def check_rows(dataset: Dataset) -> None:
    for key, column in dataset.columns().items():
        name, _, leaf = key.partition(".")
        space = dataset.spec.action if name == "action" else dataset.spec.obs
        if leaf and not space.is_leaf:
            name = f"{name}.{space.named_leaves[int(leaf)][0]}"
        _check_length(dataset, column, name)
        checks.check_finite(column, name, dataset.origin)


def _check_length(dataset: Dataset, column: Any, name: str) -> None:
    if len(column) != len(dataset):
        where = f" in {dataset.origin.file}" if dataset.origin.file else ""
        raise UsageError(
            f"{name} has {len(column):,} rows{where}, but obs has {len(dataset):,}. Give one row "
            "for each transition."
        )
