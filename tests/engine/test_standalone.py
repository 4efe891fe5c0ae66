"""The library that runs Inductor's kernels by itself, against PyTorch in float64."""

import itertools

import numpy as np
import pytest
import torch

from canter.engine import Engine
from canter.engine.native import rewrites
from canter.engine.threads import using_threads

# m, k, n: one row, few columns, ragged tiles, several panels deep, and each way to share out.
SHAPES = [(1, 32, 5), (7, 3, 19), (64, 64, 2), (13, 300, 33), (300, 70, 40), (20, 70, 300)]
SHAPES += [(3, 4096, 3), (17, 1100, 21), (8, 5, 1)]


def products(*factors):
    results = []
    for a, b, bias in factors:
        for x, y in itertools.product((a, a.t().contiguous().t()), (b, b.t().contiguous().t())):
            results.append(torch.addmm(bias, x, y))
        results += [a @ b, torch.addmm(a[:, :1], a, b, beta=0.5, alpha=2), a.sum(0)]
    return torch.cat([each.flatten() for each in results])


def restated(x, index):
    ones = torch.ones(index.shape, dtype=x.dtype)
    parts = [x.tanh(), x[:, :1] @ x[:1], x.scatter_add(1, index, ones), x.sum(0, keepdim=True)]
    parts += [(x > 0).cumsum(1), index.view(8, -1).cumsum(0)]
    return torch.cat([each.flatten() for each in parts])


@pytest.mark.slow
def test_products_and_restated_operators_are_right_and_repeat(libraries, notices):
    def everything(factors, *others):
        return torch.cat([products(*factors), restated(*others)])

    def draw(dtype):
        torch.manual_seed(0)
        factors = [[torch.randn(s) / 4 for s in ((m, k), (k, n), (n,))] for m, k, n in SHAPES]
        others = (3 * torch.randn(256, 3)).to(dtype), torch.randint(3, (256, 1))
        return [[x.to(dtype) for x in each] for each in factors], *others

    with using_threads(2):
        compiled = Engine(compile=True).function(everything)
        first = compiled(*draw(torch.float32)).clone()
        assert torch.equal(first, compiled(*draw(torch.float32)))
    assert (libraries, notices) == ([True], [])
    torch.testing.assert_close(
        first.double(), everything(*draw(torch.float64)), atol=2e-5, rtol=1e-6
    )


@pytest.mark.slow
def test_a_moved_storage_is_followed_and_a_failing_kernel_raises(libraries):
    table = torch.arange(4.0)
    pick = Engine(compile=True).function(lambda rows: table[rows])
    assert pick(np.array([3, 1])).tolist() == [3, 1]
    table.share_memory_().add_(10)
    assert pick(np.array([3, 1])).tolist() == [13, 11]
    with pytest.raises(RuntimeError, match="out of bounds"):
        pick(np.array([3, 9]))
    assert libraries == [True]


@pytest.mark.slow
def test_a_product_in_float64_is_left_to_pytorch(libraries):
    a = torch.arange(400, dtype=torch.float64).view(20, 20)
    assert torch.equal(Engine(compile=True).function(lambda x: x @ x)(a), a @ a)
    assert libraries == [False]


def test_tanh_is_within_its_stated_error(monkeypatch):
    monkeypatch.setattr(rewrites.internals, "multiply_add", lambda a, b, c: a * b + c)
    x = torch.cat([torch.logspace(-30, 30, 2001), torch.linspace(1e-3, 12, 100_001)])
    found = rewrites.tanh(torch.cat([x, -x]))
    torch.testing.assert_close(
        found.double(), torch.cat([x, -x]).double().tanh(), rtol=4e-7, atol=0
    )
    assert found.abs().max() == 1
    edges = rewrites.tanh(torch.tensor([0, torch.inf, torch.nan]))
    torch.testing.assert_close(edges, torch.tensor([0, 1, torch.nan]), equal_nan=True)


def test_planes_are_interleaved_in_order():
    pixels = torch.arange(120, dtype=torch.uint8).view(2, 4, 5, 3).permute(0, 2, 3, 1)
    found = rewrites.clone(pixels, memory_format=torch.contiguous_format)
    assert found.is_contiguous()
    assert torch.equal(found, pixels)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_short_running_counts_are_pytorchs(dtype, dim):
    x = torch.randint(-2, 3, (16, 1, 5), generator=torch.Generator().manual_seed(0)).to(dtype)
    torch.testing.assert_close(rewrites.cumsum(x, dim), x.cumsum(dim))
