"""The learners of a game, as the one learner that a trainer and a ``Run`` know."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from canter.core.errors import UsageError, unknown
from canter.core.specs import Game, listed
from canter.engine import Engine
from canter.engine.backends import BACKENDS
from canter.multiagent.critic_inputs import Views
from canter.multiagent.policy import MultiAgentPolicy, Role
from canter.multiagent.transitions import Students


def by_learner(metrics: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """With several learners, each one's metrics end in its name."""
    return {
        f"{key}/{name}" if len(metrics) > 1 else key: value
        for name, own in metrics.items()
        for key, value in own.items()
    }


class Engines(Engine):
    """Keeps the run's clock, and answers for all learners' engines."""

    def __init__(self, engines: Mapping[str, Engine], steps: int | None) -> None:
        super().__init__(compile=False, steps=steps)
        self._engines = dict(engines)

    @property
    def backend(self) -> str:
        return min((engine.backend for engine in self._engines.values()), key=BACKENDS.index)

    @property
    def updates(self) -> int:
        return sum(engine.updates for engine in self._engines.values())

    def advance(self, steps: int) -> None:
        self.clock.step += steps
        for engine in self._engines.values():
            engine.clock.step = self.clock.step

    def metrics(self) -> dict[str, float]:
        for engine in self._engines.values():
            engine.diagnostics.check()
        return by_learner({name: engine.metrics() for name, engine in self._engines.items()})

    def check_finite(self) -> None:
        for engine in self._engines.values():
            engine.check_finite()

    def check_wiring(self, quickly: bool = False) -> None:
        for engine in self._engines.values():
            engine.check_wiring(quickly)

    def shared_randomness(self, name: str) -> AbstractContextManager[None]:
        return next(iter(self._engines.values())).shared_randomness(name)


class MultiAgentLearner(nn.Module):
    """``learner[agent]`` is that agent's own learner."""

    def __init__(
        self, options: Any, game: Game, students: Students, fixed: Sequence[Role], steps: int | None
    ) -> None:
        super().__init__()
        self.options, self._game = options, game
        self._students = {agent: student for student in students for agent in student.agents}
        self.members = nn.ModuleList(student.learner for student in students)
        self.engine = Engines({each.name: each.learner.engine for each in students}, steps)
        roles = [role for student in students for role in student.roles]
        self.policy = MultiAgentPolicy([*roles, *fixed], self.engine.clock)

    def __getitem__(self, agent: Any) -> Any:
        return self._student(str(agent)).learner

    def value(self, obs: Any, mask: Any = None, *, agent: Any = None, state: Any = None) -> float:
        """The critic's estimate for ``agent``, or under VDN and QMIX for its team.

        ``obs`` is the agent's own observation, or a dict of all agents' by name. A central critic
        needs ``state``, or in a game that has none, that dict.
        """
        name = None if agent is None else str(agent)
        views = Views(self._game, obs, mask, state)
        owners = {self._students.get(each) for each in views.by_agent}
        whose = next(iter(views.by_agent)) if name is None and len(owners) == 1 else name
        return self._student(whose).value(obs, name, views)

    def _student(self, agent: str | None) -> Any:
        if agent is None:
            if len(self.members) > 1:
                names = listed(list(self._students))
                raise UsageError(f"the agents have different critics. Pass agent=, one of {names}.")
            agent = next(iter(self._students))
        if agent not in self._students:
            raise unknown("learning agent", agent, self._students)
        return self._students[agent]
