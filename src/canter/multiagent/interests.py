"""Which agents gain at each other's cost and which together, judged by what random play paid.

Each seed is played twice, so the difference between two plays is the players' doing and not luck.
Legend: K agents, T steps, R rows of such differences.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.core.specs import Game

Agents = tuple[str, ...]

STRETCH = 32
"""Neighbouring steps are alike, so this many of them have one vote."""
OPPOSED = -0.3
"""Below this correlation of their gains, two sides are rivals."""
FEW_VOTES = 8
PATIENCE = 128
"""Seeds after which rewards are taken to be out of the reach of chance."""
MAX_PAIRED = 16
"""More agents than this are not all compared in pairs."""


class Play(NamedTuple):
    """One episode."""

    reward: Any  # [T, K]
    present: Any  # [T, K] bool
    length: int


class Tally(NamedTuple):
    """How the gains of two sides go together."""

    correlation: float
    are_equal: bool
    cancel: bool
    agreeing: int
    opposing: int
    lead: float
    """Of agreement, in standard deviations of chance: by votes, or by sizes if that is more."""

    @property
    def votes(self) -> int:
        return self.agreeing + self.opposing


class Gains(NamedTuple):
    rows: Any  # [R, K] NaN where an agent was absent
    voter: Any  # [R] rows with the same number have one vote

    def between(self, ours: Sequence[int], theirs: Sequence[int]) -> Tally:
        """The mean gains of two sides, where both had someone present."""
        sides = [self.rows[:, places] for places in (ours, theirs)]
        counts = [np.count_nonzero(~np.isnan(side), 1) for side in sides]
        both = (counts[0] > 0) & (counts[1] > 0)
        first, second = (
            np.nansum(x[both], 1) / n[both] for x, n in zip(sides, counts, strict=True)
        )
        return _tally(first, second, self.voter[both])

    def each_against_the_rest(self, places: Sequence[int]) -> list[Tally]:
        rows = np.nan_to_num(self.rows[:, places])
        total = rows.sum(1)
        return [_tally(own, total - own, self.voter) for own in rows.T]


def _tally(ours: Any, theirs: Any, voter: Any) -> Tally:
    votes, sizes = np.bincount(voter, ours * theirs), (ours @ ours, theirs @ theirs)
    correlation = float(ours @ theirs / (math.sqrt(sizes[0] * sizes[1]) or 1))
    equal, cancel = (bool(x @ x < 1e-8 * sum(sizes)) for x in (ours - theirs, ours + theirs))
    leads = (float(x.sum() / (np.linalg.norm(x) or 1)) for x in (np.sign(votes), votes))
    counts = int((votes > 0).sum()), int((votes < 0).sum())
    return Tally(correlation, equal, cancel, *counts, max(leads, key=abs))


class Interests:
    """Those of ``agents``, from ``pairs`` of plays that began alike."""

    def __init__(self, game: Game, agents: Agents, pairs: Sequence[tuple[Play, Play]]) -> None:
        self.game, self.agents = game, agents
        self._place = {agent: k for k, agent in enumerate(game.agents)}
        plays, count = [play for pair in pairs for play in pair], len(game.agents)
        returns = np.array([play.reward.sum(0) for play in plays]).reshape(-1, count)
        usual = np.median(returns, 0) if plays else np.zeros(count)
        self.were_seen = bool(plays)
        self.returns = {agent: float(usual[self._place[agent]]) for agent in agents}
        """Each agent's median."""
        self.length = sum(play.length for play in plays) / len(plays) if plays else 1.0
        rows, voters = [np.zeros((0, count))], [np.zeros(0, np.int64)]
        for first, second in pairs:
            # Past the end of the shorter, any pay for lasting would make all agents seem alike.
            steps = min(len(first.reward), len(second.reward))
            gain = _difference(first.reward[:steps], second.reward[:steps])
            rows.append(np.where(first.present[:steps] & second.present[:steps], gain, np.nan))
            voters.append(voters[-1].max(initial=-1) + 1 + np.arange(steps) // STRETCH)
        self._steps = Gains(np.concatenate(rows), np.concatenate(voters))
        self._episodes = Gains(_difference(returns[::2], returns[1::2]), np.arange(len(pairs)))
        self._returns = Gains(returns, np.arange(len(returns)))
        self.compete = self._compete(agents)
        """Whether any of them gains at the cost of others."""

    @property
    def are_unknown(self) -> bool:
        """Whether play so seldom changed what they were paid that it shows nothing."""
        moved = np.nan_to_num(self._steps.rows[:, self._places(self.agents)]).any(1)
        return not self.compete and len(np.unique(self._steps.voter[moved])) < FEW_VOTES

    @property
    def are_clear(self) -> bool:
        """Whether more play is unlikely to show anything else."""
        if self.compete:  # to tell who is whose ally, each agent needs some chances to win
            return len(self._episodes.rows) >= 4 * len(self.agents)
        if self.are_unknown:
            return len(self._episodes.rows) >= PATIENCE
        tallies = self._comparisons(self._steps, self.agents)
        return all(x.lead > 3 or (x.correlation - OPPOSED) * x.votes**0.5 > 2.5 for x in tallies)

    def teams(self) -> list[Agents]:
        """Those that are named alike, unless they compete, joined with all who share their pay."""
        named = self._named(self.agents)
        if self.are_unknown and len(named) == len(self.agents):  # teams of one would mix nothing
            return [self.agents]
        teams: list[Agents] = []
        for team in named:
            parts = [(agent,) for agent in team] if self._compete(team) else [team]
            teams += _joined(parts, self._gain_together)
        return [tuple(a for a in self.agents if a in team) for team in _joined(teams, self._share)]

    def _compete(self, agents: Agents) -> bool:
        steps, episodes, returns = (
            self._comparisons(gains, agents)
            for gains in (self._steps, self._episodes, self._returns)
        )
        tries = math.log(len(agents))  # with more agents, chance has more of them
        sure, unanimous = math.sqrt(13 + 2 * tries), 9 + 2 * tries
        return (
            any(x.cancel and x.votes >= 3 for x in (*steps, *episodes, *returns))
            or any(x.lead < -sure and x.correlation < OPPOSED for x in (*steps, *episodes))
            # Where only a winner is paid and most games are drawn, the correlation is slight.
            or any(x.opposing > unanimous and not x.agreeing for x in (*steps, *episodes))
        )

    def _comparisons(self, gains: Gains, agents: Agents) -> list[Tally]:
        """Each agent and each team against the rest, and each agent against each other."""
        places = self._places(agents)
        tallies = gains.each_against_the_rest(places)
        for team in self._named(agents):
            if rest := tuple(agent for agent in agents if agent not in team):
                tallies.append(self._between(gains, team, rest))
        pairs = itertools.combinations(places, 2)
        for ours, theirs in itertools.islice(pairs, max(math.comb(MAX_PAIRED, 2), len(places))):
            tallies.append(gains.between([ours], [theirs]))
        return tallies

    def _share(self, ours: Agents, theirs: Agents) -> bool:
        steps, episodes = (self._between(x, ours, theirs) for x in (self._steps, self._episodes))
        in_step = steps.correlation > 0.5 and steps.votes >= FEW_VOTES
        return not steps.opposing and (episodes.are_equal or in_step)

    def _gain_together(self, ours: Agents, theirs: Agents) -> bool:
        episodes = self._between(self._episodes, ours, theirs)
        return episodes.correlation > 0.5 and episodes.lead > 2.5

    def _named(self, agents: Agents) -> list[Agents]:
        teams = (tuple(a for a in team if a in agents) for team in self.game.teams.values())
        return [team for team in teams if team]

    def _between(self, gains: Gains, ours: Agents, theirs: Agents) -> Tally:
        return gains.between(self._places(ours), self._places(theirs))

    def _places(self, agents: Agents) -> list[int]:
        return [self._place[agent] for agent in agents]


def _joined(parts: Sequence[Agents], belong: Callable[[Agents, Agents], bool]) -> list[Agents]:
    teams: list[Agents] = []
    for part in parts:
        number = next((n for n, team in enumerate(teams) if belong(team, part)), None)
        if number is None:
            teams.append(part)
        else:
            teams[number] += part
    return teams


def _difference(first: Any, second: Any) -> Any:
    return np.where(np.isclose(first, second, rtol=1e-6, atol=0), 0, first - second)
