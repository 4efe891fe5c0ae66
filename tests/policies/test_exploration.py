import numpy as np
import pytest
from gymnasium import spaces
from probes import QUIET, Bandit, small

import canter
from canter.core.schedules import Clock
from canter.policies.exploration import (
    STEPS_AHEAD,
    EpsilonGreedy,
    Exploration,
    NoiseAhead,
    Sampling,
)


@pytest.mark.parametrize(("process", "slope"), [("gaussian", 0), ("pink", -1), ("ou", -2)])
def test_each_process_is_standard_normal_with_its_own_spectrum(process, slope):
    normals, rng = Exploration(100, 2, process, theta=0.004), np.random.default_rng(0)
    drawn = np.array([normals.draw(rng, Clock()).ravel() for _ in range(1024)])
    assert [drawn[0].std(), drawn[-1].std(), drawn.std()] == pytest.approx([1, 1, 1], abs=0.15)
    power, band = (np.abs(np.fft.rfft(drawn, axis=0)) ** 2).mean(1), np.arange(4, 200)
    assert np.polyfit(np.log(band), np.log(power[band]), 1)[0] == pytest.approx(slope, abs=0.15)


def test_an_episode_does_not_inherit_the_noise_of_the_last():
    normals, rng = Exploration(2, 2000, "ou", theta=0.1), np.random.default_rng(0)
    before = normals.draw(rng, Clock())
    normals.restart(0)
    after = normals.draw(rng, Clock())
    kept = [np.corrcoef(*pair)[0, 1] for pair in zip(before, after, strict=True)]
    assert kept == pytest.approx([0, 0.9], abs=0.06)


@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.parametrize(
    ("process", "correlation"), [("gaussian", 0), ("ou", 0.85), ("pink", 0.68)]
)
def test_the_actions_that_reach_the_env_are_correlated(name, process, correlation):
    taken, env = [], Bandit(spaces.Box(-1, 1, (1,)), None)
    env.move = lambda action: (taken.append(action[0]), env.shown[0], 0.0, False, False, {})[1:]
    steps = 3000 if process == "pink" else 1000  # its slowest part lasts hundreds of steps
    waiting = (
        {"rollout_steps": steps} if name == "ppo" else {"random_steps": 0, "learning_starts": 10**6}
    )
    options = small(name, noise_process=process, **waiting)
    canter.train(options, lambda: env, steps=steps, n_envs=1, **QUIET)
    assert np.corrcoef(taken[:-1], taken[1:])[0, 1] == pytest.approx(correlation, abs=0.12)


@pytest.mark.parametrize(
    ("normals", "gumbels", "process"),
    [(3, 0, "gaussian"), (0, 3, "gaussian"), (1, 2, "gaussian"), (3, 0, "ou")],
)
def test_noise_is_drawn_ahead_exactly_where_that_changes_no_number(normals, gumbels, process):
    """With an odd count of 32-bit draws, half of one of the generator's words is left over."""
    single, exploration = (Sampling(1, normals, gumbels, process, 0.15) for _ in range(2))
    ahead, (ours, theirs) = NoiseAhead(exploration), map(np.random.default_rng, (0, 0))
    same = []
    for steps in (1, 0, STEPS_AHEAD, 2 * STEPS_AHEAD + 3):
        for _ in range(steps):
            found, expected = ahead.draw(ours, Clock()), single.draw(theirs, Clock())
            same.append(found.dtype == expected.dtype and np.array_equal(found, expected))
        ahead.rewind(ours)
        same.append(ours.bit_generator.state == theirs.bit_generator.state)
        same.append(ours.integers(5) == theirs.integers(5))
    assert all(same) == exploration.draws_ahead


@pytest.mark.parametrize("n_envs", [1, 3])
def test_an_env_explores_when_its_uniform_draw_is_below_epsilon(n_envs):
    greedy, (ours, theirs) = EpsilonGreedy(n_envs, 2, 0.3), map(np.random.default_rng, (0, 0))
    for _ in range(50):
        expected = [1 + theirs.random(2) if x < 0.3 else [0, 0] for x in theirs.random(n_envs)]
        assert greedy.draw(ours, Clock()).tolist() == np.float32(expected).tolist()
