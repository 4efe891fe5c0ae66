"""A dataset's columns, made to agree with each other and with an env's spaces and masks."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.core.errors import UsageError, notice
from canter.core.specs import MASK_KEY, EnvSpec, Leaves, Space
from canter.data import dataset_checks as checks
from canter.data.dataset_columns import TREES, Picked, piled, spans

if TYPE_CHECKING:
    from canter.data.datasets import Dataset


def fit(dataset: Dataset, spec: EnvSpec) -> Dataset:
    changes: dict[str, Any] = {"mask": None, "next_mask": None}
    for name in TREES:
        if (leaves := getattr(dataset, name)) is not None:
            part = "action" if name == "action" else "obs"
            spaces = getattr(spec, part), getattr(dataset.spec, part)
            changes[name] = checks.fit(*spaces, leaves, name, dataset.origin)
    fitted = replace(dataset, spec=spec, **changes)
    return _with_masks(fitted, dataset.mask, dataset.next_mask) if spec.mask else fitted


def widened_spec(dataset: Dataset) -> EnvSpec:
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


def _with_masks(dataset: Dataset, mask: Any, next_mask: Any) -> Dataset:
    """Fill in the masks that ``spec`` promises, from the observations or the next row."""
    if dataset.spec.mask == "obs":
        mask = _mask_in(dataset, dataset.obs) if mask is None else mask
        if next_mask is None and dataset.next_obs is not None:
            next_mask = _mask_in(dataset, dataset.next_obs)
    if mask is None:
        notice("the env has action masks and the dataset has none: every action counts as legal.")
        mask = np.ones((len(dataset), dataset.spec.mask_size), bool)
    checks.check_mask(dataset.spec.action, dataset.action, mask, dataset.origin)
    if next_mask is None and dataset.next_obs is not None:
        # What was legal after an episode's last step is unknown, so everything is.
        following = Picked(mask, np.minimum(np.arange(1, len(dataset) + 1), len(dataset) - 1))
        next_mask = piled(following[span] | dataset.ends[span, None] for span in spans(mask))
    if next_mask is not None and next_mask.shape != mask.shape:
        raise UsageError(f"next_mask has shape {next_mask.shape}. Give mask's: {mask.shape}.")
    return replace(dataset, mask=mask, next_mask=next_mask)


def _mask_in(dataset: Dataset, obs: Leaves) -> Any:
    named = zip(dataset.spec.obs.named_leaves, obs, strict=True)
    parts = [x for (path, _), x in named if path.partition(".")[0] == MASK_KEY]
    return piled(
        np.hstack([x[span].reshape(span.stop - span.start, -1) != 0 for x in parts])
        for span in spans(*parts)
    )


def check_rows(dataset: Dataset) -> None:
    for key, column in dataset.columns().items():
        name, _, leaf = key.partition(".")
        space = dataset.spec.action if name == "action" else dataset.spec.obs
        if leaf and not space.is_leaf:
            name = f"{name}.{space.named_leaves[int(leaf)][0]}"
        if len(column) != len(dataset):
            where = f" in {dataset.origin.file}" if dataset.origin.file else ""
            raise UsageError(
                f"{name} has {len(column):,} rows{where}, but obs has {len(dataset):,}. Give one "
                "row for each transition."
            )
        checks.check_finite(column, name, dataset.origin)
