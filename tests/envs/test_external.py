"""What is particular to each kind of ready vector env."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs_zoo import Opaque, TensorWalks, Walk, stored, trace
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from canter.core.errors import EnvError, UsageError
from canter.envs import EnvSource, make_envs


def test_a_vector_env_fixes_n_envs_and_is_not_closed(caplog):
    ready = SyncVectorEnv([Walk] * 3)
    source = EnvSource(ready)
    assert (source.repeatable, source.fixed_n_envs) == (True, 3)
    with pytest.raises(UsageError, match="n_envs is 2, but .* vector env of 3"):
        make_envs(source, 2)
    for env in (source, partial(SyncVectorEnv, [Walk] * 3)):
        with make_envs(env, _default_n_envs=8, workers=1) as envs:
            assert (envs.spec.n_envs, envs.workers) == (3, 0)
    assert not ready.closed and caplog.text.count("workers is ignored") == 2


def test_native_cartpole_plays_the_single_envs_episodes():
    native = partial(make_envs, lambda: gym.make_vec("CartPole-v1", 4))
    with native() as envs, native() as fresh, make_envs("CartPole-v1", 4) as reference:
        for ours, theirs in zip(trace(envs, 80), trace(reference, 80), strict=True):
            assert ours["episodes"] == theirs["episodes"] and ours["alive"] is None
            np.testing.assert_allclose(ours["next_obs"], theirs["next_obs"], atol=1e-6)
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        assert trace(fresh, 40) == trace(envs, 40)


@pytest.mark.parametrize("seeding", ["independent", "consecutive"])
def test_native_cartpole_with_three_step_episodes(seeding):
    with make_envs(
        gym.make_vec("CartPole-v1", 2, max_episode_steps=3), env_seeding=seeding
    ) as envs:
        episodes = [episode for row in trace(envs, 12) for episode in row["episodes"]]
    assert [(episode.total_reward, episode.length) for episode in episodes] == [(3, 3)] * 8


def test_a_wrapper_that_refuses_partial_resets_costs_a_marked_step():
    wrapped = gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Walk] * 2))
    with make_envs(wrapped) as envs:
        rows = trace(envs, 8)
    assert [row["alive"] for row in rows] == [None, None, None, [False, False]] * 2
    assert {episode.length for row in rows for episode in row["episodes"]} == {3}


def test_an_env_that_ignores_its_reset_mask_is_caught():
    class Careless(Opaque):
        metadata = {"autoreset_mode": AutoresetMode.DISABLED}

    with (
        make_envs(Careless(partial(Walk, None), 4)) as envs,
        pytest.raises(EnvError, match="also changed envs outside the mask"),
    ):
        trace(envs, 9)


def test_tensors_stay_tensors():
    with make_envs(TensorWalks(2, length=1)) as envs:
        assert envs.spec.tensor_device == "cpu"
        step = envs.step((torch.tensor([10, 12], dtype=torch.int32),))
        arrays = [*step.obs, *step.action, *step.next_obs, *envs.obs]
        assert all(map(torch.is_tensor, [*arrays, step.reward, step.terminated, step.truncated]))
        assert step.reward.dtype == torch.float64 and step.next_obs[0][:, 2].tolist() == [10, 12]
        walks = envs.backend.stepper.adapter.env
        walks.state[1, 2], walks.end[1] = torch.nan, 5
        with pytest.raises(EnvError, match="env 1, step 2 .*observation holds NaN"):
            envs.step((torch.tensor([10, 12]),))


def test_a_tensor_wrapper_round_gymnasiums_vector_env():
    class Tensors(gym.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            obs, info = self.env.reset(seed=seed, options=options)
            return torch.as_tensor(obs), info

        def step(self, actions):
            *arrays, info = self.env.step(actions.numpy())
            return (*map(torch.as_tensor, arrays), info)

    with (
        make_envs(Tensors(SyncVectorEnv([partial(Walk, None)] * 3))) as envs,
        make_envs(partial(Walk, None), 3) as reference,
    ):
        assert envs.spec.tensor_device == "cpu"
        assert trace(envs, 20) == trace(reference, 20)


def test_with_no_final_observation_the_one_before_stands_in(caplog):
    with make_envs(TensorWalks(2, length=2, final_obs=False)) as envs:
        rows = trace(envs, 4)
    assert rows[1]["truncated"] == [True, True] and rows[1]["next_obs"] == rows[1]["obs"]
    assert caplog.text.count("gives no info['final_obs']") == 1
