"""What only a GPU does. The arithmetic of its convolutions is also checked on the CPU."""

import gc
import warnings

import pytest
import torch
from probes import assert_same_bits, tensors
from torch import nn

import canter
from canter.engine import Engine
from canter.engine.cuda.convolutions import CONVOLUTIONS_AS_PRODUCTS
from canter.nets.convolutional import cnn

aten = torch.ops.aten
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding"),
    [
        (4, (8, 8), (4, 4), (0, 0)),
        (3, (3, 3), (1, 1), (1, 1)),
        (1, (3, 3), (2, 2), (1, 1)),
        (2, (5, 2), (2, 3), (2, 0)),
        (2, (1, 1), (2, 2), (0, 3)),
    ],
)
def test_products_give_a_convolution_and_its_gradients(
    device, layout, channels, kernel, stride, padding
):
    torch.manual_seed(0)
    x = torch.randn(6, channels, 13, 18, device=device).to(memory_format=layout)
    weight, bias = torch.randn(5, channels, *kernel).to(device), torch.randn(5).to(device)
    geometry = stride, padding, (1, 1), False, (0, 0), 1
    gradient = torch.randn_like(aten.convolution(x, weight, bias, *geometry))
    for operator, arguments in {
        aten.convolution.default: (x, weight, bias, *geometry),
        aten.convolution_backward.default: (gradient, x, weight, [5], *geometry, [True] * 3),
    }.items():
        found = CONVOLUTIONS_AS_PRODUCTS[operator](*arguments)
        wanted = operator(*(a.double() if torch.is_tensor(a) else a for a in arguments))
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-5, check_dtype=False)


def test_other_convolutions_are_left_alone():
    x, weight = torch.zeros(1, 2, 9, 9), torch.zeros(2, 2, 3, 3)
    rewrite = CONVOLUTIONS_AS_PRODUCTS[aten.convolution.default]
    for dilation, transposed, groups in [(2, False, 1), (1, True, 1), (1, False, 2)]:
        geometry = (1, 1), (0, 0), (dilation, dilation), transposed, (0, 0), groups
        assert rewrite(x, weight, None, *geometry) is NotImplemented


class Fit(nn.Module):
    def __init__(self, make, engine):
        super().__init__()
        self.engine, self.network = engine, make()
        self.optimizer = engine.optimizer(self.network, lr=0.01, method="sgd")
        self.step = engine.update(self._step)

    def _step(self, x):
        return {"norm": self.optimizer.minimize(-self.network(x).log_softmax(1)[:, 0].mean())}


def fitted(make, x, backend):
    learner = Engine(0, device="cuda", compile=backend).build(Fit, make)
    for _ in range(3):
        learner.step(x)
    assert learner.engine.backend == backend
    return learner


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(4, 84, 84), (1, 21, 30)])
def test_a_compiled_cnn_agrees_with_eager_and_repeats_in_silence(shape, layout, notices):
    torch.manual_seed(0)
    x = torch.rand(8, *shape)

    def make():
        network = cnn(*shape)
        network.register_forward_pre_hook(lambda _, args: args[0].to(memory_format=layout))
        return network

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        first, second, eager = (fitted(make, x, b) for b in ("inductor", "inductor", "eager"))
    assert ([str(each.message) for each in warned], notices) == ([], [])
    assert_same_bits(first, second)
    torch.testing.assert_close(tensors(first), tensors(eager), atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
def test_a_graph_outlives_those_that_shared_its_stream(notices):
    x = torch.rand(4096, 8)
    learners = [fitted(lambda: nn.Linear(8, 8), x, "traced") for _ in range(34)]
    del learners[:-2]
    gc.collect()
    torch.cuda.empty_cache()
    for learner in learners:
        learner.step(x)
    assert_same_bits(*learners)
    assert notices == []


@pytest.mark.gpu
def test_rounds_reach_the_gpu_whole_as_their_buffer_grows():
    with canter.make_envs("CartPole-v1", 2, workers=0) as envs:
        buffer = canter.PPO().make_buffer(envs.spec, "cuda")
        collector = canter.Collector(canter.PPO().build(envs.spec).policy, envs, buffer)
        for steps in (20, 400, 20):
            buffer.clear()
            collector.collect(steps)
            before, found = vars(buffer.rollout()), vars(buffer.rollout("cuda"))
            torch.testing.assert_close(found, before, atol=0, rtol=0, check_device=False)
