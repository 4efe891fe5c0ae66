"""A dataset's columns, made to agree with each other and with an env's spaces."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.actions import UNBOUNDED
from canter.core.errors import UsageError, notice
from canter.core.masks import axes_of_parts
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import EnvSpec, Game, MaskSource
from canter.datasets import validation
from canter.datasets.columns import chunks, piled
from canter.datasets.games import check_game
from canter.datasets.masks import with_masks
from canter.datasets.stacking import lacking_frames, stacked
from canter.datasets.transitions import TREES, Transitions
from canter.datasets.validation import Origin, as_column, as_flags, as_leaves, as_scalars, infer

OVERSHOOT = 0.05
"""The share of its range by which an action may pass a bound, and still be in the env's units."""


def from_columns(given: Mapping[str, Any], origin: Origin, spec: EnvSpec | None) -> Transitions:
    """Arrays by the names of ``from_arrays``, in the spaces that they imply, for ``fit``."""
    given = {name: x for name, x in given.items() if x is not None}
    game = spec.game if spec else None
    spaces = {name: infer(given.get(name), name) for name in ("obs", "action")}
    columns: dict[str, Any] = {"extras": _extras(given.get("extras", {}), game)}
    named = list(columns["extras"].items())
    for name, value in given.items():
        if name in TREES:
            space = spaces[name.removeprefix("next_")]
            columns[name] = as_leaves(space, value, name)
            paths = [f"{name}.{path}".rstrip(".") for path, _ in space.named_leaves]
            named += zip(paths, columns[name], strict=True)
        elif name != "extras":
            column = as_column(value, name) if name.endswith("mask") else as_scalars(value, name)
            columns[name] = column if name == "reward" else as_flags(column, name, origin)
            named.append((name, columns[name]))
    for name, column in named:
        validation.check_length(column, name, len(columns["obs"][0]), origin)
        validation.check_finite(column, name, origin)
    found = EnvSpec(spaces["obs"], spaces["action"], game=game)
    return Transitions(found, **columns, origin=origin)


def _extras(given: Any, game: Game | None) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise UsageError(f"extras is {given!r:.40}. Give a dict of arrays, with strings as keys.")
    extras = {}
    for name in sorted(given):
        column = (as_column if game else as_scalars)(given[name], name)
        if game and column.shape[1:] != (len(game.agents),):
            raise UsageError(
                f"{name} has rows of shape {column.shape[1:]}. Give one for each agent."
            )
        extras[name] = column if column.dtype.kind == "f" else np.asarray(column, np.float64)
    return extras


def fit(dataset: Transitions, spec: EnvSpec) -> Transitions:
    dataset = stacked(dataset, lacking_frames(dataset.spec, spec))
    check_game(dataset, spec)
    if dataset.spec.action_repeat > 1:  # a log does not say, and takes that of its spec
        require_repeat(dataset, spec.action_repeat)
    changes: dict[str, Any] = {"mask": None, "next_mask": None}
    for name in TREES:
        if (leaves := getattr(dataset, name)) is not None:
            part = "action" if name == "action" else "obs"
            spaces = getattr(spec, part), getattr(dataset.spec, part)
            changes[name] = validation.fit(*spaces, leaves, name, dataset.origin)
    changes["action"] = _within_bounds(dataset, spec.action, changes["action"])
    fitted = replace(dataset, spec=spec, **changes).sure_of("text")
    if spec.mask:
        return with_masks(fitted, dataset.mask, dataset.next_mask)
    return fitted.sure_of("mask")


def require_repeat(dataset: Transitions, times: int) -> None:
    if (own := dataset.spec.action_repeat) != times:
        of_log = f" If it is a log whose rows span {times} steps, load it with the envs' spec=."
        raise UsageError(
            f"{dataset.origin.name} has action_repeat={own}, and so fits no env or data with "
            f"{times}. Use one repeat for all.{of_log * (own == 1)}"
        )


def _within_bounds(dataset: Transitions, space: Space, action: Leaves) -> Leaves:
    pairs = zip(space.named_leaves, action, strict=True)
    return tuple(
        _clipped(dataset, leaf, x, f"action.{path}".rstrip(".")) if leaf.kind == "box" else x
        for (path, leaf), x in pairs
    )


def _clipped(dataset: Transitions, leaf: Space, array: Any, name: str) -> Any:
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


def spec_for(dataset: Transitions, given: EnvSpec | None) -> EnvSpec:
    """The spaces that were given, or else those that the rows imply, with any masks."""
    spec = given or _widened_spec(dataset)
    if dataset.mask is None or spec.has_own_mask:
        return spec
    is_dependent = bool(axes_of_parts([dataset.mask.shape[1:]], spec.action))
    source: MaskSource = "obs" if MASK_KEY in spec.obs.children else "info"
    return replace(spec, mask=source, dependent_mask=is_dependent)


def _widened_spec(dataset: Transitions) -> EnvSpec:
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
