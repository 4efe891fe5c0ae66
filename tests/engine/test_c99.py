"""Layers that users build networks from, as C. ``test_native.py`` has the plain operators."""

import numpy as np
import pytest
import torch
from c_programs import in_c
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from canter.engine.native.c99.arrays import Argument
from canter.engine.native.c99.dialect import literals
from canter.engine.native.c99.function import function_of
from canter.engine.trace.recording import UntraceableError


def first(layer, *more):
    return lambda x: layer(x, *[x] * len(more))[0]


def sequences():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation="gelu").eval()
    absent, cell = torch.arange(6)[None] > 3, nn.LSTMCell(8, 5)
    return (1, 6, 8), [
        block,
        lambda x: block(x, src_key_padding_mask=absent)[:, :4],
        first(nn.MultiheadAttention(8, 2, batch_first=True).eval(), "key", "value"),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
        first(nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True)),
        first(nn.GRU(8, 5, batch_first=True)),
        first(nn.RNN(8, 5, batch_first=True)),
        lambda x: cell(x[0])[1],
        nn.Conv1d(6, 4, 3, 2, 2, 2),
        nn.Conv1d(6, 6, 3, padding="same", groups=3, padding_mode="circular"),
        nn.MaxPool1d(2),
        nn.AvgPool1d(3, 2, 1),
        nn.AdaptiveAvgPool1d(3),
        nn.AdaptiveMaxPool1d(1),
    ]


def images():
    norm = nn.BatchNorm2d(4)
    norm(3 * torch.randn(2, 4, 3, 3) + 1)
    return (1, 4, 7, 9), [
        norm.eval(),
        nn.Conv2d(4, 3, (2, 3), (2, 1), (0, 2), (2, 1), bias=False),
        nn.Conv2d(4, 8, 3, padding=1, groups=4, padding_mode="reflect"),
        nn.Conv2d(4, 2, 1),
        nn.Conv3d(1, 2, 2, padding=(1, 0, 1)),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        nn.ConvTranspose2d(4, 6, (2, 3), 1, 2, groups=2, dilation=(1, 2)),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, 2, dilation=2, ceil_mode=True),
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)[1],
        nn.MaxPool3d(2),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((3, 3)),
        nn.AdaptiveMaxPool2d((2, 3)),
        nn.Upsample(scale_factor=2),
        nn.PixelShuffle(2),
        nn.ReplicationPad2d(1),
        nn.Unfold(2),
    ]


def assigned(x):
    x = x.clone()
    x[x < -1], x[x[:, 0] > 0], x[:, x[1] > 1], x[:, 3] = 0, 2, x[2, 2].clone(), 7
    return x


def vectors():
    names = """CELU GLU Hardshrink Hardsigmoid Hardswish LogSigmoid PReLU SELU Softshrink Softsign
        Tanhshrink Mish GELU Dropout"""
    table, both = nn.Embedding(5, 3), nn.Bilinear(20, 20, 2)
    return (3, 20), [
        *(getattr(nn, name)().eval() for name in names.split()),
        assigned,
        nn.RMSNorm(20),
        nn.BatchNorm1d(20, affine=False).eval(),
        nn.utils.parametrizations.spectral_norm(nn.Linear(20, 3)).eval(),
        nn.utils.parametrizations.weight_norm(nn.Linear(20, 3)),
        lambda x: table(x.abs().long().clamp(max=4)),
        lambda x: both(x, x.cos()),
        lambda x: F.one_hot(x.argmax(1), 20),
        lambda x: F.normalize(x) + F.normalize(x, 3) + F.normalize(x, torch.inf),
        lambda x: F.cosine_similarity(x, x.flip(0)),
        lambda x: torch.cdist(x, x.cos()),
        lambda x: torch.einsum("bi,ci->bc", x, x).tril(),
        lambda x: torch.addmm(x[:, :1], x, x.t(), beta=0.5, alpha=2) @ x[:, 0],
        lambda x: x.topk(4).values + x.topk(4, largest=False).indices,
        lambda x: x.cumsum(1) + x.tanh().cumprod(1) + x.tanh().prod(1, True) + x[0, :3].prod(),
        lambda x: x.roll((1, 2), (0, 1)).diff().repeat_interleave(2, 1),
        lambda x: torch.stack(torch.var_mean(x, 1)) + torch.stack(torch.std_mean(x, 1)),
        lambda x: torch.bucketize(x, torch.linspace(-1, 1, 5)),
        lambda x: torch.distributions.Normal(x, x.exp()).entropy(),
        lambda x: (x.double().erf() * torch.tensor(0.1, dtype=torch.float64)).float(),
        lambda x: (x * 1e12).long().float() / 1e12,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("make", [sequences, images, vectors])
@torch.no_grad()
def test_layers_give_pytorchs_numbers(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        shape, layers = make()
        x = torch.randn(shape)
    found = in_c(lambda x: [layer(x) for layer in layers], x)
    torch.testing.assert_close(found, [layer(x) for layer in layers], rtol=1e-5, atol=1e-5)


def test_what_is_changed_in_place_starts_afresh_at_each_call():
    def function(x):
        table = torch.tensor([1.0, 2, 3])
        before = x * table
        table.mul_(2)
        table[1:] += x.mul_(10)[1:]
        return before, table, x

    found = in_c(function, torch.tensor([1.0, 2, 3]))
    assert [x.tolist() for x in found] == [[1, 4, 9], [2, 24, 36], [10, 20, 30]]


def translated(function, size):
    x, y = torch.ones(1, size), torch.zeros(1, size)
    return function_of(
        lambda: y.copy_(function(x)), [Argument("x", "float", x)], [Argument("y", "float", y)]
    )


def test_what_follows_from_the_weights_alone_is_worked_out_beforehand():
    weight = torch.randn(50, 4)
    made = translated(lambda x: x * torch.linalg.svdvals(weight) * weight.sum().item(), 4)
    assert made.constant_bytes == 4 * 4 and not made.scratch


def test_scratch_does_not_grow_with_depth():
    layers = [x for _ in range(12) for x in (nn.Linear(32, 32), nn.Tanh())]
    assert translated(nn.Sequential(*layers), 32).scratch == {"float": 2 * 32}


COUNTER = torch.zeros(())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.special.bessel_j1(x), r"aten.special_bessel_j1.default at test_c99.py:\d"),
        (lambda x: x + torch.randn(4), "aten.randn"),
        (lambda x: x * COUNTER.add_(1), "changes one of its own tensors"),
        (lambda x: x if x.sum() > 0 else -x, "into a Python value at test_c99.py"),
        (lambda x: x.view(torch.int32).float(), "two dtypes"),
    ],
)
def test_refusals_name_their_cause(function, message):
    with pytest.raises(UntraceableError, match=message):
        translated(function, 4)


@given(st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_a_literal_has_the_bits_of_its_float(number):
    (text,) = literals(np.float32([number]))
    assert np.float32(text.removesuffix("f")) == number and ("." in text or "e" in text)
