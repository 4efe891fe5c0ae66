import itertools

import pytest

from canter.analysis import report
from canter.analysis.variation import variations


def lines(runs):
    return {
        each.option: {
            name: [(value, line[value].score.value) for value in each.values if value in line]
            for name, line in each.lines.items()
        }
        for each in variations(report(runs)._comparison)
    }


def test_a_grid_has_a_line_for_each_value_of_the_other_name(write_run, runs):
    for n, size in itertools.product((16, 4), (5, 7)):
        write_run(f"{n} {size}", n * size - 1, n_envs=n, env_kwargs={"size": size})
    found = lines(runs)
    assert found["n_envs"] == {
        "ppo env_kwargs.size=5": [("4", 20), ("16", 80)],
        "ppo env_kwargs.size=7": [("4", 28), ("16", 112)],
    }
    assert found["env_kwargs.size"]["ppo n_envs=4"] == [("5", 20), ("7", 28)]


def test_the_plain_group_joins_each_line_and_two_changes_join_none(write_run, runs):
    write_run("ppo", 0, n_envs=8)
    write_run("lr", 1, n_envs=8, algorithm={"lr": 1e-5})
    write_run("few", 2, n_envs=2)
    write_run("both", 3, n_envs=1, algorithm={"lr": 1})
    assert lines(runs) == {
        "lr": {"ppo": [("1e-05", 2), ("0.001", 1)]},
        "n_envs": {"ppo": [("2", 3), ("8", 1)]},
    }


@pytest.mark.extras
def test_the_figure_has_the_scores_and_a_baseline_for_each_env(write_run, write_baseline, runs):
    for size in (1, 10, 100):
        write_run(f"size {size}", size - 1, env_kwargs={"size": size})
        write_baseline("rule", [size / 2] * 2, env_kwargs={"size": size})
    (axes,) = report(runs).plot("env_kwargs.size").axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[1, 1], [10, 10], [100, 100]],
        [[1, 0.5], [10, 5], [100, 50]],
    ]
    assert axes.get_xscale() == "log"


@pytest.mark.extras
def test_points_lie_at_their_values_and_none_hides_another(write_run, runs):
    for n, size in itertools.product((0, 1, 20), (5, 7)):
        write_run(f"{n} {size}", 1, n_envs=n, env_kwargs={"size": size})
    (axes,) = report(runs).plot("n_envs").axes
    under, over = axes.lines
    assert under.get_transform() == over.get_transform() == axes.transData
    assert under.get_markersize() > 1.4 * over.get_markersize()


@pytest.mark.extras
def test_a_subclass_is_drawn_beside_what_it_extends(write_run, runs):
    write_run("base", 7)
    for coef in (0, 1, 100):
        write_run(f"idea {coef}", coef, algorithm={"name": "a:B", "coef": coef})
    (axes,) = report(runs).plot("coef").axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 2, 101], [8, 8]]
    assert (axes.get_xticks().tolist(), axes.get_xlabel()) == ([0, 1, 2], "coef (not to scale)")


@pytest.mark.extras
def test_the_envs_default_is_joined_to_no_value(write_run, runs):
    for label, given in {"a": {"size": 0}, "b": {"size": 3}, "plain": {}}.items():
        write_run(label, given.get("size", 1), env_kwargs=given)
    (axes,) = report(runs).plot("env_kwargs.size").axes
    assert str(axes.lines[0].get_ydata().tolist()) == "[1.0, 4.0, nan, 2.0]"
    assert axes.get_xticklabels()[-1].get_text() == "default"
