"""Who plays each agent of a game, built from a ``Config``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from canter.config.config import Config
from canter.config.players import is_algorithm, with_algorithms
from canter.core.errors import UsageError, notice, unknown
from canter.core.seeds import derive
from canter.core.specs import AgentGroup, Game, listed
from canter.multiagent.actor import GameCollector
from canter.multiagent.controllers import roles_for
from canter.multiagent.findings import Findings
from canter.multiagent.learner import MultiAgentLearner
from canter.multiagent.policy import Role
from canter.multiagent.rivalry import Usual
from canter.multiagent.self_play import SelfPlay
from canter.multiagent.transitions import Cooperative, Independent, Student
from canter.policies.policy import Policy
from canter.run.players import open_player
from canter.run.resources import Resources
from canter.run.warm_start import WarmStart


@dataclass(frozen=True)
class Part:
    """The agents that one entry of ``policies`` names, by the policy that they share."""

    player: Any
    groups: Sequence[AgentGroup]
    usual: Usual | None = None
    """For a team that random play could not confirm."""

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(agent for group in self.groups for agent in group.agents)


def needs_state(config: Config) -> bool:
    others = config.policies.values() if isinstance(config.policies, Mapping) else ()
    return any(each.needs.state for each in (config.algorithm, *others) if is_algorithm(each))


def check_one_agent(config: Config) -> None:
    """Refuse what only a game can take."""
    asked = {
        type(config.algorithm).__name__: config.algorithm.needs.view != "own",
        "policies": config.policies != "shared",
        "self_play": config.self_play,
        "eval_opponent": config.eval_opponent is not None,
    }
    for name in (name for name, given in asked.items() if given):
        remedy = "Use PPO or DQN" if name[0].isupper() else "Leave it out"
        raise UsageError(
            f"{name} is for several agents, and this env has one. {remedy}, or pass a "
            "PettingZoo env."
        )


def _cast(config: Config, game: Game, findings: Findings) -> list[Part]:
    if config.data is not None:
        raise UsageError("data holds the steps of one agent, and this env has several. Omit it.")
    policies = with_algorithms(config.policies, config.algorithm, config.env)
    named: dict[str, str] = {}
    parts = []
    for key, player in policies.items() if isinstance(policies, Mapping) else ():
        agents = _matching(key, game)
        for agent in agents:
            if named.setdefault(agent, key) != key:
                raise UsageError(
                    f"policies names {agent!r} twice, as {named[agent]!r} and {key!r}. Keep one."
                )
        parts.append(Part(player, game.alike(agents)))
    if rest := tuple(agent for agent in game.agents if agent not in named):
        mixes = config.algorithm.needs.view == "team" and not game.turn_based
        for pool in game.teams.values() if policies == "team" else [rest]:
            teams, usual = findings.teams(pool) if mixes and pool[1:] else ([pool], None)
            for team in teams:
                sharing = [(agent,) for agent in team] if policies == "separate" else [team]
                groups = [group for some in sharing for group in game.alike(some)]
                parts.append(Part(config.algorithm, groups, usual))
    elif all(part.player != config.algorithm for part in parts):
        name = type(config.algorithm).__name__
        notice(f"policies gives every agent another player, so the run's {name} is not used.")
    if any(getattr(part.player, "hindsight", False) for part in parts):
        raise UsageError("hindsight needs a goal env of one agent, and this has several. Omit it.")
    if not any(is_algorithm(part.player) for part in parts):
        raise UsageError("policies fixes every agent, so none would learn. Leave one of them out.")
    return parts


def _matching(key: str, game: Game) -> list[str]:
    """A key is an agent, a team or a pattern, or several of those with commas between."""
    found: list[str] = []
    for word in [key] if key in (*game.agents, *game.teams) else key.split(","):
        word = word if word == key else word.strip()
        if word in game.agents:
            found.append(word)
        elif agents := game.teams.get(word) or [a for a in game.agents if fnmatchcase(a, word)]:
            found += agents
        else:
            raise unknown("agent or team in policies:", word, [*game.teams, *game.agents])
    return found


def _name(agents: Sequence[str], game: Game) -> str:
    """What a policy is called in metrics and files."""
    whole = [team for team, members in game.teams.items() if set(members) == set(agents)]
    if len(agents) > 1 and whole and whole[0] not in game.agents:
        return whole[0]
    return agents[0] if len(agents) == 1 else f"{agents[0]}+{len(agents) - 1}"


def assemble_game(
    config: Config, envs: Any, resources: Resources, findings: Findings
) -> tuple[MultiAgentLearner, GameCollector]:
    game: Game = envs.spec.game
    setup: dict[str, Any] = {"steps": config.steps, **resources.setup(config)}
    students: list[Student] = []
    fixed: list[Role] = []
    for part in _cast(config, game, findings):
        groups = {_name(group.agents, game): group for group in part.groups}
        if not is_algorithm(part.player):
            player = open_player(part.player, f"in policies, the player of {listed(part.agents)}")
            fixed += roles_for(player, part.agents, game, prefer_learned=True)
        elif part.player.needs.view == "team":
            if config.self_play:
                raise UsageError(
                    f"{type(part.player).__name__} learns for one team at a time, with no snapshot "
                    "in its seats. For self_play, use PPO, MAPPO or DQN."
                )
            name = _name(part.agents, game)
            seed = derive(config.seed, "learner", name)
            students.append(Cooperative(part.player, name, groups, envs, seed, part.usual, **setup))
        else:
            for name, group in groups.items():
                seed = derive(config.seed, "learner", name)
                try:
                    students.append(Independent(part.player, name, group, envs, seed, **setup))
                except UsageError as error:
                    raise UsageError(f"for {listed(group.agents)}, {error}") from None
    learner = MultiAgentLearner(config.algorithm, game, students, fixed, config.steps)
    self_play = None
    if config.self_play:
        self_play = SelfPlay(
            [role for student in students for role in student.roles],
            game,
            envs.spec.n_envs,
            derive(config.seed, "self_play"),
            size=config.keep_snapshots,
            every=config.snapshot_every,
            share=config.snapshot_share,
        )
    seed = derive(config.seed, "opponents")
    return learner, GameCollector(learner, students, envs, seed, self_play)


def start_from(init: Any, learner: MultiAgentLearner, game: Game) -> None:
    """Each learned policy takes the weights of the one that ``init`` has for its agents."""
    source = open_player(init, "init")
    for role in learner.policy.roles:
        if role.learned:
            theirs, *others = roles_for(source, role.agents, game, prefer_learned=True)
            if others:
                raise UsageError(
                    f"{listed(role.agents)} share a policy here, but not in init. Give the "
                    "policies that init was trained with, or one of its own, as in policy[agent]."
                )
            if not isinstance(theirs.player, Policy):
                raise UsageError(f"init has no network for {listed(role.agents)}. Leave it out.")
            WarmStart(theirs.player).apply_to_policy(role.player)
    for member in learner.members:
        member.engine.reset_targets()  # type: ignore[union-attr, operator]
