import numpy as np
import pytest

from canter.analysis.statistics import (
    estimate_curve,
    estimate_improvement,
    estimate_iqm,
    estimate_profile,
    iqm,
)


def strata(*rows):
    return [np.array(row, np.float64) for row in rows]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[7]], 7),
        ([[1, 2, 9]], 4),
        ([[-1000, 2, 4, 1000]], 3),
        ([[1, 2, 3, 100], [-50, 4, 5, 6]], 3.5),
        # The second env's one seed weighs as much as the first env's three.
        ([[0, 0, 0], [1]], 0.5),
    ],
)
def test_iqm(rows, expected):
    assert iqm(strata(*rows)) == pytest.approx(expected)


def test_weighting_an_env_is_the_same_as_repeating_its_seeds():
    few, many = strata([3, 8, 1, 9], [2, 7, 4, 6, 5, 0, 11, 12])
    assert iqm([few, many]) == pytest.approx(iqm([np.repeat(few, 2), many]))


def test_two_seeds_span_the_interval_and_one_gives_none():
    assert estimate_iqm(strata([1, 3])) == (2, 1, 3)
    assert estimate_iqm(strata([1, 3], [2])).low is None
    assert estimate_improvement(strata([1]), strata([0, 2])) == (0.5, None, None)


def test_resampling_stays_within_each_env():
    assert estimate_iqm(strata([0, 0, 0], [1, 1, 1])) == (0.5, 0.5, 0.5)
    assert estimate_iqm(strata([0, 0, 0, 1, 1, 1])).low < 0.5


def test_the_seed_decides_the_interval():
    scores = [np.random.default_rng(0).normal(size=12)]
    assert estimate_iqm(scores, seed=1) == estimate_iqm(scores, seed=1) != estimate_iqm(scores)


def test_improvement_counts_ties_as_half_and_envs_equally():
    ours, theirs = strata([1, 2], [5, 5, 5]), strata([1, 3], [0, 0])
    assert estimate_improvement(ours, theirs).value == (1.5 / 4 + 1) / 2
    assert estimate_improvement(theirs, ours).value == (2.5 / 4 + 0) / 2


def test_a_profile_counts_runs_strictly_above():
    band = estimate_profile(strata([0, 1], [1, 1, 2, 2]), np.array([-1.0, 0, 1, 2]))
    assert band.value.tolist() == [1, 0.75, 0.25, 0]


def test_each_point_of_a_curve_is_an_estimate_of_its_own():
    curves = np.random.default_rng(0).normal(size=(3, 6))
    band = estimate_curve([curves], np.arange(3.0), 500)
    for point, scores in enumerate(curves):
        assert [part[point] for part in band[1:]] == pytest.approx(estimate_iqm([scores], 500))


@pytest.fixture
def rliable():
    # rliable needs arch below 8, which calls a private decorator that pandas 3 has changed. It only
    # renames a plotting argument, so it can do nothing while arch is imported.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pandas.util._decorators.deprecate_kwarg", lambda *_, **__: lambda f: f)
        from rliable import library, metrics
    state = np.random.get_state()
    np.random.seed(0)
    yield library, metrics
    np.random.set_state(state)


def scores_by_seed_and_env(seeds, envs, shift=0.0):
    """Rounded, so that there are ties."""
    rng = np.random.default_rng([seeds, envs])
    return (rng.lognormal(sigma=0.5, size=(seeds, envs)) + shift).round(1)


@pytest.mark.extras
@pytest.mark.parametrize(("seeds", "envs"), [(3, 3), (5, 3), (10, 1), (7, 5)])
def test_iqm_agrees_with_rliable(rliable, seeds, envs):
    library, metrics = rliable
    scores = scores_by_seed_and_env(seeds, envs)
    points, intervals = library.get_interval_estimates(
        {"x": scores}, lambda s: np.array([metrics.aggregate_iqm(s)]), reps=3000
    )
    value, low, high = estimate_iqm(list(scores.T))
    assert value == pytest.approx(points["x"][0], rel=1e-14)
    assert [low, high] == pytest.approx(intervals["x"][:, 0], abs=0.05 * (high - low))


@pytest.mark.extras
def test_improvement_agrees_with_rliable(rliable):
    library, metrics = rliable
    ours, theirs = scores_by_seed_and_env(8, 2, 0.2), scores_by_seed_and_env(10, 2)
    points, intervals = library.get_interval_estimates(
        {"x": (ours, theirs)}, metrics.probability_of_improvement, reps=2000
    )
    value, low, high = estimate_improvement(list(ours.T), list(theirs.T))
    assert value == pytest.approx(points["x"], rel=1e-14)
    assert [low, high] == pytest.approx(intervals["x"][:, 0], abs=0.05 * (high - low))


@pytest.mark.extras
def test_profiles_agree_with_rliable(rliable):
    library, _ = rliable
    scores, thresholds = scores_by_seed_and_env(10, 4), np.array([0.0, 0.7, 1.0, 1.5, 2.0])
    points, intervals = library.create_performance_profile({"x": scores}, thresholds, reps=2000)
    band = estimate_profile(list(scores.T), thresholds)
    assert band.value == pytest.approx(points["x"], rel=1e-14)
    # The ends move in steps of one run.
    assert np.stack([band.low, band.high]) == pytest.approx(intervals["x"], abs=1.01 / scores.size)
