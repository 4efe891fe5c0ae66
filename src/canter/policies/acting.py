"""Whether a policy, or a user's function, can act in an env."""

from collections.abc import Collection
from typing import Any

import numpy as np

from canter.core.errors import UsageError, notice
from canter.core.spaces import Leaves, Space
from canter.core.specs import EnvSpec


def check_spaces(own: EnvSpec, spec: EnvSpec) -> None:
    """Refuse an env that a policy with that ``own`` spec cannot read, or cannot act in."""
    for what, inner, outer in (
        ("observations", spec.obs, own.obs),
        ("actions", own.action, spec.action),
    ):
        if not _fits(inner, outer, box_bounds=what == "actions"):
            ours, theirs = (inner, outer) if what == "actions" else (outer, inner)
            raise UsageError(
                f"the policy's {what} are {ours}, but the env's are {theirs}. Use the env, "
                "env_kwargs, wrappers and frame_stack that it was trained with."
            )
    if own.has_own_mask and not spec.has_own_mask:
        raise UsageError(
            "the policy was trained with action masks, but this env gives none. Use the wrappers "
            "that it was trained with, or give the env an action_masks()."
        )
    if own.mask_layout.reads_obs and not spec.mask_layout.reads_obs:
        raise UsageError("the policy picks among entities. Make its envs with its entities= too.")
    has_several = sum(count > 1 for count in spec.action.choices) > 1
    if own.dependent_mask and has_several and not spec.dependent_mask:
        raise UsageError(
            "the policy was trained where one choice's mask depends on another, and this env's "
            "does not. Give its mask as a table with an axis for each choice."
        )


def places_among(own: EnvSpec, read: Collection[int], spec: EnvSpec) -> list[int | None] | None:
    """For an env that shows only some of a policy's leaves, where it has each of those.

    It is ``None`` unless those that the actor has to ``read`` are among them, and fit.
    """
    shown = {path: (place, leaf) for place, (path, leaf) in enumerate(spec.obs.named_leaves)}
    if len(shown) >= len(own.obs.leaves) or own.tables:
        return None
    places: list[int | None] = []
    for index, (path, leaf) in enumerate(own.obs.named_leaves):
        place, theirs = shown.get(path, (None, None))
        if not (index not in read if theirs is None else _fits(theirs, leaf, box_bounds=False)):
            return None
        places.append(place)
    return places


def _fits(inner: Space, outer: Space, box_bounds: bool) -> bool:
    outlines = [[(path, x.shape) for path, x in space.named_leaves] for space in (inner, outer)]
    return outlines[0] == outlines[1] and all(
        (b.kind == "box" and not box_bounds)
        or ((a.low >= b.low - 1e-6).all() and (a.high <= b.high + 1e-6).all())
        for a, b in zip(inner.leaves, outer.leaves, strict=True)
    )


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
    may_warn = is_box and "clipped" not in said
    if may_warn and ((action < leaf.low - 1e-5) | (action > leaf.high + 1e-5)).any():
        said.add("clipped")
        notice(f"the policy returned {action.tolist()!r:.80}, outside {leaf}. It is clipped.")


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if hasattr(value, "detach") else value
