"""The interfaces at which Canter's layers meet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from canter.core.batches import Block, Decision, Transition
from canter.core.schedules import Clock
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec

State = dict[str, Any]
"""Nested dicts and lists of JSON values and arrays: what a checkpoint can hold."""
SIGNALS = "_signals"
"""The name of a learner's part that holds its learned rewards, limits and imitation."""


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> Any: ...


class Envs(Protocol):
    """A run's envs, in this process or in another."""

    spec: EnvSpec
    source: Any

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each env, or read an attribute."""

    def set_attr(self, name: str, value: Any) -> None: ...

    def close(self) -> None: ...


class VectorEnv(Envs, Stateful, Protocol):
    """Envs that step together and start their next episodes by themselves."""

    @property
    def obs(self) -> Leaves:
        """[N, ...] What to act on next. After an episode's end, the first of the new episode."""

    @property
    def mask(self) -> Any:
        """[N, M] The legal actions at ``obs``, or ``None``."""

    def reset(self) -> None:
        """Abandon the episodes in progress and begin the next ones."""

    def take_back(self) -> bool:
        """From an evaluation that has borrowed them. If this is false, ``reset`` has to follow."""

    def metrics(self) -> dict[str, float]:
        """What the envs have logged since the last call."""

    def step(self, action: Leaves) -> Transition:
        """Step every env. If this raises, ``state_dict`` still describes the step before."""

    def load_state_dict(self, state: State) -> list[str]:
        """Restore the episodes in progress. Returns the reasons why that was not exact, if any."""


class Actor(Stateful, Protocol):
    """Chooses the envs' actions: one policy, or the controllers of all the agents of a game."""

    clock: Clock

    def start_round(self) -> None: ...

    def act(self, obs: Leaves, mask: Any, random_steps: Sequence[float]) -> Leaves:
        """The same again until it is observed. Each learner is random up to its given step."""

    def observe(self, step: Transition) -> Sequence[Decision]:
        """The envs have taken the action. Returns each learner's part in it."""

    def end_round(self) -> None:
        """The learners have updated."""

    def restart(self) -> None:
        """The episodes in progress were abandoned."""

    def view(self, learner: int, obs: Leaves, mask: Any) -> tuple[Any, Leaves, Any]:
        """That learner's policy, and the rows that it sees in the envs' observations and masks."""

    def metrics(self) -> dict[str, float]: ...


class Writer(Protocol):
    """Puts the envs' steps into one learner's buffer. For one agent, it is the buffer."""

    def add(self, step: Transition, decision: Decision, /) -> None: ...

    def cut(self) -> None:
        """The episodes in progress were abandoned."""

    def clear(self) -> None:
        """What has been added is used up."""

    def checkpoint_state(self) -> State: ...

    def load_checkpoint_state(self, state: State, /) -> None: ...


@runtime_checkable
class BlockWriter(Protocol):
    """A writer that can take many steps at once."""

    def add_block(self, block: Block, decision: Decision, /) -> None:
        """Has the effect of ``add`` on each of its steps."""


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
    transitions: bool = True
    """Whether it needs rewards and next observations, as all but cloning do."""
    view: Literal["own", "central", "team"] = "own"
    """What it learns from in a game: each agent's own steps, those with what a central critic
    sees, or the joint steps of a team. Only the first can do without a game."""
    state: bool = False
    """Whether it uses a game's global state."""
    imitates: bool = True
    """Whether its policy takes gradient steps, to whose loss that of imitation can be added."""

    @property
    def offline(self) -> bool:
        return not self.n_envs
