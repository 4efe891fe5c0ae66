"""Real simulators from the optional extras."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs_zoo import stored, trace
from probes import assert_same_bits, small

import canter
from canter.core.errors import UsageError
from canter.core.seeds import HELD_OUT_SEEDS
from canter.envs import EnvSource, EpisodeRunner, make_envs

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


def test_bipedal_walker_replays_though_its_world_would_remember():
    make = partial(
        make_envs, "BipedalWalker-v3", 6, workers=0, env_kwargs={"max_episode_steps": 70}
    )
    assert resumes(make, 200, 60) == ([], True)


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
def test_the_native_atari_vector_env(mode):
    import ale_py

    gym.register_envs(ale_py)
    options = {"autoreset_mode": mode, "max_num_frames_per_episode": 60, "num_threads": 1}
    make = partial(gym.make_vec, "ALE/Breakout-v5", 2, **options)
    with make_envs(make) as envs:
        assert (envs.spec.obs.frames, envs.spec.clip_reward) == (4, True)
        rows = check_sliding(envs, 30)
    assert any(row["episodes"] for row in rows) and all(row["alive"] is None for row in rows)
    assert resumes(lambda: make_envs(lambda: make(reward_clipping=False)), 25, 15) == ([], True)


def test_envpool():
    import envpool

    make = partial(envpool.make_gymnasium, "CartPole-v1", num_envs=3, num_threads=1)
    with make_envs(make(max_episode_steps=3)) as envs:
        episodes = [episode for row in trace(envs, 12) for episode in row["episodes"]]
    assert [(episode.total_reward, episode.length) for episode in episodes] == [(3, 3)] * 12
    with make_envs(make) as envs:
        rows = trace(envs, 100)
        assert "EnvPool cannot save" in envs.load_state_dict(envs.state_dict())[0]
    assert any(len(row["episodes"]) == 1 for row in rows)
    for row in rows:
        obs, next_obs = np.array(row["obs"][0]), np.array(row["next_obs"][0])
        np.testing.assert_allclose(next_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1], atol=1e-6)
        assert row["reward"] == [1, 1, 1]
    with EpisodeRunner(EnvSource(make), 5) as player:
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


def without_gravity(name):
    env = gym.make(name)
    if name == "LunarLander-v3":
        env.unwrapped.gravity = -0.1
    else:
        env.unwrapped.model.opt.gravity[:] = 0
    return env


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["InvertedPendulum-v5", "Hopper-v5", "LunarLander-v3"])
def test_every_copy_of_an_instance_has_what_was_changed_in_it(name, workers):
    def idle(obs):
        return np.zeros_like(env.action_space.sample())

    env, factory = without_gravity(name), partial(without_gravity, name)
    with make_envs(env, 3, workers=workers) as envs, make_envs(factory, 3, workers=0) as reference:
        assert trace(envs, 30) == trace(reference, 30)
    scores = [canter.evaluate(idle, x, 2, max_steps=99).mean for x in (env, factory, name)]
    assert scores[0] == scores[1] != scores[2]


def test_a_change_that_no_copy_can_have_is_refused():
    env = gym.make("BipedalWalker-v3")
    make_envs(env, 2).close()
    env.unwrapped.world.gravity = (0, 0)
    with pytest.raises(UsageError, match="changed after it was made.*Pass a function"):
        make_envs(env, 2)


def test_an_atari_instance_gets_the_preset_only_with_its_preprocessing():
    import ale_py

    gym.register_envs(ale_py)
    raw = gym.make("ALE/Pong-v5", frameskip=1)
    stacked = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(raw), 4)
    assert canter.preset("dqn", raw) == canter.DQN() != canter.preset("dqn", stacked)
    assert canter.preset("dqn", stacked) == canter.preset("dqn", "ALE/Pong-v5")
    with make_envs(stacked) as envs:
        assert envs.spec.clip_reward


@pytest.mark.parametrize("library", ["ale", "class", "envpool"])
def test_an_atari_vector_env_scores_whole_games_unclipped(library):
    import ale_py
    import envpool

    gym.register_envs(ale_py)
    options = {"num_envs": 1, "num_threads": 1, "episodic_life": True}
    make, clipping = partial(gym.make_vec, "ALE/SpaceInvaders-v5"), "reward_clipping"
    if library == "class":
        make = partial(ale_py.AtariVectorEnv, "space_invaders")
    if library == "envpool":
        make, clipping = partial(envpool.make_gymnasium, "SpaceInvaders-v5"), "reward_clip"
    bent = partial(make, **options, **{clipping: True})
    plain = partial(make, **options | {clipping: False, "episodic_life": False})
    instance = bent if library == "class" else bent()
    scores = [canter.evaluate(lambda obs: 1, env, 1).mean for env in (bent, instance, plain)]
    assert scores[0] == scores[1] == scores[2] >= 100


def test_an_atari_vector_env_that_cannot_tell_is_not_scored():
    import ale_py

    with pytest.raises(UsageError, match="does not tell whether it clips"):
        canter.evaluate(lambda obs: 0, ale_py.AtariVectorEnv("pong", 1))


def pools():
    import envpool

    make = partial(envpool.make_gymnasium, "Pendulum-v1", num_threads=1, max_episode_steps=5)
    return {
        "id": {"env": "envpool:Pendulum-v1", "env_kwargs": {"max_episode_steps": 5}},
        "factory": {"env": partial(make, num_envs=4, seed=3)},
        "large": {"env": partial(make, num_envs=12)},
        "instance": {"env": make(num_envs=4)},
        "wrapped": {"env": lambda: gym.wrappers.vector.RecordEpisodeStatistics(make(num_envs=4))},
    }


@pytest.mark.parametrize("name", ["id", "factory", "large", "instance", "wrapped"])
def test_the_seed_protocol_holds_in_envpool(name):
    def returns(workers=0, **settings):
        score = canter.evaluate(lambda obs: [0.0], **pools()[name], workers=workers, **settings)
        return score.returns.tolist()

    held_out = returns(episodes=16)
    assert len(set(held_out)) == 16 and returns(seeds=[HELD_OUT_SEEDS[9]]) == [held_out[9]]
    assert name != "factory" or returns(2, episodes=16) == held_out
    starts = []
    for seed in (0, 0, 1):
        with make_envs(**pools()[name], seed=seed) as envs:
            starts.append(envs.obs[0].tolist())
            episodes = [
                x for _ in range(24) for x in envs.step((np.zeros((len(starts[0]), 1)),)).episodes
            ]
            assert not {episode.total_reward for episode in episodes} & set(held_out)
    assert starts[0] == starts[1] != starts[2]


def test_an_envpool_id_trains_with_any_number_of_envs():
    settings = {"steps": 96, "n_envs": 3, "eval_episodes": 2, "progress": False}
    first, second = (canter.train(small("ppo"), "envpool:CartPole-v1", **settings) for _ in "ab")
    assert_same_bits(first.learner, second.learner)
    assert canter.evaluate(first.policy, "envpool:CartPole-v1", 2).mean == first.score.mean
    with pytest.raises(UsageError, match="Did you mean 'CartPole-v1'"):
        make_envs("envpool:Cartpole-v1")


def test_an_atari_id_shows_the_frames_of_gymnasiums_preprocessing():
    with make_envs("ALE/Pong-v5", env_seeding="repeat", seed=3) as envs:
        raw = gym.make("ALE/Pong-v5", frameskip=1)
        theirs = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(raw), 4)
        assert np.array_equal(envs.obs[0][0], theirs.reset(seed=3)[0])
        for action in np.random.default_rng(0).integers(6, size=(80, 1)):
            assert np.array_equal(envs.step((action,)).next_obs[0][0], theirs.step(action[0])[0])


def test_deepmind_control_by_its_plain_id():
    make = partial(make_envs, "dm_control/cheetah-run-v0", 2, action_repeat=2)
    assert resumes(partial(make, workers=0), 510, 10) == ([], True)
    with make(workers=0) as here, make(workers=2) as apart:
        assert (rows := trace(here, 500)) == trace(apart, 500)
    assert [(x.length, x.env) for x in rows[-1]["episodes"]] == [(500, 0), (500, 1)]
    assert (rows[-1]["terminated"], rows[-1]["truncated"]) == ([False] * 2, [True] * 2)


def test_an_atari_game_holds_its_actions_already():
    with pytest.raises(UsageError, match="for 4 frames already"):
        make_envs("ALE/Pong-v5", action_repeat=2)
