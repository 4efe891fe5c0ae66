"""NPZ, HDF5 and Minari."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import canter.datasets.columns
from canter import Dataset, UsageError
from canter.core.actions import ActionLayout
from canter.core.errors import StorageError
from canter.core.gym_spaces import to_space
from canter.core.specs import EnvSpec

LOG = {
    "observations": np.arange(8.0)[:, None] * [1, -1],
    "actions": np.linspace(-1, 1, 8)[:, None],
    "rewards": np.arange(8.0),
    "terminals": np.array([1, 0, 0, 0, 0, 1, 0, 0], bool),
    "timeouts": np.array([0, 0, 1, 1, 0, 0, 0, 0], bool),
}


def write_hdf5(path, compression=None, **arrays):
    import h5py

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression=compression)
        file["metadata/algorithm"] = "sac"


WRITERS = [
    pytest.param("a.npz", np.savez, id="npz"),
    pytest.param("a.npz", np.savez_compressed, id="deflated"),
    pytest.param("a.hdf5", write_hdf5, id="hdf5", marks=pytest.mark.extras),
    pytest.param(
        "a.h5", lambda p, **x: write_hdf5(p, "gzip", **x), id="gzip", marks=pytest.mark.extras
    ),
]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(("name", "write"), WRITERS)
def test_next_observations_stay_inside_episodes(tmp_path, monkeypatch, notices, name, write, large):
    if large:
        monkeypatch.setattr(canter.datasets.columns, "IN_MEMORY_BYTES", 16)
        monkeypatch.setattr(canter.datasets.columns, "CHUNK_SCALARS", 6)
    write(tmp_path / name, **LOG)
    data = Dataset.load(tmp_path / name)
    assert data.obs[0][:].tolist() == [[i, -i] for i in (0, 1, 4, 5, 6)]
    assert data.next_obs[0][:, 0].tolist() == [0, 2, 5, 5, 7]
    assert data.terminated.tolist() == [True, False, False, True, False]
    assert data.truncated.tolist() == [False, True, False, False, False]
    assert "dropped 3 of the 8 rows" in notices[0]
    assert isinstance(data.obs[0].array, np.memmap) == large
    assert data.source == str(tmp_path / name)


@pytest.mark.parametrize(("name", "write"), WRITERS)
def test_given_next_observations_and_nested_keys_are_kept(tmp_path, name, write):
    arrays = {key: value for key, value in LOG.items() if key != "observations"}
    nested = {"observations/goal": np.ones((8, 3)), "next_observations/goal": np.zeros((8, 3))}
    write(tmp_path / name, **arrays, **nested)
    data = Dataset.load(tmp_path / name)
    assert len(data) == 8 and data.spec.obs["goal"].shape == (3,) and not data.next_obs[0].any()
    assert (data.truncated == LOG["timeouts"]).all()


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=8))
def test_only_rows_with_no_successor_are_dropped(episodes):
    rows = [
        (100.0 * number + step, step == length - 1 and dies, step == length - 1 and not dies)
        for number, (length, dies) in enumerate([(1, True), *episodes])
        for step in range(length)
    ]
    obs, terminated, truncated = map(np.array, zip(*rows, strict=True))
    data = Dataset.from_arrays(obs, obs, obs, None, terminated, truncated).with_next_obs()
    assert data.reward.tolist() == obs[~truncated].tolist()
    assert (data.next_obs[0][:] - data.obs[0][:] == ~data.terminated).all()
    assert (data.ends[:-1] == (np.diff(data.reward // 100) > 0)).all()


def test_one_step_episodes_survive(tmp_path, notices):
    np.savez(tmp_path / "a.npz", **{**LOG, "terminals": np.ones(8), "timeouts": np.zeros(8)})
    assert Dataset.load(tmp_path / "a.npz").returns.tolist() == list(range(8))
    assert not notices


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, "no array named 'actions'. It has: observations"),
        ({"rewards": np.r_[np.zeros(7), np.nan]}, r"reward in row 7 of .*a.npz \(nan\)"),
        ({"observations": np.array([{}] * 8)}, "pickled Python objects"),
        ({"observations": np.zeros((9, 2))}, "action has 8 rows in .*a.npz, but obs has 9"),
        ({"timeouts": np.ones(8), "terminals": np.zeros(8)}, "no transition is complete"),
    ],
)
def test_a_bad_archive_is_refused(tmp_path, changes, message):
    np.savez(tmp_path / "a.npz", **{k: v for k, v in {**LOG, **changes}.items() if v is not None})
    with pytest.raises(UsageError, match=message):
        Dataset.load(tmp_path / "a.npz")


def test_what_is_not_a_dataset_is_named(tmp_path):
    for name in ("a.npz", "a.pkl"):
        (tmp_path / name).write_text("hello")
    for source, error, message in [
        ("a.npz", StorageError, "cannot read .* as NPZ"),
        ("a.pkl", UsageError, "cannot tell the format"),
        ("b.npz", UsageError, "does not exist"),
        ("", UsageError, "has no dataset.json"),
    ]:
        with pytest.raises(error, match=message):
            Dataset.load(tmp_path / source)


@pytest.fixture
def minari(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return minari


@pytest.mark.extras
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_keeps_images_nesting_masks_and_both_ends(minari, tmp_path, data_format):
    rng = np.random.default_rng(0)
    eye, gear = rng.integers(256, size=(7, 32, 32, 3), dtype=np.uint8), np.arange(7)
    obs, after = ({"eye": eye[i], "deep": (gear[i],)} for i in (slice(6), slice(1, 7)))
    flags = [1, 0, 0, 1, 0, 0], [0, 0, 0, 0, 0, 1]
    mask = np.eye(3, dtype=bool)[gear[:6] % 3]
    data = Dataset.from_arrays(obs, gear[:6] % 3, np.arange(6.0), after, *flags, mask=mask)
    stored = data.to_minari("tests/eyes-v0", data_format=data_format)
    assert [len(episode) for episode in stored] == [1, 3, 2]
    assert (minari.load_dataset("tests/eyes-v0")[1].observations["eye"] == eye[1:5]).all()
    for source in ("tests/eyes-v0", str(tmp_path / "tests/eyes-v0")):
        again = Dataset.load(source)
        assert (again.source, again.spec) == (source, data.spec)
        assert again.fingerprint() == data.fingerprint()
    with pytest.raises(UsageError, match="already exists"):
        data.to_minari("tests/eyes-v0")


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dataset_that_minari_wrote_is_read(minari):
    obs = np.arange(9, dtype=np.float32).reshape(3, 3) / 10
    episode = minari.data_collector.EpisodeBuffer(
        observations=obs,
        actions=np.array([[0.5], [-1]], np.float32),
        rewards=[1.0, 2.0],
        terminations=[False, False],
        truncations=[False, False],
    )
    stored = minari.create_dataset_from_buffers("swing-v0", [episode] * 3, gym.make("Pendulum-v1"))
    data = Dataset.from_minari("swing-v0")
    assert data.returns.tolist() == [3, 3, 3] and not data.terminated.any()
    assert (data.next_obs[0][:2] == obs[1:]).all() and data.spec.action.high == 2
    some = Dataset.from_minari(stored.filter_episodes(lambda episode: episode.id > 0))
    assert (len(some), some.source) == (4, None)
    with pytest.raises(UsageError, match="no local Minari dataset swing-v1"):
        Dataset.load("swing-v1")
    with pytest.raises(UsageError, match="Minari refused"):
        data.to_minari("swing-v2", data_format="tape")
    assert list(minari.list_local_datasets()) == ["swing-v0"]


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_text_in_a_minari_dataset_is_left_out_or_encoded(minari):
    place, text = gym.spaces.Box(0, 9, (1,)), gym.spaces.Text(9)

    def write(name, *missions):
        episodes = [
            minari.data_collector.EpisodeBuffer(
                observations={"mission": [mission] * 3, "place": np.float32([[0], [1], [2]])},
                actions=np.float32([[1], [12]]),
                rewards=[1.0, 2.0],
                terminations=[False, True],
                truncations=[False, False],
            )
            for mission in missions
        ]
        spaces = {"observation_space": gym.spaces.Dict(mission=text, place=place)}
        minari.create_dataset_from_buffers(name, episodes, action_space=place, **spaces)

    def observed(data):
        batch = data.batch([0, 2], ActionLayout(data.spec.action), 1.0)
        return np.hstack([x.reshape(2, -1) for x in batch.obs]).tolist()

    write("same-v0", "left", "left")
    write("both-v0", "left", "right")
    with pytest.raises(UsageError, match="clip_actions=True"):
        Dataset.load("same-v0")
    load = partial(Dataset.load, clip_actions=True)
    assert observed(load("same-v0")) == observed(load("both-v0", text=False)) == [[0], [0]]
    assert observed(load("both-v0", text=len)) == [[4, 0], [5, 0]]
    for room in (5, 40):
        shown = to_space(gym.spaces.Dict(mission=gym.spaces.Text(room), place=place), pads=True)
        kept = load("both-v0", text=True).for_spec(EnvSpec(shown, to_space(place)))
        assert {shown["mission"].as_given([row]) for row in kept.obs[0]} == {"left", "right"}
    shown = to_space(gym.spaces.Dict(mission=gym.spaces.Text(4), place=place), pads=True)
    for text, remedy in (True, "past the 4 bytes"), (False, "text=True"):
        with pytest.raises(UsageError, match=remedy):
            load("both-v0", text=text).for_spec(EnvSpec(shown, to_space(place)))
    with pytest.raises(UsageError, match="obs.mission of both-v0 is text that changes.* text="):
        observed(load("both-v0"))
    for shown in (place, gym.spaces.Dict(place=place)):
        assert observed(load("both-v0").for_spec(EnvSpec(to_space(shown), to_space(place)))) == [
            [0],
            [0],
        ]


@pytest.mark.extras
def test_a_stable_baselines3_buffer_is_read_as_it_samples(tmp_path):
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(lambda: gym.make("CartPole-v1", max_episode_steps=15), 3, seed=0)
    model = DQN("MlpPolicy", envs, buffer_size=600, learning_starts=1000, seed=0).learn(300)
    buffer, names = model.replay_buffer, "observations next_observations actions rewards dones"
    np.savez(tmp_path / "a.npz", **{x: getattr(buffer, x) for x in (*names.split(), "timeouts")})
    data, filled = Dataset.load(tmp_path / "a.npz"), slice(buffer.pos)
    assert (data.next_obs[0] == buffer.next_observations[filled].reshape(-1, 4)).all()
    assert (data.terminated == (buffer.dones * (1 - buffer.timeouts))[filled].ravel()).all()
    assert sorted(data.returns) == sorted(x["r"] for x in model.ep_info_buffer)
