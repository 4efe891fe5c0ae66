import json
import re
from pathlib import Path

import pytest
from probes import QUIET, BySeed, small

import canter
from canter.analysis import report
from canter.analysis.remarks import _MEASURED


def test_each_notice_is_shown_once_with_the_runs_that_gave_it(write_run, runs, tmp_path):
    write_run(seed=0, record={"notices": ["slow env", "slow env"]})
    write_run(seed=1, record={"notices": ["slow env", "a\x1b[2J\nb"]})
    write_run("other")
    found = report(runs)
    assert found.warnings[1:] == [
        "A notice from base on A-v0 (seeds 0, 1): slow env",
        "A notice from base on A-v0 (seed 1): a\\x1b[2J\\nb",
    ]
    assert "slow env" in str(found) and "slow env" in found.save(tmp_path / "a.tex").read_text()
    assert "slow env" not in str(report(runs, groups=["other"]))


def test_an_untrained_run_is_complete_and_said_to_be_untrained(write_run, runs):
    write_run(score=4, until=1024, status="untrained", held_out=True)
    found = report(runs)
    assert [(x["step"], x["iqm"], x["source"]) for x in found.table] == [(1000, 5, "held-out")]
    (warning,) = found.warnings[1:]
    assert warning.startswith("base on A-v0 learned nothing with seed 0")


@pytest.mark.parametrize(
    ("name", "changes", "untrained"),
    [
        ("dqn", {"learning_starts": 1000}, True),
        ("ppo", {"lr": canter.Linear(1e-3, 0), "rollout_steps": 64}, True),
        ("ppo", {"lr": canter.Linear(1e-3, 0), "rollout_steps": 16}, False),
    ],
)
def test_the_metrics_show_that_a_finished_run_learned_nothing(name, changes, untrained, tmp_path):
    settings = {**QUIET, "steps": 32, "log_every": 32, "compile": False}
    canter.train(small(name, **changes), BySeed, out=tmp_path, **settings)
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"status": "finished", "notices": []}))
    assert any("learned nothing" in each for each in report(tmp_path).warnings) == untrained


def test_the_warning_quotes_the_documented_measurements():
    manual = (Path(__file__).parents[2] / "docs" / "reports.md").read_text(encoding="utf-8")
    documented = {}
    for line in re.findall(r"^\| 1 \|.*", manual, re.MULTILINE):
        _, seeds, *coverage, alarms = map(int, re.findall(r"\d+", line))
        documented[seeds] = (min(coverage), max(coverage), alarms)
    assert _MEASURED.items() <= documented.items()


def test_a_change_that_has_no_effect_is_named(tmp_path):
    changes = {"base": {}, "idle": {"dual_clip": 1e9}, "other": {"lr": 0.01}}
    for label, options in changes.items():
        ppo = canter.PPO(rollout_steps=16, batch_size=8, epochs=2, **options)
        quick = {"steps": 32, "eval_every": 0, "eval_episodes": 1, "compile": False}
        canter.train(ppo, "CartPole-v1", label=label, out=tmp_path / label, **quick)
    (warning,) = [x for x in canter.report(tmp_path).warnings if "identical" in x]
    assert warning.startswith("base and idle on CartPole-v1") and "no effect" in warning
