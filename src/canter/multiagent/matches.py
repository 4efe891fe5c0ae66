"""Evaluation episodes of a game: who plays which agent, and whose return counts."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.core.batches import Episode
from canter.core.errors import UsageError, unknown
from canter.core.seeds import derive
from canter.core.spaces import Leaves
from canter.core.specs import RANDOM, SELF, EnvSpec, Game
from canter.envs import EpisodeRunner
from canter.multiagent.agent_rows import AgentRows, JointAction
from canter.multiagent.controllers import Controller, roles_for
from canter.multiagent.policy import MultiAgentPolicy
from canter.multiagent.random_play import interests_in
from canter.multiagent.rivalry import Rivalry
from canter.policies.policy import Policy
from canter.policies.rules import reset_of

OUTCOMES = ("win", "draw", "loss")


@dataclass(frozen=True)
class Match:
    """``policy`` on one side of a game, and ``opponent`` for every other agent.

    With no ``side``, it takes the agents that it learned to play. If that is all of them, the
    episode's seed picks a side, so that consecutive seeds take the sides in turn.

    With no opponent, or ``SELF``, it plays every agent. Where its agents compete, that ranks no
    policy above another, so with none the score is from a second game, against ``RANDOM``. A
    ``Rivalry`` as the opponent is none, with that question answered already.
    """

    policy: Any
    opponent: Any = None
    side: str | None = None
    sides: Sequence[tuple[str, ...]] = ()
    """To take in turn, if not the game's own. The policy's fixed opponents then stay."""

    @property
    def is_facing(self) -> bool:
        """Whether another player has some of the agents."""
        return not (self.opponent in (None, SELF) or isinstance(self.opponent, Rivalry))

    def agents(self, game: Game, seed: int) -> tuple[str, ...]:
        """Those whose returns are the policy's score."""
        if self.side is not None:
            if self.side not in game.sides:
                raise unknown("side", self.side, game.sides)
            return game.sides[self.side]
        if self.sides:
            return self.sides[seed % len(self.sides)]
        own = self.learned(game)
        if not self.is_facing or len(own) < len(game.agents):
            return own
        return list(game.sides.values())[seed % len(game.sides)]

    def learned(self, game: Game) -> tuple[str, ...]:
        """All agents but the policy's fixed opponents."""
        roles = self.policy.roles if isinstance(self.policy, MultiAgentPolicy) else ()
        fixed = {agent for role in roles if not role.learned for agent in role.agents}
        return tuple(agent for agent in game.agents if agent not in fixed) or game.agents

    def rivalry(self, player: EpisodeRunner) -> Rivalry:
        """Among the agents whose mean return would be the score."""
        if isinstance(self.opponent, Rivalry):
            return self.opponent
        game = player.spec.game
        assert game is not None
        own = self.learned(game)
        if self.opponent is not None or self.side is not None or len(own) < 2:
            return Rivalry()
        return Rivalry.of(interests_in(player.source, own))


def controllers_for(
    match: Match, spec: EnvSpec, seeds: Sequence[int], deterministic: bool
) -> list[tuple[Controller, Any]]:
    """Each player, and the agents [N, K] that it plays when env n starts from ``seeds[n]``."""
    game, n_envs = spec.game, spec.n_envs
    if game is None:
        raise UsageError(
            "the env has one agent, but 'random', opponent= and policies of several agents are for "
            "games. Use a PettingZoo env, or one agent's policy, as in policy['agent_0']."
        )
    facing = match.is_facing
    if facing and len(game.sides) < 2:
        raise UsageError("the game has only one agent, so none is left for an opponent to play.")
    scored = [match.agents(game, seed) for seed in seeds]
    ours = np.ones((n_envs, len(game.agents)), bool)
    if facing:
        ours[: len(seeds)] = [[agent in own for agent in game.agents] for own in scored]
    if match.sides:
        ours |= ~np.isin(game.agents, match.learned(game))
    stands_in = facing and not match.sides
    controllers = []
    for number, (who, played) in enumerate([(match.policy, ours), (match.opponent, ~ours)]):
        agents = [agent for k, agent in enumerate(game.agents) if played[: len(seeds), k].any()]
        for role in roles_for(who, agents, game, prefer_learned=stands_in) if agents else ():
            rows = AgentRows(game, role.agents, n_envs, role.player)
            seed = derive(number, role.name, *seeds)
            controllers.append((Controller(role.player, rows, seed, not deterministic), played))
    return controllers


def play_match(
    player: EpisodeRunner, match: Match, seeds: Sequence[int], deterministic: bool, **settings: Any
) -> list[Episode]:
    episodes = _play(player, match, seeds, deterministic, settings)
    if not (rivalry := match.rivalry(player)).sides:
        return episodes
    against_chance = Match(match.policy, RANDOM, sides=rivalry.sides)
    plain = {name: settings[name] for name in ("max_steps", "first")}
    tests = _play(player, against_chance, seeds, deterministic, plain)
    own = [agent for side in rivalry.sides for agent in side]
    return [_ranked(*pair, rivalry, own) for pair in zip(episodes, tests, strict=True)]


def _ranked(episode: Episode, test: Episode, rivalry: Rivalry, agents: Sequence[str]) -> Episode:
    """The policy's game with itself, with the result of its ``test`` against chance."""
    if rivalry.usual is None:
        outcome = {name: test.info[name] for name in OUTCOMES}
    elif any(rivalry.usual.is_contest(each, agents) for each in (episode, test)):
        outcome = {}  # a rate of wins in only these episodes would mislead
    else:
        return episode
    info, capped = {**episode.info, **outcome}, episode.capped or test.capped
    return dataclasses.replace(episode, total_reward=test.total_reward, info=info, capped=capped)


def _play(
    player: EpisodeRunner, match: Match, seeds: Sequence[int], deterministic: bool, settings: Any
) -> list[Episode]:
    if len(seeds) > 1 and _rules(match):
        each = [settings | {"first": settings["first"] + k} for k in range(len(seeds))]
        pairs = zip(seeds, each, strict=True)
        return [_play(player, match, [seed], deterministic, own)[0] for seed, own in pairs]
    controllers, game = controllers_for(match, player.spec, seeds, deterministic), player.spec.game
    assert game is not None
    joint = JointAction(game, player.spec.n_envs)
    for reset in filter(None, map(reset_of, _rules(match))):
        reset()

    def act(obs: Leaves, mask: Any, active: Any) -> Leaves:
        scene = game.split(obs)
        ended = scene.terminated | scene.truncated
        for controller, played in controllers:
            controller.pay(scene.reward)
            controller.restart(ended)
            controller.move(scene, scene.acting & played, joint)
        return joint.leaves

    episodes = player.play(seeds, act, **settings)  # type: ignore[arg-type]
    versus = game if match.is_facing else None
    return [
        scored_by(episode, match.agents(game, seed), versus)
        for episode, seed in zip(episodes, seeds, strict=True)
    ]


def _rules(match: Match) -> list[Any]:
    """The functions that play, which may remember, and so must be given one episode at a time."""
    players = [match.policy, match.opponent]
    for each in (match.policy, match.opponent):
        players += [role.player for role in getattr(each, "roles", ())]
    return [x for x in players if callable(x) and not isinstance(x, Policy | MultiAgentPolicy)]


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
