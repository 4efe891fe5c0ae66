"""Scripts that took the defaults of 0.1, run again on the folders that it wrote for them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from games import TwoStep
from stored_envs import Desk, Level

import canter

FIXTURES = Path(__file__).parents[1] / "fixtures" / "defaults-1"
SETTINGS = {"eval_every": 0, "eval_episodes": 1, "progress": False, "compile": False}
TINY = {"hidden": (4,), "random_steps": 16, "learning_starts": 16, "buffer_size": 64}


def tqc(out, steps):
    algorithm = canter.TQC(**TINY, batch_size=4, quantiles=3)
    return canter.train(algorithm, Level, steps=steps, out=out, if_exists="resume", **SETTINGS)


def iql(out, steps):
    data = canter.record(lambda obs: [obs[0] - 0.5], Level, steps=16)
    settings = {"data": data, "steps": steps, "out": out, "if_exists": "resume", **SETTINGS}
    return canter.train(canter.IQL(hidden=(4,), batch_size=4), Level, **settings)


def game(out, steps):
    ppo, other = canter.PPO(hidden=(4,), rollout_steps=8), {"agent_1": canter.DQN(**TINY)}
    settings = {"policies": other, "n_envs": 1, "if_exists": "resume", **SETTINGS}
    return canter.train(ppo, TwoStep, steps=steps, out=out, **settings)


def sweep(out, seeds):
    return canter.sweep(
        canter.DQN(**TINY), "CartPole-v1", out=out, seeds=seeds, steps=24, **SETTINGS
    )


def search(out, trials):
    settings = {**SETTINGS, "steps": 24, "eval_every": 24, "confirm_seeds": 0, "trials": trials}
    return canter.tune(
        canter.DQN(**TINY), "CartPole-v1", out=out, space={"n_step": [1]}, **settings
    )


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.mark.parametrize("script", [tqc, iql, game])
def test_a_script_goes_on_with_the_defaults_that_it_began_with(script, stored, notices):
    folder = stored(script.__name__)
    logged = (folder / "metrics.csv").read_text().partition("\n24,")[0]
    for steps in (32, 40):  # the first of these rewrites the config
        run = script(folder, steps)
    assert (run.steps, run.learner.options.preprocessing) == (40, "basic")
    assert not getattr(run.learner.options, "match_mean", False)
    assert run.learner.options.normalize_reward == (script is game)
    assert any("earlier release's defaults" in line for line in notices)
    assert (folder / "metrics.csv").read_text().startswith(logged)  # so it did not begin again


@pytest.mark.parametrize("name", ["tqc", "game"])
def test_resume_needs_no_script(name, stored):
    assert canter.resume(stored(name), steps=32).learner.options.preprocessing == "basic"


def test_a_change_of_the_users_is_still_refused(stored, tmp_path):
    settings = {"steps": 32, "if_exists": "resume", **SETTINGS}
    changed = canter.TQC(**TINY, batch_size=256, quantiles=3)
    with pytest.raises(canter.UsageError, match="batch_size is 4, not 256"):
        canter.train(changed, Level, out=stored("tqc"), **settings)
    canter.train(canter.SAC(**TINY, normalize_obs=False), Level, out=tmp_path / "new", **settings)
    with pytest.raises(canter.UsageError, match="normalize_obs is False, not True"):
        canter.train(canter.SAC(**TINY), Level, out=tmp_path / "new", **settings)


@pytest.mark.slow
def test_a_seed_that_is_added_to_a_sweep_is_pooled_with_the_stored_one(stored):
    folder = stored("sweep")
    assert [run.status for run in sweep(folder, 2).runs] == ["finished"] * 2
    assert {group: len(x) for group, x in canter.report(folder).scores["CartPole-v1"].items()} == {
        "dqn": 2
    }


@pytest.mark.extras
def test_a_search_goes_on_with_the_defaults_that_it_began_with(stored):
    folder = stored("search")
    for trials in (1, 2):
        tuned = search(folder, trials)
    assert (len(tuned.study.trials), tuned.algorithm.loss) == (2, "huber")


def test_a_policy_reads_its_inputs_as_it_did():
    """Its table went to a CNN, its code was one-hot, and its constant feature was magnified."""
    policy = canter.load(FIXTURES / "desk.safetensors")
    for known in json.loads((FIXTURES / "desk.json").read_text()):
        np.testing.assert_allclose(policy.act(known["obs"]), known["action"], atol=1e-5)
    run = canter.train(canter.TD3(**TINY), Desk, init=policy, steps=8, **SETTINGS)
    assert run.learner.options.preprocessing == "basic"


def test_a_critic_keeps_its_values_when_rewards_come_to_be_scaled(stored):
    folder = stored("tqc")
    before = canter.resume(folder).learner.value([1, 20])
    algorithm = canter.TQC(**TINY, batch_size=4, quantiles=3, lr=0)
    run = canter.train(algorithm, Level, init=folder, steps=20, **SETTINGS)
    assert run.learner.normalization.reward_scale > 10
    assert run.learner.value([1, 20]) == pytest.approx(before, rel=1e-4)
