"""Other libraries' names and layouts, interleaved envs, and where episodes end, in each format."""

import csv

import gymnasium as gym
import numpy as np
import pytest

from canter import Dataset, UsageError
from canter.core.actions import ActionLayout


def write_csv(path, arrays):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([arrays, *zip(*arrays.values(), strict=True)])


def write_hdf5(path, arrays):
    import h5py

    with h5py.File(path, "w") as file:
        file.update({k: x.tolist() if x.dtype.kind == "U" else x for k, x in arrays.items()})


def write_parquet(path, arrays):
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table({key: x.tolist() for key, x in arrays.items()}), path)


WRITERS = {
    "npz": lambda path, arrays: np.savez(path, **arrays),
    "csv": write_csv,
    "h5": write_hdf5,
    "parquet": write_parquet,
}
EXTRAS = [pytest.param(x, marks=pytest.mark.extras) for x in ("h5", "parquet", "DataFrame")]


@pytest.fixture(params=["npz", "csv", "dict", *EXTRAS])
def load(request, tmp_path):
    def load(arrays, **options):
        if request.param == "DataFrame":
            import pandas as pd

            arrays = pd.DataFrame({key: list(x) for key, x in arrays.items()})
        elif request.param != "dict":
            path = tmp_path / f"log.{request.param}"
            WRITERS[request.param](path, arrays)
            arrays = path
        return Dataset.load(arrays, **options)

    return load


def log(*envs, limit=None):
    """Each env plays episodes of its lengths, and they write rows in turn. A step adds 1 to obs."""
    rng, rows = np.random.default_rng(0), []
    for env, lengths in enumerate(envs):
        steps = [(number, t, n) for number, n in enumerate(lengths) for t in range(n)]
        starts = 1000 * env + 20 * rng.permutation(len(lengths))
        for turn, (number, t, n) in enumerate(steps):
            obs = np.array([starts[number] + t, env + 0.5])
            flags = t == n - 1 and n != limit, t == n - 1 and n == limit
            rows.append((turn, env, 100 * env + number, t, obs, obs + np.array([1, 0]), *flags))
    names = ("env", "episode", "step", "obs", "next_obs", "terminated", "truncated")
    columns = list(zip(*sorted(rows, key=lambda row: row[:2]), strict=True))[1:]
    arrays = {name: np.array(x) for name, x in zip(names, columns, strict=True)}
    arrays["done"] = arrays["terminated"] | arrays["truncated"]
    return arrays | {"action": rng.uniform(-1, 1, (len(rows), 1)), "reward": np.ones(len(rows))}


def only(arrays, names, **renamed):
    kept = {name: arrays[name] for name in ("obs", "action", "reward", *names.split())}
    return kept | {new: arrays[old] for new, old in renamed.items()}


def values(data):
    return data.sample(500, np.random.default_rng(0), 1.0, layout=ActionLayout(data.spec.action))


def check(data, arrays):
    """Every step that values are learned from happened, and ended as it did."""
    batch, ended = values(data), {*arrays["obs"][arrays["terminated"], 0]}
    assert (batch.discount == [x not in ended for x in batch.obs[0][:, 0]]).all()
    assert (batch.next_obs[0] - batch.obs[0] == [1, 0])[batch.discount > 0].all()
    assert len(data) >= (~arrays["truncated"]).sum()


TWO = log([5, 3, 5, 5], [2, 5, 5, 1, 5], limit=5)
RETURNS = [1, 2, 3, 5, 5, 5, 5, 5, 5]
NAMES = {
    "RLlib": "obs actions rewards new_obs terminateds truncateds",
    "Tianshou": "obs act rew obs_next terminated truncated",
    "D4RL": "observations actions rewards next_observations terminals timeouts",
    "TorchRL": "observation action next/reward next/observation next/terminated next/truncated",
    "mixed": "state acts rews next_obs terminal TimeLimit.truncated",
}


@pytest.mark.parametrize("library", NAMES)
def test_other_libraries_names_are_read_from_interleaved_envs(load, library):
    ours = only(TWO, "next_obs terminated truncated").values()
    arrays = dict(zip(NAMES[library].split(), ours, strict=True))
    if library == "TorchRL":
        arrays |= dict.fromkeys(("terminated", "truncated", "done"), np.zeros(36, bool))
    data = load(arrays)
    check(data, TWO)
    assert (data.next_obs[0] == TWO["next_obs"]).all() and sorted(data.returns) == RETURNS


@pytest.mark.parametrize("flags", ["terminated truncated", "done truncated", "done"])
@pytest.mark.parametrize(
    "labels",
    [
        {"env_id": "env"},
        {"eps_id": "episode"},
        {"env": "env", "episode": "episode", "step": "step"},
    ],
)
def test_an_id_column_sorts_out_interleaved_envs(load, flags, labels):
    data = load(only(TWO, flags, **labels))
    check(data, TWO)
    assert sorted(data.returns) == RETURNS


def test_shuffled_rows_are_sorted_by_episode_and_step(load):
    rows = np.random.default_rng(0).permutation(36)
    arrays = only(TWO, "terminated truncated step") | {"episode": TWO["episode"].astype(str)}
    check(load({key: x[rows] for key, x in arrays.items()}), TWO)


LONG = log([12] * 6, limit=12)
TURNS = np.argsort(np.arange(36) // 2 + 3.1 * np.sin(np.arange(36) // 2 / 4) * TWO["env"])
UNEVEN = {key: x[TURNS] for key, x in TWO.items()}
UNUSED = [
    (only(TWO, "terminated truncated", outcome="next_obs"), TWO, "next_obs", "outcome"),
    (only(TWO, "terminated truncated", worker="env"), TWO, "env", "worker"),
    (only(UNEVEN, "terminated truncated", sim="env"), UNEVEN, "env", "sim"),
    (only(LONG, "terminated", cut_off="truncated"), LONG, "truncated", "cut_off"),
    (only(LONG, "terminated", run="episode"), LONG, "episode", "run"),
    (only(LONG, "terminated", t="step"), LONG, "step", "t"),
    (only(LONG, "done next_obs", crashed="done"), None, "terminated", "crashed"),
]


@pytest.mark.parametrize(("arrays", "truth", "field", "name"), UNUSED, ids=[x[3] for x in UNUSED])
def test_nothing_is_inferred_while_a_column_that_could_tell_is_unused(
    load, arrays, truth, field, name
):
    data = load(arrays)
    assert len(data) == len(arrays["obs"])
    with pytest.raises(UsageError, match=f"(?=.*'{name}')(?=.*{field}=)"):
        values(data)
    data = load(arrays, **{field: name})
    if truth:
        assert (values(data).next_obs[0] - values(data).obs[0] <= [1, 0]).all()
        assert (values(data).next_obs[0] >= values(data).obs[0]).all()
    else:
        assert data.terminated.sum() == 6


def test_rows_that_were_shuffled_are_not_chained(load):
    rows = np.random.default_rng(0).permutation(72)
    arrays = {key: x[rows] for key, x in only(LONG, "terminated truncated").items()}
    with pytest.raises(UsageError, match="'row' could"):
        values(load(arrays | {"row": rows}))


def test_columns_that_cannot_matter_do_not_get_in_the_way(load):
    noise = np.random.default_rng(0).random(72)
    extra = {"log_prob": noise, "row": np.arange(72), "seed": np.ones(72), "t": LONG["step"]}
    extra |= {"greedy": noise > 0.3, "epoch": np.arange(72) // 25}
    check(load(only(LONG, "terminated truncated", success="done") | extra), LONG)


def test_envs_and_time_limits_that_nothing_marks_are_asked_about(load):
    both = log([12] * 3, [12] * 3, limit=12)
    for arrays, truth, name, count in [
        (only(both, "terminated truncated"), both, "n_envs", 2),
        (only(LONG, "terminated"), LONG, "time_limit", 12),
    ]:
        with pytest.raises(UsageError, match=f"{name}={count}"):
            values(load(arrays))
        check(load(arrays, **{name: count}), truth)


@pytest.mark.parametrize("next_obs", ["", "next_obs"])
@pytest.mark.parametrize(
    ("lengths", "limit"), [([5] * 40, 5), ([9, 3, 9, 9, 5, 9, 9, 9, 2, 9], 9), ([1] * 9, None)]
)
def test_done_is_a_truncation_where_that_is_evident(load, lengths, limit, next_obs):
    arrays = log(lengths, limit=limit)
    data = load(only(arrays, f"done {next_obs}"))
    check(data, arrays)
    assert data.returns.tolist() == lengths


def test_a_log_may_start_and_stop_inside_an_episode():
    data = Dataset.load(only(log([2, *[5] * 9, 3]), "done next_obs"))
    assert not data.terminated.any() and data.truncated.sum() == 11


def test_a_task_that_always_takes_as_long_is_not_taken_for_a_time_limit():
    arrays = only(log([5] * 40), "done next_obs")
    with pytest.raises(UsageError, match="terminated='done'"):
        values(Dataset.load(arrays | {"reward": arrays["done"]}))


ANSWERS = [({"terminated": "done"}, None), ({"time_limit": 8}, 8), ({"truncated": "done"}, "all")]


def answered(limit):
    arrays = log([3, 8, 4, 7], limit=limit)
    if limit == "all":
        arrays |= {"truncated": arrays["done"], "terminated": np.zeros(22, bool)}
    return arrays


@pytest.mark.parametrize(("answer", "limit"), ANSWERS)
def test_done_is_asked_about_where_it_is_not(load, answer, limit):
    arrays = only(answered(limit), "", dones="done")
    data = load(arrays)
    assert (len(data), data.terminated, data.returns.tolist()) == (22, None, [3, 8, 4, 7])
    with pytest.raises(UsageError, match="terminated='done', truncated='done', or time_limit="):
        values(data)
    check(load(arrays, **answer), answered(limit))


@pytest.mark.parametrize("next_obs", ["", "next_obs"])
@pytest.mark.parametrize(("answer", "limit"), ANSWERS)
def test_the_doubt_lasts_until_it_is_answered(tmp_path, answer, limit, next_obs):
    unsure, known = answered(limit), log([], [2, 6])
    sure = Dataset.load(only(known, "next_obs terminated"))
    both = Dataset.concatenate([sure, Dataset.load(only(unsure, f"done {next_obs}"))])
    saved = both.save(tmp_path)
    for data in (both, saved, *saved.split(0.3, np.random.default_rng(0))):
        with pytest.raises(UsageError, match="terminated='done'"):
            values(data)
    truth = {key: np.concatenate([known[key], unsure[key]]) for key in known}
    check(Dataset.load(tmp_path, **answer), truth)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_arrays_may_have_an_axis_for_the_envs(time_axis):
    arrays = only(TWO, "next_obs terminated truncated")
    arrays = {k: x.reshape(18, 2, *x.shape[1:]).swapaxes(0, time_axis) for k, x in arrays.items()}
    assert sorted(Dataset.load(arrays).returns) == RETURNS
    del arrays["next_obs"]
    with pytest.raises(UsageError, match="either axis .* n_envs="):
        values(Dataset.load(arrays))
    check(Dataset.load(arrays, n_envs=2), TWO)


def test_d3rlpy_and_episode_starts_mark_both_kinds_of_end(load):
    one = log([5, 3, 5, 2], limit=5)
    check(load(only(one, "", terminals="terminated", episode_terminals="done")), one)
    check(load(only(one, "terminated") | {"episode_starts": one["step"] == 0}), one)


def test_imitations_trajectories_have_one_more_observation(tmp_path):
    obs = np.array([[0.0], [1], [2], [10], [11]])
    arrays = {"acts": [0, 1, 0], "rews": [1.0, 2, 3], "infos": np.array([{}] * 3)}
    np.savez(tmp_path / "a.npz", obs=obs, indices=[2], terminal=[False, True], **arrays)
    data = Dataset.load(tmp_path / "a.npz", terminated="done")
    assert (data.obs[0][:, 0].tolist(), data.next_obs[0][:, 0].tolist()) == ([0, 1, 10], [1, 2, 11])
    assert data.terminated.tolist() == [0, 0, 1] and data.returns.tolist() == [3, 3]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_envs_resets_are_not_learned_as_steps(mode):
    def make():
        return gym.make("Pendulum-v1", max_episode_steps=6)

    envs, rows = gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode), []
    obs, _ = envs.reset(seed=0)
    for _ in range(40):
        action = np.zeros((2, 1), np.float32)
        after, reward, terminated, truncated, _ = envs.step(action)
        rows.append((obs, action, reward, after, terminated, truncated))
        obs = after
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    batch = values(Dataset.load(dict(zip(names, zip(*rows, strict=True), strict=True))))
    (_, sine, speed), after = batch.obs[0].T, batch.next_obs[0]
    np.testing.assert_allclose(after[:, 2], speed + 0.75 * sine, atol=1e-5)
