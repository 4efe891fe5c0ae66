"""A game's joint steps, and each agent's own transitions in them.

Legend: D joint steps, K agents, G chosen agents, B moves of those agents.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.errors import UsageError, unknown
from canter.core.specs import AgentGroup, EnvSpec, Game
from canter.datasets.columns import Picked, by_agent
from canter.datasets.transitions import Transitions
from canter.datasets.views import without_incomplete


def check_game(dataset: Transitions, spec: EnvSpec) -> None:
    """Joint spaces are bare arrays, which do not show whose they are."""
    ours, theirs, name = dataset.spec.game, spec.game, dataset.origin.name
    if ours and not theirs:
        raise UsageError(
            f"{name} holds the joint steps of a game. Take one agent's with for_agents(name)."
        )
    if theirs and not ours:
        raise UsageError(
            f"{name} holds the steps of one agent, and this env has several. Make a dataset of "
            "the game with canter.record."
        )
    if ours is None or theirs is None:
        return
    if _outline(ours) != _outline(theirs):
        found, wanted = (
            f"{'turn-based' if x.turn_based else 'parallel'} game in which {x}"
            for x in (ours, theirs)
        )
        raise UsageError(
            f"{name} is of a {found}, but the env is a {wanted}. Use the env that it came from."
        )
    if theirs.state and not ours.state:
        raise UsageError(f"the env has a state(), and {name} has none. Record it with this env.")


def _outline(game: Game) -> list[Any]:
    """All but the state and the bounds of boxes, which ``fit`` sees to."""
    outline: list[Any] = [game.turn_based]
    for group in game.groups:
        outline += [group.agents, bool(group.spec.mask)]
        for space in (group.spec.obs, group.spec.action):
            outline += [space.choices, [(path, x.shape) for path, x in space.named_leaves]]
    return outline


def for_agents(dataset: Transitions, names: Sequence[str]) -> Transitions:
    """By episode, then by agent, then in time. The rows of ``dataset`` are in order."""
    if (game := dataset.spec.game) is None:
        raise UsageError(f"{dataset.origin.name} holds the steps of one agent. Use it as it is.")
    dataset.require_transitions("telling the agents' transitions apart")
    chosen = _chosen(game, names)
    number = next(i for i, group in enumerate(game.groups) if chosen.agents[0] in group.agents)
    members = game.groups[number].agents
    now, after = game.split(dataset.obs), game.split(dataset.next_obs or ())
    ends, own = dataset.ends, [game.agents.index(agent) for agent in chosen.agents]
    acting, turn, terminated, truncated = (
        np.asarray(x)[:, own] for x in (now.acting, after.acting, after.terminated, after.truncated)
    )
    # A move's transition runs from its step to the one after which the agent acts again or ends.
    ended, steps = terminated | truncated, np.arange(len(dataset))[:, None]
    closing = np.where(turn | ended | ends[:, None], steps, len(dataset))
    start, agent = np.nonzero(acting)
    if not len(start):
        raise UsageError(f"{', '.join(chosen.agents)} never moved in {dataset.origin.name}.")
    episode = np.r_[0, ends[:-1].cumsum()][start]
    order = np.lexsort((start, agent, episode))
    start, agent, episode = start[order], agent[order], episode[order]
    stop = np.minimum.accumulate(closing[::-1])[::-1][start, agent]
    place = np.array([members.index(name) for name in chosen.agents])[agent]

    def at(rows: Any, column: Any) -> Any:
        return None if column is None else Picked(by_agent(column), rows * len(members) + place)

    def paid(column: Any) -> Any:
        """[D, K] to [B]. Every other sum is of what lies between two transitions."""
        amounts = np.r_[np.asarray(column)[:, own].T.ravel(), 0.0]
        bounds = np.column_stack([start, stop + 1]) + agent[:, None] * len(dataset)
        # Sorted, so that no sum between two transitions runs over another agent's steps.
        rising = np.argsort(bounds[:, 0])
        return np.add.reduceat(amounts, bounds[rising].ravel())[::2][rising.argsort()]

    over, is_terminal = ended[stop, agent], terminated[stop, agent]
    timed_out = ~is_terminal & (over | dataset.flag("truncated")[stop])
    opens = np.r_[True, (np.diff(agent) != 0) | (np.diff(episode) != 0)]
    moves = Transitions(
        chosen.spec,
        obs=tuple(at(start, x) for x in now.obs[number]),
        action=tuple(at(start, x) for x in game.split_action(dataset.action)[number]),
        reward=paid(after.reward),
        next_obs=tuple(at(stop, x) for x in after.obs[number]),
        terminated=is_terminal,
        truncated=timed_out,
        mask=at(start, now.mask[number]),
        next_mask=at(stop, after.mask[number]),
        cut=np.roll(opens, -1) & ~(is_terminal | timed_out),
        incomplete=~(over | turn[stop, agent]),  # the log stops before the agent's next turn
        first=opens & dataset.begins[np.r_[True, ends[:-1]]][episode],
        extras={name: paid(column) for name, column in dataset.extras.items()},
        clip_actions=dataset.clip_actions,
        origin=dataset.origin.pick(start),
    )
    if moves.incomplete.all():
        raise UsageError(
            f"{dataset.origin.name} stops before the second turn of {chosen.agents[0]!r}, so no "
            "transition is complete. Record more steps."
        )
    return without_incomplete(moves)


def _chosen(game: Game, names: Sequence[str]) -> AgentGroup:
    known = game.teams | {agent: (agent,) for agent in game.agents}
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise unknown("agent or team", name, known)
    groups = game.alike([agent for name in names for agent in known[name]] or game.agents)
    if len(groups) > 1:
        raise UsageError(
            f"one dataset has one pair of spaces, but {replace(game, groups=tuple(groups))}. Name "
            f"agents that are alike, as in for_agents({groups[0].agents[0]!r})."
        )
    return groups[0]
