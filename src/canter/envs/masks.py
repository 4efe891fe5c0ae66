"""Action masks: where an env keeps them, how they are read, and actions that obey them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from canter.core.errors import notice
from canter.core.masks import MaskLayout, axes_of_parts, combinations_in, parts_of, unravelled
from canter.core.protocols import VectorEnv
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import EnvSpec, Game, MaskSource
from canter.envs.faults import Fault
from canter.envs.values import as_array, brief, filler

METHOD = "action_masks"
DEPENDENT_FORM = ". Where one depends on another, give a table with an axis for each, from reset on"


def find_source(action: Space, obs: Space, has_method: bool, info: Any) -> MaskSource | None:
    if not action.choices:
        return None
    if has_method:
        return "method"
    if isinstance(info, Mapping) and info.get(MASK_KEY) is not None:
        return "info"
    return "obs" if obs.kind == "dict" and MASK_KEY in obs.children else None


def _arrays(value: Any, action: Space) -> list[Any] | None:
    """The parts of one env's mask, or ``None`` if any is not numbers."""
    parts = [as_array(part) for part in parts_of(value, action)]
    return None if not parts or any(part is None for part in parts) else parts


def is_dependent(value: Any, action: Space) -> bool:
    """Whether, in one env's mask, the values that a choice may take depend on another's."""
    parts = _arrays(value, action) if action.choices[1:] else None
    shapes, own_form = [part.shape for part in parts or ()], (MaskLayout(action, True).size,)
    return bool(shapes) and (shapes == [own_form] or bool(axes_of_parts(shapes, action)))


def say_if_ambiguous(value: Any, action: Space, said: set[str]) -> None:
    """Only two choices of two values have as many combinations as values."""
    if action.choices == getattr(value, "shape", None) == (2, 2) and METHOD not in said:
        said.add(METHOD)
        notice(
            "the 2×2 action mask is read as a row for each choice. If it is a table of the legal "
            "pairs, give (table.any(1), table) in its place."
        )


class MaskReader:
    def __init__(self, spec: EnvSpec) -> None:
        self._layout, self._is_given = spec.mask_layout, spec.mask != "present"
        self._starts = np.cumsum((0, *spec.action.choices[:-1]))

    def write(self, env: int, value: Any, row: Any, live: bool, obs: Leaves) -> None:
        """Put a mask in ``row``. Once an episode has ended, a missing choice allows everything.

        ``obs`` holds that env's leaves, which say what rows there are to pick.
        """
        layout = self._layout
        row[:] = self._flat(env, value) if self._is_given and (live or value is not None) else True
        if layout.reads_obs:
            row[:] = layout.among_present(row[None], obs)[0]
        if 0 in np.logical_or.reduceat(row[: layout.values], self._starts).tobytes():
            if live:
                raise no_legal_action(env, layout)
            row[:] = layout.at_the_end(row[None])[0]

    def _flat(self, env: int, value: Any) -> Any:
        layout, parts = self._layout, _arrays(value, self._layout.action)
        flat = None if parts is None else layout.flat([(part != 0)[None] for part in parts])
        if flat is None:
            found = f"has {sum(x.size for x in parts)} entries" if parts else f"is {brief(value)}"
            raise Fault(
                env,
                f"the action mask {found}, but {layout.action} needs {layout.values} entries at "
                f"every step, one for each choice{DEPENDENT_FORM * len(layout.choices[1:2])}.",
            )
        if any(part.dtype.kind in "fi" and not (part >= 0).all() for part in parts or ()):
            raise Fault(env, f"the action mask is {brief(value)}. Use 1 for legal and 0 for not.")
        return flat[0]


def no_legal_action(env: int, layout: MaskLayout) -> Fault:
    among = " among the rows that are present" * layout.reads_obs
    return Fault(
        env,
        f"the action mask leaves no legal action{among}, but the episode has not ended. End it "
        "there, or allow an action that does nothing.",
    )


def _best(space: Space, scores: Any) -> Iterator[Any]:
    """Each choice's value [B], by ``scores`` that are laid out as a mask is."""
    if (combinations := combinations_in(scores, space.choices)) is not None:
        return iter(unravelled(combinations.argmax(1), space.choices).T)
    groups = np.split(scores, np.cumsum(space.choices, dtype=int)[:-1], axis=1)
    return (group.argmax(1) for group in groups)


def first_legal(action: Space, mask: Any, count: int) -> Leaves:
    """A batch of valid actions that obey ``mask``, for steps whose outcome is thrown away."""
    leaves = filler(action, count)
    if mask is not None:
        values = _best(action, mask)
        for batch, leaf in zip(leaves, action.leaves, strict=True):
            if leaf.kind != "box":
                picks = np.stack([next(values) for _ in leaf.choices], axis=1)
                batch[...] = picks.reshape(batch.shape) + leaf.low
    return leaves


def random_legal(space: Space, mask: Any, count: int, rng: np.random.Generator) -> Leaves:
    """A batch of random actions that obey ``mask``."""
    size = sum(space.choices) if mask is None else mask.shape[1]
    values = _best(space, rng.random((count, size)) + (0 if mask is None else mask))
    leaves = []
    for leaf in space.leaves:
        shape = (count, *leaf.shape)
        if leaf.kind == "box":
            low = np.where(leaf.low > -1e30, leaf.low, np.minimum(leaf.high, 1) - 2)
            high = np.where(leaf.high < 1e30, leaf.high, np.maximum(low, -1) + 2)
            leaves.append(rng.uniform(low, high, shape).astype(leaf.dtype))
        else:
            picks = np.stack([next(values) for _ in leaf.choices], axis=1)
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
