"""Each kind of memory, against PyTorch's own or a formula."""

import pytest
import torch
from torch import nn

from canter.core.batches import Window
from canter.nets.cells import built_in
from canter.nets.memory import states_after
from canter.nets.prepared import History


def outputs(cell, inputs):
    """Step by step, from a fresh state. Both are [time, batch, ...]."""
    state, found = torch.zeros(inputs.shape[1], cell.state_size), []
    for row in inputs:
        state = cell.advance(cell.drive(row), state)
        found.append(cell.read(state))
    return torch.stack(found)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_the_cell_is_pytorchs_and_restarts_with_each_episode(kind):
    torch.manual_seed(0)
    cell, reference = built_in(kind, 3, 4, 0), getattr(nn, kind.upper())(3, 4)
    for ours, theirs in ((cell.from_input, "ih"), (cell.from_state, "hh")):
        ours.weight, ours.bias = (
            getattr(reference, f"{x}_{theirs}_l0") for x in ("weight", "bias")
        )
    inputs, stored = torch.randn(8, 3, requires_grad=True), torch.randn(1, cell.state_size)
    first, live = torch.arange(8)[:, None] == 5, torch.tensor([0, 1, 1, 0, 1, 1, 1, 1])[:, None] > 0
    window = Window((), None, None, first, live, burn_in=2)
    states = states_after(cell, inputs[2:], inputs, History(stored, window=window, steps=6))
    start = stored.chunk(2, 1) if kind == "lstm" else stored
    expected = torch.cat([reference(inputs[[1, 2, 4]], start)[0], reference(inputs[5:])[0]])
    torch.testing.assert_close(cell.read(states)[live[2:, 0]], expected[1:])
    reached = torch.autograd.grad(states[2].sum(), inputs)[0].any(1)
    assert reached.nonzero().flatten().tolist() == [2, 4]  # not the burn-in, nor a pause


def test_a_mingrus_state_is_a_weighted_sum_of_what_was_written():
    torch.manual_seed(0)
    cell, inputs = built_in("mingru", 3, 4, 0), torch.randn(6, 2, 3)
    logit, candidate = cell.gates(cell.embedding(inputs).relu()).chunk(2, 2)
    keep = logit.sigmoid()
    terms = [keep[t + 1 :].prod(0) * (1 - keep[t]).sqrt() * candidate[t] for t in range(6)]
    torch.testing.assert_close(outputs(cell, inputs)[-1], sum(terms).tanh())


def test_a_transformer_is_causal_attention_over_its_window():
    torch.manual_seed(0)
    cell, inputs = built_in("transformer", 3, 8, 4), torch.randn(7, 2, 3)
    tokens = cell.embedding(inputs).transpose(0, 1)
    normed, age = cell.norm(tokens), torch.arange(7)[:, None] - torch.arange(7)
    query, key, by_age = (
        x.unflatten(2, (4, -1)).transpose(1, 2)
        for x in (cell.query(normed), tokens, cell.by_age(normed))
    )
    bias = by_age.gather(3, age.clamp(0, 3).expand(2, 4, -1, -1))
    bias = bias.where((age >= 0) & (age < 4), -torch.inf)
    attended = nn.functional.scaled_dot_product_attention(query, key, key, bias)
    mixed = tokens + cell.output(attended.transpose(1, 2).flatten(2))
    torch.testing.assert_close(outputs(cell, inputs), (mixed + cell.mlp(mixed)).transpose(0, 1))
