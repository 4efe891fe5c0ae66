"""What a learner needs to know of its envs. Several agents have one joint observation and action.

Legend: N envs, K agents, G agents of one group, M mask entries.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple

from canter.core.entities import Entities
from canter.core.entity_tables import EntityTable, find_tables, padded_for
from canter.core.masks import MaskLayout
from canter.core.spaces import Leaves, Space

MaskSource = Literal["method", "info", "obs", "present"]
"""With ``present`` the env has none, but rows that it lacks cannot be picked."""
RANDOM = "random"
"""The player that picks uniformly among the legal actions."""
SELF = "self"
"""The opponent that is the policy itself, which then scores the mean over all its agents."""


def is_random(player: Any) -> bool:
    return isinstance(player, str) and player == RANDOM


@dataclass(frozen=True)
class EnvSpec:
    """All that a learner, a buffer or a policy needs to know about its envs."""

    obs: Space
    action: Space
    n_envs: int = 1
    mask: MaskSource | None = None
    """Where action masks come from, if the env has them."""
    clip_reward: bool = False
    """Whether learners see only the sign of each reward. Scores are never clipped."""
    tensor_device: str | None = None
    """The device of an env that takes and returns tensors; ``None`` for NumPy."""
    agents: tuple[str, ...] = ()
    """Their names, where there are several. Empty for one agent."""
    game: Game | None = None
    """With several agents, their own spaces, and how ``obs`` and ``action`` join them."""
    raw_obs: bool = False
    """Whether the env has a wrapper to normalise observations, which Canter has switched off."""
    action_repeat: int = 1
    """For how many of the env's own steps each action is held."""
    dependent_mask: bool = False
    """Whether the values that one choice may take depend on another's."""
    entities: tuple[Entities, ...] = ()
    skills: int = 0
    """How many there are, where Canter has added one to the observation."""
    told_agents: tuple[str, ...] = ()
    """The agents of a policy that is told which of them it plays, in its last leaf."""

    @cached_property
    def tables(self) -> list[EntityTable]:
        """Those that ``entities`` name, and every ``Sequence`` and ``Graph``."""
        return [] if self.game else find_tables(self.obs, self.action, self.entities)

    @cached_property
    def mask_layout(self) -> MaskLayout:
        return MaskLayout(self.action, self.dependent_mask, self.tables)

    @property
    def has_own_mask(self) -> bool:
        """Whether the env gives one, apart from what follows from the rows that are present."""
        return self.mask not in (None, "present")

    @property
    def mask_size(self) -> int:
        return self.mask_layout.size if self.mask else 0

    def with_entities(self, entities: Sequence[Entities]) -> EnvSpec:
        """In place of its own, and with the room and the masks that they need."""
        obs = padded_for(self.obs, self.action, entities)
        found = tuple(x.entities for x in find_tables(obs, self.action, entities)[: len(entities)])
        spec = dataclasses.replace(self, obs=obs, entities=found)
        of_rows: MaskSource | None = "present" if spec.mask_layout.reads_obs else None
        return dataclasses.replace(spec, mask=self.mask if self.has_own_mask else of_rows)

    @property
    def agent_specs(self) -> list[EnvSpec]:
        """That of each group in a game, or else this one."""
        return [group.spec for group in self.game.groups] if self.game else [self]

    def to_json(self) -> dict[str, Any]:
        plain = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        del plain["game"]  # a policy stores each agent's own spec, and a dataset the game apart
        for name in (
            "raw_obs",
            "action_repeat",
            "dependent_mask",
            "entities",
            "told_agents",
            "skills",
        ):
            # So that a dataset's file and fingerprint stay those of format 1.
            if plain[name] == getattr(EnvSpec, name):
                del plain[name]
        if self.entities:
            plain["entities"] = [each.to_json() for each in self.entities]
        spaces = {"obs": self.obs.to_json(), "action": self.action.to_json()}
        return {**plain, **spaces, "agents": list(self.agents)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> EnvSpec:
        spaces = {name: Space.from_json(stored[name]) for name in ("obs", "action")}
        lists = {name: tuple(stored.get(name, ())) for name in ("agents", "told_agents")}
        entities = tuple(Entities(**each) for each in stored.get("entities", ()))
        return cls(**{**stored, **spaces, **lists, "entities": entities})


class Scene(NamedTuple):
    """A joint observation by its parts, as arrays or tensors."""

    obs: Sequence[Leaves]  # for each group [N, G, ...]: what each agent saw last
    mask: Sequence[Any]  # for each group [N, G, M], or None
    acting: Any  # [N, K] bool: who must act now
    reward: Any  # [N, K] paid on the way here
    terminated: Any  # [N, K] bool: whose episode ended on the way here
    truncated: Any  # [N, K] bool
    state: Leaves  # [N, ...] the global state, or nothing

    @property
    def overview(self) -> Leaves:
        """The leaves of ``Game.overview``."""
        return self.state or tuple(x.reshape(len(x), -1) for leaves in self.obs for x in leaves)


@dataclass(frozen=True)
class AgentGroup:
    """Agents with the same spaces."""

    agents: tuple[str, ...]
    spec: EnvSpec
    """Of any one of them."""


@dataclass(frozen=True)
class Game:
    groups: tuple[AgentGroup, ...]
    turn_based: bool = False
    state: Space | None = None

    @cached_property
    def agents(self) -> tuple[str, ...]:
        """In the order of the agent axis."""
        return tuple(agent for group in self.groups for agent in group.agents)

    @cached_property
    def teams(self) -> dict[str, tuple[str, ...]]:
        """By PettingZoo's convention, ``red_0`` and ``red_1`` are the team ``red``."""
        teams: dict[str, tuple[str, ...]] = {}
        for agent in self.agents:
            team = team_of(agent)
            teams[team] = (*teams.get(team, ()), agent)
        return teams

    @cached_property
    def sides(self) -> dict[str, tuple[str, ...]]:
        """Who plays against whom: the teams, or each agent where all are named alike."""
        return self.teams if len(self.teams) > 1 else {agent: (agent,) for agent in self.agents}

    @cached_property
    def return_keys(self) -> dict[str, tuple[str, ...]]:
        """The entries of an episode's info, each with the agents whose mean return it holds."""
        by_team = {f"team_return/{team}": agents for team, agents in self.teams.items()}
        return {**{f"return/{agent}": (agent,) for agent in self.agents}, **by_team}

    def alike(self, agents: Iterable[str]) -> list[AgentGroup]:
        """These agents, grouped by their spaces."""
        chosen = set(agents)
        found = [AgentGroup(tuple(a for a in g.agents if a in chosen), g.spec) for g in self.groups]
        return [group for group in found if group.agents]

    @cached_property
    def obs(self) -> Space:
        """The joint observation, whose leaves ``split`` and ``join`` convert."""
        count = len(self.agents)
        flags, masks = Space("box", (count,), "bool", 0, 1), []
        for group in self.groups:
            shape = (len(group.agents), group.spec.mask_size)
            masks.append(Space("box", shape, "bool", 0, 1) if group.spec.mask else None)
        obs = [tuple(x.repeated(len(g.agents)) for x in g.spec.obs.leaves) for g in self.groups]
        reward, state = Space("box", (count,), "float64"), self.state.leaves if self.state else ()
        leaves = self.join(Scene(obs, masks, flags, reward, flags, flags, state))
        # As plain arrays, since each agent's part is checked under its own name.
        return _row([Space("box", leaf.shape, leaf.dtype, leaf.low, leaf.high) for leaf in leaves])

    @cached_property
    def action(self) -> Space:
        """The joint action: each group's leaves, [G, ...]. Only acting agents' rows are read."""
        return _row([x.repeated(len(g.agents)) for g in self.groups for x in g.spec.action.leaves])

    @cached_property
    def overview(self) -> Space:
        """What a central critic sees: the state, or with none, every agent's observation."""
        stacked = [x.repeated(len(g.agents)) for g in self.groups for x in g.spec.obs.leaves]
        flat = [Space(x.kind, (x.size,), x.dtype, x.low.ravel(), x.high.ravel()) for x in stacked]
        return self.state or _row(flat)

    def spec(self, n_envs: int) -> EnvSpec:
        return EnvSpec(self.obs, self.action, n_envs, agents=self.agents, game=self)

    def split(self, leaves: Leaves) -> Scene:
        parts = iter(leaves)
        obs = [tuple(islice(parts, len(group.spec.obs.leaves))) for group in self.groups]
        masks = [next(parts) if group.spec.mask else None for group in self.groups]
        acting, reward, terminated, truncated, *state = parts
        return Scene(obs, masks, acting, reward, terminated, truncated, tuple(state))

    def join(self, scene: Scene) -> Leaves:
        obs = (leaf for leaves in scene.obs for leaf in leaves)
        masks = (mask for mask in scene.mask if mask is not None)
        return (*obs, *masks, *scene[2:6], *scene.state)

    def split_action(self, leaves: Leaves) -> list[Leaves]:
        """The joint action by group."""
        parts = iter(leaves)
        return [tuple(islice(parts, len(group.spec.action.leaves))) for group in self.groups]

    def to_json(self) -> dict[str, Any]:
        groups = [{"agents": list(g.agents), "spec": g.spec.to_json()} for g in self.groups]
        state = self.state and self.state.to_json()
        return {"groups": groups, "turn_based": self.turn_based, "state": state}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Game:
        groups = [
            AgentGroup(tuple(g["agents"]), EnvSpec.from_json(g["spec"])) for g in stored["groups"]
        ]
        state = stored["state"] and Space.from_json(stored["state"])
        return cls(tuple(groups), stored["turn_based"], state)

    def __str__(self) -> str:
        return "; ".join(
            f"{listed(group.agents)} observe{'s' * (len(group.agents) == 1)} {group.spec.obs} and "
            f"act{'s' * (len(group.agents) == 1)} in {group.spec.action}"
            for group in self.groups
        )


def team_of(agent: str) -> str:
    return re.sub(r"(?<=.)_\d+$", "", agent)


def listed(agents: Sequence[str]) -> str:
    """Names for a one-line message."""
    more = f" and {len(agents) - 4} more" if len(agents) > 4 else ""
    return ", ".join(map(repr, agents[:4])) + more


def _row(leaves: Sequence[Space]) -> Space:
    return Space("tuple", children=dict(enumerate(leaves)))
