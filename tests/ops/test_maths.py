import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.ops.losses import clipped_squared_error, clipped_surrogate, huber, standardize
from canter.ops.returns import generalized_advantages, n_step_return, n_step_rows, running_returns

T = torch.tensor


@settings(max_examples=40)
@given(st.integers(1, 40), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_advantages_and_running_returns_match_plain_loops(length, gamma, lam, seed):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, length, 2))
    terminated, truncated, first = rng.random((3, length, 2)) < 0.15
    expected, carried = np.zeros((length, 2)), np.zeros(2)
    for t in reversed(range(length)):
        carried = np.where(terminated[t] | truncated[t], 0, carried)
        bootstrap = np.where(terminated[t], 0, next_value[t])
        expected[t] = carried = reward[t] + gamma * bootstrap - value[t] + gamma * lam * carried
    arrays = map(T, (reward, value, next_value, terminated, truncated))
    np.testing.assert_allclose(generalized_advantages(*arrays, gamma, lam), expected, atol=1e-5)

    carried = np.array([1.0, -2.0])
    ours = running_returns(T(reward), T(first), T(carried), gamma)
    for t in range(length):
        carried = reward[t] + gamma * np.where(first[t], 0, carried)
        np.testing.assert_allclose(ours[t], carried, atol=1e-9)


def test_an_n_step_return_stops_at_the_first_break():
    follows = T([[True, True], [True, False], [False, True]])
    counted = n_step_rows(follows, torch.ones(3, 3, dtype=bool), 3)
    found = n_step_return(T([[1.0, 2, 4]] * 3), counted, 0.5)
    assert [x.tolist() for x in found] == [[3, 2, 1], [0.125, 0.25, 0.5], [2, 1, 0]]


def test_the_surrogate_by_hand():
    ratio, advantage = T([0.5, 1.5, 0.5, 1.5, 9.0]), T([1.0, 1, -1, -1, -1])
    assert clipped_surrogate(ratio, advantage, 0.25).tolist() == [-0.5, -1.25, 0.75, 1.5, 9]
    assert clipped_surrogate(ratio, advantage, 0.25, 3).tolist() == [-0.5, -1.25, 0.75, 1.5, 3]


def test_value_losses_by_hand():
    value, target, old = T([2.0, 2.0]), T([3.0, 0.0]), T([0.0, 0.0])
    assert clipped_squared_error(value, target, old, None).tolist() == [1, 4]
    assert clipped_squared_error(value, target, old, 1.0).tolist() == [4, 4]
    assert huber(T([0.5, -3.0])).tolist() == [0.125, 2.5]


def test_padding_has_no_say_in_standardising():
    assert standardize(T([1.0, 3, 99]), T([0.5, 0.5, 0]))[:2].tolist() == pytest.approx([-1, 1])
