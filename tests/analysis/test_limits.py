"""Who keeps to a limit, from real runs on a probe whose cost is known."""

import numpy as np
import pytest
from signal_envs import Follow

import canter


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, ppo = tmp_path_factory.mktemp("limits"), canter.PPO(rollout_steps=8, batch_size=8)
    settings = {"steps": 8, "eval_every": 0, "eval_episodes": 40, "compile": False}
    run = canter.train(ppo, Follow, limits={"cost": 2}, out=root / "ppo", **settings)
    rules = {"left": lambda obs: [2.0], "right": lambda obs: [6.0], "both": "signal_envs:follow"}
    for name, rule in rules.items():
        canter.evaluate(rule, run, out=root / "rules" / name)
    return root


def test_each_baseline_gets_a_verdict_on_the_runs_limit(folder):
    found = canter.report(folder)
    rows = {row["group"]: row for row in found.limits}
    assert rows.keys() == {"ppo", "left", "right", "both"}
    assert [(rows[x]["mean"], rows[x]["verdict"]) for x in ("left", "right")] == [
        (0, "within"),
        (4, "over"),
    ]
    costs = canter.evaluate("signal_envs:follow", folder / "ppo").info["cost"]
    half = 2.023 * np.std(costs, ddof=1) / 40**0.5
    ends = (rows["both"]["low"], rows["both"]["high"])
    assert ends == pytest.approx((costs.mean() - half, costs.mean() + half), abs=0.01)
    assert (rows["both"]["limit"], rows["both"]["verdict"]) == (2, "undecided")
    assert "Against the limits" in str(found)


def test_stored_scores_remember_that_a_key_is_a_cost(folder):
    found = canter.report(folder / "rules/left", folder / "rules/right", metric="cost")
    assert [(x["group"], x["verdict"]) for x in found.baselines] == [("right", "worse")]
    assert [row["mean cost"] for row in canter.report(folder / "rules/right").table] == [4]


@pytest.mark.extras
def test_the_limit_is_drawn(folder):
    (axes,) = canter.report(folder, metric="cost").plot().axes
    assert [(x.get_text(), x.get_position()[1]) for x in axes.texts] == [("limit", 2)]
    (axes,) = canter.report(folder, metric="cost").plot("intervals").axes
    assert [x.get_position()[0] for x in axes.texts] == [2]
