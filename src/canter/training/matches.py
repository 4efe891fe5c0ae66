"""Evaluation episodes of a game: who plays which agent, and whose return counts."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.core.batches import Episode
from canter.core.errors import UsageError, unknown
from canter.core.games import Game
from canter.core.seeds import derive
from canter.core.specs import EnvSpec, Leaves
from canter.envs import Player
from canter.policies.multi_agent import MultiAgentPolicy
from canter.policies.policy import Policy
from canter.training.movers import Mover, roles_for
from canter.training.seats import JointAction, Seats

OUTCOMES = ("win", "draw", "loss")


@dataclass(frozen=True)
class Match:
    """``policy`` on one side of a game, and ``opponent`` in every other seat.

    With no ``side``, it takes the agents that it learned to play. If that is all of them, the
    episode's seed picks a side, so that consecutive seeds take the sides in turn.
    """

    policy: Any
    opponent: Any = None
    side: str | None = None

    def agents(self, game: Game, seed: int) -> tuple[str, ...]:
        """Those whose returns are the policy's score."""
        if self.side is not None:
            if self.side not in game.sides:
                raise unknown("side", self.side, game.sides)
            return game.sides[self.side]
        roles = self.policy.roles if isinstance(self.policy, MultiAgentPolicy) else ()
        fixed = {agent for role in roles if not role.learned for agent in role.agents}
        own = tuple(agent for agent in game.agents if agent not in fixed) or game.agents
        if self.opponent is None or len(own) < len(game.agents):
            return own
        return list(game.sides.values())[seed % len(game.sides)]


def seat(
    match: Match, spec: EnvSpec, seeds: Sequence[int], deterministic: bool
) -> list[tuple[Mover, Any]]:
    """Each player, and the agents [N, K] that it plays when env n starts from ``seeds[n]``."""
    game, n_envs = spec.game, spec.n_envs
    if game is None:
        raise UsageError(
            "the env has one agent, but 'random', opponent= and policies of several agents are for "
            "games. Use a PettingZoo env, or one agent's policy, as in policy['agent_0']."
        )
    facing = match.opponent is not None
    if facing and len(game.sides) < 2:
        raise UsageError("the game has only one agent, so none is left for an opponent to play.")
    scored = [match.agents(game, seed) for seed in seeds]
    ours = np.ones((n_envs, len(game.agents)), bool)
    if facing:
        ours[: len(seeds)] = [[agent in own for agent in game.agents] for own in scored]
    movers = []
    for number, (who, seated) in enumerate([(match.policy, ours), (match.opponent, ~ours)]):
        agents = [agent for k, agent in enumerate(game.agents) if seated[: len(seeds), k].any()]
        for role in roles_for(who, agents, game, prefer_learned=facing) if agents else ():
            seats, seed = Seats(game, role.agents, n_envs), derive(number, role.name, *seeds)
            movers.append((Mover(role.player, seats, seed, not deterministic), seated))
    return movers


def play_match(
    player: Player, match: Match, seeds: Sequence[int], deterministic: bool, **settings: Any
) -> list[Episode]:
    if len(seeds) > 1 and _keeps_state(match):
        return [play_match(player, match, [seed], deterministic, **settings)[0] for seed in seeds]
    movers, game = seat(match, player.spec, seeds, deterministic), player.spec.game
    assert game is not None
    joint = JointAction(game, player.spec.n_envs)

    def act(obs: Leaves, mask: Any, active: Any) -> Leaves:
        scene = game.split(obs)
        ended = scene.terminated | scene.truncated
        for mover, seated in movers:
            mover.restart(ended)
            mover.move(scene, scene.acting & seated, joint)
        return joint.leaves

    episodes = player.play(seeds, act, **settings)  # type: ignore[arg-type]
    versus = None if match.opponent is None else game
    return [
        scored_by(episode, match.agents(game, seed), versus)
        for episode, seed in zip(episodes, seeds, strict=True)
    ]


def _keeps_state(match: Match) -> bool:
    """Whether a function plays, which may remember, and so must be given one episode at a time."""
    players = [match.policy, match.opponent]
    for each in (match.policy, match.opponent):
        players += [role.player for role in getattr(each, "roles", ())]
    return any(callable(x) and not isinstance(x, Policy | MultiAgentPolicy) for x in players)


def scored_by(episode: Episode, agents: Sequence[str], versus: Game | None = None) -> Episode:
    """With the mean return of these agents, and how it compares with the rest of ``versus``."""
    if not episode.info:  # an episode that was lost with its worker
        return episode
    total, info = _mean_return(episode, agents), dict(episode.info)
    if versus is not None:
        theirs = _mean_return(episode, [agent for agent in versus.agents if agent not in agents])
        level = math.isclose(total, theirs, abs_tol=1e-9)
        outcome = "draw" if level else "win" if total > theirs else "loss"
        info |= {name: float(name == outcome) for name in OUTCOMES}
    return dataclasses.replace(episode, total_reward=total, info=info)


def _mean_return(episode: Episode, agents: Sequence[str]) -> float:
    return math.fsum(episode.info[f"return/{agent}"] for agent in agents) / len(agents)
