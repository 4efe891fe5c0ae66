import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import QUIET, assert_same_bits, small

import canter
from canter.cli.main import main


class Counting(gym.Env):
    """Shows the step's number in every leaf, in arrays that it reuses. Ends after four steps."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        action_mask=spaces.Box(0, 1, (2,), np.int8),
        code=spaces.Discrete(5, start=10),
        picture=spaces.Box(0, 255, (16, 16, 7), np.uint8),
    )

    def reset(self, *, seed=None, options=None):
        self.count, self.picture = 0, np.zeros((16, 16, 7), np.uint8)
        return self.look(), {}

    def step(self, action):
        self.count += 1
        return self.look(), 0.0, self.count == 4, False, {}

    def look(self):
        self.picture[...] = self.count
        return {
            "action_mask": [1, self.count % 2],
            "code": 10 + self.count,
            "picture": self.picture,
        }


class Unrepeatable(Counting):
    """Starts where no replay would, but saves itself."""

    def reset(self, *, seed=None, options=None):
        super().reset()
        self.picture[...] = np.random.default_rng().integers(256, size=self.picture.shape)
        return {"action_mask": [1, 1], "code": 10, "picture": self.picture}, {}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


GO = (np.zeros(1, int),)


def test_every_leaf_but_the_mask_slides_and_each_episode_starts_afresh():
    with canter.make_envs(Counting, frame_stack=3) as envs:
        assert [leaf.frames for leaf in envs.spec.obs.leaves] == [1, 3, 3]
        assert envs.spec.obs["picture"].is_image
        for expected in ([0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 1]):
            step = envs.step(GO)
            mask, code, picture = step.next_obs
            assert (code[0] - 10).tolist() == picture[0, :, 0, 0, 0].tolist() == expected
            assert mask.tolist() == step.next_mask.tolist() == [[1, expected[-1] % 2]]


def test_a_picture_with_its_channels_first_reaches_the_network_whole():
    picture = np.random.default_rng(0).integers(256, size=(3, 20, 24), dtype=np.uint8)
    space = spaces.Box(0, 255, picture.shape, np.uint8)
    wrappers = [lambda env: gym.wrappers.TransformObservation(env, lambda obs: picture, space)]
    with canter.make_envs(Counting, frame_stack=2, wrappers=wrappers) as envs:
        policy = small("dqn").build(envs.spec).policy
        (seen,) = policy.prepare((torch.tensor(envs.obs[0]),))
    assert np.allclose(seen[0].numpy() * 255, np.concatenate([picture, picture]))


def test_replay_stores_each_frame_once():
    with canter.make_envs(Counting, frame_stack=3) as envs:
        buffer = canter.ReplayBuffer(envs.spec, 100)
        canter.Collector(small("dqn").build(envs.spec).policy, envs, buffer).collect(8, random=True)
    assert buffer.histories["frames2"].span == (0, 10)  # two episodes of five observations


def test_an_env_that_saves_itself_gets_its_stack_back():
    envs, fresh = (canter.make_envs(Unrepeatable, frame_stack=3) for _ in range(2))
    envs.step(GO)
    assert fresh.load_state_dict(envs.state_dict()) == []
    assert (fresh.step(GO).next_obs[2] == envs.step(GO).next_obs[2]).all()


def test_a_run_resumes_exactly_and_its_policy_is_played_stacked_unasked(tmp_path, capsys):
    settings = {**QUIET, "frame_stack": 2, "eval_episodes": 3, "eval_every": 0}
    whole = canter.train(small("dqn"), "CartPole-v1", steps=200, **settings)
    canter.train(small("dqn"), "CartPole-v1", steps=104, out=tmp_path / "run", **settings)
    assert_same_bits(canter.resume(tmp_path / "run", steps=200).learner, whole.learner)
    assert canter.evaluate(whole.policy, "CartPole-v1", 3).mean == whole.score.mean
    assert main(["eval", str(tmp_path / "run"), "--episodes", "3"]) == 0
    assert f"return: {whole.score.mean:.6g}" in capsys.readouterr().out
    assert canter.record(whole.policy, "CartPole-v1", steps=5).spec.obs.shape == (2, 4)


@pytest.mark.parametrize(
    ("env", "frames", "message"),
    [
        ("CartPole-v1", 0, "at least 1"),
        (lambda: gym.make_vec("CartPole-v1", 2), 2, "vector env"),
        (lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4), 2, "4 frames"),
    ],
)
def test_refusals(env, frames, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.make_envs(env, frame_stack=frames)
