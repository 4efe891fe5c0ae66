import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from canter import Dataset, ReplayBuffer, RolloutBuffer, UsageError
from canter.buffers.gathering import gathered
from canter.buffers.minibatches import Minibatches
from canter.core.batches import Decision, Episode, Transition
from canter.core.specs import EnvSpec, Space
from canter.ops.returns import running_returns

ACTION = Space("box", (1,), low=-1, high=1)


def stream_of_steps(n_envs, length, seed, frames=1, ends=0.2, idle=False):
    """Transitions whose action is a serial number, and for each the plain record of it."""
    rng, records = np.random.default_rng(seed), []
    obs = np.repeat(rng.random((n_envs, 1), np.float32), frames, 1)
    resting = np.zeros(n_envs, bool)
    for t in range(length):
        next_obs = np.concatenate([obs[:, 1:], rng.random((n_envs, 1), np.float32)], 1)
        if rng.random() < 0.1:  # an env that breaks the sliding of its stack
            next_obs = rng.random((n_envs, frames), np.float32)
        terminated, truncated = (rng.random((2, n_envs)) < ends / 2) & ~resting
        reward, ended = rng.normal(size=n_envs), terminated | truncated
        episodes = [Episode(int(env), 0, 0) for env in np.flatnonzero(ended)]
        alive = ~resting if resting.any() else None
        step = Transition(
            (obs,), (), reward, (next_obs,), terminated, truncated, episodes=episodes, alive=alive
        )
        records += zip(obs, reward, next_obs, terminated, ended, resting, strict=True)
        yield step, np.arange(t * n_envs, (t + 1) * n_envs, dtype=np.float32)[:, None], records
        restarts = resting if idle else ended
        obs = np.where(restarts[:, None], rng.random((n_envs, 1), np.float32), next_obs)
        resting = ended & idle


@settings(max_examples=60)
@given(
    n_envs=st.integers(1, 3),
    length=st.integers(1, 40),
    size=st.integers(6, 60),
    n_step=st.integers(1, 4),
    frames=st.sampled_from([1, 3]),
    compact=st.booleans(),
    idle=st.booleans(),
    seed=st.integers(0, 99),
)
def test_replay_matches_a_plain_list(n_envs, length, size, n_step, frames, compact, idle, seed):
    spec = EnvSpec(Space("box", (frames,), frames=frames), ACTION, n_envs)
    buffer = ReplayBuffer(spec, size, compact=compact)
    for step, action, records in stream_of_steps(n_envs, length, seed, frames, idle=idle):  # noqa: B007
        buffer.add(step, Decision(action))
    batch = buffer.sample(64, np.random.default_rng(0), 0.9, n_step)
    for row, serial in enumerate(batch.action[:, 0].long().tolist()):
        assert serial >= len(records) - size - n_envs and not records[serial][5]
        total, discount = 0.0, 1.0
        for _, reward, next_obs, terminated, ended, _ in records[serial::n_envs][:n_step]:  # noqa: B007
            total, discount = total + discount * reward, discount * 0.9
            if ended:
                break
        assert batch.obs[0][row].tolist() == records[serial][0].tolist()
        assert batch.next_obs[0][row].tolist() == next_obs.tolist()
        assert float(batch.reward[row]) == pytest.approx(total, abs=1e-5)
        assert float(batch.discount[row]) == pytest.approx(0 if terminated else discount)


def test_replay_samples_uniformly_and_a_cut_ends_n_step_returns():
    buffer = ReplayBuffer(EnvSpec(Space("box", (1,)), ACTION), 4)
    for t, (step, action, _) in enumerate(stream_of_steps(1, 6, 0, ends=0)):
        buffer.add(step, Decision(action))
        if t == 3:
            buffer.cut()
    batch = buffer.sample(8000, np.random.default_rng(0), 0.5, 3)
    serial = batch.action[:, 0].long()
    assert (serial.bincount() / 8000).tolist() == pytest.approx(
        [0, 0, 0.25, 0.25, 0.25, 0.25], abs=0.02
    )
    assert dict(zip(serial.tolist(), batch.discount.tolist(), strict=True)) == {
        2: 0.25,
        3: 0.5,
        4: 0.25,
        5: 0.5,
    }


def test_atari_frames_are_stored_once_and_a_buffer_too_large_is_refused():
    spec = EnvSpec(Space("box", (4, 84, 84), "uint8", 0, 255, frames=4), ACTION)
    assert ReplayBuffer(spec, 100_000).nbytes < 0.76e9
    with pytest.raises(UsageError, match=r"takes 7,4\d\d\.\d GB, but .* Set buffer_size below"):
        ReplayBuffer(spec, 10**9)


@pytest.mark.parametrize("idle", [False, True])
def test_a_rollout_gives_the_value_of_each_true_next_observation(idle):
    spec = EnvSpec(Space("box", (1,)), ACTION, 3)
    buffer = RolloutBuffer(spec)
    for t, (step, action, records) in enumerate(stream_of_steps(3, 50, 1, idle=idle)):  # noqa: B007
        if t == 20:
            saved, buffer = buffer.state_dict(), RolloutBuffer(spec)
            buffer.load_state_dict(saved)
        buffer.add(step, Decision(action))
    rollout, real = buffer.rollout(), [not record[5] for record in records]
    value, next_value = rollout.values(lambda obs, *_: obs[0][:, 0])
    assert value.flatten().tolist() == [record[0][0] for record in records]
    assert next_value.flatten()[real].tolist() == [r[2][0] for r in records if not r[5]]
    assert len(buffer) == sum(real)


def with_pauses(steps, seed, longest):
    """One env's steps, with rows of nonsense in which it does not act."""
    rng = np.random.default_rng(seed)
    for step, action, _ in steps:
        yield step, action
        for _ in range(rng.integers(longest + 1)):
            junk, no = (np.full((1, 1), 99, np.float32),), np.zeros(1, bool)
            yield Transition(junk, (), np.ones(1), junk, no, no, alive=no), -junk[0]


@settings(max_examples=25)
@given(seed=st.integers(0, 99), n_step=st.integers(1, 4), compact=st.booleans())
def test_pauses_within_an_episode_change_no_return(seed, n_step, compact):
    spec, found = EnvSpec(Space("box", (1,)), ACTION), []
    for longest in (0, 2):
        replay, buffer = ReplayBuffer(spec, 200, compact=compact, _spacing=3), RolloutBuffer(spec)
        for step, action in with_pauses(stream_of_steps(1, 25, seed), seed, longest):
            replay.add(step, Decision(action))
            buffer.add(step, Decision(action))
        rollout, rows = buffer.rollout(), np.arange(replay.added)
        values = rollout.values(lambda obs, *_: obs[0][:, 0])
        advantages = rollout.advantages(rollout.reward, *values, 0.9, 0.8)[rollout.alive]
        returns = running_returns(rollout.reward, rollout.first, torch.zeros(1), 0.9, rollout.alive)
        batch = gathered(replay.at(rows[~replay.is_idle(rows)], 0.9, n_step))
        found.append((advantages, returns[rollout.alive], dict(batch)))
    torch.testing.assert_close(*found)


def test_minibatches_of_sequences_hold_each_live_row_once_in_the_order_of_time():
    batches, alive = Minibatches(8, np.random.default_rng(0)), torch.arange(30).view(10, 3) % 7 > 0
    batches.load(x=torch.arange(30))
    drawn = [gathered(draw) for draw in batches.epoch(alive, 4)]
    kept = torch.cat([batch["x"][batch["weight"] > 0] for batch in drawn])
    assert sorted(kept.tolist()) == [row for row in range(30) if row % 7]
    for batch in drawn:
        rows, counted = batch["x"].view(4, 2), batch["weight"].view(4, 2) > 0
        assert (rows == rows[0] + 3 * torch.arange(4)[:, None])[counted].all()
        assert float(batch["weight"].sum()) == pytest.approx(1)


def test_minibatches_weigh_each_live_row_once_and_keep_one_shape():
    batches, alive = Minibatches(4, np.random.default_rng(0)), torch.arange(11) != 5
    batches.load(x=torch.arange(11))
    drawn = [gathered(draw) for draw in batches.epoch(alive)]
    assert [(len(b["x"]), float(b["weight"].sum())) for b in drawn] == [(4, 1.0)] * 3
    assert sorted(torch.cat([b["x"][b["weight"] > 0] for b in drawn]).tolist()) == [
        0,
        1,
        2,
        3,
        4,
        6,
        7,
        8,
        9,
        10,
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": np.zeros((4, 1))}, "action has 4 rows, but obs has 5"),
        ({"reward": [0, 0, np.nan, 0, 0]}, r"reward in row 2 \(nan\)"),
        ({"action": [[0], [0], [0], [1.5], [0]]}, r"action in row 3 \(1.5\) is outside"),
        ({"obs": np.zeros((5, 3))}, "rows of shape"),
        ({"obs": ["a"] * 5}, "array of numbers"),
    ],
)
def test_a_bad_dataset_is_refused_with_its_row(changes, message):
    arrays = {"obs": np.zeros((5, 2)), "action": np.zeros((5, 1)), **changes}
    with pytest.raises(UsageError, match=message):
        Dataset.from_arrays(**arrays, spec=EnvSpec(Space("box", (2,)), ACTION))


def test_tables_with_their_columns_in_another_order_are_not_joined(tmp_path):
    for name in ("obs_x,obs_y", "obs_y,obs_x"):
        (tmp_path / f"{name}.csv").write_text(f"{name},action\n1,2,0.5\n3,4,0.25\n")
    with pytest.raises(UsageError, match="in another order"):
        Dataset.concatenate(Dataset.load(path) for path in tmp_path.iterdir())


def test_a_replay_on_a_device_is_filled_and_drawn_from_without_reading_it():
    """PyTorch's meta device holds no values, so any read from it would raise."""
    spec, drawn = EnvSpec(Space("box", (3,), frames=3), ACTION, 2), []
    for device in ("cpu", "meta"):
        replay = ReplayBuffer(spec, 100, device=device, compact=True)
        for step, action, _ in stream_of_steps(2, 150, 0, frames=3, idle=True):
            replay.add(step, Decision(action))
        drawn.append((replay.span, replay.uniform(50, np.random.default_rng(0)).tolist()))
    assert drawn[0] == drawn[1] and drawn[0][0][0] > 300 - 100  # it ran out of frames
