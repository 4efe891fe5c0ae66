"""Where kernels add in no fixed order, as on a GPU, a graph is still compared with its code."""

import time

import pytest
import torch
from torch import nn

from canter.engine import Engine
from canter.engine.trace import capture
from canter.engine.trace.agreement import within_noise

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def jitter(x):
    """Rounds in another way each time, by the last digits of a clock."""
    return x * (1 + 1e-7 * (time.perf_counter_ns() % 31))


_library = torch.library.Library("canter_tests", "DEF")
_library.define("jitter(Tensor x) -> Tensor")
_library.impl("jitter", jitter, "CompositeExplicitAutograd")


def unseen(x):
    """Like a kernel of an extension, which a recording does not see."""
    with torch._C._DisableTorchDispatch():
        return x.mul_(1.05)


class Summing(nn.Module):
    def __init__(self, kernel, engine):
        super().__init__()
        self.engine, self.kernel = engine, kernel
        self.register_buffer("total", torch.ones(4))
        self.step = engine.update(self._step)

    def _step(self, x):
        self.total.add_(self.kernel(x + 1))


def backend_with(kernel, device):
    learner = Engine(device=device, compile="traced").build(Summing, kernel)
    learner.step(torch.arange(4.0))
    return learner.engine.backend


@pytest.fixture
def in_no_fixed_order(monkeypatch):
    monkeypatch.setattr(capture, "EXACT_ON", ())


@pytest.mark.parametrize("device", DEVICES)
def test_a_graph_that_lacks_a_kernel_is_not_used(device, in_no_fixed_order, notices):
    assert backend_with(unseen, device) == "eager"
    assert "does not give the same result" in notices[0]


@pytest.mark.parametrize("device", DEVICES)
def test_rounding_is_allowed_for(device, in_no_fixed_order, notices):
    assert (backend_with(torch.ops.canter_tests.jitter.default, device), notices) == ("traced", [])


@pytest.mark.parametrize(
    ("before", "eager", "again", "replayed", "agrees"),
    [
        (0.0, 1.0, 1.0, 1.0005, True),
        (0.0, 1.0, 1.0, 1.002, False),
        (100.0, 100.01, 100.01, 100.0, False),  # a small step on large weights was left out
        (0.0, 1.0, 1.01, 0.95, True),
        (0.0, 1.0, 1.01, 0.8, False),
        (0.0, 1.0, 1.0, float("nan"), False),
        (0.0, float("nan"), float("nan"), float("nan"), True),
        (0, 10**6, 10**6, 10**6 + 1, False),
    ],
)
def test_the_tolerance(before, eager, again, replayed, agrees):
    assert within_noise(*([torch.tensor([x])] for x in (before, eager, again, replayed))) == agrees
