"""Action masks: where an env keeps them, and their one flat form."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from canter.core.protocols import VectorEnv
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import Game, MaskSource
from canter.envs.faults import Fault
from canter.envs.values import as_array, brief, filler

METHOD = "action_masks"


def find_source(action: Space, obs: Space, has_method: bool, info: Any) -> MaskSource | None:
    if not action.choices:
        return None
    if has_method:
        return "method"
    if isinstance(info, Mapping) and info.get(MASK_KEY) is not None:
        return "info"
    return "obs" if obs.kind == "dict" and MASK_KEY in obs.children else None


def _joined(value: Any, action: Space) -> Any:
    """One row from a mask that may come in parts, as Gymnasium's ``sample(mask=)`` takes it."""
    if isinstance(value, Mapping):
        if action.kind != "dict":
            return None
        keys = [key for key, child in action.children.items() if child.choices]
        parts = [_joined(value.get(key), action[key]) for key in keys]
    elif (array := as_array(value)) is not None:
        return array.reshape(-1)
    elif isinstance(value, tuple | list | np.ndarray):
        children = action.children if action.kind == "tuple" else {}
        parts = [_joined(v, children.get(i, action)) for i, v in enumerate(value) if v is not None]
    else:
        return None
    return None if not parts or any(part is None for part in parts) else np.concatenate(parts)


class MaskReader:
    def __init__(self, action: Space) -> None:
        self._action = action
        self._size = sum(action.choices)
        self._starts = np.cumsum((0, *action.choices[:-1]))

    def write(self, env: int, value: Any, row: Any, live: bool) -> None:
        """Put a mask in ``row``. Once an episode has ended, a missing choice allows everything."""
        if value is None and not live:
            row[:] = True
            return
        flat = _joined(value, self._action)
        if flat is None or flat.size != self._size:
            found = f"is {brief(value)}" if flat is None else f"has {flat.size} entries"
            raise Fault(
                env,
                f"the action mask {found}, but {self._action} needs {self._size} entries at "
                "every step, one for each choice.",
            )
        if flat.dtype.kind in "fi" and not (flat >= 0).all():
            raise Fault(env, f"the action mask is {brief(value)}. Use 1 for legal and 0 for not.")
        row[:] = flat
        possible = np.logical_or.reduceat(row, self._starts)
        if 0 in possible.tobytes():
            if live:
                raise Fault(
                    env,
                    "the action mask leaves no legal action, but the episode has not ended. End "
                    "it there, or allow an action that does nothing.",
                )
            row |= np.repeat(~possible, self._action.choices)


def first_legal(action: Space, mask: Any, count: int) -> Leaves:
    """A batch of valid actions that obey ``mask``, for steps whose outcome is thrown away."""
    leaves = filler(action, count)
    if mask is not None:
        groups = iter(np.split(mask, np.cumsum(action.choices)[:-1], axis=1))
        for batch, leaf in zip(leaves, action.leaves, strict=True):
            if leaf.kind != "box":
                picks = np.stack([next(groups).argmax(1) for _ in leaf.choices], axis=1)
                batch[...] = picks.reshape(batch.shape) + leaf.low
    return leaves


def random_legal(space: Space, mask: Any, count: int, rng: np.random.Generator) -> Leaves:
    """A batch of random actions that obey ``mask``."""
    scores = rng.random((count, sum(space.choices))) + (0 if mask is None else mask)
    groups = iter(np.split(scores, np.cumsum(space.choices, dtype=int)[:-1], axis=1))
    leaves = []
    for leaf in space.leaves:
        shape = (count, *leaf.shape)
        if leaf.kind == "box":
            low = np.where(leaf.low > -1e30, leaf.low, np.minimum(leaf.high, 1) - 2)
            high = np.where(leaf.high < 1e30, leaf.high, np.maximum(low, -1) + 2)
            leaves.append(rng.uniform(low, high, shape).astype(leaf.dtype))
        else:
            picks = np.stack([next(groups).argmax(1) for _ in leaf.choices], axis=1)
            leaves.append((picks.reshape(shape) + leaf.low).astype(leaf.dtype))
    return tuple(leaves)


def random_action(envs: VectorEnv, rng: np.random.Generator) -> Leaves:
    spec, choose = envs.spec, partial(random_legal, rng=rng)
    if spec.game:
        return joint_action(spec.game, envs.obs, choose)
    return choose(spec.action, None if envs.mask is None else as_array(envs.mask), spec.n_envs)


def joint_action(game: Game, obs: Leaves, choose: Callable[[Space, Any, int], Leaves]) -> Leaves:
    """A game's action, where ``choose(space, mask, count)`` gives that of a batch of agents."""
    leaves, n_envs = [], len(obs[0])
    for group, mask in zip(game.groups, game.split(obs).mask, strict=True):
        count = n_envs * len(group.agents)
        chosen = choose(group.spec.action, mask if mask is None else mask.reshape(count, -1), count)
        leaves += [batch.reshape(n_envs, -1, *batch.shape[1:]) for batch in chosen]
    return tuple(leaves)
