"""Results kept in buffers, and work done once, give the bits of the code as it is written."""

import random
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from canter.engine.trace.planning import MAX_BUFFER, WRITERS, allocate
from canter.engine.trace.program import Program
from canter.engine.trace.recording import Undo, aten, record

ROWS = torch.tensor([3, 0, 3, 1, 2, 5])


def written_through_a_view(x, y):
    total = torch.zeros_like(x)
    total[0] += y[1]
    return total


def changed_after_it_is_read(x, y):
    first = x * y
    before = first + 1
    first.t().mul_(3)
    return before - first


# Each takes two square matrices and gives one.
STEPS = [
    lambda x, y: x.t(),
    lambda x, y: x[:1].expand_as(y),
    lambda x, y: x.t().reshape(-1).view_as(y),
    lambda x, y: aten._unsafe_view(x * y + x, [6, 6]) if x.is_contiguous() else x,
    lambda x, y: x.tanh() @ y.sigmoid(),
    lambda x, y: torch.addmm(y[0], x.tanh(), y.tanh(), alpha=0.5),
    lambda x, y: x.sub(y, alpha=2) / (y.abs().sqrt() + 1),
    lambda x, y: (-x).clamp(max=2).exp() * (y.pow(2) + 1).log().clamp(max=3),
    lambda x, y: x.clamp(y - 1, y + 1) * (y.abs() + 1).reciprocal(),
    lambda x, y: torch.where(torch.logical_and(x > y, x <= 1), x, 0.5) + (x == y) + (x < y),
    lambda x, y: x * (x >= y) + y * (x <= y) + (x > 0) + (x >= 0.5) * 0.25 - (y < 0) * 1,
    lambda x, y: torch.maximum(x, y) - torch.minimum(x, y),
    lambda x, y: x - x.sum(0, keepdim=True) / 6 + y.sum() / 36 + (y > 0).sum(1) / 6,
    lambda x, y: x.index_select(0, ROWS) + y.gather(1, x.argmax(1, keepdim=True)),
    lambda x, y: torch.cat([x[:2], y[2:]]) + torch.stack(y.unbind(1)),
    lambda x, y: aten.tanh_backward(x, y.tanh()) + aten.threshold_backward(y, x, 0),
    lambda x, y: (x.double() * y + 0.1).float(),
    lambda x, y: x + torch.ones_like(y) * x.new_ones(()) + torch.full((6,), 0.5),
    written_through_a_view,
    changed_after_it_is_read,
]


def random_function(seed, inputs, output):
    def function():
        rng, made = random.Random(seed), list(inputs)
        for step in rng.sample(STEPS, len(STEPS)):
            made.append(step(rng.choice(made), rng.choice(made)))
        output.copy_(torch.stack(rng.sample(made, len(output))))

    return function


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_gives_the_bits_of_eager_on_new_inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    inputs, output = torch.randn(2, 6, 6, generator=generator), torch.zeros(8, 6, 6)
    function = random_function(seed, inputs, output)
    traced = Program(record(function, Undo())).bind()
    for _ in range(3):
        inputs.normal_(generator=generator)
        traced()
        replayed = output.clone()
        function()
        assert output.isfinite().all()
        assert torch.equal(replayed, output)


def test_those_programs_use_every_writer():
    graph = record(random_function(0, torch.ones(2, 6, 6), torch.zeros(8, 6, 6)), Undo())
    made = allocate(graph.calls, graph.inputs)
    assert {call.operator for call in made.each_time} >= set(WRITERS)


def test_a_chain_takes_turns_in_two_buffers_and_leaves_no_view_or_constant_to_a_call():
    x = torch.ones(6, 6)

    def chain():
        y = x
        for _ in range(10):
            y = y.t() * torch.ones(())
        x.copy_(y)

    graph = record(chain, Undo())
    made = allocate(graph.calls, graph.inputs)
    assert [call.operator for call in made.each_time] == [aten.mul.Tensor] * 10 + [
        aten.copy_.default
    ]
    assert len({buffer.data_ptr() for buffer in made.buffers.values()}) == 2


@pytest.mark.parametrize(("more", "buffers"), [(0, 1), (1, 0)])
def test_a_large_result_is_not_kept(more, buffers):
    x = torch.ones(MAX_BUFFER // 4 + more)
    graph = record(lambda: x.copy_(x + 1), Undo())
    assert len(allocate(graph.calls, graph.inputs).buffers) == buffers


class CountingLive(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made, self.most = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is aten.cos.default:
            self.made.append(weakref.ref(result.untyped_storage()))
            self.most = max(self.most, sum(each() is not None for each in self.made))
        return result


def test_recording_and_replaying_hold_no_more_large_results_than_the_code_does():
    x = torch.zeros(MAX_BUFFER // 2)

    def chain():
        y = x
        for _ in range(8):
            y = y.cos().view(2, -1).view(-1)
        x.copy_(y)

    with CountingLive() as recording:
        graph = record(chain, Undo())
    wanted, traced = x.clone(), Program(graph).bind()
    x.zero_()
    with CountingLive() as replaying:
        traced()
    assert torch.equal(x, wanted)
    assert (recording.most, replaying.most, len(replaying.made)) == (2, 2, 8)
