"""The records that pass between envs, buffers and learners.

Legend: N envs, B batch, A action scalars, M mask entries, S recurrent state, W steps of a window.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from canter.core.specs import Leaves


@dataclass(frozen=True, slots=True)
class Episode:
    """One finished episode, with its return in the env's own units."""

    env: int
    total_reward: float
    length: int
    seed: int | None = None
    info: Mapping[str, float] = field(default_factory=dict)
    """``is_success`` and the entries named by ``info_keys``, from the episode's last step."""
    capped: bool = False
    """Whether evaluation cut the episode off at its step cap."""
    transitions: Mapping[str, Any] | None = None
    """Every step, in the env's layout, where an evaluation was asked to keep them."""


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
    state: Leaves = ()  # two of [N, S]: a recurrent policy's state before it saw obs, and after
    alive: Any = None  # [N] bool: false in a row where nothing acted; None for all


class Window(NamedTuple):
    """Consecutive steps of several envs, for a recurrent network to run through."""

    state: Any  # [W, sequences, S] as it was while acting, before each step
    first: Any  # [W, sequences] whether the step began an episode
    live: Any  # [W, sequences] false for padding, and where nothing acted
    obs: Leaves = ()  # [W * sequences, ...]
    burn_in: int = 0  # the steps at the start that only warm the state up
    last: Any = None  # [B] the step, in W * sequences, that each transition's next_obs follows


class Batch(NamedTuple):
    """Sampled transitions as tensors. A target is ``reward + discount * value(next_obs)``."""

    obs: Leaves  # [B, ...] as the env gave them
    action: Any  # [B, A] in the policy's units
    reward: Any  # [B] discounted over up to n steps
    next_obs: Leaves  # [B, ...] after those steps
    discount: Any  # [B] gamma ** steps, or 0 after a termination
    mask: Any = None  # [B, M]
    next_mask: Any = None  # [B, M]
    window: Window | None = None  # where the transitions are sequences, one step after another
    weight: Any = None  # [B] of each transition in a loss; None for all 1
    error: Any = None  # [B] where a loss leaves each transition's error, for prioritised replay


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
