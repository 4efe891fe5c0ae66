import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import canter.datasets.columns
from canter import Dataset, UsageError
from canter.core.actions import ActionLayout
from canter.core.errors import StorageError
from canter.core.specs import EnvSpec, Space

SPEC = EnvSpec(Space("box", (1,), "float64"), Space("box", (1,), "float32", 0, 100))


def counting(lengths, start=0):
    """Row i observes i and pays i. Even episodes terminate and odd ones are truncated."""
    count = np.arange(start, start + sum(lengths), dtype=float)
    lasts, flags = np.cumsum(lengths) - 1, np.zeros((2, len(count)), bool)
    flags[0, lasts[::2]] = flags[1, lasts[1::2]] = True
    obs, action = count[:, None], np.full((len(count), 1), 75.0)
    return Dataset.from_arrays(obs, action, count, obs + 1, *flags, spec=SPEC)


def everything(data):
    return data.batch(np.arange(len(data)), ActionLayout(data.spec.action), 0.5)


def test_a_sample_bootstraps_through_truncation_only():
    rng, layout = np.random.default_rng(0), ActionLayout(SPEC.action)
    batch = counting([2, 2]).sample(64, rng, 0.5, layout=layout)
    rows = batch.obs[0][:, 0].astype(int)
    assert set(rows) == {0, 1, 2, 3}
    assert (batch.discount == np.array([0.5, 0, 0.5, 0.5])[rows]).all()
    assert (batch.reward == rows).all() and (batch.next_obs[0] == batch.obs[0] + 1).all()
    assert (batch.action == 0.5).all()
    assert {x.dtype.name for x in (batch.action, batch.reward, batch.discount)} == {"float32"}
    assert batch.obs[0].dtype == batch.next_obs[0].dtype == np.float64  # as they were given


def test_rewards_are_clipped_where_the_env_says_so():
    data = counting([3], -1).for_spec(replace(SPEC, clip_reward=True))
    assert everything(counting([3], 2).for_spec(data.spec)).reward.tolist() == [1, 1, 1]
    assert everything(data).reward.tolist() == [-1, 0, 1]


def test_learning_values_names_what_is_missing():
    data = Dataset.from_arrays(np.zeros((3, 1)), np.zeros((3, 1)), reward=np.ones(3))
    with pytest.raises(UsageError, match=r"no next observations \(next_obs\) and no terminations"):
        everything(data)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminated": [0, 2, 0]}, r"terminated in row 1 \(2\) is neither"),
        ({"obs": {"arm": [0.0, 0, 1e300]}}, r"obs.arm in row 2 \(1e\+300\) is not finite"),
        ({"reward": np.zeros((3, 2))}, "one number a row"),
        ({"next_obs": np.zeros((3, 2))}, "next_obs has rows of shape"),
        ({"mask": [[1, 1], [1, 0], [1, 1]]}, "action in row 1 is one that its mask forbids"),
        ({"mask": [[1], [1], [1]]}, "has 2 choices"),
    ],
)
def test_bad_arrays_are_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        Dataset.from_arrays(**{"obs": np.zeros((3, 1)), "action": [0, 1, 0], **changes})


def test_spaces_cover_states_only_reached_and_actions_only_offered():
    data = Dataset.from_arrays([0, 1], [0, 1], [0, 0], [1, 2], [0, 1], mask=[[1, 0, 1], [0, 1, 0]])
    assert (data.spec.obs.choices, data.spec.action.choices) == ((3,), (3,))
    assert everything(data).next_mask.tolist() == [[False, True, False], [True, True, True]]


def masked(data):
    action = Space("discrete", (), "int64", 0, 1)
    return data.for_spec(EnvSpec(data.spec.obs, action, mask="info"))


def test_values_are_not_learned_without_the_masks_that_the_env_has(tmp_path):
    columns = ([0.0, 1], [0, 1], [0, 0], [1.0, 2], [0, 1])
    bare, legal = Dataset.from_arrays(*columns), Dataset.from_arrays(*columns, mask=np.eye(2))
    for data in (masked(bare), Dataset.concatenate([legal, bare]).save(tmp_path / "both")):
        assert data.batch([0], ActionLayout(data.spec.action)).mask is not None
        with pytest.raises(UsageError, match="has none, .* mask=True"):
            everything(data)
    Dataset.from_arrays(*columns, mask=True).save(tmp_path / "legal")
    assert everything(masked(Dataset.load(tmp_path / "legal"))).next_mask.all()
    assert everything(Dataset.load(tmp_path / "both", mask=True)).mask.sum() == 6


def test_a_next_mask_is_never_made_up():
    """State s allows only action s % 2. Two envs take turns, and each is cut off after 6 steps."""
    obs = (np.arange(6.0)[:, None] + [0, 101]).ravel()
    columns = [obs, obs.astype(int) % 2, obs, obs + 1, np.zeros(12), np.arange(12) >= 10]
    mask, rng = np.eye(2)[columns[1]], np.random.default_rng(0)
    data = Dataset.from_arrays(*columns, mask=mask)
    batch = data.sample(200, rng, 1.0, layout=ActionLayout(data.spec.action))
    assert (batch.next_mask == np.eye(2)[batch.next_obs[0].astype(int) % 2]).all()
    assert len(data) == 12 and len(set(batch.reward)) == 10
    rows = rng.permutation(12)
    with pytest.raises(UsageError, match="next_mask="):
        everything(Dataset.from_arrays(*(x[rows] for x in columns), mask=mask[rows]))


@pytest.mark.parametrize(("beyond", "clip_actions"), [(3, False), (40, True)])
def test_actions_past_a_bound_are_the_bound(tmp_path, beyond, clip_actions):
    action = [[-beyond], [50.0], [100 + beyond]]
    Dataset.from_arrays(np.zeros((3, 1)), action, clip_actions=clip_actions).save(tmp_path / "d")
    assert Dataset.load(tmp_path / "d").for_spec(SPEC).action[0].tolist() == [[0], [50], [100]]


def test_actions_far_past_a_bound_may_be_in_other_units(tmp_path):
    data = Dataset.from_arrays(np.zeros((2, 1)), [[50.0], [140]]).save(tmp_path)
    with pytest.raises(UsageError, match=r"row 1 of .* \(140.0\) is outside .* clip_actions=True"):
        data.for_spec(SPEC)
    assert Dataset.load(tmp_path, spec=SPEC, clip_actions=True).action[0].max() == 100


def test_a_return_counts_the_reward_of_a_dropped_last_row(tmp_path):
    obs, flags = np.arange(6.0), np.eye(6)[[1, 5]]
    data = Dataset.from_arrays(obs, obs, obs, None, *flags).with_next_obs()
    assert len(data) == 5 and data.returns.tolist() == [1, 14]
    assert Dataset.concatenate([data.save(tmp_path), data]).returns.tolist() == [1, 14] * 2


def test_interleaved_rows_give_each_envs_returns_and_shuffled_ones_none():
    obs = (np.arange(12.0)[:, None] + [0, 100]).ravel()
    columns = [obs, obs, obs // 100 + 1, obs + 1, obs % 100 % 4 == 3]
    data = Dataset.from_arrays(*columns)
    assert data.returns.tolist() == [4, 4, 4, 8, 8, 8]
    assert sorted(Dataset.concatenate([data, data]).returns) == [4] * 6 + [8] * 6
    assert sorted(np.concatenate([x.returns for x in data.split(0.3, np.random.default_rng(0))]))[
        ::3
    ] == [4, 8]
    rows = np.random.default_rng(0).permutation(24)
    assert not len(Dataset.from_arrays(*(x[rows] for x in columns)).returns)


def test_a_part_that_lacks_a_column_is_named_and_nothing_is_chained_for_it():
    obs = np.array([[5.0], [6], [0], [1]])
    paired = Dataset.from_arrays(obs, obs, obs, obs + 1, np.zeros(4))
    both = Dataset.concatenate(
        [paired, Dataset.from_arrays(obs[:2], obs[:2], [0, 0], None, [0, 1])]
    )
    with pytest.raises(UsageError, match="dataset 1 of those concatenated has no next_obs"):
        everything(both)
    batch = everything(both.with_next_obs())
    assert ((batch.next_obs[0] - batch.obs[0])[:, 0] == [1, 1, 1, 0]).all()


def test_masks_are_read_from_observations_where_the_env_has_them_there():
    legal = np.array([[1, 0], [0, 1]], np.int8)
    data = Dataset.from_arrays({"action_mask": legal}, [0, 1], [0, 0], {"action_mask": legal[::-1]})
    data = data.for_spec(replace(data.spec, mask="obs"))
    assert (data.mask == legal).all() and (data.next_mask == legal[::-1]).all()


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=30), st.floats(0.01, 0.9))
def test_a_split_is_a_repeatable_partition_near_its_share(lengths, share):
    data = counting(lengths)
    train, held = data.split(share, np.random.default_rng(1))
    rows = [np.concatenate([x for (x,) in part.obs_chunks()])[:, 0] for part in (train, held)]
    assert sorted(np.concatenate(rows)) == list(range(len(data)))
    assert share * len(data) / 2 - 1 <= len(held) <= 2 * share * len(data) + 2
    assert len(train) and (everything(held).reward == rows[1]).all()
    assert held.fingerprint() == data.split(share, np.random.default_rng(1))[1].fingerprint()


def test_a_split_keeps_episodes_whole_and_mapped(tmp_path):
    data = counting([5] * 20).save(tmp_path / "d").for_spec(SPEC)
    train, held = data.split(0.2, np.random.default_rng(0))
    assert len(held) == 20 and len(set(held.reward // 5)) == 4
    assert sorted([*train.returns, *held.returns]) == data.returns.tolist()
    assert isinstance(data.obs[0], np.memmap) and held.obs[0].array is data.obs[0]


def test_concatenation_joins_no_episodes_and_covers_every_range():
    def log(start, action):
        obs = np.arange(start, start + 3.0)[:, None]
        return Dataset.from_arrays(obs, obs * 0 + action, np.ones(3), obs + 1, np.zeros(3))

    both = Dataset.concatenate([log(0, -2), log(0, 4)])
    assert both.spec.action == Space("box", (1,), "float64", -2, 4)
    open_ended = replace(counting([3]), terminated=np.zeros(3, bool))
    both = Dataset.concatenate([open_ended, counting([2, 1], 3)])
    assert both.ends.tolist() == [False, False, True, False, True, True]
    assert both.returns.tolist() == [5]
    with pytest.raises(UsageError, match="obs of dataset 1"):
        Dataset.concatenate([both, Dataset.from_arrays(np.zeros((1, 2)), np.zeros((1, 1)))])


def test_a_saved_folder_loads_again_from_its_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    obs = {"eye": np.arange(24, dtype=np.uint8).reshape(2, 3, 4), "deep": (np.array([0, 1]),)}
    data = Dataset.from_arrays(obs, [1, 0], [0.5, 2], obs, [0, 1], mask=[[0, 1], [1, 1]])
    saved = data.save("logs/a")
    assert (data.source, saved.source) == (None, str(tmp_path / "logs/a"))
    again = Dataset.load(saved.source)
    assert again.spec == data.spec and again.fingerprint() == data.fingerprint()
    assert replace(data, reward=np.array([0.5, 3])).fingerprint() != data.fingerprint()
    with pytest.raises(UsageError, match="never overwrites"):
        data.save("logs/a")


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("canter.datasets.formats.folders.save_json", full)
    with pytest.raises(StorageError, match="Free some space"):
        counting([3]).save(tmp_path / "d")
    assert not list(tmp_path.iterdir())


def test_a_damaged_or_newer_folder_is_refused(tmp_path):
    counting([30]).save(tmp_path)
    (tmp_path / "reward.npy").write_bytes((tmp_path / "reward.npy").read_bytes()[:-8])
    with pytest.raises(StorageError, match="reward.npy is damaged"):
        Dataset.load(tmp_path)
    index = tmp_path / "dataset.json"
    index.write_text(json.dumps({**json.loads(index.read_text()), "version": 99}))
    with pytest.raises(StorageError, match="newer Canter"):
        Dataset.load(tmp_path)


def test_a_large_concatenation_moves_to_disk(monkeypatch):
    parts = [counting([40, 7]), counting([53], 47)]
    expected = Dataset.concatenate(parts).fingerprint()
    monkeypatch.setattr(canter.datasets.columns, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(canter.datasets.columns, "CHUNK_SCALARS", 7)
    both = Dataset.concatenate(parts)
    assert isinstance(both.obs[0], np.memmap) and both.fingerprint() == expected
    assert np.flatnonzero(both.ends).tolist() == [39, 46, 99]
