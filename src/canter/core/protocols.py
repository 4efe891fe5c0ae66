"""The interfaces at which Canter's layers meet."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from canter.core.batches import Transition
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec

State = dict[str, Any]
"""Nested dicts and lists of JSON values and arrays: what a checkpoint can hold."""


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> Any: ...


class VectorEnv(Stateful, Protocol):
    """Envs that step together and start their next episodes by themselves."""

    spec: EnvSpec

    @property
    def obs(self) -> Leaves:
        """[N, ...] What to act on next. After an episode's end, the first of the new episode."""

    @property
    def mask(self) -> Any:
        """[N, M] The legal actions at ``obs``, or ``None``."""

    def reset(self) -> None:
        """Abandon the episodes in progress and begin the next ones."""

    def step(self, action: Leaves) -> Transition:
        """Step every env. If this raises, ``state_dict`` still describes the step before."""

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each env, or read an attribute."""

    def set_attr(self, name: str, value: Any) -> None: ...

    def load_state_dict(self, state: State) -> list[str]:
        """Restore the episodes in progress. Returns the reasons why that was not exact, if any."""

    def close(self) -> None: ...


class History(Protocol):
    """Rows that are only ever appended and forgotten oldest first, so they save incrementally."""

    @property
    def span(self) -> tuple[int, int]:
        """The rows held, ``start`` to ``stop``, counted from the first that was ever appended."""

    def read(self, start: int, stop: int) -> dict[str, Any]:
        """Those rows, as NumPy arrays by column."""

    def write(self, start: int, rows: Mapping[str, Any]) -> None:
        """Put saved rows back. They come oldest first, and all lie within the saved span."""


class Logger(Protocol):
    """Receives a run's metrics. It may also have ``start(config, step)`` and ``close()``."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...


@dataclass(frozen=True)
class Needs:
    """What an algorithm asks of the run around it."""

    n_envs: int
    """How many envs, unless the run says. Offline, none."""
    takes_data: bool
    """Whether it can learn from steps that another policy took."""
    view: Literal["own", "central", "team"] = "own"
    """What it learns from in a game: each agent's own steps, those with what a central critic
    sees, or the joint steps of a team. Only the first can do without a game."""
    state: bool = False
    """Whether it uses a game's global state."""

    @property
    def offline(self) -> bool:
        return not self.n_envs
