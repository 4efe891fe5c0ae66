"""What a run finds out about its game at the start, and keeps in its record from then on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from canter.core.errors import UsageError
from canter.core.specs import Game, listed, team_of
from canter.envs import EnvSource, EpisodeRunner
from canter.multiagent.interests import Agents, Interests
from canter.multiagent.matches import Match
from canter.multiagent.random_play import interests_in
from canter.multiagent.rivalry import Rivalry, Usual
from canter.storage.migrations import game_findings


class Findings:
    """``past`` is the record of the run that this one continues."""

    def __init__(self, source: EnvSource | None, game: Game, past: Mapping[str, Any]) -> None:
        self._source, self.game = source, game
        self.record: dict[str, Any] = dict(game_findings(past))

    def teams(self, agents: Agents) -> tuple[list[Agents], Usual | None]:
        """The teams among them, and what is usual where only training can confirm those."""
        if self.record.setdefault("teams", {}) is None:
            return [agents], None
        if agents[0] not in self.record["teams"]:
            interests = self._interests(agents)
            if not interests.were_seen and len(set(map(team_of, agents))) > 1:
                raise UsageError(
                    f"no copy of the env could be played, to see whether {listed(agents)} compete. "
                    "Give policies='team' for teams by name, or for one team, {'*': algorithm}."
                )
            usual = {"returns": interests.returns, "length": interests.length}
            self.record["teams"][agents[0]] = {
                "agents": [list(team) for team in interests.teams()],
                "usual": usual if interests.are_unknown else None,
            }
        found = self.record["teams"][agents[0]]
        return list(map(tuple, found["agents"])), found["usual"] and Usual(**found["usual"])

    def rivalry(self, policy: Any, source: EnvSource) -> Rivalry:
        """Among the agents that ``policy`` learns, in the game that it is evaluated in."""
        if "rivalry" not in self.record:
            with EpisodeRunner(source, 1) as player:
                self.record["rivalry"] = dataclasses.asdict(Match(policy).rivalry(player))
        return Rivalry.from_json(self.record["rivalry"])

    def _interests(self, agents: Agents) -> Interests:
        if not (self._source and self._source.repeatable):  # its one env is in an episode
            return Interests(self.game, agents, [])
        return interests_in(self._source, agents)
