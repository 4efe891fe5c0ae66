"""A scan gives what a Python loop gives, from a graph that holds one step."""

import pytest
import torch
from torch import nn

from canter.engine import Engine
from canter.engine.scan import scan


def looped(step, state, *inputs, burn_in=0):
    states = []
    for t, row in enumerate(zip(*inputs, strict=True)):
        state = step(state, *row)
        states.append(state := state.detach() if t < burn_in else state)
    return torch.stack(states[burn_in:])


def problem(length, seed=0):
    torch.manual_seed(seed)
    cell, inputs = nn.GRUCell(3, 4).double(), torch.randn(length, 2, 3).double().requires_grad_()
    given = torch.randn(2, 4).double(), inputs, torch.rand(length, 2, 1) < 0.8
    return (lambda state, x, kept: cell(x, state * kept)), given, [*cell.parameters(), inputs]


@pytest.mark.parametrize(("length", "burn_in"), [(1, 0), (2, 1), (9, 0), (9, 4)])
def test_states_and_gradients_are_those_of_a_loop(length, burn_in):
    step, given, wanted = problem(length, seed=burn_in)
    ours, theirs = (each(step, *given, burn_in=burn_in) for each in (scan, looped))
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(x, wanted, weights) for x in (ours, theirs)))
    with torch.no_grad():
        torch.testing.assert_close(scan(step, *given, burn_in=burn_in), theirs)


def test_the_curvature_of_a_divergence_is_that_of_a_loop():
    step, given, (weight, *_) = problem(7)
    vector, products = torch.randn_like(weight), []
    for each in (scan, looped):
        logits = each(step, *given).log_softmax(2)
        kl = (logits.detach().exp() * (logits.detach() - logits)).sum()
        (slope,) = torch.autograd.grad(kl, weight, create_graph=True)
        products += torch.autograd.grad(slope, weight, vector)
    torch.testing.assert_close(*products)
    assert products[0].abs().max() > 0.01


class Learner(nn.Module):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.cell = engine, nn.GRUCell(3, 8)
        self.optimizer = engine.optimizer(self.cell, lr=0.1, method="sgd")
        self.step = engine.update(self.descend)

    def descend(self, inputs):
        start = inputs.new_zeros(inputs.shape[1], 8)
        loss = scan(lambda state, x: self.cell(x, state), start, inputs, burn_in=1)[-1].sum()
        self.optimizer.minimize(loss)
        return {"loss": loss}


def trained(backend, length):
    learner = Engine(compile=backend).build(Learner)
    for seed in range(3):
        learner.step(torch.randn(length, 4, 3, generator=torch.Generator().manual_seed(seed)))
    assert learner.engine.backend == backend
    return learner


def test_the_graph_does_not_grow_with_the_length_and_has_the_bits_of_eager():
    short, long = trained("traced", 3), trained("traced", 40)
    graphs = [next(iter(x.step._variants.values())).program for x in (short, long)]
    assert len(graphs[0].calls) == len(graphs[1].calls)
    assert torch.equal(long.optimizer.flat, trained("eager", 40).optimizer.flat)


@pytest.mark.slow
def test_it_compiles_whole(libraries):
    torch.testing.assert_close(*(trained(x, 40).optimizer.flat for x in ("inductor", "eager")))
    assert libraries == [[]] * 5  # before, in, between, in and after its two loops
