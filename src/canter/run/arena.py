"""``arena``: every player against every other, on every side."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.analysis.phrases import printable
from canter.analysis.ratings import Bounded, elo_intervals, wilson
from canter.config.trainer_settings import MAX_STEPS
from canter.core.errors import UsageError, notice, unknown
from canter.core.options import Declared, Option
from canter.core.scores import Score
from canter.core.specs import RANDOM, Game
from canter.envs import EpisodeRunner
from canter.envs.sources import as_source
from canter.evaluation.evaluator import Evaluator
from canter.multiagent.matches import OUTCOMES, Match
from canter.run.players import open_player

_EPISODES = Declared("episodes", int, Option("", low=2, high=10**6), 100)


@dataclass(frozen=True)
class Record:
    """One player's results against one other."""

    wins: int
    draws: int
    losses: int

    @property
    def episodes(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def win_rate(self) -> Bounded:
        return wilson(self.wins, self.episodes)

    @property
    def loss_rate(self) -> Bounded:
        return wilson(self.losses, self.episodes)


@dataclass(frozen=True, repr=False)
class Arena:
    """The results. Printing it gives the tables."""

    players: tuple[str, ...]
    sides: tuple[str, ...]
    alone: Mapping[tuple[str, str, str], Record]
    """By player, opponent and side: the games in which it took that side against all the rest."""

    def record(self, player: str, opponent: str, side: str | None = None) -> Record:
        """Over all their games, or over those in which ``player`` had that side."""
        for name in (player, opponent):
            if name not in self.players:
                raise unknown("player", name, self.players)
        if player == opponent:
            raise UsageError(f"{player!r} did not play itself. Name two players.")
        if side is not None and side not in self.sides:
            raise unknown("side", side, self.sides)
        records = [self.alone[player, opponent, each] for each in ([side] if side else self.sides)]
        counts = np.sum([[r.wins, r.draws, r.losses] for r in records], 0)
        if side is None and len(self.sides) > 2:  # with two, those are the same games
            theirs = [self.alone[opponent, player, each] for each in self.sides]
            counts += np.sum([[r.losses, r.draws, r.wins] for r in theirs], 0)
        return Record(*counts.tolist())

    @property
    def ratings(self) -> dict[str, Bounded]:
        """On Elo's scale, best first, with a mean of 0."""
        wins, draws = np.zeros((2, len(self.players), len(self.players)), np.int64)
        for (i, player), (j, opponent) in itertools.permutations(enumerate(self.players), 2):
            record = self.record(player, opponent)
            wins[i, j], draws[i, j] = record.wins, record.draws
        rated = zip(self.players, elo_intervals(wins, draws), strict=True)
        return dict(sorted(rated, key=lambda pair: -pair[1].value))

    def __repr__(self) -> str:
        ratings = self.ratings
        ranks = [[name, "{:+.0f} [{:+.0f}, {:+.0f}]".format(*x)] for name, x in ratings.items()]
        pairs = []
        for player, opponent in itertools.combinations(ratings, 2):
            r = self.record(player, opponent)
            rates = ["{:.1%} [{:.1%}, {:.1%}]".format(*rate) for rate in (r.win_rate, r.loss_rate)]
            pairs.append([player, opponent, f"{r.wins}-{r.draws}-{r.losses}", *rates])
        heads = ["player", "opponent", "W-D-L", "wins [95%]", "losses [95%]"]
        return f"{_aligned([['player', 'Elo [95%]'], *ranks])}\n\n{_aligned([heads, *pairs])}"


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def arena(
    players: Iterable[Any] | Mapping[str, Any],
    env: Any,
    episodes: int = 100,
    *,
    deterministic: bool = True,
    workers: int = 0,
    max_steps: int = MAX_STEPS,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    entities: Any = (),
    best: bool = False,
    allow: Sequence[str] = (),
) -> Arena:
    """Play each pair of ``players`` for ``episodes`` episodes, with every seed on every side.

    A player is a policy, a ``Run``, a run folder or policy file, a function or ``"random"``; give a
    list, or a dict by label. The side with the higher mean return wins. ``best`` and ``allow`` are
    for opening paths, as in ``load``.
    """
    count = _EPISODES.convert(episodes)
    source = as_source(env, env_kwargs, wrappers, entities=entities)
    allowed = (allow,) if isinstance(allow, str) else allow
    opened = {
        label: open_player(given, f"the player {label!r}", best=best, allow=allowed)
        for label, given in _labelled(players).items()
    }
    for player in opened.values():
        source = source.with_entities_of(player).stacked_for(player)
    with EpisodeRunner(source, 1) as probe:
        game = probe.spec.game
    if game is None or len(game.sides) < 2:
        raise UsageError(f"{source.name} has one agent. To compare policies there, use evaluate.")
    sides = tuple(game.sides)
    # With two sides, one's games on the first are the other's on the second.
    taken = sides[:1] if len(sides) == 2 else sides
    rounds = [(*pair, side) for pair in itertools.permutations(opened, 2) for side in taken]
    each = math.ceil(count / (2 * len(taken)))
    settings: dict[str, Any] = {"deterministic": deterministic, "max_steps": max_steps}
    with Evaluator(source, each, workers=workers, **settings) as evaluator:
        for player, opponent, side in rounds:
            evaluator.submit(Match(opened[player], opened[opponent], side))
        scores = dict(zip(rounds, evaluator.wait(), strict=True))
    alone = {}
    for (player, opponent, side), score in scores.items():
        wins, draws, losses = (int(score.info[outcome].sum()) for outcome in OUTCOMES)
        alone[player, opponent, side] = Record(wins, draws, losses)
        if len(sides) == 2:
            alone[opponent, player, sides[1]] = Record(losses, draws, wins)
    if deterministic and each > 4:
        _warn_of_repeats(scores, opened, game)
    return Arena(tuple(opened), sides, alone)


def _warn_of_repeats(
    scores: Mapping[tuple[str, str, str], Score], players: Mapping[str, Any], game: Game
) -> None:
    for (player, opponent, _), score in scores.items():
        columns = [score.lengths, *(score.info[key] for key in game.return_keys)]
        alike = all((column == column[0]).all() for column in columns)
        if alike and RANDOM not in (players[player], players[opponent]):
            notice(
                f"all games of {player!r} against {opponent!r} on one side ended alike. If they "
                "are one game repeated, the intervals mean nothing: set deterministic to false."
            )
            return


def _labelled(players: Any) -> dict[str, Any]:
    if isinstance(players, Mapping):
        labelled = {str(label): player for label, player in players.items()}
    else:
        labelled = {}
        for number, player in enumerate(players if isinstance(players, list | tuple) else (), 1):
            named = getattr(player, "path", None) or getattr(player, "__name__", player)
            label = os.fspath(named) if isinstance(named, str | os.PathLike) else f"player {number}"
            labelled[f"{label} ({number})" if label in labelled else label] = player
    if len(labelled) < 2:
        raise UsageError("an arena needs a list or a dict of two or more players. Add 'random'.")
    return labelled
