import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter.core.actions import ActionLayout, Legal
from canter.envs import to_space

MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=10),
    push=spaces.Box(2, 6, (2,), np.float64),
    flags=spaces.MultiBinary(2),
    count=spaces.Box(0, 9, (), np.int32),
)


def test_continuous_scalars_come_first_and_are_scaled():
    parts = [spaces.Discrete(3, start=10), spaces.Box(2, 6, (3,)), spaces.Box(0, 9, (), np.int32)]
    layout = ActionLayout(to_space(spaces.Tuple(parts)))
    decoded = layout.decode(np.float32([[-1, 0.5, 7, 0.1, 2]]))
    assert [leaf[0].tolist() for leaf in decoded] == [12, [2, 5, 6], 5]


@pytest.mark.parametrize("bound", ["clip", "tanh"])
def test_random_actions_lie_in_the_space_and_survive_a_round_trip(bound):
    layout = ActionLayout(to_space(MIXED), bound)
    action = layout.random(np.random.default_rng(0), 400)
    leaves = layout.decode(action)
    assert all(
        MIXED.contains(layout.space.unflatten([x[i, ...] for x in leaves])) for i in range(400)
    )
    push = layout.space.unflatten(leaves)["push"]
    assert np.histogram(push, 4, (2, 6))[0].min() > 160
    for ours, again, on_torch in zip(
        leaves,
        layout.decode(layout.encode(leaves)),
        layout.decode(torch.tensor(action)),
        strict=True,
    ):
        np.testing.assert_allclose(again, ours, atol=1e-5)
        np.testing.assert_allclose(on_torch.numpy(), ours, atol=1e-5)


def test_a_huge_bound_is_no_bound_and_a_single_bound_clips():
    huge = np.finfo(np.float32).max
    layout = ActionLayout(to_space(spaces.Box(np.float32([-huge, 0]), np.float32([huge, np.inf]))))
    assert layout.decode(np.float32([[-7, -7]]))[0].tolist() == [[-7, 0]]


@pytest.mark.parametrize(
    ("space", "is_quick"),
    [
        (spaces.Box(-1, 1, (3,)), True),
        (spaces.Box(-np.float32([0.4, 2, 1e-3]), np.float32([0.4, 2, 1e-3])), True),
        (spaces.Box(-np.inf, np.inf, (3,)), True),
        (spaces.Box(0, np.inf, (3,)), True),
        (spaces.Box(0, 0.7, (3,)), False),
        (spaces.Box(-0.4, 0.4, (3,), np.float64), False),
        (spaces.Box(-3, 3, (3,), np.int64), False),
        (spaces.Box(-1, 1, (3, 1)), False),
        (spaces.Discrete(5), True),
        (spaces.Discrete(5, start=2), False),
    ],
    ids=str,
)
def test_a_decoder_gives_the_bits_of_decode(space, is_quick):
    layout, rng = ActionLayout(to_space(space)), np.random.default_rng(0)
    action = layout.random(rng, 500) * np.float32(1.5 if layout.continuous else 1)
    (expected,), found = layout.decode(action), layout.decoder(500, layout.space)(action)
    assert (found[0].dtype, found[0].shape) == (expected.dtype, expected.shape)
    assert found[0].tobytes() == expected.tobytes()
    assert not np.shares_memory(found[0], action)
    assert isinstance(found, Legal) == is_quick and all(map(space.contains, found[0]))


def test_actions_for_another_space_are_left_for_the_envs_to_check():
    layout, narrower = ActionLayout(to_space(spaces.Box(-1, 1))), spaces.Box(-0.999999, 1)
    assert not isinstance(layout.decoder(1, to_space(narrower))(np.float32([[-1]])), Legal)
