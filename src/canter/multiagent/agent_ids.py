"""For a policy that agents share, and that is told which of them it plays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from canter.core.errors import UsageError
from canter.core.spaces import AGENT_ID, Space
from canter.core.specs import AgentGroup, EnvSpec, listed

OWN = "obs"


def telling(spec: EnvSpec, agents: Sequence[str]) -> EnvSpec:
    """Its observation gains the last key ``agent_id``. One that is no dict goes under ``obs``."""
    if not agents:
        return spec
    if not _is_dict(spec.obs):
        inside = tuple(each.under(OWN) for each in spec.entities)
        spec = replace(spec, obs=Space("dict", children={OWN: spec.obs}), entities=inside)
    if AGENT_ID in spec.obs.children:
        raise UsageError(f"the observation has an {AGENT_ID!r} already. Leave agent_id out.")
    which = Space("discrete", (), "int64", 0, len(agents) - 1)
    obs = Space("dict", children={**spec.obs.children, AGENT_ID: which})
    return replace(spec, obs=obs, told_agents=tuple(agents))


def as_learned(group: AgentGroup, agent_id: bool) -> AgentGroup:
    """With the spec that its policy gets. An agent that has one to itself is told nothing."""
    told = group.agents if agent_id and group.agents[1:] else ()
    return AgentGroup(group.agents, telling(group.spec, told))


def agent_number(told: Sequence[str], agent: Any) -> int:
    if str(agent) not in told:
        advice = "Pass agent=, one of them" if agent is None else f"It cannot play {agent!r}"
        raise UsageError(f"this policy is told which of {listed(told)} it plays. {advice}.")
    return told.index(str(agent))


def with_agent_id(player: EnvSpec, env: EnvSpec, obs: Any, agent: Any) -> Any:
    """One agent's observation in that ``env``, or a batch of them, as its ``player`` takes it."""
    if not player.told_agents:
        return obs
    own = dict(obs) if _is_dict(env.obs) and isinstance(obs, Mapping) else {OWN: obs}
    return {**own, AGENT_ID: agent_number(player.told_agents, agent)}


def _is_dict(obs: Space) -> bool:
    return obs.kind == "dict" and not obs.is_ragged
