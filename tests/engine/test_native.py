"""Compiled steps against PyTorch itself, operator by operator and on random graphs."""

import itertools
import platform
import random
import subprocess
from functools import partial

import numpy as np
import pytest
import torch
from c_programs import in_c
from torch.nn import functional as F

from canter.core import toolchain
from canter.engine import Engine
from canter.engine.native import compiler
from canter.engine.threads import using_threads

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 30.0, -30.0, 1e-20, torch.inf, -torch.inf, torch.nan]


def compiled(function, *args):
    """Each tensor that the function returns, from one compiled step that has been run twice."""
    results = [torch.empty_like(x.detach()) for x in function(*[x.clone() for x in args])]

    def step(*inputs):
        values = function(*inputs)
        for result, value in zip(results, values, strict=True):
            result.copy_(value.detach())
        return torch.zeros(())

    step = Engine(compile=True).estimate(step)
    step(*args)
    first = [x.clone() for x in results]
    step(*args)
    assert step.backend == "inductor"
    torch.testing.assert_close(results, first, rtol=0, atol=0, equal_nan=True)
    return results


def assert_as_pytorch(function, *args, wider=False, rtol=2e-5, atol=2e-6, run=compiled):
    found = run(function, *args)
    wanted = function(*[x.double() if wider and x.is_floating_point() else x.clone() for x in args])
    wanted = [x.detach().to(like.dtype) for x, like in zip(wanted, found, strict=True)]
    torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol, equal_nan=True)


@pytest.fixture(params=["kernels", pytest.param("exported", marks=pytest.mark.slow)])
def assert_on_target(request, libraries):
    """``assert_as_pytorch`` for each target of the compiler, with nothing left to PyTorch."""
    yield partial(assert_as_pytorch, run=compiled if request.param == "kernels" else in_c)
    assert not any(libraries)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_gradients(outputs, *inputs):
    weights = [torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape) for y in outputs]
    pairs = zip(outputs, weights, strict=True)
    return [*outputs, *(x for y, w in pairs for x in torch.autograd.grad(y, inputs, w, True))]


UNARY = """abs neg sign exp expm1 exp2 log log1p log2 log10 sqrt rsqrt reciprocal tanh sin cos tan
    asin acos atan sinh cosh asinh acosh atanh erf floor ceil round trunc sigmoid relu isnan isinf
    isfinite nan_to_num logical_not square"""
BINARY = """add sub mul div maximum minimum atan2 hypot copysign fmod remainder pow eq ne lt le gt
    ge logical_and logical_or logical_xor"""


@pytest.mark.parametrize(
    ("dtype", "run"),
    [
        (torch.float32, compiled),
        pytest.param(torch.float64, compiled, marks=pytest.mark.slow),
        pytest.param(torch.float32, in_c, marks=pytest.mark.slow),
    ],
)
def test_arithmetic_on_floats_and_their_edges(dtype, run, libraries):
    def function(a, b):
        results = [getattr(torch, name)(a) for name in UNARY.split()]
        results += [getattr(torch, name)(a, b) for name in BINARY.split()]
        results += [a.abs() ** x for x in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)] + [0.9**a, 2 - a]
        results += [a.clamp(-1, 2), a.clamp(min=b), a.where(a > b, 3), a.masked_fill(b < 0, -2)]
        results += [a.lerp(b, 0.3), a.lerp(b, 0.8), a.addcmul(a, b, value=-2), a.addcdiv(b, a)]
        return [*results, a.add(b, alpha=3), a // b, a.div(b, rounding_mode="trunc"), a % 2.5]

    pairs = torch.cat([torch.tensor([*itertools.product(EDGES, EDGES)]), 2 * normal(99, 2)])
    assert_as_pytorch(function, *pairs.to(dtype).t().contiguous(), run=run)
    assert not any(libraries)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.int32])
def test_arithmetic_on_integers_wraps_and_rounds_as_pytorch(dtype, assert_on_target):
    def function(a, b, x):
        results = [a + b, a - b, a * b * 0x7F4A7C15, -a, a.abs(), a.sign(), a**2, a.clamp(3, 90)]
        results += [a & b, a | b, a ^ b, ~a, a >> 3, a << 5, a >> b, a << b, a / b, a * x, a < x]
        results += [a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a.float(), a.bool()]
        flags = a > b
        results += [flags + (a > 0), ~flags, flags * x, flags.sum(), flags ^ (b > 3), a.sum()]
        return [*results, x.long(), x.clone().add_(a), a.clone().mul_(flags), a.amax(), a.argmin()]

    most = torch.iinfo(dtype)
    numbers = [1, 2, 7, 64, 100, most.max, *((-1, -7, most.min + 1) if most.min else ())]
    a, b = torch.tensor([*itertools.product([0, *numbers], numbers)], dtype=dtype).t()
    assert_on_target(function, a, b, 5 * normal(len(a)))


def test_functions_are_within_their_stated_error():
    names = "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf"
    x = torch.cat([torch.logspace(-44, 9, 4001), torch.linspace(1e-3, 110, 100_001)])
    function = lambda x: [getattr(torch, name)(x) for name in names]  # noqa: E731
    assert_as_pytorch(function, torch.cat([x, -x]), wider=True, rtol=5e-7, atol=1.2e-38)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="others are as fast with subnormals")
def test_a_decaying_average_reaches_zero_but_only_in_compiled_code():
    x = torch.tensor([3e-38, 1e-38, 1e-44])
    before = x * 0.5
    (halved,) = compiled(lambda x: [x * 0.5], x)
    assert halved.tolist() == [before[0].item(), 0, 0] and (x * 0.5).tolist() == before.tolist()


def test_activations_and_norms_with_their_gradients(libraries):
    def function(x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        names = "relu relu6 leaky_relu elu selu gelu silu mish softplus sigmoid tanh"
        results = [getattr(F, name)(x) for name in names.split()]
        results += [F.gelu(x, approximate="tanh"), F.softplus(x, 2, 5), x.softmax(0)]
        results += [x.log_softmax(1), x[:, :3].softmax(1), x[1], x[1:9:3], F.pad(x, (1, 2))]
        results += [x.logsumexp(1), x.var(0), x.std(), x.roll(2, 1), x[:, :3].cross(x[:, 3:6], 1)]
        results += [x.repeat(2, 1, 3), x.t().repeat(3, 1), x[0].repeat(2)]
        results += [F.huber_loss(x, x.flip(0), "none", 2.0), F.mse_loss(x, x.cos())]
        normed = (
            F.layer_norm(x, weight.shape, weight, weight.cos()),
            F.layer_norm(x * weight, x.shape),
        )
        return with_gradients(results, x) + with_gradients(normed, x, weight)

    assert_as_pytorch(function, 4 * normal(11, 19), normal(19), wider=True, atol=2e-5)
    assert libraries == [[]]


@pytest.mark.parametrize(
    ("shape", "threads"),
    [((3, 2, 5), 1), ((9, 1, 17), 1), ((0, 3, 2), 1), ((67, 11, 131), 1), ((67, 11, 131), 3)],
)
def test_reductions_along_any_axes(shape, threads, assert_on_target):
    def function(x):
        results = []
        for y, dim in itertools.product((x, x.permute(2, 0, 1)), (0, 1, -1, (0, 2), None)):
            results += [y.sum(dim), y.mean(dim, keepdim=True)]
        for dim in (0, 2, None) if len(x) else ():
            holed = x.round().where(x < 2.5, torch.nan)  # with ties
            results += [holed.amax(dim), holed.argmax(dim), holed.argmin(dim, keepdim=True)]
            results += [torch.linalg.vector_norm(x, dim=dim), (x > 2).any(dim), (x < 2).all(dim)]
        return [*results, *x.min(1), x.flatten().dot(x.flatten()), x.cumsum(1), (x > 0).cumsum(1)]

    with using_threads(threads):
        assert_on_target(function, normal(*shape), wider=True, atol=2e-4)


def test_a_long_sum_stays_accurate():
    x = torch.full((3_000_017,), 0.1)
    assert_as_pytorch(lambda x: [x.sum(), x[1:].view(-1, 8).sum(0)], x, wider=True, rtol=5e-5)


def test_moving_elements_about(assert_on_target):
    def function(x, rows, picks):
        ties = x.round().where(x < 1.5, torch.nan)
        results = [x[rows], x[:, rows - 3], x[rows, rows], x[rows[:, None], :, rows], x[picks[0]]]
        results += [x.index_select(1, rows), x.gather(2, picks), F.embedding(picks, x[0])]
        results += [x.scatter_add(1, picks, x), x.scatter(0, picks, 2.0), x.flip(0, 2)]
        results += [x.index_copy(0, rows[:2], x[2:4]), x.index_add(2, rows, x[..., :4], alpha=2)]
        results += [
            x.index_put((rows,), x[0], True),
            torch.stack([x, -x], 2),
            torch.cat([x, x > 0]),
        ]
        results += [*ties.sort(dim=1, stable=True), *ties.sort(descending=True, stable=True)]
        return [*results, torch.arange(2, 40, 3), torch.arange(0.5, 2, 0.1), x.new_full((3,), 7)]

    picks = torch.randint(5, (3, 4, 2), generator=torch.Generator().manual_seed(0))
    assert_on_target(function, normal(5, 6, 17), torch.tensor([4, 0, 4, 2]), picks)


# m, k, n: one row, few columns, ragged tiles, several panels deep, and each way to share out.
SHAPES = [(1, 32, 5), (7, 3, 19), (64, 64, 2), (13, 300, 33), (300, 70, 40), (20, 70, 300)]
SHAPES += [(3, 4096, 3), (17, 1100, 21), (8, 5, 1), (40, 33, 3), (2, 19, 129), (272, 260, 128)]
SHAPES += [(1, 9, 64), (2, 70, 128), (3, 300, 192), (64, 50, 4)]


def products(*factors):
    results = []
    for a, b, bias in zip(factors[::3], factors[1::3], factors[2::3], strict=True):
        for x, y in itertools.product((a, a.t().contiguous().t()), (b, b.t().contiguous().t())):
            results += [x @ y, hidden := torch.addmm(bias, x, y).relu()]
            results.append(torch.ops.aten.threshold_backward(x @ y, hidden, 0))
        results += [torch.addmm(a[:, :1], a, b, beta=0.5, alpha=2), a @ b[:, 0]]
    return results


def convolutions(x, weight, bias):
    x, weight, bias = (each.detach().requires_grad_() for each in (x, weight, bias))
    results = []
    for image in (x, x.contiguous(memory_format=torch.channels_last)):
        results += [
            F.conv2d(image, weight, bias, 2),
            F.conv2d(image, weight, bias, 1, (1, 2), (2, 1)),
        ]
    return with_gradients(results, x, weight, bias)


def assert_products_are_right():
    shapes = [shape for m, k, n in SHAPES for shape in ((m, k), (k, n), (n,))]
    # On a grid, so that every sum is exact in any order, and no ReLU is in doubt.
    factors = [(2 * normal(*shape, seed=i)).round() / 4 for i, shape in enumerate(shapes)]
    assert_as_pytorch(products, *factors, wider=True, rtol=0, atol=0)
    for channels, filters in (3, 5), (6, 23), (16, 32):
        inputs = normal(5, channels, 13, 11), normal(filters, channels, 3, 4) / 8, normal(filters)
        assert_as_pytorch(convolutions, *inputs, wider=True, atol=2e-4)


@pytest.mark.parametrize("threads", [1, 3])
def test_products_and_convolutions(threads, libraries):
    with using_threads(threads):
        assert_products_are_right()
    assert libraries == [[]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("width", [16, 32, 64])
def test_the_tiles_of_each_vector_width(width, monkeypatch):
    """The compiler makes vectors that this processor lacks out of those that it has."""
    flags = [*compiler.RUNTIME_FLAGS, f"-DVECTOR_BYTES={width}"]
    library = compiler.Library(compiler._text("runtime.cpp"), flags)
    monkeypatch.setattr(compiler, "runtime", lambda: library)
    assert_products_are_right()


@pytest.mark.slow
def test_the_runtime_assembles_for_avx512_with_bfloat16(tmp_path):
    (source := tmp_path / "runtime.cpp").write_text(compiler._text("runtime.cpp"))
    command = [toolchain.compiler_name(), "-march=cooperlake", *compiler.RUNTIME_FLAGS, "-c"]
    subprocess.run([*command, "-save-temps=obj", source, "-o", tmp_path / "out.o"], check=True)
    assembly = next(tmp_path.glob("*.s")).read_text()
    assert "vdpbf16ps %zmm" in assembly and "vfmadd231ps\t%zmm" in assembly


def test_bfloat16_rounds_where_pytorch_does(libraries):
    def function(x, weight):
        x, weight = x.bfloat16(), weight.bfloat16()
        results = [x, x * 3 + x, x.sum(1), x.relu() > 0.1, F.linear(x, weight, weight[:, 0])]
        return [*results, x[:, 1:] @ weight[:, 1:].t(), x.t() @ x, x[:2, :3] @ x[:3, :2]]

    assert_as_pytorch(function, normal(37, 40), normal(21, 40, seed=1), rtol=2**-7, atol=1e-4)
    assert libraries == [[]]


def test_what_has_no_rule_is_left_to_pytorch(libraries):
    def function(x):
        wide = x.double() @ x.double().t()
        norm = F.batch_norm(x, mean := torch.zeros(20), torch.ones(20), training=True)
        return [wide + 1, (2 * x).topk(3).values.exp(), x.half().abs().float(), norm, mean + 1]

    assert_as_pytorch(function, normal(20, 20))
    assert {"aten.mm.default", "aten.topk.default", "aten.abs.default"} < set(libraries[0])


def test_dropout_draws_what_an_eager_step_draws():
    steps = [Engine(3, compile=x).function(lambda x: F.dropout(x + 1) + 1) for x in (True, False)]
    for _ in range(2):
        assert torch.equal(*[step(torch.ones(64)) for step in steps])


def random_graph(seed):
    """Views, writes in place and reductions, mixed so as to tempt a wrong merge."""

    def function(*inputs):
        rng, pool = random.Random(seed), [x.clone() for x in inputs]

        def some(size=None):
            x = rng.choice([each for each in pool if len(each) >= (size or 2)])
            size = size or rng.choice([len(x), len(x), 2, len(x) // 2 or 1, len(x) - 1])
            step = rng.choice([1, 1, 2]) if 2 * size <= min(x.shape) else 1
            row, column = (rng.randint(0, len(x) - step * size) for _ in range(2))
            part = x[row : row + step * size : step, column : column + step * size : step]
            return part.t() if rng.random() < 0.2 else part

        for _ in range(40):
            a = some()
            b = some(len(a))
            other = b.clone() if a.untyped_storage() is b.untyped_storage() else b
            actions = [
                lambda a=a, b=b: a - b,
                lambda a=a, b=b: a.maximum(b[:1]) - b[:, :1],
                lambda a=a, b=b: a - b.sum(rng.randint(0, 1), keepdim=True) % 5,
                lambda a=a, b=b: (a + b.amax()) % 7,
                lambda a=a, b=b: (a @ b).relu() % 7,
                lambda a=a, b=other: a.add_(b).remainder_(9),
                lambda a=a, b=other: a.copy_(b),
                lambda a=a: a.fill_(2),
                lambda a=a: torch.ones_like(a),
                lambda a=a, b=b: torch.cat([a, b, -a])[1 : len(a) + 1],
                lambda a=a, b=b: (
                    torch.stack([a + 1, b.clone()], rng.randint(0, 2)).flatten()[3 % len(a) :][
                        : len(a)
                    ]
                    + a
                ),
                lambda a=a, b=b: a[b[0].long() % len(a)],
            ]
            pool.append(rng.choice(actions)())
        return [*pool[:3], *rng.sample(pool, 8)]

    return function


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 24))]
)
def test_random_graphs_give_pytorchs_numbers(seed):
    size = (16, 4, 144)[seed % 3]
    inputs = [(3 * normal(size, size, seed=seed + i)).round() for i in range(3)]
    with using_threads(1 + seed % 2):
        assert_as_pytorch(random_graph(seed), *inputs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_so_they_do_as_exported_c(seed):
    size = (16, 4, 9)[seed % 3]
    inputs = [(3 * normal(size, size, seed=seed + i)).round() for i in range(3)]
    assert_as_pytorch(random_graph(seed), *inputs, rtol=0, atol=0, run=in_c)


def test_a_moved_storage_is_followed_and_a_failing_loop_raises():
    table = torch.arange(4.0)
    pick = Engine(compile=True).function(lambda rows: table[8 // rows - 5])
    assert pick(np.array([1, 2])).tolist() == [3, 3]
    table.share_memory_().add_(10)
    assert pick(np.array([1, 4])).tolist() == [13, 11]
    for rows in [1, 9], [1, 0]:
        with pytest.raises(RuntimeError, match=r"out of bounds.*by zero"):
            pick(np.array(rows))
    assert pick.backend == "inductor"
