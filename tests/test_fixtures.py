"""Files that earlier releases wrote.

They are never made again: a later format must read them, or migrate them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from probes import torchrun

import canter
from canter import parts
from canter.config.reading import read_config

FIXTURES = Path(__file__).with_name("fixtures")
ACTIONS = json.loads((FIXTURES / "policies-1" / "actions.json").read_text())
SETTINGS = {"n_envs": 2, "eval_episodes": 1, "progress": False}


def test_the_stored_run_of_format_1_still_opens(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-1", tmp_path / "run")
    known = json.loads((folder / "actions.json").read_text())
    for name in ("last", "best"):
        np.testing.assert_allclose(
            canter.load(folder, name == "best").act(known["obs"]), known[name], atol=1e-5
        )
    run = canter.resume(folder, steps=200)
    assert (run.steps, run.learner.engine.updates) == (200, 200 - 64)
    assert [score.step for score in run.evaluations] == [0, 50, 100, 150, 200]
    assert canter.report(folder).table[0]["env"] == "Pendulum-v1"


def test_a_stored_sweep_is_found_done_and_its_run_goes_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "sweep-1", tmp_path / "sweep")
    (file,) = folder.glob("*/*/*/config.toml")
    groups = {"ppo + gru": read_config(file).config({}).algorithm}
    settings = {**SETTINGS, "steps": 48, "eval_every": 0, "log_every": 32}
    record = file.with_name("run.json").read_bytes()
    (outcome,) = canter.sweep(groups, "CartPole-v1", out=folder, seeds=1, **settings).runs
    assert (outcome.path, outcome.status) == (file.parent, "finished")
    assert file.with_name("run.json").read_bytes() == record
    assert canter.report(folder).table[0]["group"] == "ppo + gru"
    run = canter.resume(outcome.path, steps=80)
    assert run.metrics["train/updates"] == [(32, 2), (48, 3), (80, 5)]


@pytest.mark.parametrize(
    ("name", "updates", "size"),
    [
        ("qmix", 48, 6.990481),
        pytest.param("dqn-overlap", 48, 8.323248, marks=pytest.mark.slow),
        pytest.param("ppo-overlap", 8, 9.148559, marks=pytest.mark.slow),
    ],
)
def test_a_stored_team_or_overlap_goes_on_with_its_buffer_and_rhythm(name, updates, size, tmp_path):
    """``size`` sums the final weights, as code that reads format 1 with no migration gives them."""
    run = canter.resume(
        shutil.copytree(FIXTURES / "loops-1" / name, tmp_path / "run"), callbacks=[]
    )
    assert run.learner.engine.updates == updates
    found = sum(float(x.detach().abs().sum()) for x in run.policy.parameters())
    assert found == pytest.approx(size, abs=2e-5)


def test_a_stored_game_goes_on_with_its_snapshots(tmp_path):
    run = canter.resume(shutil.copytree(FIXTURES / "game-1", tmp_path / "run"))
    assert (run.status, run.policy.agents) == ("finished", ("player_0", "player_1"))
    assert run.metrics["train/updates"] == [(32, 2), (64, 4), (96, 6), (128, 8)]
    snapshots = dict(run.metrics["self_play/snapshots"])
    assert snapshots[96] > snapshots[64] == 3


@pytest.mark.slow
def test_a_stored_run_of_two_ranks_goes_on_with_its_frames_and_priorities(tmp_path):
    folder = shutil.copytree(FIXTURES / "ranks-1", tmp_path / "run")
    stored = (folder / "metrics.csv").read_text().partition("64,eval/")[0]
    torchrun("-m", "canter", "resume", folder)
    now = (folder / "metrics.csv").read_text()
    assert now.startswith(stored)  # its timings too, so it did not begin again
    assert "96,train/updates,40.0" in now.removeprefix(stored)


@pytest.mark.parametrize("name", ACTIONS)
def test_a_stored_policy_gives_the_actions_that_it_gave(name):
    policy = canter.load(FIXTURES / "policies-1" / f"{name}.safetensors")
    for known in ACTIONS[name]:
        given = {key: value for key, value in known.items() if key != "action"}
        if given.get("agent") == "red_0":  # it learned with masks, and acted here with all allowed
            given["mask"] = np.ones((*np.shape(known["action"]), 3))
        np.testing.assert_allclose(policy.act(**given), known["action"], atol=1e-5)
    if name == "agents":
        assert policy.act([0, 1], mask=[0, 0, 1], agent="red_1") == 2  # it plays at random


def test_a_stored_dataset_has_its_rows_and_its_fingerprint():
    """A stored run knows its data by the fingerprint."""
    data = canter.Dataset.load(FIXTURES / "dataset-1")
    obs, next_obs = map(data.spec.obs.unflatten, (data.obs, data.next_obs))
    assert (obs["cell"].tolist(), next_obs["place"][-1].tolist()) == ([0, 1, 2, 1], [8, 9])
    assert (data.returns.tolist(), data.mask.sum(1).tolist()) == ([3, 7], [2, 3, 1, 2])
    assert data.fingerprint() == "e29e4c6abd167b3d75d41f9ca0f745e1"


def test_a_stored_dataset_still_has_its_doubt():
    with pytest.raises(canter.UsageError, match="terminated='done'"):
        canter.train("cql", None, data=FIXTURES / "dataset-2", steps=1)
    data = canter.Dataset.load(FIXTURES / "dataset-2", terminated="done")
    assert (data.terminated.tolist(), data.returns.tolist()) == ([0, 1, 0, 0, 1], [1, 2])


def test_a_stored_run_goes_on_reading_done_as_terminated(tmp_path):
    folder = shutil.copytree(FIXTURES / "done-1", tmp_path / "project")
    for name in ("config.toml", "run.json"):
        file = folder / "run" / name
        file.write_text(file.read_text().replace("/logs", str(folder)))
    assert canter.resume(folder / "run", steps=6).learner.engine.updates == 6
    assert "dataset has changed" not in (folder / "run" / "run.json").read_text()
    with pytest.raises(canter.UsageError, match="terminated='done'"):
        canter.train("iql", None, data=folder / "log.csv", steps=1, out=folder / "new")
    assert not (folder / "new").exists()


@pytest.mark.extras
def test_a_stored_search_is_taken_up_though_options_have_been_added(tmp_path):
    @parts.options
    class Later(canter.PPO):
        added: bool = False

    folder = shutil.copytree(FIXTURES / "tune-1", tmp_path / "tune")
    best = read_config(folder / "best.toml").config({}).algorithm
    start = Later(**{**vars(best), "epochs": canter.PPO().epochs})
    settings = {**SETTINGS, "steps": 32, "eval_every": 32, "space": {"epochs": [1, 2]}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("canter.config.writing.algorithm_name", lambda _: "ppo")
        tuned = canter.tune(start, "CartPole-v1", out=folder, trials=1, confirm_seeds=0, **settings)
    assert (len(tuned.study.trials), tuned.changes) == (1, {"epochs": best.epochs})
