import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from probes import QUIET, BySeed, Chain, assert_same_bits, inputs, small

import canter


def test_the_loop_by_hand_learns():
    with canter.make_envs("CartPole-v1", n_envs=16, seed=0) as envs:
        learner = canter.REINFORCE(lr=1e-2).build(envs.spec, seed=0)
        buffer = canter.RolloutBuffer(envs.spec)
        collector = canter.Collector(learner.policy, envs, buffer)
        returns = []
        for _ in range(10):
            returns.append(collector.collect(steps=2000).mean)
            learner.update(buffer)
            buffer.clear()
    assert returns[-1] > 2 * returns[0]


def test_steps_round_up_and_episodes_run_on_with_no_buffer():
    with canter.make_envs(lambda: Chain(spaces.Discrete(2), 3), 4) as envs:
        policy = canter.PPO().build(envs.spec).policy
        collector = canter.Collector(policy, envs)
        first, second = collector.collect(steps=5), collector.collect(steps=4, random=True)
        assert (first.steps, len(first.returns), second.returns.tolist()) == (8, 0, [3] * 4)
        collector.collect(steps=8)
        collector.reset()
        assert (len(collector.collect(steps=8).returns), policy.clock.step) == (0, 0)
        with pytest.raises(canter.UsageError, match="one of them"):
            collector.collect(steps=1, episodes=1)


def test_episodes_are_exact_in_number_and_short_ones_are_not_favoured():
    with canter.make_envs(BySeed, 8) as envs:
        stats = canter.Collector(canter.PPO().build(envs.spec).policy, envs).collect(episodes=203)
    assert len(stats.returns) == 203
    assert stats.info["is_success"].mean() == pytest.approx(0.5, abs=0.1)


def test_rounds_of_any_length_need_few_graphs(notices):
    with canter.make_envs("CartPole-v1", 2) as envs:
        learner, buffer = canter.REINFORCE().build(envs.spec), canter.RolloutBuffer(envs.spec)
        collector = canter.Collector(learner.policy, envs, buffer)
        for _ in range(25):
            collector.collect(episodes=3)
            learner.update(buffer)
            buffer.clear()
    assert (learner.engine.backend, notices) == ("traced", [])


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_trainer_by_hand_is_what_train_runs(name, tmp_path):
    with canter.make_envs("CartPole-v1", 2, seed=5) as envs:
        learner = small(name).build(envs.spec, seed=5)
        kinds = {
            "ppo": (canter.OnPolicyTrainer, canter.RolloutBuffer),
            "dqn": (canter.OffPolicyTrainer, canter.ReplayBuffer),
        }
        collector = canter.Collector(learner.policy, envs, kinds[name][1](envs.spec))
        trainer = kinds[name][0](
            learner,
            collector,
            steps=256,
            eval_env="CartPole-v1",
            eval_every=128,
            out=tmp_path,
            progress=False,
        )
        assert [(each.step, each.score.step) for each in trainer] == [(128, 128), (256, 256)]
    run = canter.train(small(name), "CartPole-v1", steps=256, seed=5, n_envs=2, **QUIET)
    assert_same_bits(run.learner, learner)
    assert_same_bits(run.policy, canter.load(tmp_path))


def test_leaving_a_trainer_early_stops_it_and_it_can_go_on():
    data = inputs("bc")["data"]
    learner = small("bc").build(data.spec)
    trainer = canter.OfflineTrainer(learner, data, steps=50, progress=False)
    intervals = iter(trainer)
    assert np.isfinite(next(intervals).metrics["loss/actor"])
    intervals.close()
    assert (trainer.status, trainer.step) == ("stopped", 5)
    assert (trainer.run().status, learner.engine.updates) == ("finished", 50)


@pytest.mark.parametrize(
    ("name", "env", "n_envs", "backend"),
    [
        ("dqn", "CartPole-v1", 1, "traced"),
        ("ppo", "CartPole-v1", 3, "traced"),
        ("sac", "Pendulum-v1", 2, "traced"),
        ("ppo", "Pendulum-v1", 2, "inductor"),  # whose graph scales and clips the action too
    ],
)
def test_collecting_stores_what_stepping_gymnasium_by_hand_gives(name, env, n_envs, backend):
    """In one call the graph is fed directly, and in many each step goes the long way."""
    limit, stored = {"max_episode_steps": 12}, []
    for calls in (1, 40):
        with canter.make_envs(env, n_envs, workers=0, env_kwargs=limit) as envs:
            policy = small(name).build(envs.spec, steps=500, compile=backend).policy
            buffer = canter.ReplayBuffer(envs.spec, 500)
            collector = canter.Collector(policy, envs, buffer)
            scores = [collector.collect(40 * n_envs // calls) for _ in range(calls)]
            stored.append(buffer.state_dict()["rows"]["replay"])
    np.testing.assert_equal(*stored)
    episode = next(x for score in scores for x in score.episodes if x.env == 0)
    rows = {column: x[::n_envs][: episode.length] for column, x in stored[0].items()}
    alone, total = gym.make(env, **limit), 0.0
    obs, _ = alone.reset(seed=episode.seed)
    for row, action in enumerate(policy.layout.decode(rows["action"])[0]):
        assert np.array_equal(obs, rows["obs0"][row]) and rows["first"][row] == (row == 0)
        obs, reward, terminated, truncated, _ = alone.step(action)
        assert np.array_equal(obs, rows["next_obs0"][row])
        assert (np.float32(reward), terminated) == (rows["reward"][row], rows["terminated"][row])
        total += reward
    assert (terminated or truncated) and total == episode.total_reward


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        (lambda obs: (obs * np.nan, 0.0), "observation holds NaN"),
        (lambda obs: (obs[:1], 0.0), "observation has shape"),
        (lambda obs: (obs, np.inf), "reward holds inf"),
    ],
)
def test_a_bad_value_in_the_midst_of_collecting_is_named_and_not_stored(size, replaced, message):
    class Spoils(gym.Env):
        observation_space, action_space, steps = spaces.Box(0, 1, (size,)), spaces.Discrete(2), 0

        def reset(self, *, seed=None, options=None):
            return np.ones(size, np.float32), {}

        def step(self, action):
            self.steps += 1
            obs = np.ones(size, np.float32)
            return *(replaced(obs) if self.steps == 5 else (obs, 0.0)), False, False, {}

    with canter.make_envs(Spoils) as envs:
        buffer = canter.ReplayBuffer(envs.spec, 50)
        policy = small("dqn").build(envs.spec, steps=50, compile=False).policy
        with pytest.raises(canter.EnvError, match=f"env 0, step 5 .*{message}"):
            canter.Collector(policy, envs, buffer).collect(20)
    assert len(buffer) == policy.clock.step == 4
