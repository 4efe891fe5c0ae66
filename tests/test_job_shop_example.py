from pathlib import Path

import numpy as np
import pytest

import canter

pytestmark = pytest.mark.extras


@pytest.fixture
def job_shop(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    import job_shop

    return job_shop


def test_the_model_is_the_same_whether_it_calls_or_is_called(job_shop):
    class Rule:
        def act(self, obs):
            return obs[:3].argmin()

        def observe(self, reward, obs, truncated):
            seen.append((obs.tolist(), reward, truncated))

    seen, env = [], job_shop.ShopEnv()
    job_shop.run_shift(Rule(), np.random.default_rng(5))
    obs, _ = env.reset(seed=5)
    for expected in seen:
        obs, reward, _, truncated, _ = env.step(Rule().act(obs))
        assert (obs.tolist(), reward, truncated) == expected
    assert truncated and len(seen) == job_shop.JOBS_IN_A_SHIFT


@pytest.mark.parametrize("late", [False, True])
def test_it_learns_to_beat_the_shortest_queue(job_shop, late):
    ppo = canter.PPO(rollout_steps=400, batch_size=100, lr=0.003, gamma=0.9)
    policy = job_shop.train_live(ppo, late, steps=6000)
    players = policy, lambda obs: obs[:3].argmin()
    ours, rule = (canter.evaluate(x, job_shop.ShopEnv, episodes=5).mean for x in players)
    assert ours > 0.7 * rule
