"""The learners of a game, as the one learner that a trainer and a ``Run`` know."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn

from canter.core.errors import UsageError, unknown
from canter.core.specs import EnvSpec, Game, listed
from canter.engine import Engine
from canter.engine.backends import BACKENDS
from canter.multiagent.agent_rows import TeamView
from canter.multiagent.central_critic import AGENT, OWN, STATE
from canter.multiagent.critic_inputs import CriticInputs
from canter.multiagent.policy import MultiAgentPolicy, Role
from canter.multiagent.rivalry import Usual
from canter.policies.protocols import Algorithm


def by_learner(metrics: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """With several learners, each one's metrics end in its name."""
    return {
        f"{key}/{name}" if len(metrics) > 1 else key: value
        for name, own in metrics.items()
        for key, value in own.items()
    }


class Engines(Engine):
    """Answers for all learners' engines, which share the run's clock."""

    def __init__(self, engines: Mapping[str, Engine]) -> None:
        super().__init__(compile=False, _clock=next(iter(engines.values())).clock)
        self._engines = dict(engines)

    @property
    def backend(self) -> str:
        return min((engine.backend for engine in self._engines.values()), key=BACKENDS.index)

    @property
    def updates(self) -> int:
        return sum(engine.updates for engine in self._engines.values())

    def align(self) -> None:
        for engine in self._engines.values():
            engine.align()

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


@dataclass(frozen=True)
class Member:
    """One learner of a game, and the roles that it learns. A ``team`` learns as one."""

    name: str
    algorithm: Algorithm
    spec: EnvSpec
    learner: Any
    roles: Sequence[Role] = ()
    team: Game | None = None
    usual: Usual | None = None
    """For a team that random play could not confirm."""

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(agent for role in self.roles for agent in role.agents)


class MultiAgentLearner(nn.Module):
    """``learner[agent]`` is that agent's own learner."""

    def __init__(
        self, options: Algorithm, game: Game, members: Sequence[Member], fixed: Sequence[Role]
    ) -> None:
        super().__init__()
        self.options, self._game = options, game
        self._by_agent = {agent: member for member in members for agent in member.agents}
        self.members = nn.ModuleList(member.learner for member in members)
        self.engine = Engines({member.name: member.learner.engine for member in members})
        roles = [role for member in members for role in member.roles]
        self.policy = MultiAgentPolicy([*roles, *fixed], self.engine.clock)

    def __getitem__(self, agent: Any) -> Any:
        return self._member(str(agent)).learner

    def value(self, obs: Any, mask: Any = None, *, agent: Any = None, state: Any = None) -> float:
        """The critic's estimate for ``agent``, or under VDN and QMIX for its team.

        ``obs`` is the agent's own observation, or a dict of all agents' by name. A central critic
        needs ``state``, or in a game that has none, that dict.
        """
        name = None if agent is None else str(agent)
        given = CriticInputs(self._game, obs, mask, state)
        owners = {id(self._by_agent.get(each)) for each in given.by_agent}
        whose = next(iter(given.by_agent)) if name is None and len(owners) == 1 else name
        member = self._member(whose)
        if member.team:
            if not given.by_agent:
                raise UsageError(
                    f"{type(member.algorithm).__name__} values the team as a whole. Pass the "
                    "observations of all agents that are present, as a dict by name."
                )
            scene = TeamView(self._game, member.team)(given.scene(member.team.state is not None))
            return member.learner.value(tuple(leaf[0] for leaf in member.team.join(scene)))
        if given.by_agent:
            if name not in given.by_agent:
                raise UsageError(f"pass agent=, one of {listed(list(given.by_agent))}.")
            obs = given.by_agent[name]
        mask = given.mask_of(name or member.agents[0], obs)
        obs = member.roles[0].seen(obs, name)
        if member.algorithm.needs.view == "central":
            which = member.agents.index(name) if name else 0
            obs = {OWN: obs, STATE: given.overview(), AGENT: which}
        return member.learner.value(obs, mask=mask)

    def _member(self, agent: str | None) -> Member:
        if agent is None:
            if len(self.members) > 1:
                names = listed(list(self._by_agent))
                raise UsageError(f"the agents have different critics. Pass agent=, one of {names}.")
            agent = next(iter(self._by_agent))
        if agent not in self._by_agent:
            raise unknown("learning agent", agent, self._by_agent)
        return self._by_agent[agent]
