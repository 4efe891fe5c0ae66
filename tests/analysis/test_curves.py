import pytest

from canter.analysis import report
from canter.analysis.curves import env_curves, overall_curves


def test_runs_with_different_intervals_share_a_grid(write_run, runs):
    write_run(score=100, seed=0, every=500)
    write_run(score=200, seed=1, every=250)
    comparison = report(runs)._comparison
    x, value, low, high = env_curves(comparison, "A-v0")["base"]
    assert x.tolist() == [0, 250, 500, 750, 1000]
    assert (value, low, high) == tuple(pytest.approx(x * slope) for slope in (0.15, 0.1, 0.2))
    by_time = env_curves(comparison, "A-v0", by_time=True)["base"]
    assert (by_time.x, by_time.value) == (pytest.approx(x / 100), pytest.approx(value))


def test_a_curve_ends_with_its_shortest_run_unless_that_met_its_target(write_run, runs):
    for label, status in (("cut", "interrupted"), ("solved", "stopped")):
        write_run(label, seed=0, stop_at=50)
        write_run(label, seed=1, stop_at=50, until=500, status=status)
    bands = env_curves(report(runs, at=500)._comparison, "A-v0")
    assert (bands["cut"].x[-1], bands["cut"].value[-1]) == (500, 50)
    assert (bands["solved"].x[-1], bands["solved"].value[-1]) == (1000, 75)


def test_envs_are_lined_up_by_share_of_their_budgets(write_run, runs):
    write_run(env="A", score=10, steps=1000)
    write_run(env="B", score=500, steps=2000)
    comparison = report(runs, reference={"A": (0, 10), "B": (0, 500)})._comparison
    band = overall_curves(comparison)["base"]
    assert band.value == pytest.approx(band.x)
