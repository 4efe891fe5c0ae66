"""Who plays each agent of a game, built from a ``Config``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from canter.config.config import Config, all_algorithms
from canter.config.players import is_algorithm, with_algorithms
from canter.core.errors import UsageError, notice, unknown
from canter.core.schedules import Clock
from canter.core.seeds import derive, rank_seed
from canter.core.specs import AgentGroup, EnvSpec, Game, listed
from canter.engine.distributed.ranks import Ranks
from canter.multiagent.actor import Lineup
from canter.multiagent.agent_ids import as_learned
from canter.multiagent.central_critic import narrowed, widened
from canter.multiagent.controllers import roles_for
from canter.multiagent.findings import Findings
from canter.multiagent.learner import Member, MultiAgentLearner
from canter.multiagent.policy import Role
from canter.multiagent.rivalry import Usual
from canter.policies.policy import Policy
from canter.run.players import open_player
from canter.run.warm_start import WarmStart


@dataclass(frozen=True)
class Assignment:
    """The agents that one entry of ``policies`` names, by the policy that they share."""

    player: Any
    groups: Sequence[AgentGroup]
    usual: Usual | None = None
    """For a team that random play could not confirm."""

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(agent for group in self.groups for agent in group.agents)


def needs_state(config: Config) -> bool:
    return any(each.needs.state for each in all_algorithms(config))


def check_one_agent(config: Config) -> None:
    """Refuse what only a game can take."""
    asked = {
        type(config.algorithm).__name__: config.algorithm.needs.view != "own",
        "policies": config.policies != "shared",
        "agent_id": config.agent_id,
        "self_play": config.self_play,
        "eval_opponent": config.eval_opponent is not None,
    }
    for name in (name for name, given in asked.items() if given):
        remedy = "Use PPO or DQN" if name[0].isupper() else "Leave it out"
        raise UsageError(
            f"{name} is for several agents, and this env has one. {remedy}, or pass a "
            "PettingZoo env."
        )


def _assign(config: Config, game: Game, findings: Findings) -> list[Assignment]:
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
        parts.append(Assignment(player, game.alike(agents)))
    if rest := tuple(agent for agent in game.agents if agent not in named):
        mixes = config.algorithm.needs.view == "team" and not game.turn_based
        for pool in game.teams.values() if policies == "team" else [rest]:
            teams, usual = findings.teams(pool) if mixes and pool[1:] else ([pool], None)
            for team in teams:
                sharing = [(agent,) for agent in team] if policies == "separate" else [team]
                groups = [group for some in sharing for group in game.alike(some)]
                parts.append(Assignment(config.algorithm, groups, usual))
    elif all(part.player != config.algorithm for part in parts):
        name = type(config.algorithm).__name__
        notice(f"policies gives every agent another player, so the run's {name} is not used.")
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


def build_learners(
    config: Config, spec: EnvSpec, setup: Mapping[str, Any], findings: Findings
) -> tuple[MultiAgentLearner, list[Member], Lineup]:
    """``setup`` goes to each algorithm's ``build``."""
    game, ranks = spec.game, Ranks.current()
    assert game is not None
    setup = {**setup, "_clock": Clock(config.steps, ranks.size)}
    members: list[Member] = []
    fixed: list[Role] = []
    for part in _assign(config, game, findings):
        algorithm, groups = part.player, {_name(x.agents, game): x for x in part.groups}
        if not is_algorithm(algorithm):
            player = open_player(part.player, f"in policies, the player of {listed(part.agents)}")
            fixed += roles_for(player, part.agents, game, prefer_learned=True)
        elif algorithm.needs.offline != config.algorithm.needs.offline:
            raise UsageError(
                f"{type(algorithm).__name__} learns from envs, and an offline run steps none. Give "
                f"{listed(part.agents)} a fixed player, or leave them out of policies."
            )
        elif algorithm.needs.view == "team":
            members.append(_team(config, part, groups, spec, setup))
        else:
            members += [_agents(config, algorithm, *each, spec, setup) for each in groups.items()]
    seeds = {
        x.name: {
            role.name: derive(role.player.seed, role.name) if x.team else role.player.seed
            for role in x.roles
        }
        for x in members
    }
    pool = config.keep_snapshots, config.snapshot_every, config.snapshot_share
    self_play = dict(zip(("size", "every", "share"), pool, strict=True)) if config.self_play else {}
    lineup = Lineup(seeds, rank_seed(config.seed, ranks.rank), self_play)
    return MultiAgentLearner(config.algorithm, game, members, fixed), members, lineup


def _agents(
    config: Config, algorithm: Any, name: str, group: AgentGroup, envs: Any, setup: Any
) -> Member:
    spec = own = replace(
        as_learned(group, config.agent_id).spec, n_envs=envs.n_envs * len(group.agents)
    )
    if is_central := algorithm.needs.view == "central":
        spec = widened(own, envs.game.overview, len(group.agents))
    try:
        learner = algorithm.build(spec, derive(config.seed, "learner", name), **setup)
    except UsageError as error:
        raise UsageError(f"for {listed(group.agents)}, {error}") from None
    policy = learner.policy
    if is_central and policy.description.architecture.keys is None:
        raise UsageError(
            f"{type(algorithm).__name__} builds an actor that would see the critic's state. Keep "
            "MAPPO's own build, or for a learner of your own, extend PPO."
        )
    if is_central:
        policy = narrowed(policy, own, algorithm.encoder, algorithm.actor_keys)
    role = Role(name, group.agents, group.spec, policy, learned=True)
    return Member(name, algorithm, spec, learner, [role])


def _team(
    config: Config, part: Assignment, groups: Mapping[str, AgentGroup], envs: Any, setup: Any
) -> Member:
    algorithm, game, name = part.player, envs.game, _name(part.agents, envs.game)
    if config.self_play:
        raise UsageError(
            f"{type(algorithm).__name__} learns for one team at a time, with no snapshot among its "
            "agents. For self_play, use PPO, MAPPO or DQN."
        )
    if algorithm.hindsight:
        raise UsageError(
            f"{type(algorithm).__name__} learns from a team's reward and state, which no agent's "
            "goal accounts for. For hindsight, use DQN."
        )
    state = game.overview if algorithm.needs.state else None
    learned = tuple(as_learned(group, config.agent_id) for group in groups.values())
    team = Game(learned, game.turn_based, state)
    spec = team.spec(envs.n_envs)
    learner = algorithm.build(spec, derive(config.seed, "learner", name), **setup)
    roles = [
        Role(label, group.agents, group.spec, policy, learned=True)
        for (label, group), policy in zip(groups.items(), learner.policies, strict=True)
    ]
    return Member(name, algorithm, spec, learner, roles, team, part.usual)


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
            if (told := theirs.player.spec.told_agents) != role.player.spec.told_agents:
                raise UsageError(
                    f"init numbers its agents as {[*told]}, and this run as "
                    f"{[*role.player.spec.told_agents]}. Give agent_id, and the env's "
                    "possible_agents, as init had them."
                )
            WarmStart(theirs.player).apply_to_policy(role.player)
    for member in learner.members:
        member.engine.reset_targets()  # type: ignore[union-attr, operator]
