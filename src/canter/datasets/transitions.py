"""The columns of logged transitions, and which rows make up an episode.

Legend: D transitions, K agents of a game, M mask entries.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from canter.core.errors import UsageError
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.datasets.columns import Picked, spans
from canter.datasets.validation import Origin

TREES = ("obs", "action", "next_obs")
FLAGS = ("terminated", "truncated", "cut", "done", "incomplete", "first")
ARRAYS = (
    *("reward", "terminated", "truncated", "mask", "next_mask", "cut"),
    *("done", "incomplete", "first", "final_reward", "order"),
)
_NEEDED = {"reward": "rewards", "next_obs": "next observations", "terminated": "terminations"}
_MOST_ENVS = 4096
_COMPARED = 512
"""Rows whose next observation is looked for among the rows after them."""


@dataclass(frozen=True, eq=False, repr=False)
class Transitions:
    """What the readers make and the views take, in the env's own layout and units."""

    spec: EnvSpec
    obs: Leaves  # [D, ...]
    action: Leaves  # [D, ...]
    reward: Any = None  # [D]
    next_obs: Leaves | None = None  # [D, ...]
    terminated: Any = None  # [D] bool
    truncated: Any = None  # [D] bool
    mask: Any = None  # [D, M] bool
    next_mask: Any = None  # [D, M] bool
    cut: Any = None  # [D] bool: the episode went on, but the next row is not its next step
    done: Any = None  # [D] bool: the episode ended, and nothing says whether it terminated
    incomplete: Any = None  # [D] bool: next_obs or next_mask only stands in for an unknown one
    first: Any = None  # [D] bool: an env's first row, though the row before ends no episode
    final_reward: Any = None  # [D]: the reward of the episode's last row, where that was dropped
    order: Any = None  # [D] the rows episode by episode, where they are interleaved
    extras: Mapping[str, Any] = field(default_factory=dict)
    """The step keys, sorted by name, as floats [D], or in a game [D, K]."""
    doubts: Mapping[str, str] = field(default_factory=dict)
    """By topic, what must be settled before values are learned, in the words of the refusal."""
    clip_actions: bool = False
    """Whether actions are clipped to an env's bounds, however far outside they lie."""
    all_legal: bool = False
    """Whether every action was legal wherever the log has no mask."""
    source: str | None = None
    """What ``load`` takes, with no options, to read these rows again."""
    origin: Origin = field(default_factory=Origin)

    def __len__(self) -> int:
        return len(self.obs[0])

    def columns(self) -> dict[str, Any]:
        """Every array that is present, with leaves and extras numbered: ``obs.0``, ``reward``..."""
        trees = {
            f"{name}.{i}": x for name in TREES for i, x in enumerate(getattr(self, name) or ())
        }
        plain = {name: x for name in ARRAYS if (x := getattr(self, name)) is not None}
        return trees | plain | {f"extras.{i}": x for i, x in enumerate(self.extras.values())}

    def pick(self, rows: NDArray[np.intp]) -> Self:
        """These rows. Columns of one scalar a row are small enough to copy."""
        changes: dict[str, Any] = {"extras": {name: x[rows] for name, x in self.extras.items()}}
        for name in (*TREES, *ARRAYS):
            if isinstance(column := getattr(self, name), tuple):
                changes[name] = tuple(Picked(leaf, rows) for leaf in column)
            elif column is not None:
                changes[name] = Picked(column, rows) if column.ndim > 1 else column[rows]
        changes["order"] = None
        return replace(self, **changes, origin=self.origin.pick(rows), source=None)

    def doubting(self, topic: str, reason: str) -> Self:
        return replace(self, doubts={topic: reason, **self.doubts})

    def sure_of(self, topic: str) -> Self:
        if topic not in self.doubts:
            return self
        return replace(self, doubts={key: x for key, x in self.doubts.items() if key != topic})

    def require_transitions(self, purpose: str = "learning values") -> None:
        """Refuse a dataset that is only good for cloning."""
        for reason in self.doubts.values():
            raise UsageError(f"{reason}.")
        missing = [f"{what} ({x})" for x, what in _NEEDED.items() if getattr(self, x) is None]
        if missing:
            raise UsageError(
                f"{self.origin.name} has no {' and no '.join(missing)}, which "
                f"{purpose} needs. Add them, or use BC, which needs only obs and action."
                + " If a log's episodes never terminate, load it with terminated=False."
                * (self.terminated is None)
                + " If its rows are in order, with_next_obs() takes each from the next."
                * (self.next_obs is None)
            )

    def flag(self, name: str) -> NDArray[np.bool_]:
        """[D] A column of flags, all false where the dataset has none."""
        column = getattr(self, name)
        return np.zeros(len(self), bool) if column is None else np.asarray(column)

    @property
    def finished(self) -> NDArray[np.bool_]:
        """[D] Whether the episode ended there, in any way."""
        return self.flag("terminated") | self.flag("truncated") | self.flag("done")

    @cached_property
    def ends(self) -> NDArray[np.bool_]:
        """[D] Whether the next row, if any, is something other than this episode's next step."""
        found = self.finished | self.flag("cut")
        found[-1] = True
        # Shuffled rows carry no flag, but they do not join up.
        for now, after in zip(self.obs, self.next_obs or (), strict=False):
            for span in spans(now):
                begins = now[span.start + 1 : span.stop + 1]
                rows = slice(span.start, span.start + len(begins))
                found[rows] |= (after[rows] != begins).any(tuple(range(1, now.ndim)))
        return found

    @property
    def begins(self) -> NDArray[np.bool_]:
        """[D] Whether the row is known to be the first of an episode."""
        return np.r_[True, self.finished[:-1]] | self.flag("first")

    @property
    def is_shuffled(self) -> bool:
        """Whether most rows lead neither to the next one nor to their episode's end."""
        breaks = self.ends & ~self.finished
        return bool(breaks[:-1].sum() > max((~self.ends).sum(), 1))

    @property
    def in_order(self) -> Self:
        """The same rows, episode by episode."""
        return self._reordered or self

    @cached_property
    def _reordered(self) -> Self | None:
        ordered = with_order(self)
        return None if ordered.order is None else ordered.pick(ordered.order)


_Rows = TypeVar("_Rows", bound=Transitions)


def ordered_rows(dataset: Transitions) -> NDArray[np.int64]:
    """The numbers of its rows [D], episode by episode."""
    return np.arange(len(dataset)) if dataset.order is None else dataset.order


def with_order(dataset: _Rows) -> _Rows:
    """With ``order``, if the next observations show that envs took turns to write a row."""
    if dataset.order is not None or (count := _count_envs(dataset)) == 1:
        return dataset
    return by_env(dataset, np.arange(len(dataset)) % count)


def by_env(dataset: _Rows, env: Any) -> _Rows:
    """With the rows of each env [D] one after another in ``order``."""
    order = np.argsort(env, kind="stable")
    changes = env[order][1:] != env[order][:-1]
    if not changes.any():
        return dataset
    cut, first = dataset.flag("cut").copy(), dataset.flag("first").copy()
    cut[order[:-1][changes]] = first[order[1:][changes]] = True
    return replace(dataset, order=order, cut=cut & ~dataset.finished, first=first)


def _count_envs(dataset: Transitions) -> int:
    """How many rows further on a row's next observation is found again."""
    rows = np.flatnonzero(~(dataset.finished | dataset.flag("cut"))[:_COMPARED])
    rows = rows[rows < len(dataset) - 1]
    if dataset.next_obs is None or not len(rows):
        return 1
    after = _digests(dataset.next_obs, dataset.obs, rows[-1] + 1)[rows]
    adjacent = (after == _digests(dataset.obs, dataset.obs, rows[-1] + 2)[rows + 1]).mean()
    if adjacent > 0.9:
        return 1
    now = _digests(dataset.obs, dataset.obs, _COMPARED + _MOST_ENVS)
    shares = [0.0]
    for count in range(1, min(_MOST_ENVS, len(dataset) // 2) + 1):
        inside = rows + count < len(now)
        shares.append((after[inside] == now[rows[inside] + count]).sum() / max(inside.sum(), 2))
    best = int(np.argmax(np.array(shares) >= max(shares) - 0.05))
    return best if shares[best] > max(adjacent + 0.1, 0.6) else 1


def _digests(leaves: Leaves, like: Leaves, count: int) -> NDArray[np.int64]:
    """A number for each of the first rows, the same where they are equal."""
    pairs = list(zip(leaves, like, strict=True))
    return np.array(
        [
            hash(tuple(np.asarray(x[row], y.dtype).tobytes() for x, y in pairs))
            for row in range(min(count, len(leaves[0])))
        ]
    )
