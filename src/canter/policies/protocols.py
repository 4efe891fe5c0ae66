"""What the training loop asks of an algorithm, and of its learner."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol

from torch import nn

from canter.buffers.replay import ReplayBuffer
from canter.buffers.rollout import RolloutBuffer
from canter.core.protocols import Needs, State
from canter.core.rhythms import Rhythm
from canter.core.specs import EnvSpec
from canter.engine import Engine
from canter.policies.policy import Policy

Buffer = RolloutBuffer | ReplayBuffer


class Algorithm(Protocol):
    """A frozen dataclass of options."""

    needs: ClassVar[Needs]

    def build(self, spec: EnvSpec, seed: int = 0, **setup: Any) -> "Learner": ...

    def make_buffer(
        self, spec: EnvSpec, device: str = "cpu", env: Any = None, _spacing: int = 1
    ) -> Buffer: ...

    def rhythm(self, n_envs: int, ranks: int) -> Rhythm: ...

    def expected_updates(self, steps: int, agents: int) -> float:
        """Roughly, where that many ``agents`` fill one buffer at each step."""


class Learner(Protocol):
    """Networks and the rule that improves them, as an ``nn.Module``."""

    @property
    def options(self) -> Any:
        """The algorithm that built it, whose fields are its own."""

    @property
    def policy(self) -> Policy: ...

    @property
    def engine(self) -> Engine: ...

    def update(self, data: Any, /) -> None:
        """Learn from a buffer or dataset: one round on-policy, otherwise one gradient step."""

    def value(self, obs: Any, mask: Any = None) -> float:
        """The critic's estimate for one observation, in the env's reward units."""

    def modules(self) -> Iterator[nn.Module]: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> object: ...
