"""The records that pass between envs, buffers and learners.

Legend: N envs, B batch, A action scalars, M mask entries, S recurrent state, W steps of a window,
Q its sequences, K steps of a block.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from canter.core.errors import UsageError
from canter.core.spaces import Leaves

TEACHER = "teacher"
"""The column [B, A] of a teacher's actions, with bounded ones from -1 to 1."""


@dataclass(frozen=True, slots=True)
class Episode:
    """One finished episode, with its return in the env's own units."""

    env: int
    total_reward: float
    length: int
    seed: int | None = None
    info: Mapping[str, float] = field(default_factory=dict)
    """``is_success`` and the ``info_keys`` at its last step, and the sums of its step keys."""
    capped: bool = False
    """Whether evaluation cut the episode off at its step cap."""
    transitions: Mapping[str, Any] | None = None
    """Every step, in the env's layout, where an evaluation was asked to keep them."""
    summed: tuple[str, ...] = ()
    """The sums in ``info`` whose step keys its envs had given by its end."""


@dataclass(slots=True)
class Transition:
    """One step of every env. Its arrays are only valid until the envs step again."""

    obs: Leaves  # [N, ...]
    action: Leaves  # [N, ...] in the env's units
    reward: Any  # [N] float
    next_obs: Leaves  # [N, ...] the true final observation where an episode ended
    terminated: Any  # [N] bool
    truncated: Any  # [N] bool
    mask: Any = None  # [N, M] bool: the legal actions at obs
    next_mask: Any = None  # [N, M] bool: the legal actions at next_obs
    episodes: Sequence[Episode] = ()  # one for each env whose episode ended, by env index
    alive: Any = None  # [N] bool: false in a row where nothing acted; None for all
    extras: Mapping[str, Any] = field(default_factory=dict)
    """The step keys, as floats [N], or in a game [N, agents]. 0 where an info lacks one.

    A key that a pattern matches is there from the step at which some env first gives it.
    """


class Decision(NamedTuple):
    """What one learner's policy made of a step, for its C rows: the envs, or its agents in each."""

    action: Any  # [C, A] in the policy's units
    state: Leaves = ()  # two of [C, S]: a recurrent policy's state before it saw obs, and after
    log_prob: Any = None  # [C] where the learner will have moved on by the time that it sees this
    acting: Any = None  # [C] bool: in a game, whose turn it was


@dataclass(slots=True)
class Block:
    """Consecutive steps, in each of which every env acted. The columns are a ``Transition``'s.

    They are arrays or tensors [K, N, ...], and so are those of the decisions that go with it. Only
    the first ``count`` rows hold steps, so that one block can be filled again and again.
    """

    count: int
    obs: Leaves
    action: Leaves  # a buffer does not read it
    reward: Any
    next_obs: Leaves
    terminated: Any
    truncated: Any
    mask: Any = None
    next_mask: Any = None
    episodes: Mapping[int, Sequence[Episode]] = field(default_factory=dict)
    """Those that ended at each row that has any, in the order of the rows and then of the envs."""
    extras: Mapping[str, Any] = field(default_factory=dict)

    def steps(self, decisions: Sequence[Decision]) -> Iterator[tuple[Transition, list[Decision]]]:
        """One at a time."""
        columns = [self.obs, self.action, self.reward, self.next_obs, self.terminated]
        columns += [self.truncated, self.mask, self.next_mask]
        for row in range(self.count):
            extras = {name: x[row] for name, x in self.extras.items()}
            own = [_row_of(x, row) for x in columns]
            step = Transition(*own, self.episodes.get(row, ()), None, extras)  # type: ignore[call-arg]
            yield step, [Decision(*[_row_of(x, row) for x in each]) for each in decisions]


def _row_of(column: Any, row: int) -> Any:
    if type(column) is tuple:
        return tuple([leaf[row] for leaf in column])
    return None if column is None else column[row]


class Window(NamedTuple):
    """Q sequences of consecutive steps, for a memory to run through."""

    obs: Leaves  # [W * Q, ...]
    action: Any  # [W * Q, A] in the policy's units
    reward: Any  # [W * Q] the env's own
    first: Any  # [W, Q] whether an episode begins at that step, or at the next live one
    live: Any  # [W, Q] false for padding, and where nothing acted
    state: Any = None  # [Q, S] the policy's before the first live step, where that was kept
    burn_in: int = 0  # the steps at the start that only warm the state up
    last: Any = None  # [B] among the rows after those, the one that each next_obs follows


class InWindow(tuple[Any, ...]):
    """The leaves of a batch's obs or next_obs, which take their window along to the networks."""

    window: Window
    is_next: bool

    @classmethod
    def of(cls, leaves: Leaves, window: Window, is_next: bool = False) -> "InWindow":
        placed = cls(leaves)
        placed.window, placed.is_next = window, is_next
        return placed


class Extras(dict[str, Any]):
    """Extra columns by name. One that it lacks is an error that says how to get it."""

    def __missing__(self, name: str) -> Any:
        raise _NoSuchColumn(
            f"there is no extra column {name!r}, only {list(self)}. Name it in step_keys, in full "
            "if it is rare. Any data must have been recorded or loaded with that key too."
        )


class _NoSuchColumn(UsageError, KeyError):
    __str__ = Exception.__str__  # a KeyError's would quote the message


class _Column:
    """One of a batch's usual columns, as an attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "Batch | None", owner: type) -> Any:
        return None if batch is None else batch.get(self._name)


class Batch(dict[str, Any]):
    """Rows of a rollout, a replay or a dataset, as named columns. One that is absent is ``None``.

    A target is ``reward + discount * value(next_obs)``. With a memory, the rows are the steps of
    sequences: all their first steps, then all their second, and so on.
    """

    obs = _Column()  # leaves of [B, ...], as the env gave them
    action = _Column()  # [B, A] in the policy's units
    reward = _Column()  # [B] discounted over up to n steps
    next_obs = _Column()  # after those steps
    discount = _Column()  # [B] gamma ** steps, or 0 after a termination
    mask = _Column()  # [B, M]
    next_mask = _Column()  # [B, M]
    window = _Column()  # with a memory, the Window that the rows lie in
    weight = _Column()  # [B] in a minibatch of a rollout: sums to 1, and is 0 in the padding
    importance = _Column()  # [B] in a batch of a replay: a factor on each row's loss
    error = _Column()  # [B] where a loss leaves each row's error, for priorities

    @property
    def extras(self) -> Mapping[str, Any]:
        """[B] each: the step keys, and the columns that the learner's ``relabel`` has added."""
        return Extras(self.get("extras") or ())

    def replace(self, **columns: Any) -> "Batch":
        return Batch(self, **columns)

    def within(self, window: Window) -> "Batch":
        """The same rows, as the steps of that window that follow its burn-in."""
        placed = self.replace(window=window, obs=InWindow.of(self.obs, window))
        if self.next_obs is not None:
            placed["next_obs"] = InWindow.of(self.next_obs, window, is_next=True)
        return placed

    def mean(self, values: Any) -> Any:
        """Of ``values`` [..., B] over the rows, each as much as it counts."""
        if self.weight is not None:
            return (self.weight * values).sum(-1)
        return (values if self.importance is None else self.importance * values).mean(-1)


def each_array(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """``function`` of each array in a tree, and of those at its place in ``others``."""
    if isinstance(tree, dict):
        return {key: each_array(function, x, *(y[key] for y in others)) for key, x in tree.items()}
    if isinstance(tree, tuple | list):
        parts = [each_array(function, *each) for each in zip(tree, *others, strict=True)]
        return Decision(*parts) if isinstance(tree, Decision) else type(tree)(parts)
    return None if tree is None else function(tree, *others)


def host_copy(array: Any) -> Any:
    """Of a NumPy array or a tensor, as the former."""
    return (array if isinstance(array, np.ndarray) else array.numpy(force=True)).copy()


class Source:
    """Long-lived tensors, and a pure function that reads a batch out of them."""

    def __init__(self, tables: Any, read: Callable[..., Any]) -> None:
        self.tables = tables
        self.read = read


class Draw(NamedTuple):
    """A batch that is chosen but not yet gathered, so that an update can gather it in its graph."""

    source: Source
    arguments: tuple[Any, ...]

    def gather(self) -> Any:
        return self.source.read(self.source.tables, *self.arguments)


class Draws:
    """An iterator of draws from one source. Each of the ``arguments`` has a row for each draw."""

    def __init__(self, source: Source, arguments: tuple[Any, ...]) -> None:
        self.source, self.arguments = source, arguments
        self._taken = 0

    def __iter__(self) -> "Draws":
        return self

    def __next__(self) -> Draw:
        if (taken := self._taken) == len(self.arguments[0]):
            raise StopIteration
        self._taken += 1
        return Draw(self.source, tuple([rows[taken] for rows in self.arguments]))

    def rest(self) -> list[Any]:
        """The arguments of those that are yet to come, which this then no longer gives."""
        taken, self._taken = self._taken, len(self.arguments[0])
        return [rows[taken:] for rows in self.arguments]
