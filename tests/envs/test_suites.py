"""Real simulators from the optional extras."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs_zoo import stored, trace

from canter.core.errors import UsageError
from canter.envs import EnvSource, Player, make_envs

pytestmark = pytest.mark.extras


def resumes(make, before, after):
    with make() as envs, make() as fresh:
        trace(envs, before)
        reasons = fresh.load_state_dict(stored(envs.state_dict()))
        return reasons, trace(fresh, after) == trace(envs, after)


@pytest.mark.parametrize("seeding", ["independent", "consecutive"])
@pytest.mark.parametrize("name", ["Hopper-v5", "LunarLander-v3", "MinAtar/Breakout-v1"])
def test_replay_is_exact(name, seeding):
    make = partial(make_envs, name, 16 if "MinAtar" in name else 2, workers=0, env_seeding=seeding)
    assert resumes(make, 150, 100) == ([], True)


def test_minatars_sticky_action_does_not_cross_episodes():
    with make_envs("MinAtar/Breakout-v1") as envs:
        while not envs.step((np.array([1]),)).episodes:
            pass
        assert envs.call("game")[0].last_action == 0


def test_mujoco_in_workers():
    with (
        make_envs("Hopper-v5", 3, workers=2) as envs,
        make_envs("Hopper-v5", 3, workers=0) as local,
    ):
        assert trace(envs, 60) == trace(local, 60)


def test_bipedal_walker_says_that_it_is_not_exact():
    assert "physics world" in resumes(partial(make_envs, "BipedalWalker-v3"), 20, 1)[0][-1]


def check_sliding(envs, steps):
    rows = trace(envs, steps)
    for row in rows:
        assert row["next_obs"][0][0][:3] == row["obs"][0][0][1:]
    return rows


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_atari_is_preprocessed(name):
    with make_envs(name) as envs:
        obs = envs.spec.obs
        assert (obs.shape, obs.dtype, obs.frames) == ((4, 84, 84), "uint8", 4)
        assert envs.spec.clip_reward
        check_sliding(envs, 5)


def test_atari_scores_are_whole_games_and_unclipped():
    with make_envs("ALE/SpaceInvaders-v5") as envs:
        rewards, lives = [], set()
        while not (step := envs.step((np.array([1]),))).episodes:
            rewards.append(step.reward[0])
            lives.add(envs.call("ale")[0].lives())
    assert max(rewards) > 1 and lives == {1, 2, 3}
    assert step.episodes[0].total_reward == sum(rewards) + step.reward[0]


@pytest.mark.parametrize("seeding", ["independent", "repeat"])
def test_atari_replays_with_sticky_actions(seeding):
    kwargs = {"max_num_frames_per_episode": 150}
    make = partial(make_envs, "ALE/Breakout-v5", env_kwargs=kwargs, env_seeding=seeding)
    assert resumes(make, 55, 30) == ([], True)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_native_atari_vector_env(mode, caplog):
    import ale_py

    gym.register_envs(ale_py)
    options = {"autoreset_mode": mode, "max_num_frames_per_episode": 60, "num_threads": 1}
    make = partial(gym.make_vec, "ALE/Breakout-v5", 2, **options)
    with make_envs(make) as envs:
        assert (envs.spec.obs.frames, envs.spec.clip_reward) == (4, True)
        rows = check_sliding(envs, 30)
    assert "reward_clipping=False" in caplog.text
    assert any(row["episodes"] for row in rows) and all(row["alive"] is None for row in rows)
    caplog.clear()
    assert resumes(lambda: make_envs(lambda: make(reward_clipping=False)), 25, 15) == ([], True)
    assert not caplog.messages


def test_envpool():
    import envpool

    make = partial(envpool.make_gymnasium, "CartPole-v1", num_envs=3, num_threads=1)
    with make_envs(make(max_episode_steps=3)) as envs:
        episodes = [episode for row in trace(envs, 12) for episode in row["episodes"]]
    assert [(episode.total_reward, episode.length) for episode in episodes] == [(3, 3)] * 12
    with make_envs(make) as envs:
        rows = trace(envs, 100)
        assert "EnvPool can neither save nor reseed" in envs.load_state_dict(envs.state_dict())[0]
    assert any(len(row["episodes"]) == 1 for row in rows)
    for row in rows:
        obs, next_obs = np.array(row["obs"][0]), np.array(row["next_obs"][0])
        np.testing.assert_allclose(next_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1], atol=1e-6)
        assert row["reward"] == [1, 1, 1]
    with Player(EnvSource(make), 5) as player:
        played = player.play(range(5), lambda *_: (np.zeros(3, int),), max_steps=99)
    assert len(played) == 5 and all(e.length == e.total_reward < 15 for e in played)
    with pytest.raises(UsageError, match="asynchronous"):
        make_envs(make(batch_size=2))


def test_envpool_atari_and_mujoco():
    import envpool

    with make_envs(envpool.make_gymnasium("Pong-v5", num_envs=2, num_threads=1)) as envs:
        assert (envs.spec.obs.frames, envs.spec.clip_reward) == (4, True)
        check_sliding(envs, 4)
    with make_envs(envpool.make_gymnasium("Hopper-v4", num_envs=2, num_threads=1)) as envs:
        assert any(row["episodes"] for row in trace(envs, 80))
