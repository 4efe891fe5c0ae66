"""Some agents of a game, in every env, as the rows of a single-agent batch.

Legend: N envs, K agents, G of them here, C = N * G rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.actions import ActionLayout
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec, Game, Scene
from canter.envs.values import filler
from canter.multiagent.agent_ids import agent_number


class AgentRows:
    """Agents with the same spaces. Row ``n * G + g`` is agent ``g`` in env ``n``.

    Where their ``player``'s spec is told its agents, each observation ends in that agent's number.
    """

    def __init__(self, game: Game, agents: Sequence[str], n_envs: int, player: Any = None) -> None:
        self.agents = tuple(agents)
        spec = getattr(player, "spec", None)
        told = spec.told_agents if isinstance(spec, EnvSpec) else ()
        self._numbers = np.array([agent_number(told, x) for x in agents]) if told else None
        self.count = n_envs * len(agents)
        self._group = next(i for i, group in enumerate(game.groups) if agents[0] in group.agents)
        group = game.groups[self._group]
        self.spec = group.spec
        self._rows = _selection(group.agents, agents)
        self.places = _selection(game.agents, agents)
        """Selects these agents on the agent axis."""

    def obs(self, scene: Scene) -> Leaves:
        own = tuple(self._flat(leaf) for leaf in scene.obs[self._group])
        return own if self._numbers is None else (*own, np.tile(self._numbers, len(scene.acting)))

    def mask(self, scene: Scene) -> Any:
        mask = scene.mask[self._group]
        return None if mask is None else self._flat(mask)

    def action(self, by_group: Sequence[Leaves]) -> Leaves:
        return tuple(self._flat(leaf) for leaf in by_group[self._group])

    def of(self, by_agent: Any) -> Any:
        """[N, K] to [C]."""
        return by_agent[:, self.places].reshape(-1)

    def put(self, joint: "JointAction", action: Leaves, where: Any) -> None:
        """Write the rows of ``action`` [C, ...] where that is true."""
        for whole, part in zip(joint.by_group[self._group], action, strict=True):
            shape = (len(whole), len(self.agents), *part.shape[1:])
            chosen = where.reshape(shape[:2] + (1,) * (part.ndim - 1))
            whole[:, self._rows] = np.where(chosen, part.reshape(shape), whole[:, self._rows])

    def _flat(self, leaf: Any) -> Any:
        return leaf[:, self._rows].reshape(-1, *leaf.shape[2:])


class JointAction:
    """The action of all agents in all envs, which their players fill in."""

    def __init__(self, game: Game, n_envs: int) -> None:
        self.leaves = filler(game.action, n_envs)
        self.by_group = game.split_action(self.leaves)


def _selection(everyone: Sequence[str], some: Sequence[str]) -> Any:
    """A slice where it can be one, since that copies nothing."""
    places = [everyone.index(agent) for agent in some]
    in_a_row = places == list(range(places[0], places[0] + len(places)))
    return slice(places[0], places[-1] + 1) if in_a_row else np.array(places)


class TeamView:
    """A team's part of the game's scenes and joint actions."""

    def __init__(self, game: Game, team: Game) -> None:
        self._game, self._has_state = game, team.state is not None
        self._groups = [AgentRows(game, group.agents, 1, group) for group in team.groups]
        self._layouts = [ActionLayout(group.spec.action) for group in team.groups]
        self.places = [game.agents.index(agent) for agent in team.agents]

    def __call__(self, scene: Scene) -> Scene:
        n_envs = len(scene.acting)

        def by_agent(rows: Any) -> Any:
            return None if rows is None else rows.reshape(n_envs, -1, *rows.shape[1:])

        obs = [tuple(map(by_agent, rows.obs(scene))) for rows in self._groups]
        masks = [by_agent(rows.mask(scene)) for rows in self._groups]
        acting, reward, terminated, truncated = (x[:, self.places] for x in scene[2:6])
        state = scene.overview if self._has_state else ()
        return Scene(obs, masks, acting, reward, terminated, truncated, state)

    def encode(self, action: Leaves) -> Any:
        """The team's part of joint actions [B, ...], in its policies' units."""
        by_group = self._game.split_action(action)
        pairs = zip(self._layouts, self._groups, strict=True)
        parts = [layout.encode(rows.action(by_group)) for layout, rows in pairs]
        return np.concatenate([part.reshape(len(action[0]), -1) for part in parts], 1)
