from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from canter import Dataset, ReplayBuffer, UsageError
from canter.core.actions import ActionLayout
from canter.core.batches import Decision, Transition
from canter.core.specs import EnvSpec, Space
from canter.training.prefill import prefill

SPEC = EnvSpec(Space("box", (1,)), Space("discrete", (), "int64", 1, 2))
LAYOUT = ActionLayout(SPEC.action)


def logged(lengths, **extra):
    """Row i observes i and pays 2. Observations join up, so only the flags show the ends."""
    obs = np.arange(float(sum(lengths)))[:, None]
    lasts, flags = np.cumsum(lengths)[:-1] - 1, np.zeros((2, len(obs)), bool)
    flags[0, lasts[::2]] = flags[1, lasts[1::2]] = True
    twos = np.full(len(obs), 2)
    return Dataset.from_arrays(obs, twos, twos, obs + 1, *flags, spec=SPEC, **extra)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=6), st.integers(1, 5), st.booleans())
def test_every_row_arrives_and_no_return_leaves_its_episode(lengths, n_envs, compact):
    data, zeros = logged(lengths), np.zeros((n_envs, 1), np.float32)
    replay = ReplayBuffer(replace(SPEC, n_envs=n_envs), 200, compact=compact)
    never = np.zeros(n_envs, bool)
    online = Transition((zeros - 9,), (), never + 1000.0, (zeros - 9,), never, never)
    replay.add(online, Decision(zeros))
    prefill(replay, data, LAYOUT)
    replay.add(online, Decision(zeros))
    assert len(replay) == len(data) + 2 * n_envs
    batch = replay.sample(2000, np.random.default_rng(0), 1.0, n_step=3)
    first, after = (x[0][:, 0].numpy().astype(int) for x in (batch.obs, batch.next_obs))
    ours = first >= 0
    assert (batch.reward[~ours] == 1000).all()
    first, last = first[ours], after[ours] - 1
    episode = np.repeat(np.arange(len(lengths)), lengths)
    assert set(first) == set(range(len(data))) and (episode[first] == episode[last]).all()
    assert (batch.reward[ours].numpy() == 2 * (last - first + 1)).all()
    assert (batch.discount[ours].numpy() == ~data.terminated[last]).all()
    assert (batch.action[ours] == 1).all()
    if n_envs == 1:
        assert (last - first + 1).max() == min(max(lengths), 3)


def test_shuffled_rows_are_not_chained():
    obs = np.array([[5.0], [0.0], [3.0]])
    data = Dataset.from_arrays(obs, [1, 1, 1], np.ones(3), obs + 1, np.zeros(3))
    prefill(replay := ReplayBuffer(SPEC, 10), data, LAYOUT)
    assert (replay.sample(50, np.random.default_rng(0), 1.0, n_step=3).reward == 1).all()


def test_masks_and_reward_clipping_are_honoured():
    replay = ReplayBuffer(replace(SPEC, mask="info", clip_reward=True), 10)
    prefill(replay, logged([1], mask=[[0, 1]], next_mask=[[1, 0]]), LAYOUT)
    batch = replay.sample(1, np.random.default_rng(0), 1.0)
    assert (batch.mask.tolist(), batch.next_mask.tolist()) == ([[0, 1]], [[1, 0]])
    assert batch.reward.item() == 1


def test_a_buffer_that_would_lose_rows_is_refused():
    with pytest.raises(UsageError, match="room for 4 of the dataset's 10 .* buffer_size"):
        prefill(ReplayBuffer(SPEC, 4), logged([10]), LAYOUT)


def test_returns_follow_each_env_through_interleaved_rows():
    obs = (np.arange(8.0)[:, None] + [0, 100]).reshape(-1, 1)
    data = Dataset.from_arrays(obs, np.ones(16, int), obs // 100, obs + 1, np.zeros(16))
    prefill(replay := ReplayBuffer(SPEC, 20), data, LAYOUT)
    batch = replay.sample(200, np.random.default_rng(0), 1.0, n_step=3)
    first, after = (x[0][:, 0].numpy() for x in (batch.obs, batch.next_obs))
    assert (after - first == np.minimum(3, 8 - first % 100)).all()
    assert (batch.reward.numpy() == (after - first) * (first // 100)).all()


def test_a_dataset_for_cloning_is_refused():
    with pytest.raises(UsageError, match="no rewards"):
        prefill(ReplayBuffer(SPEC, 4), Dataset.from_arrays([[0.0]], [1]), LAYOUT)
