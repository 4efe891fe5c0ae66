import math

import numpy as np
import pytest

from canter.analysis.ratings import elo, elo_intervals, wilson


@pytest.mark.parametrize(("successes", "trials"), [(0, 20), (8, 10), (500, 1000)])
def test_the_ends_of_a_win_rate_lie_196_deviations_from_what_was_seen(successes, trials):
    share, *ends = wilson(successes, trials)
    assert ends[0] <= share < ends[1]
    for end in ends:
        assert abs(share - end) == pytest.approx(
            1.96 * math.sqrt(end * (1 - end) / trials), abs=1e-4
        )


def test_odds_of_ten_to_one_are_400_points_and_a_draw_is_half_a_win():
    # With the one draw that every pair is given, this is 100 points against 10.
    wins, draws = np.array([[0, 95], [5, 0]]), np.array([[0, 9], [9, 0]])
    assert elo(wins, draws) == pytest.approx([200, -200])


def test_intervals_cover_the_ratings_that_made_the_games():
    true, rng, covered = np.array([150.0, 0, -150]), np.random.default_rng(0), []
    chance = 1 / (1 + 10 ** ((true - true[:, None]) / 400))
    for _ in range(40):
        won = np.triu(rng.binomial(100, chance), 1)
        found = elo_intervals(won + np.tril(100 - won.T, -1), np.zeros((3, 3), int))
        covered += [
            low <= rating <= high for rating, (_, low, high) in zip(true, found, strict=True)
        ]
        assert all(high - low < 120 for _, low, high in found)
    assert np.mean(covered) > 0.87
