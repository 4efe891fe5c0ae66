"""The action masks of a dataset whose env has them."""

from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.core.frames import is_mask
from canter.core.spaces import MASK_KEY, Leaves
from canter.datasets import validation
from canter.datasets.columns import Picked, chunks, piled, spans
from canter.datasets.transitions import Transitions, ordered_rows, with_order


def with_masks(dataset: Transitions, mask: Any, next_mask: Any) -> Transitions:
    """Fill in the masks that ``spec`` promises, from the observations or the next row."""
    spec, has_next = dataset.spec, dataset.next_obs is not None
    if spec.mask == "obs" or (mask is None and MASK_KEY in spec.obs.children):
        mask = _mask_in(dataset, dataset.obs) if mask is None else mask
        if next_mask is None and dataset.next_obs is not None:
            next_mask = _mask_in(dataset, dataset.next_obs)
    if mask is None and spec.mask != "present":
        return _without_masks(dataset)
    if has_next and (next_mask is not None or mask is None):
        next_mask = _flat(dataset, next_mask, dataset.next_obs)
    mask = _flat(dataset, mask, dataset.obs)
    validation.check_mask(spec, dataset.action, mask, dataset.origin)
    if next_mask is None and has_next:
        next_mask = _following(with_order(dataset), mask)
    if next_mask is None:
        return replace(dataset, mask=mask)
    if next_mask.shape != mask.shape:
        raise UsageError(f"next_mask has shape {next_mask.shape}. Give mask's: {mask.shape}.")
    return _with_known(replace(dataset, mask=mask, next_mask=next_mask))


def _flat(dataset: Transitions, mask: Any, obs: Any) -> Any:
    """As ``MaskLayout`` has it. One that does not fit is left for the checks to refuse."""
    layout = dataset.spec.mask_layout
    if not (layout.dependent or layout.reads_obs):
        return mask
    if mask is not None and layout.flat([np.asarray(mask[:1])]) is None:
        return mask

    def of(rows: slice) -> Any:
        given = None if mask is None else layout.flat([np.asarray(mask[rows])])
        return layout.among_present(given, tuple(np.asarray(x[rows]) for x in obs))

    return piled(map(of, spans(*obs)))


def _without_masks(dataset: Transitions) -> Transitions:
    """Cloning does without them. A value would count on actions that are not there to take."""
    legal = np.ones((len(dataset), dataset.spec.mask_size), bool)
    later = dataset.next_obs and _flat(dataset, legal, dataset.next_obs)
    dataset = replace(dataset, mask=_flat(dataset, legal, dataset.obs), next_mask=later)
    if dataset.all_legal or dataset.flag("terminated").all():
        return dataset
    return dataset.doubting(
        "mask",
        f"the env has action masks and {dataset.origin.name} has none, so values would count on "
        "illegal actions. Give them with mask=, or mask=True if every action was legal",
    )


def _following(dataset: Transitions, mask: Any) -> Any:
    """The mask of each row's next step. Where the log has no such step, it allows nothing."""
    order = ordered_rows(dataset)
    rows, known = np.empty_like(order), np.empty(len(order), bool)
    rows[order], known[order] = np.roll(order, -1), ~dataset.in_order.ends
    following = Picked(mask, rows)
    return piled(following[span] & known[span, None] for span in spans(mask))


def _with_known(dataset: Transitions) -> Transitions:
    """A next mask that allows nothing is not known, which matters unless the row terminated."""
    masks = dataset.next_mask
    empty = np.concatenate([~chunk.any(1) for chunk in chunks(masks)])
    if not empty.any():
        return dataset
    going_on = ~dataset.flag("terminated")
    dataset = replace(dataset, next_mask=piled(masks[x] | empty[x, None] for x in spans(masks)))
    if dataset.all_legal or not (unknown := empty & going_on).any():
        return dataset
    if unknown.sum() <= max(going_on.sum() / 2, 1):
        return replace(dataset, incomplete=dataset.flag("incomplete") | unknown)
    return dataset.doubting(
        "mask",
        f"the rows of {dataset.origin.name} do not follow one another, so the legal actions at "
        "their next observations are unknown. Give them with next_mask=",
    )


def _mask_in(dataset: Transitions, obs: Leaves) -> Any:
    named = zip(dataset.spec.obs.named_leaves, obs, strict=True)
    parts = [x for (path, _), x in named if is_mask(path)]

    def of(rows: slice) -> Any:
        given = [np.asarray(x[rows]) != 0 for x in parts]
        flat = dataset.spec.mask_layout.flat(given)
        return np.hstack([x.reshape(len(x), -1) for x in given]) if flat is None else flat

    return piled(map(of, spans(*parts)))
