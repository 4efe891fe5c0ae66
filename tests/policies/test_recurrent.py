"""Acting with a memory: by hand, in evaluation, and from an exported file."""

import gymnasium as gym
import numpy as np
import pytest
from exportable import Leaky
from probes import QUIET, small
from torch import nn
from torch_envs import Boat

import canter


def trained(memory, env="Pendulum-v1", **settings):
    options = small("ppo", memory=memory, memory_inputs=("action", "reward"))
    policy = canter.train(options, env, steps=64, compile=False, **QUIET, **settings).policy
    policy.network.body[-1].weight.data.mul_(20)
    return policy


@pytest.fixture(scope="module")
def policy():
    return trained("lstm")


def play(step, seed, env=None):
    env = env or gym.make("Pendulum-v1", max_episode_steps=10)
    obs, state, reward, total, over = env.reset(seed=seed)[0], None, 0.0, 0.0, False
    while not over:
        action, state = step(obs, state, reward=reward)
        obs, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("vector", [False, True])
def test_evaluation_carries_the_state_and_the_reward_as_step_does(policy, vector, tmp_path):
    """A vector env of 2 plays the 5 seeds in turns, each from a fresh state."""
    policy.save(tmp_path / "policy")
    env = (lambda: gym.make_vec("Pendulum-v1", 2)) if vector else "Pendulum-v1"
    score = canter.evaluate(canter.load(tmp_path / "policy"), env, seeds=range(5), max_steps=10)
    assert score.returns == pytest.approx([play(policy.step, seed) for seed in range(5)], abs=1e-3)
    for forgetful in (
        lambda obs, state, reward: policy.step(obs),
        lambda obs, state, reward: policy.step(obs, state, reward=0),
    ):
        assert abs(play(forgetful, 0) - score.returns[0]) > 0.01


def test_so_does_evaluation_in_one_graph():
    policy = trained("mingru", Boat)
    by_hand = [play(policy.step, seed, Boat.as_gymnasium()) for seed in range(3)]
    assert canter.evaluate(policy, Boat, seeds=range(3)).returns == pytest.approx(by_hand, abs=1e-4)


@pytest.mark.extras
@pytest.mark.parametrize("memory", ["gru", "lstm", "mingru", "transformer", Leaky, nn.GRUCell])
def test_onnx_takes_and_returns_the_state(memory, tmp_path):
    (policy := trained(memory)).export(tmp_path / "policy.onnx")
    import onnxruntime

    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def step(obs, state, reward):
        state = np.zeros((1, policy.state_size), np.float32) if state is None else state
        given = {"obs": obs[None], "state": state, "reward": np.float32([reward])}
        action, state = session.run(["action", "next_state"], given)
        return action[0], state

    assert play(step, 0) == pytest.approx(play(policy.step, 0), abs=1e-3)


def test_a_cell_of_the_users_is_stored_by_name_and_opened_only_when_allowed(tmp_path):
    trained(Leaky, out=tmp_path)
    with pytest.raises(canter.UsageError, match="as its memory"):
        canter.load(tmp_path)
    loaded = canter.load(tmp_path, memory=Leaky), canter.load(tmp_path, allow=Leaky.__module__)
    assert loaded[0].state_size == 8 + 1 + 2 and len({play(x.step, 0) for x in loaded}) == 1
    assert canter.resume(tmp_path, steps=128).steps == 128


def test_a_state_or_a_reward_cannot_be_lost_or_mistaken(policy):
    obs = np.zeros((3, 3))
    assert policy.step(obs)[1].shape == (3, 18) and policy.step(obs[0])[1].shape == (18,)
    with pytest.raises(canter.UsageError, match=r"policy\.step\(obs, state\)"):
        policy.act(obs)
    for state in (np.zeros(18), np.zeros((3, 8)), True, "no"):
        with pytest.raises(canter.UsageError, match="18 numbers for each observation"):
            policy.step(obs, state, reward=np.zeros(3))
    with pytest.raises(canter.UsageError, match="as reward="):
        policy.step(obs, np.zeros((3, 18)))
    for reward in (0, [0, np.nan, 0], "no"):
        with pytest.raises(canter.UsageError, match="finite number for each observation"):
            policy.step(obs, np.zeros((3, 18)), reward=reward)
