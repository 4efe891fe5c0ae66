from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs_zoo import Locked, Masked, Opaque, Reusing, Spoiled, TensorWalks, Walk

from canter.core.errors import EnvError, UsageError
from canter.envs import EnvSource, EpisodeRunner, make_envs


def act(obs, mask, active):
    return (np.where(active, 10 + obs[-1][:, 0].astype(int) % 3, -1),)


def by_hand(seed):
    env = Walk(None)
    env.reset(seed=seed)
    return env.end


@pytest.mark.parametrize(
    "env",
    [
        partial(Walk, None),
        Locked(None),
        partial(Masked, "info"),
        *(
            partial(gym.vector.SyncVectorEnv, [partial(Masked, "info")] * 3, autoreset_mode=mode)
            for mode in gym.vector.AutoresetMode
        ),
    ],
)
def test_each_seed_is_played_once_in_order(env):
    with EpisodeRunner(EnvSource(env), 8, ["distance"]) as player:
        for seeds in (range(8), [3, 1], []):
            episodes = player.play(seeds, act, max_steps=5)
            expected = [(seed, by_hand(seed), by_hand(seed), False) for seed in seeds]
            assert [(e.seed, e.length, e.total_reward, e.capped) for e in episodes] == expected
            for e in episodes:
                distance = sum(10 + t % 3 for t in range(e.length))
                assert e.info == {"is_success": 1.0, "distance": distance}


@pytest.mark.parametrize(
    "env", [partial(TensorWalks, 4, None), lambda: Opaque(partial(Walk, None), 4)]
)
def test_a_vector_env_with_one_seed_plays_one_episode_in_each_row(env):
    with EpisodeRunner(EnvSource(env), 6) as player:
        first, second = (player.play(range(6), act, max_steps=9) for _ in range(2))
        assert (player.spec.n_envs, player.spec.tensor_device) == (4, None)
    assert first == second and len(first) == 6 and len({e.length for e in first}) > 1
    assert all(episode.total_reward == episode.length for episode in first)


def test_envs_are_made_lazily_and_idle_rows_forget_earlier_calls():
    made, seen = [], []

    def make():
        made.append(Masked("obs"))
        return made[-1]

    def watch(obs, mask, active):
        seen.append((obs[0].tolist(), obs[1].tolist(), mask.tolist(), active.tolist()))
        return act(obs, mask, active)

    with EpisodeRunner(EnvSource(make), 4, same_episodes=False) as player:
        player.play([0, 1], watch, max_steps=9)
        first = list(seen)
        assert [env.real_steps for env in made] == [by_hand(0), by_hand(1)]
        player.play([5, 6, 7, 8], watch, max_steps=9)
        seen.clear()
        player.play([0, 1], watch, max_steps=9)
        with pytest.raises(UsageError, match="5 seeds for 4 slots"):
            player.play(range(5), watch, max_steps=9)
    assert seen == first and len(made) == 4
    assert [part[3] for part in first[0]] == [[1, 1, 1], [0, 0, 0], [True] * 3, False]


def test_an_endless_episode_is_capped_kept_and_rendered():
    frames = []
    with EpisodeRunner(EnvSource(partial(Reusing, 10**9)), 2) as player:
        episodes = player.play(
            [0, 1], act, max_steps=4, keep_transitions=True, render=frames.append
        )
    assert [(e.length, e.capped) for e in episodes] == [(4, True)] * 2
    assert [frame[0, 0, 0] for frame in frames] == [0, 1, 2, 3, 4]
    kept = episodes[1].transitions
    assert kept["obs"][:, 0].tolist() == [0, 1, 2, 3]
    assert kept["next_obs"][:, 0].tolist() == [1, 2, 3, 4]
    assert (kept["action"].tolist(), kept["reward"].tolist()) == ([10, 11, 12, 10], [1] * 4)
    assert not kept["terminated"].any() and kept["truncated"].tolist() == [False] * 3 + [True]


def test_a_factory_must_not_hand_out_the_env_that_is_training():
    env = Walk()
    source = EnvSource(lambda: env)
    with make_envs(source), pytest.raises(UsageError, match="the same env twice"):
        EpisodeRunner(source, 1)


def test_a_fault_names_the_seed():
    with (
        EpisodeRunner(EnvSource(partial(Spoiled, 2, obs=[np.nan] * 3)), 1) as player,
        pytest.raises(EnvError, match="step 2 of the evaluation episode with seed 41.*NaN"),
    ):
        player.play([41], act, max_steps=9)
