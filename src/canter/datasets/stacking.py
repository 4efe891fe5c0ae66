"""A dataset's rows as an env with ``frame_stack`` would have shown them.

Legend: D rows, G agents of one group (1 without a game), F frames.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.errors import UsageError
from canter.core.frames import has_channels_first, is_stacked, stacked_space
from canter.core.spaces import Leaves, Space
from canter.core.specs import EnvSpec
from canter.datasets.columns import Picked, by_agent
from canter.datasets.transitions import Transitions, ordered_rows, with_order
from canter.datasets.validation import as_count

Links = NDArray[np.intp]
"""For each frame, the row of ``obs`` that holds the one before it, or -1 if it is the first."""


@dataclass(frozen=True, eq=False)
class _Stacks:
    """Stacks of frames, oldest first, which are gathered only when ``Picked`` reads them."""

    newest: Any
    newest_links: Links
    older: Any
    older_links: Links
    frames: int
    channels_first: bool
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.newest.dtype, self.older.dtype)

    def __len__(self) -> int:
        return len(self.newest)

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        flat = np.ravel(rows)
        frames, before = [self.newest[flat]], self.newest_links[flat]
        for _ in range(self.frames - 1):
            frame, is_first = self.older[before], before < 0
            frame[is_first] = frames[0][is_first]
            frames.insert(0, frame)
            before = np.where(is_first, -1, self.older_links[before])
        if self.channels_first:
            frames = [np.moveaxis(frame, 1, -1) for frame in frames]
        stacks = np.empty((len(flat), self.frames, *frames[0].shape[1:]), self.dtype)
        return np.stack(frames, 1, stacks).reshape(*np.shape(rows), *self.shape[1:])

    def reshape(self, shape: tuple[int, ...]) -> "_Stacks":
        return replace(self, shape=shape)


def lacking_frames(ours: EnvSpec, spec: EnvSpec) -> int:
    """The number of frames that ``spec`` stacks, if ``ours`` has them singly. Otherwise 1."""
    if bool(ours.game) != bool(spec.game):
        return 1
    if ours.game and spec.game:
        ours, spec = ours.game.groups[0].spec, spec.game.groups[0].spec
    sizes = {path: leaf.size for path, leaf in ours.obs.named_leaves}
    for path, leaf in spec.obs.named_leaves:
        found = [sizes[path]] if path in sizes else sizes.values()  # the env may show one part
        if leaf.size // leaf.frames in found and leaf.size not in found:
            return leaf.frames
    return 1


def stacked(dataset: Transitions, frames: int) -> Transitions:
    if (frames := as_count(frames, "frames") or 1) == 1:
        return dataset
    dataset, spec = with_order(dataset), dataset.spec
    _require_sequences(dataset)
    order, rows = ordered_rows(dataset), dataset.in_order
    # The next observation of an incomplete row may be the first of another episode.
    breaks = (rows.ends | rows.flag("incomplete"))[:, None]
    if spec.game is None:
        always = np.ones_like(breaks)
        links = _links(order, breaks, always, always, ~always)
        obs, after = _leaves(spec.obs, frames, dataset.obs, dataset.next_obs, links)
        spec = replace(spec, obs=stacked_space(spec.obs, frames))
        return replace(dataset, spec=spec, obs=obs, next_obs=after)
    dataset.require_transitions("stacking the frames of a game")
    game, groups, stacks = spec.game, [], []
    now, then = game.split(dataset.obs), game.split(dataset.next_obs or ())
    acting, shown = now.acting[order], then.acting[order]
    ended = then.terminated[order] | then.truncated[order]
    for group, *observed in zip(game.groups, now.obs, then.obs, strict=True):
        own = np.isin(game.agents, group.agents)
        links = _links(order, breaks, acting[:, own], (shown | ended)[:, own], ended[:, own])
        obs, after = (tuple(map(by_agent, leaves)) for leaves in observed)
        cells = np.arange(len(obs[0])).reshape(len(dataset), -1)
        both = _leaves(group.spec.obs, frames, obs, after, links)
        stacks.append([tuple(Picked(x, cells) for x in leaves) for leaves in both])
        space = stacked_space(group.spec.obs, frames)
        groups.append(replace(group, spec=replace(group.spec, obs=space)))
    game = replace(game, groups=tuple(groups))
    return replace(
        dataset,
        spec=replace(spec, obs=game.obs, game=game),
        obs=game.join(now._replace(obs=[x for x, _ in stacks])),
        next_obs=game.join(then._replace(obs=[x for _, x in stacks])),
    )


def _require_sequences(dataset: Transitions) -> None:
    name, game = dataset.origin.name, dataset.spec.game
    space = (game.groups[0].spec if game else dataset.spec).obs
    if (already := max(leaf.frames for leaf in space.leaves)) > 1:
        raise UsageError(f"{name} stacks {already} frames already. Use it with that frame_stack.")
    if "next_obs" in dataset.doubts:
        raise UsageError(f"{dataset.doubts['next_obs']}.")
    marks = dataset.next_obs, dataset.terminated, dataset.truncated, dataset.done
    if all(mark is None for mark in marks):
        raise UsageError(
            f"{name} does not say where its episodes end, so a stack of frames could reach across "
            "two. Give it terminated, truncated or next_obs."
        )
    if dataset.in_order.is_shuffled:
        raise UsageError(
            f"the rows of {name} do not follow one another, so their earlier frames are unknown. "
            "Put them in order, or load them with episode= and step=."
        )


def _links(order: Any, breaks: Any, acting: Any, shown: Any, ended: Any) -> tuple[Links, Links]:
    """Those of ``obs`` and of ``next_obs`` [D * G], from flags [D, G] of the rows in ``order``.

    An agent's stack moves on when it is ``shown`` an observation, and else stays as it was.
    """

    def shifted(links: Links, starts: Any) -> Links:
        return np.where(np.roll(starts, 1, 0), -1, np.roll(links, 1, 0))

    rows, count = np.arange(len(order))[:, None], acting.shape[1]
    lives = np.maximum.accumulate(np.roll(breaks | ended, 1, 0) * rows)
    move = np.maximum.accumulate(np.where(acting, rows, -1))
    move[move < lives] = -1
    unmoved = np.take_along_axis(shifted(move, breaks | ended), move, 0)
    after = np.where(shown | (move < 0), move, unmoved)
    after = np.where(after < 0, -1, order[after] * count + np.arange(count))
    back = np.argsort(order)
    return shifted(after, breaks)[back].ravel(), after[back].ravel()


def _leaves(
    space: Space, frames: int, obs: Leaves, next_obs: Leaves | None, links: tuple[Links, Links]
) -> tuple[Leaves, Any]:
    rows, wanted = np.arange(len(obs[0])), stacked_space(space, frames).leaves

    def stacks(newest: Leaves, own: Links) -> Leaves:
        leaves = []
        for (path, leaf), whole, x, older in zip(
            space.named_leaves, wanted, newest, obs, strict=True
        ):
            shape = (len(rows), *whole.shape)
            column = _Stacks(x, own, older, links[0], frames, has_channels_first(leaf), shape)
            leaves.append(Picked(column, rows) if is_stacked(path, leaf) else x)
        return tuple(leaves)

    return stacks(obs, links[0]), next_obs and stacks(next_obs, links[1])
