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
