"""Munchausen targets beside a naive version, and the fixed point that they are known to have."""

import pytest
import torch
from gymnasium import spaces
from naive import DISCRETE, B, batch_of, samples, shaken
from probes import Bandit, learn, small

import canter
from canter.algorithms.dqn import td_errors


@pytest.mark.parametrize("temperature", [0.03, 1.0, 1e-12])
def test_the_targets_are_those_of_a_naive_version(temperature):
    options = {"munchausen": 0.9, "munchausen_temperature": temperature, "normalize_obs": False}
    learner = shaken(small("dqn", **options), DISCRETE)
    action = torch.randint(4, (B, 1))
    masks = (torch.rand(2, B, 4) < 0.5).scatter(2, action.expand(2, -1, -1), True)
    batch = batch_of(action.float(), masks[1]).replace(mask=masks[0])
    _, q, error = td_errors(learner, batch, double=False)

    def soft_value(values):
        return temperature * (values.double() / temperature).logsumexp(0)

    for row, (obs, taken, reward, next_obs, discount) in enumerate(samples(batch)):
        now, later = (learner.target.network.body(x) for x in (obs, next_obs))
        gap = (now[int(taken)] - soft_value(now[masks[0, row]])).clamp(min=-1)
        wanted = reward + 0.9 * gap + discount * soft_value(later[masks[1, row]])
        assert (q - error)[row].item() == pytest.approx(wanted.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dqn", {}),
        ("qrdqn", {}),
        ("rainbow", {"noisy": False}),
        pytest.param("iqn", {}, marks=pytest.mark.slow),
    ],
)
def test_the_gap_between_actions_grows_by_one_over_one_minus_alpha(name, options):
    """Without the bonus the values would be 1 and 0.7 (Vieillard et al., 2020, theorem 2)."""
    options |= {"munchausen": 0.5, "normalize_reward": False, "lr": canter.Linear(2e-2, 0)}
    run = learn(name, lambda: Bandit(spaces.Discrete(2), lambda _, a: 1 - 0.3 * a), **options)
    values = [run.learner.value([0.0], mask=mask) for mask in ([1, 0], [0, 1])]
    assert values == pytest.approx([1, 1 - 0.3 / 0.5], abs=0.06)
