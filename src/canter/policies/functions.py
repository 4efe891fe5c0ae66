"""What a user's function returned for an observation, checked as an action."""

from typing import Any

import numpy as np

from canter.core.errors import UsageError, notice
from canter.core.spaces import Leaves, Space


def as_action(space: Space, answer: Any, said: set[str]) -> Leaves:
    """The leaves of one action. ``said`` holds the notices given so far."""
    try:
        pairs = zip(space.leaves, space.flatten(answer), strict=True)
        parts = tuple(np.asarray(_on_host(part)).reshape(leaf.shape) for leaf, part in pairs)
    except (KeyError, IndexError, TypeError, ValueError):
        raise UsageError(
            f"the policy returned {answer!r:.80}, which is not an action of {space}. "
            "Return the action alone."
        ) from None
    for leaf, part in zip(space.leaves, parts, strict=True):
        _check(leaf, part, said)
    return parts


def _check(leaf: Space, action: Any, said: set[str]) -> None:
    is_box = leaf.kind == "box"
    if (
        action.dtype.kind not in "biuf"
        or not np.isfinite(action).all()
        or (not is_box and ((action % 1 != 0) | (action < leaf.low) | (action > leaf.high)).any())
    ):
        raise UsageError(
            f"the policy returned {action.tolist()!r:.80}, which is no action of {leaf}."
        )
    if (
        is_box
        and "clipped" not in said
        and ((action < leaf.low - 1e-5) | (action > leaf.high + 1e-5)).any()
    ):
        said.add("clipped")
        notice(f"the policy returned {action.tolist()!r:.80}, outside {leaf}. It is clipped.")


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if hasattr(value, "detach") else value
