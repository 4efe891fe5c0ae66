import json
from pathlib import Path

import numpy as np
import pytest

from canter.analysis import report
from canter.analysis.statistics import estimate_contrast, estimate_difference
from canter.core.errors import StorageError, UsageError

HARD = np.array([0, 100, 300, 50, 700, 20, 900, 10, 400, 200.0])
"""What each episode is worth to anyone, which dwarfs the difference between two players."""
GAIN = np.array([1, 2, 3, 1, 2, 3, 1, 2, 3, 2.0])
T_9, T_2 = 2.262, 4.303


def only(found):
    (row,) = found.baselines
    return row


def said(found, text):
    return any(text in warning for warning in found.warnings)


def test_one_run_gets_the_paired_t_interval(write_run, write_baseline, runs):
    write_run("ppo", returns=HARD + GAIN)
    write_baseline("rule", HARD)
    found = report(runs)
    half = T_9 * GAIN.std(ddof=1) / 10**0.5
    assert only(found) == {
        "env": "A-v0",
        "group": "ppo",
        "baseline": "rule",
        "seeds": 1,
        "paired": True,
        "episodes": 10,
        "difference": pytest.approx(2),
        "verdict": "better",
        "low": pytest.approx(2 - half, abs=0.01),
        "high": pytest.approx(2 + half, abs=0.01),
    }
    assert [(row["group"], row["iqm"], row["baseline"]) for row in found.table] == [
        ("rule", 268, None),
        ("ppo", 270, "rule"),
    ]
    assert "1 run in 1 group and 1 baseline on 1 env" in str(found)
    assert "on that policy, not on its algorithm" in str(found)
    assert only(report(runs, lower_is_better=True))["verdict"] == "worse"
    assert json.dumps(found.baselines)


def test_the_luck_of_seeds_and_of_episodes_both_count():
    by_seed = np.array([[1.0], [2.0], [6.0]]) + np.zeros(10)
    _, low, high = estimate_difference(by_seed)
    assert (high - low) / 2 == pytest.approx(T_2 * by_seed[:, 0].std(ddof=1) / 3**0.5, rel=0.02)
    # Any number of runs that agree says no more about the episodes than one does.
    assert estimate_difference(np.tile(GAIN, (50, 1))) == pytest.approx(
        estimate_difference(GAIN[None])
    )
    assert estimate_difference(np.ones((1, 1))) == (1, None, None)
    assert estimate_difference(np.ones((3, 5))) == (1, None, None)
    assert estimate_difference(np.ones((3, 6))) == (1, 1, 1)


def test_other_episodes_are_not_paired_and_the_report_says_so(write_run, write_baseline, runs):
    write_run("ppo", returns=HARD + GAIN)
    write_baseline("rule", HARD, seeds=range(50, 60))
    found = report(runs)
    row = only(found)
    assert (row["paired"], row["verdict"]) == (False, "undecided") and row["high"] > 200
    assert said(found, "did not play the same episodes") and "not the same" in str(found)


@pytest.mark.parametrize(("count", "mean"), [(4, 112.5), (20, 268)])
def test_only_the_shared_episodes_count_in_any_order(write_run, write_baseline, runs, count, mean):
    write_run("ppo", returns=HARD + GAIN)
    write_baseline("rule", [*HARD, *[1e6] * 10][:count][::-1], seeds=range(count)[::-1])
    found = report(runs)
    assert only(found)["difference"] == pytest.approx(GAIN[:count].mean())
    assert found.scores["A-v0"]["rule"] == {0: mean}
    assert said(found, "over 4 of 10") == (count == 4)


def test_a_score_from_a_curve_gets_no_interval(write_run, write_baseline, runs):
    write_run("ppo", until=500)
    write_baseline("rule", HARD)
    found = report(runs)
    assert (only(found)["difference"], only(found)["low"]) == (50 - 268, None)
    assert found.table[1]["step"] == 500 and said(found, "not scored on the same episodes")


@pytest.mark.parametrize(
    ("config", "verdict", "warning"),
    [
        ({"env_kwargs": {"size": 7}}, "not comparable", "differ in env_kwargs.size"),
        ({"wrappers": ["a:Scaled"]}, "better", "differ in wrappers"),
        ({"eval_max_steps": 10}, "better", "a cap of 10 steps"),
        ({"eval_max_steps": 11}, "better", None),
    ],
)
def test_another_protocol_is_named(write_run, write_baseline, runs, config, verdict, warning):
    write_run("ppo", returns=HARD + GAIN, eval_max_steps=500)
    write_baseline("rule", HARD, **config)
    found = report(runs)
    assert only(found)["verdict"] == verdict
    assert said(found, warning) if warning else len(found.warnings) == 1


def test_a_baseline_finds_its_runs_under_a_label_or_as_their_eval_env(
    write_run, write_baseline, runs
):
    write_run("ppo", returns=HARD, record={"env": "easy"})
    write_run("ppo", returns=HARD, env="Sim-v0", eval_env="A-v0")
    write_run("ppo", returns=HARD, env="Other-v0")
    write_baseline("rule", HARD)
    write_baseline("stray", HARD, env="Lost-v0")
    found = report(runs)
    assert [(row["env"], row["paired"]) for row in found.baselines] == [
        ("Sim-v0", True),
        ("easy", True),
    ]
    assert said(found, "No run is on Lost-v0")
    # A baseline that lacks an env takes that env from no group.
    assert [row["group"] for row in found.table if row["env"] == "all envs"] == ["ppo"]


def test_arguments_of_the_training_env_do_not_reach_an_eval_env(write_run, write_baseline, runs):
    for size in (5, 7):
        write_run(f"{size}", returns=HARD, eval_env="A-v0", env_kwargs={"size": size})
    write_baseline("rule", HARD)
    found = report(runs)
    assert [row["paired"] for row in found.baselines] == [True] * 3
    assert not said(found, "same episodes")


def test_a_rule_is_the_one_to_beat_and_chance_only_with_no_other(write_run, write_baseline, runs):
    write_run("ppo", returns=HARD + GAIN)
    write_baseline("random", HARD - 5, player="random")
    assert report(runs).table[0]["group"] == "random"
    write_run("sac", returns=HARD)
    assert [row["group"] for row in report(runs).table] == ["ppo", "sac", "random"]
    write_baseline("sac", HARD)
    found = report(runs)
    assert found.table[0]["group"] == "sac (baseline)"
    assert [(row["group"], row["verdict"]) for row in found.baselines] == [
        ("sac", "worse"),
        *(("ppo", "better"), ("sac", "undecided")),
        *(("sac (baseline)", "better"), ("ppo", "better"), ("sac", "better")),
    ]
    assert report(runs, baseline="ppo").table[1]["p_better"] == 0
    assert only(report(runs, groups={"ppo": "Ours", "random": "Chance"}))["baseline"] == "Chance"


def test_the_chance_of_beating_a_rule_allows_for_the_episodes(write_run, write_baseline, runs):
    for seed in range(3):
        write_run("ppo", seed=seed, returns=HARD + np.tile([10, -9], 5))
    write_baseline("rule", HARD)
    row = report(runs).table[1]
    assert (row["p_better"], row["p_better_low"], row["p_better_high"]) == (1, 0, 1)


def test_baselines_alone_make_a_report_and_one_label_counts_once(write_baseline, runs):
    write_baseline("new", HARD + GAIN)
    write_baseline("old", HARD)
    write_baseline("old", HARD[:3])
    found = report(runs)
    assert (only(found)["episodes"], only(found)["verdict"]) == (10, "worse")
    assert len(found.warnings) == 1 and said(found, "Two baselines on A-v0 have the label old")
    with pytest.raises(UsageError, match="unknown metric"):
        report(runs, metric="cost")


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"label": 3},
        {"score": {"episodes": [], "step": 0, "steps": 0}},
        {"score": {"episodes": [[0, "x", 1, 1, {}, False]], "step": 0, "steps": 0}},
        {"score": {"episodes": [[0, 1, 1, [1], {}, False]], "step": 0, "steps": 0}},
        {"score": {"episodes": [[0, 1, 1, 1, 5, False]], "step": 0, "steps": 0}},
    ],
)
def test_a_damaged_or_newer_baseline_is_left_out(write_run, write_baseline, runs, change):
    path = write_baseline("rule", HARD) / "baseline.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StorageError, match=r"damaged|newer Canter"):
        report(runs)
    write_run()
    assert said(report(runs), "cannot be read") and not report(runs).baselines


def test_the_stored_baseline_of_format_1_still_opens():
    folder = Path(__file__).parents[1] / "fixtures" / "baseline-1"
    assert report(folder).scores == {"shop:Shop": {"rule": {0: pytest.approx(45.7)}}}
    assert report(folder, metric="lost").table[0]["iqm"] == 20.5


def test_a_group_is_judged_against_the_baseline_group(write_run, runs):
    for seed, luck in enumerate((1.0, 2.0, 6.0)):
        write_run("base", seed=seed, returns=HARD)
        write_run("idea", seed=seed, returns=HARD + 20 + luck)
    row, half = only(report(runs)), T_2 * np.std([1, 2, 6], ddof=1) / 3**0.5
    assert (row["group"], row["baseline"], row["verdict"]) == ("idea", "base", "better")
    assert (row["low"], row["high"]) == pytest.approx((23 - half, 23 + half), abs=0.15)
    assert only(report(runs, baseline="idea"))["verdict"] == "worse"


def test_two_equal_groups_seldom_seem_to_differ():
    rng = np.random.default_rng(0)

    def group(hard):  # which is better at some episodes, as every policy of one algorithm may be
        return hard + rng.normal(size=10) + rng.normal(size=(4, 1)) + rng.normal(size=(4, 10))

    hards = 100 * rng.normal(size=(300, 10))
    ends = [estimate_contrast(group(hard), group(hard))[1:] for hard in hards]
    assert 0.93 < np.mean([low <= 0 <= high for low, high in ends]) < 1
    assert np.median([high - low for low, high in ends]) < 6


def test_in_a_grid_each_group_meets_those_on_its_own_env(write_run, write_baseline, runs):
    for size in (5, 7):
        for lr in (1, 2):
            returns, options = HARD + GAIN * lr - 100 * size, {"algorithm": {"lr": lr}}
            write_run(f"{lr} {size}", returns=returns, env_kwargs={"size": size}, **options)
        write_baseline(f"rule {size}", HARD - 100 * size, env_kwargs={"size": size})
    found = report(runs)
    assert {(row["group"], row["baseline"], row["difference"]) for row in found.baselines} == {
        *((f"2 {size}", f"1 {size}", 2) for size in (5, 7)),
        *((f"{lr} {size}", f"rule {size}", 2 * lr) for size in (5, 7) for lr in (1, 2)),
    }
    rivals = {row["group"]: row["baseline"] for row in found.table}
    assert [rivals[name] for name in ("2 5", "2 7", "rule 7")] == ["rule 5", "rule 7", None]


def test_stored_policies_are_judged_against_the_baseline(write_baseline, runs):
    write_baseline("a", HARD + GAIN)
    write_baseline("rule", HARD)
    row = only(report(runs, baseline="rule"))
    assert (row["group"], row["baseline"], row["verdict"]) == ("a", "rule", "better")
