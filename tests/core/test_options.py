import dataclasses

import numpy as np
import pytest

import canter
from canter import Linear, UsageError
from canter.core.numbers import parse_count
from canter.core.seeds import HELD_OUT_SEEDS, SELECTION_SEEDS, episode_seed, stream


@pytest.mark.parametrize(
    "text", ["1e6", "1_000_000", "1M", "1m", "1000k", " 1 M", 1e6, np.int64(10**6)]
)
def test_a_million_as_people_write_it(text):
    assert parse_count(text) == 1_000_000


@pytest.mark.parametrize(
    "text", ["1.5", "", "many", "1,000", "inf", "nan", "1e999999999", True, None]
)
def test_what_is_no_count_is_refused(text):
    with pytest.raises(ValueError):
        parse_count(text)


def test_a_schedule_spans_the_budget_or_its_own_length():
    assert [Linear(4, 0).at(step, 100) for step in (0, 25, 100, 200)] == [4, 3, 0, 0]
    assert [Linear(1, 3, steps=10).at(step, 100) for step in (0, 5, 50)] == [1, 2, 3]
    with pytest.raises(UsageError, match="steps="):
        Linear(1, 0).at(5)


@pytest.mark.parametrize(
    "text", ["1:0.05:10k", "Linear(1, 0.05, steps=10_000)", "linear(1,5e-2,1e4)"]
)
def test_a_schedule_as_text(text):
    schedule = canter.DQN(epsilon=text).epsilon
    assert schedule == Linear(1, 0.05, 10_000) == Linear.parse(str(schedule))


def test_options_are_converted_and_frozen():
    ppo = canter.PPO(hidden=[32, 16], rollout_steps=1e3, activation="ReLU", target_kl="none")
    assert (ppo.hidden, ppo.rollout_steps, ppo.activation, ppo.target_kl) == (
        (32, 16),
        1000,
        "relu",
        None,
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        ppo.lr = 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"learning_rate": 0.9}, "Did you mean 'lr'"),
        ({"gamma": 1.5}, "gamma must be at most 1"),
        ({"lr": -1}, "lr must be at least 0"),
        ({"lr": float("nan")}, "lr must be a number"),
        ({"lr": Linear(1e-3, -1)}, "lr must be at least 0"),
        ({"clip": 0}, "clip must be above 0"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 6.5}, "whole number"),
        ({"hidden": (64, 0)}, "hidden must be at least 1"),
        ({"activation": "rleu"}, "Did you mean 'relu'"),
        ({"dual_clip": 1}, "above 1"),
        ({"normalize_obs": "maybe"}, "true or false"),
    ],
)
def test_a_bad_option_gets_one_line(given, message):
    with pytest.raises(UsageError, match=message) as caught:
        canter.PPO(**given)
    assert "\n" not in str(caught.value)


def test_neighbouring_seeds_share_no_stream_and_training_never_sees_evaluation_seeds():
    assert len({stream(seed, name).integers(2**62) for seed in range(20) for name in "abc"}) == 60
    seeds = {episode_seed(seed, env, k) for seed in range(5) for env in range(5) for k in range(40)}
    assert len(seeds) == 1000
    assert max(seeds) < SELECTION_SEEDS[0] <= SELECTION_SEEDS[-1] < HELD_OUT_SEEDS[0]
