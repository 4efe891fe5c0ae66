"""What a live agent's caller hands it, checked and copied into a row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from uuid import UUID

import numpy as np

from canter.core.actions import ActionLayout
from canter.core.errors import UsageError
from canter.core.gym_spaces import bounds
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.envs import values
from canter.envs.faults import Fault
from canter.envs.masks import MaskReader, is_dependent
from canter.envs.step_keys import StepKeys
from canter.envs.wrappers.frame_stack import Stacker
from canter.training.live.steps import Key, Row, RowLayout

_LARGEST = float(np.finfo(np.float32).max)


def as_key(key: Any) -> Key:
    """In a form that is the same after a restart."""
    if key is None or type(key) in (str, int):
        return key
    if isinstance(key, tuple):
        return tuple(map(as_key, key))
    if isinstance(key, int | np.integer):
        return int(key)
    if isinstance(key, str | UUID):
        return key.hex if isinstance(key, UUID) else str.__str__(key)
    raise UsageError(
        f"the key is {values.brief(key)}. Name a stream by a string, an integer or a UUID, or by a "
        "tuple of those."
    )


def as_reward(reward: Any) -> float:
    if reward is None:
        raise UsageError("the reward is None. Give a number, or call defer if it comes later.")
    if type(reward) not in values.PLAIN_NUMBERS:
        reward = values.scalar(None, "reward", reward)
    if not abs(reward) <= _LARGEST:
        raise UsageError(f"the reward is {reward}, which is not finite as a float32.")
    return float(reward)


def as_flag(name: str, flag: Any) -> bool:
    if type(flag) is not bool and values.scalar(None, name, flag) not in (0, 1):
        raise UsageError(f"{name} is {values.brief(flag)}. Give True or False.")
    return bool(flag)


class Inputs:
    """``given`` is the space of observations before ``frames`` of them are stacked.

    Its methods raise ``Fault`` or ``UsageError``.
    """

    def __init__(
        self, layout: RowLayout, given: Space, frames: int, step_keys: Sequence[str]
    ) -> None:
        self._layout, self._given, self._spec = layout, given, layout.spec
        self._leaves = [
            (values.field("observation", path), leaf.shape, np.dtype(leaf.dtype))
            for path, leaf in given.named_leaves
        ]
        self._guard, self._keys = values.ObservationGuard(given), StepKeys(step_keys)
        self._stacker = Stacker(given, frames, axis=1) if frames > 1 else None
        self._masks = MaskReader(self._spec)
        self._all_legal = MaskReader(replace(self._spec, mask="present"))

    def before(self, row: Row, obs: Any, mask: Any, earlier: Row | None) -> bool:
        """Put in what is to be acted on. Returns whether that has a mask."""
        leaves = self._layout.obs(row)
        self._put(leaves, obs, None if earlier is None else self._layout.obs(earlier))
        return self._put_mask(row["mask"][0], mask, obs, leaves, True)

    def after(self, row: Row, obs: Any, mask: Any, terminated: bool, truncated: bool) -> bool:
        """The same for what followed. No value rests on that after a termination."""
        leaves, earlier = self._layout.next_obs(row), self._layout.obs(row)
        if terminated and (obs is None or any(map(values.is_void, self._split(obs)))):
            obs = None
            for leaf, stand_in in zip(leaves, earlier, strict=True):
                leaf[...] = stand_in
        else:
            self._put(leaves, obs, earlier)
        return self._put_mask(row["next_mask"][0], mask, obs, leaves, not (terminated or truncated))

    def _split(self, obs: Any) -> Leaves:
        is_pair = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
        if is_pair and self._given.kind != "tuple" and not self._given.is_ragged:
            raise UsageError("this looks like reset()'s (obs, info). Pass the observation alone.")
        return values.split(None, self._given, obs)

    def _put(self, into: Leaves, obs: Any, stacks: Leaves | None) -> None:
        pairs = zip(self._split(obs), self._leaves, strict=True)
        leaves = tuple([values.conform(None, form[0], x, *form[1:])[None] for x, form in pairs])
        self._guard.check(leaves)
        leaves = self._stacker.push(stacks, leaves) if self._stacker else leaves
        for target, leaf in zip(into, leaves, strict=True):
            target[...] = leaf

    def _put_mask(self, into: Any, mask: Any, obs: Any, leaves: Leaves, goes_on: bool) -> bool:
        spec = self._spec
        if mask is None and spec.mask == "obs" and obs is not None:
            mask = obs[MASK_KEY]
        if mask is None:
            if spec.mask:
                self._all_legal.write(0, None, into, goes_on, leaves)
            return False
        if not spec.has_own_mask:
            raise UsageError(
                "this agent takes no masks, since it has masks=False, or data without masks. Load "
                "data with mask=True if every action in it was legal."
                if spec.action.choices
                else f"{spec.action} has no discrete choice to mask. Leave the mask out."
            )
        if not spec.dependent_mask and is_dependent(mask, spec.action):
            raise UsageError(
                "in this mask, one choice depends on another. Begin the run with masks='dependent'."
            )
        self._masks.write(0, mask, into, goes_on, leaves)
        return True

    def action(self, action: Any, row: Row, layout: ActionLayout) -> Any:
        """One that was taken at that row, as [1, A] in the policy's units."""
        space, leaves = self._spec.action, []
        try:
            parts = space.flatten(action)
        except (KeyError, IndexError, TypeError):
            raise UsageError(f"{values.brief(action)} is no action of {space}.") from None
        for (path, leaf), part in zip(space.named_leaves, parts, strict=True):
            name = values.field("action", path)
            array = values.conform(None, name, part, leaf.shape, np.dtype(leaf.dtype))
            low, high = bounds(leaf)
            if not (np.isfinite(array) & (array >= low) & (array <= high)).all():
                raise Fault(None, f"{name} is {values.brief(part)}, outside {leaf}. Clip it.")
            leaves.append(array[None])
        if all(map(np.array_equal, leaves, layout.decode(row["action"]))):
            return row["action"]
        encoded = layout.encode(tuple(leaves))
        if self._spec.mask and not self._spec.mask_layout.allows(row["mask"], encoded).all():
            raise UsageError(f"the action {values.brief(action)} is one that its mask rules out.")
        return encoded

    def extras(self, info: Any) -> dict[str, float]:
        if info is not None and not isinstance(info, Mapping):
            raise UsageError(f"info is {values.brief(info)}. Give a dict.")
        return self._keys.read(None, info) if self._keys else {}
