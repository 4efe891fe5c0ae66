from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs_zoo import Masked, Opaque, SavingTensorWalks, Walk, stored, trace
from games import ComingAndGoing, LateReward, Mixed, Nim, Secret
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation
from probes import QUIET, assert_same_bits, small

import canter
from canter.cli.main import main
from canter.envs.masks import first_legal, joint_action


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
    whole = canter.train(small("dqn"), "CartPole-v1", steps=88, **settings)
    canter.train(small("dqn"), "CartPole-v1", steps=76, out=tmp_path / "run", **settings)
    assert_same_bits(canter.resume(tmp_path / "run", steps=88).learner, whole.learner)
    assert canter.evaluate(whole.policy, "CartPole-v1", 3).mean == whole.score.mean
    assert main(["eval", str(tmp_path / "run"), "--episodes", "3"]) == 0
    assert f"return: {whole.score.mean:.6g}" in capsys.readouterr().out
    assert canter.record(whole.policy, "CartPole-v1", steps=5).spec.obs.shape == (2, 4)


def last_three(history):
    return ([history[0]] * 2 + history)[-3:]


VECTORS = {
    "next step": lambda: SyncVectorEnv([partial(Masked, "obs")] * 3),
    "same step": lambda: gym.vector.VectorWrapper(
        SyncVectorEnv([partial(Walk, None)] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    ),
    "idle rows": lambda: Opaque(partial(Walk, None), 3),
    "tensors": lambda: SavingTensorWalks(3, None),
}


@pytest.mark.parametrize("name", VECTORS)
def test_a_vector_env_is_stacked_as_by_hand_and_restored(name):
    plain, envs, fresh = (canter.make_envs(VECTORS[name], frame_stack=k) for k in (1, 3, 3))
    histories = [[first] for first in plain.obs[-1].tolist()]
    for row, stacked in zip(trace(plain, 20), trace(envs, 20), strict=True):
        assert stacked["next_obs"][:-1] == row["next_obs"][:-1]  # the mask
        for env, history in enumerate(histories):
            is_real = row["alive"] is None or row["alive"][env]
            if is_real:
                assert stacked["obs"][-1][env] == last_three(history)
                history.append(row["next_obs"][-1][env])
                assert stacked["next_obs"][-1][env] == last_three(history)
            if not is_real or row["terminated"][env] or row["truncated"][env]:
                history[:] = [row["after"][-1][env]]
    if name != "idle rows":
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        assert trace(fresh, 5) == trace(envs, 5)
    envs.reset()
    assert (envs.obs[-1][:, :, 0] == 0).all()


@pytest.mark.parametrize("env", [LateReward, ComingAndGoing, Mixed, Nim, Secret])
def test_each_agent_is_stacked_over_its_own_turns(env):
    plain, envs, fresh = (canter.make_envs(env, frame_stack=k) for k in (1, 3, 3))
    game, histories = plain.spec.game, {}
    rows = [(g, row) for g, group in enumerate(game.groups) for row in range(len(group.agents))]

    def compare(one, stacked):
        one, stacked = game.split(one), envs.spec.game.split(stacked)
        np.testing.assert_equal(stacked[1:], one[1:])
        for k in np.flatnonzero((one.acting | one.terminated | one.truncated)[0]):
            group, row = rows[k]
            leaf = [x.frames for x in envs.spec.game.groups[group].spec.obs.leaves].index(3)
            histories.setdefault(k, []).append(one.obs[group][leaf][0, row].tolist())
            assert stacked.obs[group][leaf][0, row].tolist() == last_three(histories[k])

    compare(plain.obs, envs.obs)
    for _ in range(14):
        action = joint_action(game, plain.obs, first_legal)
        step = plain.step(action)
        compare(step.next_obs, envs.step(action).next_obs)
        if step.episodes:
            histories.clear()
            compare(plain.obs, envs.obs)
    assert fresh.load_state_dict(stored(envs.state_dict())) == []


@pytest.mark.parametrize("env", [VECTORS["same step"], Nim])
def test_a_stored_policy_is_played_stacked_in_a_vector_env_and_a_game(env, tmp_path):
    settings = {**QUIET, "frame_stack": 2, "eval_episodes": 2, "eval_every": 0}
    run = canter.train(small("dqn"), env, steps=72, out=tmp_path / "run", **settings)
    assert canter.evaluate(canter.load(tmp_path / "run"), env, 2).mean == run.score.mean


@pytest.mark.parametrize(
    ("env", "frames", "message"),
    [
        ("CartPole-v1", 0, "at least 1"),
        (lambda: SyncVectorEnv([lambda: FrameStackObservation(Walk(), 3)]), 2, "3 frames"),
        (lambda: FrameStackObservation(gym.make("CartPole-v1"), 4), 2, "4 frames"),
    ],
)
def test_refusals(env, frames, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.make_envs(env, frame_stack=frames)
