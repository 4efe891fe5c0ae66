"""The projection, the quantile loss and the solver, each beside a plain version."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.ops.atoms import midpoints, project
from canter.ops.losses import quantile_huber
from canter.ops.solvers import conjugate_gradient


@settings(max_examples=40)
@given(st.integers(2, 9), st.sampled_from([0, 0.5, 0.9, 1]), st.integers(-8, 8), st.integers(0, 9))
def test_the_projection_matches_the_papers_equation(count, discount, half_reward, seed):
    """Half-integer rewards land exactly on atoms, between them, and beyond both ends."""
    support = np.linspace(-2, 2, count)
    probs, values = (
        np.random.default_rng(seed).dirichlet(np.ones(count)),
        half_reward / 2 + discount * support,
    )
    gap = support[1] - support[0]
    expected = [
        sum(
            p * max(1 - abs(np.clip(v, -2, 2) - atom) / gap, 0)
            for p, v in zip(probs, values, strict=True)
        )
        for atom in support
    ]
    found = project(torch.tensor(values[None]).float(), torch.tensor(probs[None]).float(), -2, 2)[0]
    assert found.tolist() == pytest.approx(expected, abs=1e-5)
    assert float(found.sum()) == pytest.approx(1)


@pytest.mark.parametrize("drawn", [False, True])
def test_the_quantile_loss_and_its_gradient_match_plain_loops(drawn):
    torch.manual_seed(0)
    quantiles, targets = (2 * torch.randn(2, 3, 4)).requires_grad_(), 2 * torch.randn(3, 5)
    levels = torch.rand(3, 4) if drawn else midpoints(4)
    naive = torch.zeros(2, 3, 4)
    for member, row, k, target in np.ndindex(2, 3, 4, 5):
        u = targets[row, target] - quantiles[member, row, k]
        size = u**2 / 2 if abs(u) <= 1 else abs(u) - 0.5
        level = levels[row, k] if drawn else (2 * k + 1) / 8
        naive[member, row, k] += abs(level - float(u < 0)) * size / 5
    ours = quantile_huber(quantiles, levels, targets)
    torch.testing.assert_close(ours, naive)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), quantiles) for x in (ours, naive)))


def test_the_quantile_loss_is_least_at_the_quantiles():
    targets, guesses = torch.linspace(0, 1000, 1001)[None], torch.linspace(0, 1000, 41)
    losses = quantile_huber(guesses[:, None, None].expand(-1, 1, 4), midpoints(4), targets)
    assert guesses[losses[:, 0].argmin(0)].tolist() == [125, 375, 625, 875]


@settings(max_examples=20)
@given(st.integers(1, 8), st.integers(0, 99), st.sampled_from([0, 1e-6, 1]))
def test_conjugate_gradient_solves_in_as_many_steps_as_unknowns(size, seed, scale):
    rng = np.random.default_rng(seed)
    root, b = (
        torch.tensor(rng.normal(size=(size, size))),
        scale * torch.tensor(rng.normal(size=size)),
    )
    matrix = root @ root.T + torch.eye(size)
    for iterations in (size, 50):
        found = conjugate_gradient(lambda x: matrix @ x, b, iterations)
        torch.testing.assert_close(found, torch.linalg.solve(matrix, b), rtol=0, atol=1e-5 * scale)
