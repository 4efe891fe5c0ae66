"""Step keys as columns of a dataset."""

import json
from dataclasses import replace

import numpy as np
import pytest

from canter import Dataset, UsageError
from canter.core.actions import ActionLayout

NAMES = ("../cost", "terms/Größe", "obs.0")


def logged(names=NAMES):
    """Two envs take turns. Extra number i of a row is its observation plus i."""
    obs = (np.arange(12.0)[:, None] + [0, 100]).ravel()
    extras = {name: obs + i for i, name in enumerate(names)}
    return Dataset.from_arrays(obs, obs, obs, obs + 1, obs % 100 % 4 == 3, extras=extras)


def assert_in_step(data, names=NAMES):
    batch = data.sample(50, np.random.default_rng(0), 0.5, layout=ActionLayout(data.spec.action))
    assert sorted(batch.extras) == sorted(names)
    for i, name in enumerate(names):
        assert batch.extras[name].dtype == np.float32
        assert (batch.extras[name] == batch.obs[0] + i).all()


def test_extras_stay_with_their_rows(tmp_path):
    data = logged()
    saved, parts = data.save(tmp_path / "d"), data.split(0.3, np.random.default_rng(0))
    for each in (data, saved, data.in_order, *parts, Dataset.concatenate([*parts, saved])):
        assert_in_step(each.for_spec(data.spec))
    assert [path.name for path in tmp_path.iterdir()] == ["d"]
    assert_in_step(Dataset.load(tmp_path / "d", step_keys="../*"), NAMES[:1])


def test_the_fingerprint_and_the_format_version_tell_of_extras(tmp_path):
    data = logged()
    reordered = Dataset.from_arrays(
        *(data.obs[0], data.action[0], data.reward, data.next_obs[0], data.terminated),
        extras=dict(reversed(data.extras.items())),
    )
    assert data.fingerprint() == reordered.fingerprint() == data.save(tmp_path / "a").fingerprint()
    others = [logged(()), logged(["x"]), logged(["y"]), logged(["x", "y"]), logged(["y", "x"])]
    assert len({each.fingerprint() for each in others}) == len(others)
    replace(data, extras={}).save(tmp_path / "b")
    indexes = [json.loads((tmp_path / name / "dataset.json").read_text()) for name in "ab"]
    assert [index["version"] for index in indexes] == [3, 1]


def test_an_extra_that_a_part_lacks_is_not_made_up(caplog):
    assert_in_step(Dataset.concatenate([logged(), logged(NAMES[:1])]), NAMES[:1])
    assert "obs.0, terms/Größe" in caplog.text


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"cost": [0, np.nan]}, r"cost in row 1 \(nan\) is not finite"),
        ({"cost": [0]}, "cost has 1 rows, but obs has 2"),
        ({"cost": np.eye(2)}, "one number a row"),
        (["cost"], "Give a dict"),
    ],
)
def test_bad_extras_are_refused(extras, message):
    with pytest.raises(UsageError, match=message):
        Dataset.from_arrays([0.0, 1], [0, 1], extras=extras)


def test_step_keys_name_the_columns_of_a_table(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "obs,action_x,action_cost,Heat,info/terms/a,info/terms/b,reward,terminated\n"
        "0,0.5,1,TRUE,3,4,5,0\n1,0.5,6,FALSE,8,9,10,1\n2,0.5,0,FALSE,0,0,0,0\n"
    )
    data = Dataset.from_table(path, step_keys=["action_cost", "heat", "terms/*", "reward"])
    assert data.spec.action.shape == (1,) and data.reward.tolist() == [5, 10]
    expected = {"action_cost": [1, 6], "heat": [1, 0], "terms/a": [3, 8], "terms/b": [4, 9]}
    assert {k: x.tolist() for k, x in data.extras.items()} == expected | {"reward": [5, 10]}
    with pytest.raises(UsageError, match="step_keys= in .* 'terms/c'. Did you mean 'terms/"):
        Dataset.load(path, step_keys="terms/c")


def test_step_keys_name_arrays_with_axes_for_time_and_envs():
    obs = np.arange(4.0)[:, None] + [0, 100]
    log = {"obs": obs, "action": obs, "reward": obs, "terminated": obs % 100 == 3}
    assert_in_step(
        Dataset.load(log | {"infos": {"cost": obs}}, n_envs=2, step_keys="*st"), ["cost"]
    )


@pytest.mark.extras
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_keeps_extras_in_its_infos(tmp_path, monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    names = ["cost", "terms/Größe"]
    stored = logged(names).to_minari("costs-v0", data_format=data_format)
    assert stored[0].infos["cost"].tolist() == [0, 0, 1, 2, 3]
    assert_in_step(Dataset.from_minari("costs-v0", step_keys=["cost", "terms/*"]), names)
    assert not Dataset.load("costs-v0").extras
    for bad in (["../cost"], ["/cost"], ["terms", "terms/a"]):
        with pytest.raises(UsageError, match="cannot store an info"):
            logged(bad).to_minari("bad-v0", data_format=data_format)
