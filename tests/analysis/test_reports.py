import csv
import functools
import json
import subprocess
import sys

import gymnasium
import pytest
from probes import QUIET, BySeed, small

import canter
from canter.analysis import report
from canter.core.errors import UsageError
from canter.storage import from_cell


@pytest.fixture
def ablation(write_run, runs):
    """Held-out scores of 10 and 20 against 15 and 40 on A, and ten times those on B."""
    for env, scale in (("A", 1), ("B", 10)):
        for label, scores in (("base", (10, 20)), ("alt", (15, 40))):
            for seed, score in enumerate(scores):
                write_run(label, score * scale - 1, seed=seed, env=env)
    return runs


def rows(found):
    return {(row["env"], row["group"]): row for row in found.table}


def test_the_table_is_plain_data_with_known_answers(ablation):
    found = report(ablation)
    assert rows(found)["A", "alt"] == {
        "env": "A",
        "group": "alt",
        "seeds": 2,
        "step": 1000,
        "iqm": 27.5,
        "iqm_low": 15,
        "iqm_high": 40,
        "baseline": "base",
        "p_better": 0.75,
        "p_better_low": 0,
        "p_better_high": 1,
        "metric": "return",
        "source": "held-out",
    }
    assert json.loads(json.dumps(found.table)) == found.table == report(ablation).table
    assert rows(report(ablation, baseline="alt"))["all envs", "base"]["p_better"] == 0.25


def test_envs_are_scaled_from_the_untrained_policy_to_the_best_run(ablation):
    found = report(ablation)
    assert rows(found)["all envs", "base"]["iqm"] == 15 / 40
    assert "untrained" in str(found)


def test_where_lower_is_better_chances_and_scales_turn_round(write_run, runs):
    for env in "AB":
        for label, scores in (("base", (-10, -20)), ("alt", (-15, -40))):
            for seed, score in enumerate(scores):
                write_run(label, score - 1, seed=seed, env=env)
    found = report(runs, lower_is_better=True)
    assert (rows(found)["A", "alt"]["iqm"], rows(found)["A", "alt"]["p_better"]) == (-27.5, 0.75)
    assert rows(found)["all envs", "base"]["iqm"] == 15 / 40
    assert "Lower is better" in " ".join(str(found).split())
    given = report(runs, lower_is_better=True, reference=dict.fromkeys("AB", (-10, -20)))
    assert rows(given)["all envs", "base"]["iqm"] == 0.5
    with pytest.raises(UsageError, match="the higher first"):
        report(runs, lower_is_better=True, reference={"A": (0, 1)})


def test_a_metric_with_a_limit_is_a_cost(write_run, runs):
    write_run("base", steps=1000, limits={"loss/actor": 1})
    assert "Lower is better" in " ".join(str(report(runs, metric="loss/actor")).split())
    assert "Lower is better" not in " ".join(str(report(runs)).split())


@pytest.mark.slow
def test_runs_with_one_trouble_draw_one_finding(tmp_path):
    settings = {**QUIET, "steps": 2048, "eval_episodes": 1, "compile": False}
    unpaid = functools.partial(gymnasium.wrappers.TransformReward, func=lambda reward: 0.0)
    for seed in range(2):
        out = tmp_path / str(seed)
        canter.train(small("ppo"), "CartPole-v1", wrappers=[unpaid], seed=seed, out=out, **settings)
    found, (expected,) = report(tmp_path), canter.diagnose(out)
    assert [(x["seed"], x["topic"]) for x in found.findings] == [
        (n, expected.topic) for n in (0, 1)
    ]
    assert found.findings[1]["message"] == expected.message
    assert str(found).count("Finding") == 1 and "(2 of 2 runs)" in str(found)


def test_reference_scores_set_the_scale(ablation):
    found = report(ablation, reference={"A": (10, 20), "B": (100, 200)})
    assert rows(found)["all envs", "base"]["iqm"] == 0.5
    assert "reference scores" in str(found)
    assert "reference has no scores for B" in report(ablation, reference={"A": (0, 1)}).warnings[1]


@pytest.mark.parametrize(("tie", "every"), [(0, 250), (0, 0), (-200, 0), (-200, 250), (7, 0)])
def test_an_env_where_all_runs_tie_never_counts_as_full_marks(write_run, runs, tie, every):
    for label, score in (("bad", 0), ("good", 10)):
        write_run(label, score - 1, env="A", every=0)
        write_run(label, tie - 1, env="B", every=every)
    found = report(runs)
    assert [rows(found)["all envs", label]["iqm"] for label in ("bad", "good")] == [0, 0.5]
    assert any("All runs score alike on B" in warning for warning in found.warnings)
    assert rows(report(runs, reference={"B": (tie - 1, tie)}))["all envs", "bad"]["iqm"] == 0.5


def test_luckier_held_out_episodes_are_no_gain_but_a_rising_curve_is(write_run, runs):
    for seed in range(2):
        write_run(score=0, env="flat", seed=seed)  # evaluations of 0, and a held-out score of 1
        write_run(score=499, env="solved", seed=seed)
    found = report(runs)
    assert rows(found)["all envs", "base"]["iqm"] == 0.5
    assert any("All runs score alike on flat," in warning for warning in found.warnings)


def test_only_shared_envs_are_aggregated_whatever_their_seeds(ablation, write_run):
    write_run("base", 1e6, env="C")
    write_run("alt", 19, env="A", seed=2)
    found = report(ablation)
    assert rows(found)["all envs", "base"]["iqm"] == 15 / 40
    assert [rows(found)[env, "alt"]["seeds"] for env in ("A", "B", "all envs")] == [3, 2, 2]
    assert any("no score for alt on C" in w and "only A, B" in w for w in found.warnings)


def test_too_few_seeds_are_pointed_out_until_there_are_ten(write_run, runs):
    expected = {1: "no interval", 4: "with 3 seeds", 9: "with 5 seeds"}
    for seeds in range(1, 11):
        write_run(score=seeds, seed=seeds)
        if seeds in expected:
            (warning,) = report(runs).warnings
            assert warning.startswith(f"Too few seeds to tell: {seeds}.")
            assert expected[seeds] in warning
    assert report(runs).warnings == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "bse"}, "Did you mean 'base'"),
        ({"metric": "loss/actr"}, "Did you mean 'loss/actor'"),
        ({"metric": "loss/actor", "best": True}, "Drop best"),
        ({"reference": {"A": (1, 1)}}, "the lower first"),
        ({"reference": {"A": 5}}, "two finite numbers"),
        ({"reference": [0, 1]}, "Give a dict"),
        ({"at": -1}, "at is -1"),
        ({"resamples": 0}, "resamples is 0"),
    ],
)
def test_bad_arguments_are_refused(write_run, runs, options, message):
    write_run()
    with pytest.raises(UsageError, match=message):
        report(runs, **options)


def test_the_text_shows_the_table_and_the_warnings(ablation):
    found = report(ablation)
    assert repr(found) == str(found)
    assert "alt 2 1,000 27.50 [15.00, 40.00] 0.75 [0.00, 1.00]" in " ".join(str(found).split())
    assert "Warning: Too few seeds" in str(found)


def test_labels_stay_text_in_the_terminal_the_csv_and_the_latex(awkward, awkward_labels, tmp_path):
    found = report(awkward, resamples=100)
    assert all(label in str(found) for label in awkward_labels)

    with found.save(tmp_path / "new" / "table.CSV").open(newline="") as file:
        stored = list(csv.DictReader(file))
    assert {from_cell(row["group"]) for row in stored} == set(awkward_labels)
    assert "'=SUM(A1)" in {row["group"] for row in stored}
    assert [float(row["iqm"]) for row in stored] == [row["iqm"] for row in found.table]

    latex = found.save(tmp_path / "table.tex").read_text()
    assert r"& \textless{}b\textgreater{}=1+1\_\% &" in latex
    assert r"& \$x\_\$ and \$y\$ &" in latex
    assert r"& {[}red]a,b\textbackslash{}\&\# &" in latex
    assert "% Warning: Too few seeds" in latex


def test_a_format_that_cannot_be_written_is_refused(write_run, runs, tmp_path):
    write_run()
    with pytest.raises(UsageError, match=r"\.html, \.csv, \.tex, \.svg, \.png"):
        report(runs).save(tmp_path / "report.docx")
    with pytest.raises(UsageError, match="Drop kind"):
        report(runs).save(tmp_path / "report.csv", "curves")


def test_tables_need_neither_torch_nor_matplotlib(ablation, tmp_path):
    script = """
import sys
sys.modules["torch"] = sys.modules["matplotlib"] = None
from canter.analysis import report
found = report("runs")
print(found, found.save("t.csv"), found.save("t.tex"))
found.save("page.html")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"t.csv t.tex" in done.stdout
    assert b"'report' extra" in done.stderr.splitlines()[-1]


def test_groups_are_chosen_ordered_and_renamed(ablation, write_run):
    write_run("other", env="A")
    found = report(ablation, groups={"alt": "Ours", "base": "PPO"})
    assert [row["group"] for row in found.table] == ["Ours", "PPO"] * 3
    assert found.scores["A"] == {"Ours": {0: 15, 1: 40}, "PPO": {0: 10, 1: 20}}
    against = report(ablation, groups={"alt": "Ours", "base": "PPO"}, baseline="base")
    assert rows(against)["A", "Ours"]["baseline"] == "PPO"
    with pytest.raises(UsageError, match="Did you mean 'base'"):
        report(ablation, groups=["bsae"])


def test_the_curves_numbers_and_the_protocol_are_given(ablation):
    found = report(ablation)
    curve = found.curves["A"]["base"]
    assert (curve["step"], curve["iqm"]) == ([0, 250, 500, 750, 1000], [0, 3.5, 7, 10.5, 14])
    assert (curve["iqm_low"][-1], curve["iqm_high"][-1]) == (9, 19)
    assert "last policy, played greedily for 2 episodes" in " ".join(repr(found).split())


def test_an_info_key_is_scored_on_the_held_out_episodes(tmp_path):
    settings = {**QUIET, "steps": 32, "eval_every": 32, "eval_episodes": 4, "compile": False}
    settings["eval_seeds"] = [0, 2, 4, 6]
    run = canter.train(small("ppo"), BySeed, info_keys=["shortfall"], out=tmp_path, **settings)
    for key in ("is_success", "shortfall"):
        assert run.score.value(key) != run.evaluations[-1].value(key)
        (row,) = report(run, metric=key).table
        assert (row["iqm"], row["source"]) == (pytest.approx(run.score.value(key)), "held-out")


@pytest.mark.extras
def test_a_figure_is_saved_as_pdf_shows_in_a_notebook_and_names_its_lines(ablation, tmp_path):
    found = report(ablation)
    first, second = (found.save(tmp_path / name).read_bytes() for name in ("a.pdf", "b.pdf"))
    assert first.startswith(b"%PDF") and first == second and b"/Type3" not in first
    figure = found.plot(size=(2, 3))
    assert figure.get_size_inches().tolist() == [2, 3]
    assert figure.legends[0].get_window_extent().width < figure.bbox.width
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert {line.get_label() for line in figure.axes[0].lines} == {"base", "alt"}
