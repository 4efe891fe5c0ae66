"""The space of an observation whose last few frames are shown at once."""

import dataclasses

import numpy as np

from canter.core.spaces import MASK_KEY, Space


def stacked_space(space: Space, frames: int) -> Space:
    """Every leaf but the action mask and any text gains a first axis of that many frames."""
    leaves = [
        dataclasses.replace(_frame(leaf).repeated(frames), frames=frames, form=leaf.form)
        if is_stacked(path, leaf)
        else leaf
        for path, leaf in space.named_leaves
    ]
    stacked = space.with_leaves(leaves)
    assert stacked is not None
    return stacked


def _frame(leaf: Space) -> Space:
    """Networks read a stack of pictures with the channels last."""
    if not has_channels_first(leaf):
        return leaf
    low, high = (np.moveaxis(bound, 0, -1) for bound in (leaf.low, leaf.high))
    return Space(leaf.kind, low.shape, leaf.dtype, low, high)


def has_channels_first(leaf: Space) -> bool:
    if not (leaf.is_grid or leaf.is_grid_of_codes) or len(leaf.shape) != 3:
        return False
    first, middle, last = leaf.shape
    return first != middle and (middle == last or first < last)


def is_stacked(path: str, leaf: Space) -> bool:
    return not (is_mask(path) or leaf.is_text)


def is_mask(path: str) -> bool:
    return path.partition(".")[0] == MASK_KEY
