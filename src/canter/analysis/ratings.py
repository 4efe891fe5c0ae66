"""Win rates and ratings from the results of games. Legend: P players."""

import math
from typing import Any, NamedTuple

import numpy as np

Z = 1.959964
"""Of a 95% interval."""
RESAMPLES = 1000
_ELO = 400 / math.log(10)


class Bounded(NamedTuple):
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float


def wilson(successes: int, trials: int) -> Bounded:
    """A share, with the interval of Wilson (1927), which stays honest near 0 and 1."""
    share, weight = successes / trials, Z**2 / trials
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * (share * (1 - share) + weight / 4)) / (1 + weight)
    return Bounded(share, max(centre - half, 0.0), min(centre + half, 1.0))


def elo(wins: Any, draws: Any) -> Any:
    """Bradley-Terry ratings [..., P] on Elo's scale, with a mean of 0.

    ``wins`` [..., P, P] counts the games that the row won against the column. A draw is half a
    win. Each pair is given one more draw, so that a player who never loses has a finite rating.
    """
    count = wins.shape[-1]
    points = wins + (draws + 1 - np.eye(count)) / 2
    games = points + points.swapaxes(-1, -2)
    ratings = np.zeros(wins.shape[:-1])
    for _ in range(100):  # Newton's method on the likelihood, which is concave
        chance = 1 / (1 + np.exp(ratings[..., None, :] - ratings[..., :, None]))
        weights = games * chance * (1 - chance)
        # Adding 1 to every entry fixes the mean, which the games leave open.
        curvature = np.eye(count) * weights.sum(-1)[..., None] - weights + 1
        step = np.linalg.solve(curvature, (points - games * chance).sum(-1)[..., None])[..., 0]
        ratings += step / np.maximum(np.abs(step).max(-1, keepdims=True), 1)
        if np.abs(step).max() < 1e-9:
            break
    return _ELO * ratings


def elo_intervals(wins: Any, draws: Any) -> list[Bounded]:
    """``elo`` for counts [P, P], with intervals from resampling each pair's games."""
    rng = np.random.default_rng(0)
    more_wins, more_draws = np.zeros((2, RESAMPLES, *wins.shape))
    for i, j in zip(*np.triu_indices(len(wins), 1), strict=True):
        counts = np.array([wins[i, j], draws[i, j], wins[j, i]])
        # Half a game of each kind, so that a clean sweep does not pass for certainty.
        shares = (counts + 0.5) / (counts.sum() + 1.5)
        won, drawn, lost = rng.multinomial(counts.sum(), shares, RESAMPLES).T
        more_wins[:, i, j], more_wins[:, j, i] = won, lost
        more_draws[:, i, j] = more_draws[:, j, i] = drawn
    ratings = elo(wins, draws)
    low, high = np.percentile(elo(more_wins, more_draws), [2.5, 97.5], axis=0)
    ends = np.minimum(low, ratings).tolist(), np.maximum(high, ratings).tolist()
    return list(map(Bounded, ratings.tolist(), *ends))
