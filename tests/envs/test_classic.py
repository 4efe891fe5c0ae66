"""The ports beside Gymnasium's own envs."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import canter
from canter.cli.main import main
from canter.config.presets import run_defaults
from canter.envs.registry import PORTS
from canter.envs.tensor.rng import Rng

CLOSE = {"rtol": 1e-5, "atol": 2e-6}
every_port = pytest.mark.parametrize("name", PORTS)


def port_of(name):
    return gym.make(name).unwrapped.torch_env


def pumping(obs, space):
    """Pushes the way that things move, which reaches the speed limits and the goals."""
    onward = obs[-1] > 0
    if isinstance(space, gym.spaces.Box):
        return (space.high if onward else space.low) * np.float32(1.5)  # which both must clip
    return (space.n - 1) * int(onward)


def gymnasiums_steps(name):
    """Its states, actions and all that follows from them, over episodes of three kinds of play."""
    env, rows = gym.make(PORTS[name]), []
    env.action_space.seed(0)
    for seed, share in enumerate([1.0, 1.0, 0.8, 0.8, 0.0] * (8 if "Pole" in name else 1)):
        (obs, _), coin, over = env.reset(seed=seed), np.random.default_rng(seed), False
        if seed % 2 and "Pole" in name:  # or no episode would end at the rail's end
            env.unwrapped.state[:2] = 2.3, 1.0
        while not over:
            before = np.array(env.unwrapped.state, np.float64)
            pumps = coin.random() < share
            action = pumping(obs, env.action_space) if pumps else env.action_space.sample()
            obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((before, action, obs, reward, terminated))
            over = terminated or truncated
    return map(np.array, zip(*rows, strict=True))


def as_state(port, states):
    """Both keep their numbers in the same order."""
    names = port.reset(Rng.from_seeds([0]))
    return dict(zip(names, torch.tensor(states, dtype=torch.float32).T, strict=True))


@every_port
def test_each_step_is_gymnasiums(name):
    port = port_of(name)
    before, actions, obs, rewards, terminated = gymnasiums_steps(name)
    if "Pendulum" in name:  # Gymnasium's counts whole turns
        before[:, 0] = np.angle(np.exp(1j * before[:, 0]))
    rng = Rng.from_seeds(range(len(obs)), 1)
    state, our_rewards, ours_ended = port.step(as_state(port, before), torch.tensor(actions), rng)
    close = {**CLOSE, "atol": 5e-5} if "Acrobot" in name else CLOSE  # it spins at up to 28 rad/s
    np.testing.assert_allclose(port.observe(state), obs, **close)
    np.testing.assert_allclose(our_rewards, rewards, **CLOSE)
    np.testing.assert_array_equal(ours_ended, terminated)
    assert terminated.any() != ("Pendulum" in name)
    if "Pendulum" in name:
        assert abs(obs[:, 2]).max() == 8


@every_port
def test_states_at_the_limits_step_as_gymnasiums(name):
    port, env = port_of(name), gym.make(PORTS[name]).unwrapped
    limits = {"Pole": [2.4, 3, 0.2, 3], "Pend": [3.14, 8], "Acro": [3.14, 3.14, 9, 14]}
    high = next((x for key, x in limits.items() if key in name), None)
    low, high = ([-1.2, -0.07], [0.6, 0.07]) if high is None else (np.negative(high), high)
    states = np.random.default_rng(0).uniform(low, high, (300, len(high))).astype(np.float32)
    states[0] = low
    env.action_space.seed(0)
    actions, theirs = np.array([env.action_space.sample() for _ in states]), []
    for state, action in zip(states, actions, strict=True):
        env.reset(seed=0)
        env.state = state.astype(np.float64)
        theirs.append(env.step(action)[:3])
    obs, rewards, terminated = map(np.array, zip(*theirs, strict=True))
    after, *ours = port.step(as_state(port, states), torch.tensor(actions), None)
    np.testing.assert_allclose(port.observe(after), obs, atol=2e-3 if "Acro" in name else 1e-5)
    np.testing.assert_allclose(ours[0], rewards, **CLOSE)
    np.testing.assert_array_equal(ours[1], terminated)
    assert "Mountain" not in name or (obs == np.float32([-1.2, 0])).all(1).any()  # at the wall


@every_port
def test_spaces_and_starts_are_gymnasiums(name):
    port, env, count = port_of(name), gym.make(PORTS[name]), 4000
    assert (port.observation_space, port.action_space) == (env.observation_space, env.action_space)
    assert port.max_steps == env.spec.max_episode_steps
    env.reset(seed=0)
    theirs = np.array([env.reset() and env.unwrapped.state for _ in range(count)])
    ours = torch.stack([*port.reset(Rng.from_seeds(range(count))).values()], 1).numpy()
    shares, width = np.linspace(0, 1, 11), np.ptp(theirs, axis=0)
    gaps = abs(np.quantile(ours, shares, axis=0) - np.quantile(theirs, shares, axis=0))
    assert (gaps <= 0.04 * width).all() and (gaps[[0, -1]] <= 0.003 * width).all()
    varied = ours[:, width > 0]
    assert abs(np.corrcoef(varied.T) - np.eye(varied.shape[1])).max() < 0.06


@every_port
def test_an_episode_by_its_id_follows_gymnasiums_to_its_end(name):
    """Under gentle play, where errors of rounding do not grow."""
    port, env = port_of(name), gym.make(PORTS[name])
    action = 1 if isinstance(env.action_space, gym.spaces.Discrete) else np.float32([0.1])
    start = port.reset(Rng.from_seeds([3]))
    env.reset(seed=0)
    env.unwrapped.state = np.array([float(x) for x in start.values()])
    rewards, over = [], False
    while not over:
        _, reward, terminated, truncated, _ = env.step(action)
        rewards.append(reward)
        over = terminated or truncated
    assert truncated != ("Pole" in name)
    (episode,) = canter.evaluate(lambda obs: action, name, seeds=[3]).episodes
    assert episode.length == len(rewards)
    assert episode.total_reward == pytest.approx(sum(rewards), rel=1e-3)


def test_a_port_has_its_originals_presets_and_is_listed(capsys, notices):
    assert main(["envs"]) == 0
    listed = capsys.readouterr().out
    for name, original in PORTS.items():
        assert name in listed and "gymnasium" in gym.spec(original).entry_point
        assert canter.preset("ppo", name) == canter.preset("ppo", original) != canter.PPO()
        assert run_defaults("ppo", name) == run_defaults("ppo", original)
    assert canter.preset("dqn", "canter/CartPole") == canter.preset("dqn", "CartPole-v1")
    assert canter.preset("trpo", "canter/Acrobot-v1") == canter.TRPO() and not notices
    with pytest.raises(canter.UsageError, match="Did you mean 'canter/CartPole-v1'"):
        canter.make_envs("canter/Cartpole-v0")
