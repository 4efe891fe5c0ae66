"""Stacked frames, against those that the env's wrapper shows."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from games import ComingAndGoing, LateReward, Nim
from gymnasium import spaces

from canter import Dataset, UsageError, record


class Camera(gym.Env):
    """Episodes of one to five steps, with a picture whose channels come first, and a mask."""

    observation_space = spaces.Dict(
        eye=spaces.Box(0, 255, (3, 6, 6), np.uint8),
        gear=spaces.Discrete(50),
        action_mask=spaces.MultiBinary(2),
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 6)
        return self._show(), {}

    def step(self, action):
        self.left -= 1
        end, dies = not self.left, self.np_random.random() < 0.5
        return self._show(), 1.0, end and dies, end and not dies, {}

    def _show(self):
        eye = self.np_random.integers(256, size=(3, 6, 6), dtype=np.uint8)
        gear = self.np_random.integers(50)
        return {"eye": eye, "gear": gear, "action_mask": np.int8([1, gear % 2])}


def assert_same(ours, theirs):
    assert ours.spec == theirs.spec and ours.columns().keys() == theirs.columns().keys()
    for name, column in ours.columns().items():
        assert np.array_equal(column, theirs.columns()[name]), name


def test_stacks_are_those_of_a_recording_with_frame_stack(tmp_path):
    single, wanted = (record(lambda obs: 0, Camera, steps=40, frame_stack=k) for k in (1, 3))
    stacks = single.stacked(3)
    eye = stacks.spec.obs.unflatten(stacks.obs)["eye"]
    assert eye.shape == (40, 3, 6, 6, 3) and (eye[[7, 9], -1, 0] == eye[:][[7, 9], -1, 0]).all()
    for data in (stacks, single.for_spec(wanted.spec), stacks.save(tmp_path)):
        assert_same(data.for_spec(wanted.spec), wanted)
        assert data.fingerprint() == wanted.fingerprint()
    assert len(pickle.dumps(single.stacked(30).obs)) < 1.1 * len(pickle.dumps(stacks.obs))
    with pytest.raises(UsageError, match="stacks 3 frames already"):
        wanted.stacked(2)


def interleaved(rows=slice(None)):
    """Two envs take turns, and each episode has three steps."""
    obs = (np.arange(6.0)[:, None] + [0, 100]).ravel()[rows]
    return Dataset.from_arrays(obs, obs, obs, obs + 1, obs % 100 % 3 == 2)


def test_a_stack_keeps_to_its_env_and_its_episode():
    data = interleaved().stacked(3)
    obs = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 2], [3, 3, 3], [3, 3, 4], [3, 4, 5]])
    assert (data.obs[0][::2] == obs).all() and (data.obs[0][1::2] == obs + 100).all()
    assert (data.next_obs[0][::2] == np.c_[obs[:, 1:], obs[:, 2] + 1]).all()
    assert data.returns.tolist() == [3, 12, 303, 312]


def test_rows_whose_past_is_unknown_are_refused():
    with pytest.raises(UsageError, match="do not follow one another"):
        interleaved(np.random.default_rng(0).permutation(12)).stacked(2)
    with pytest.raises(UsageError, match="does not say where its episodes end"):
        Dataset.from_arrays(np.eye(3), [0, 1, 0]).stacked(2)


@pytest.mark.parametrize("game", [LateReward, ComingAndGoing, Nim])
def test_an_agents_stack_holds_its_own_turns(game):
    data = record("random", game, steps=23)
    stacks = data.stacked(3)
    assert_same(stacks.for_agents(), data.for_agents().stacked(3))
    wanted = record("random", game, steps=23, frame_stack=3)
    assert_same(data.for_spec(wanted.spec), wanted)
    assert (stacks.ends == data.ends).all()
    if game is LateReward:
        assert stacks.for_agents("b").next_obs[0][:2].argmax(2).tolist() == [[1, 1, 4], [1, 4, 6]]
