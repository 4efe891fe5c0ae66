import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter.core.actions import ActionLayout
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
