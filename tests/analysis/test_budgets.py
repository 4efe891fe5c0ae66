import pytest

from canter.analysis import report


def outcome(found):
    return {row["group"]: (row["step"], row["iqm"], row["source"]) for row in found.table}


def warned(found, text):
    return any(text in warning for warning in found.warnings)


def test_the_headline_is_the_held_out_score(write_run, runs):
    write_run()
    assert outcome(report(runs)) == {"base": (1000, 101, "held-out")}
    assert outcome(report(runs, best=True)) == {"base": (1000, 102, "held-out")}
    assert outcome(report(runs, metric="length")) == {"base": (1000, 10, "held-out")}


def test_fallbacks_are_taken_in_order_and_named(write_run, runs):
    write_run("evaluated", held_out=False)
    write_run("trained", held_out=False, every=0)
    found = report(runs)
    assert outcome(found) == {
        "evaluated": (1000, 100, "evaluation"),
        "trained": (1000, 95, "training episodes"),
    }
    assert warned(found, "the periodic evaluations") and warned(found, "include exploration")
    assert warned(report(runs, best=True), "biased in its favour")


def test_overshooting_by_a_round_is_the_same_budget(write_run, runs):
    write_run("a", until=1024, status="finished")
    write_run("b", until=1008, status="finished")
    found = report(runs)
    assert outcome(found) == {"a": (1000, 101, "held-out"), "b": (1000, 101, "held-out")}
    assert len(found.warnings) == 1


def test_unequal_budgets_are_compared_at_the_shorter(write_run, runs):
    write_run("short", steps=1000)
    write_run("long", steps=4000)
    found = report(runs)
    assert outcome(found) == {"short": (1000, 101, "held-out"), "long": (1000, 25, "evaluation")}
    assert warned(found, "unequal budgets")


def test_a_running_group_sets_the_step_and_other_intervals_are_interpolated(write_run, runs):
    write_run("done", every=500)
    write_run("running", until=750)
    found = report(runs)
    assert outcome(found) == {"done": (750, 75, "evaluation"), "running": (750, 75, "evaluation")}
    assert warned(found, "1 running") and warned(found, "interpolated")


def test_one_early_failure_does_not_decide_the_step(write_run, runs):
    write_run(seed=0)
    write_run(seed=1)
    write_run(seed=2, until=250, status="failed")
    found = report(runs)
    assert found.scores == {"A-v0": {"base": {0: 101, 1: 101}}}
    assert warned(found, "seed 2 (failed, scored up to step 250)") and warned(found, "flatters")
    assert report(runs, at=250).scores == {"A-v0": {"base": {0: 25, 1: 25, 2: 25}}}


@pytest.mark.parametrize("every", [0, 250])
def test_a_group_that_has_just_started_is_left_out(write_run, runs, every):
    write_run("base")
    write_run("new", until=0, every=every)
    found = report(runs, baseline="new")
    assert outcome(found) == {"base": (1000, 101, "held-out")}
    assert warned(found, "new on A-v0 leaves out 1 run") and warned(found, "takes its place")


def test_final_scores_from_before_a_resume_are_not_used(write_run, runs):
    write_run(until=500, held_out=True)
    assert outcome(report(runs)) == {"base": (500, 50, "evaluation")}


def test_a_run_that_met_its_target_stands_for_its_budget(write_run, runs):
    write_run("quick", until=500, status="stopped", stop_at=50)
    write_run("slow", stop_at=50)
    found = report(runs)
    assert outcome(found) == {"quick": (1000, 101, "held-out"), "slow": (1000, 101, "held-out")}
    assert warned(found, "met stop_at")


def test_a_target_may_be_met_before_any_training(write_run, runs):
    write_run("quick", until=0, status="stopped", stop_at=0)
    write_run("short", steps=500)
    assert outcome(report(runs))["quick"] == (500, 101, "held-out")


@pytest.mark.parametrize("stop_at", ["none", 99])
def test_a_run_that_a_callback_stopped_does_not(write_run, runs, stop_at):
    write_run("cut", until=500, status="stopped", stop_at=stop_at)
    write_run("whole")
    assert outcome(report(runs)) == {
        "cut": (500, 101, "held-out"),
        "whole": (500, 50, "evaluation"),
    }


def test_a_score_that_is_not_finite_is_left_out(write_run, runs):
    write_run(seed=0)
    write_run(seed=1, score=float("nan"))
    found = report(runs)
    assert found.scores == {"A-v0": {"base": {0: 101}}}
    assert warned(found, "not finite")


def test_a_step_that_no_run_reached_gives_no_scores(write_run, runs):
    write_run()
    found = report(runs, at=5000)
    assert found.table == [] and warned(found, "no score at step 5,000")


def test_at_the_end_each_run_has_its_final_score(write_run, runs):
    write_run("student", 90, steps=1000)
    write_run("teacher", 100, steps=4000)
    usual = report(runs)
    assert [row["iqm"] for row in usual.table] == [91, 25]
    assert any("at='end'" in warning for warning in usual.warnings)
    rows = report([runs], at="end").table
    assert [(x["step"], x["iqm"], x["source"]) for x in rows] == [
        (1000, 91, "held-out"),
        (4000, 101, "held-out"),
    ]


def test_a_group_that_only_crashed_does_not_set_the_step(write_run, runs):
    write_run("base", 100)
    write_run("broken", 100, until=250, status="failed")
    found = report(runs)
    assert [(x["group"], x["step"], x["iqm"]) for x in found.table] == [("base", 1000, 101)]
    assert any("broken on A-v0 leaves out 1 run" in warning for warning in found.warnings)
