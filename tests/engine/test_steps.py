"""Whatever a module does, the engine gives eager's result, and says when it cannot trace."""

import shutil

import numpy as np
import pytest
import torch
from probes import assert_same_bits, python, tensors
from torch import nn

from canter import DivergedError
from canter.engine import Engine
from canter.engine.backends import choose_backend
from canter.engine.steps import MAX_GRAPHS


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.gain = function, 0, 1.0
        self.register_buffer("average", torch.zeros(4))
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return self.function(self, x)


def counts_calls(self, x):
    self.calls += 1
    return x * (2 if self.calls > 4 else 1)


def rebinds_a_buffer(self, x):
    self.average = 0.9 * self.average + x.mean(0).detach()
    return x - self.average


def updates_a_buffer(self, x):
    self.average.lerp_(x.mean(0).detach(), 0.1)
    return x - self.average


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(2, 4, batch_first=True)

    def forward(self, x):
        return self.cell(x.view(-1, 2, 2))[0][:, -1]


TRACEABLE = {
    "dropout and batch norm": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 1, 3, 1, 1), nn.Flatten()
    ),
    "layer norm": lambda: nn.LayerNorm(4),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "buffer in place": lambda: Custom(updates_a_buffer),
    "constant": lambda: Custom(lambda self, x: x * torch.tensor([1.0, 2, 3, 4])),
    "global noise": lambda: Custom(lambda self, x: x + torch.randn_like(x)),
    "distribution": lambda: Custom(
        lambda self, x: torch.distributions.Normal(x, 1.0).log_prob(x * 2)
    ),
}
UNTRACEABLE = {
    "counter": lambda: Custom(counts_calls),
    "rebinding": lambda: Custom(rebinds_a_buffer),
    "branch": lambda: Custom(lambda self, x: x if x.sum() > 0 else -x),
    "numpy": lambda: Custom(lambda self, x: x - torch.from_numpy(x.detach().numpy().mean(0))),
    "list": lambda: Custom(lambda self, x: x * x.tolist()[0][0]),
    "generator": lambda: Custom(
        lambda self, x: x + torch.randn(4, generator=self.generator.manual_seed(1))
    ),
    "selection": lambda: Custom(lambda self, x: x + x[x > 0].sum()),
}


class Fit(nn.Module):
    def __init__(self, layer, engine):
        super().__init__()
        self.engine = engine
        self.net = nn.Sequential(nn.Linear(3, 4), layer(), nn.Tanh(), nn.Linear(4, 1))
        self.optimizer = engine.optimizer(self.net, lr=0.05, method="sgd")
        self.step = engine.update(self._step)

    def _step(self, x, weight=1.0, *, power=2):
        loss = weight * (self.net(x.float())[:, 0] - x[:, 0]).pow(power).mean()
        return {"loss": loss, "norm": self.optimizer.minimize(loss)}


def fitted(layer, backend, steps=8, device="cpu"):
    fit, rng = Engine(3, compile=backend, device=device).build(Fit, layer), np.random.default_rng(0)
    for step in range(steps):
        fit.step(rng.standard_normal((8, 3), np.float32), 1.0 + step / 10)
    return fit


@pytest.mark.parametrize("name", TRACEABLE)
def test_traced_gives_the_bits_of_eager(name, notices):
    eager, traced = fitted(TRACEABLE[name], "eager"), fitted(TRACEABLE[name], "traced")
    assert (traced.engine.backend, notices) == ("traced", [])
    assert_same_bits(eager, traced)
    assert eager.engine.metrics() == traced.engine.metrics()


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_a_graph_would_freeze_runs_eagerly_and_says_so_once(name, notices):
    eager, other = fitted(UNTRACEABLE[name], "eager"), fitted(UNTRACEABLE[name], "inductor")
    assert other.engine.backend == "eager"
    assert len(notices) == 1 and "runs eagerly" in notices[0] and "\n" not in notices[0]
    assert_same_bits(eager, other)


def test_a_number_changed_from_outside_is_not_frozen(notices):
    fits = [fitted(lambda: Custom(lambda self, x: x * self.gain), b) for b in ("eager", "traced")]
    assert not notices
    for fit in fits:
        fit.net[1].gain = 3.0
        fit.step(np.ones((8, 3), np.float32), 1.0)
    assert_same_bits(*fits)
    assert "Custom.gain" in notices[0]


def test_other_dtypes_strides_lengths_and_keywords_are_right():
    fits = [fitted(nn.Identity, backend, 0) for backend in ("eager", "traced")]
    x = torch.randn(12, 6, generator=torch.Generator().manual_seed(0))
    for fit in fits:
        for batch in (
            x[:8, :3],
            x[:8, ::2],
            x[:3].T[:, :3],
            x[:8, :3].double(),
            x[:8, :3].numpy()[::-1],
        ):
            fit.step(batch)
            fit.step(batch, power=4)
    assert fits[1].engine.backend == "traced"
    assert_same_bits(*fits)


def test_endless_shapes_fall_back(notices):
    fit = fitted(nn.Identity, "traced", 0)
    for length in range(1, MAX_GRAPHS + 3):
        fit.step(torch.ones(length, 3))
    assert len(notices) == 1 and "pad batches" in notices[0]


@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_the_global_generator_is_neither_used_nor_moved(backend):
    fits = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        fits.append(fitted(TRACEABLE["dropout and batch norm"], backend))
        assert torch.equal(torch.get_rng_state(), state)
    assert_same_bits(*fits)


def test_a_loss_that_is_not_finite_is_named():
    fit = fitted(nn.Identity, "traced")
    with pytest.raises(DivergedError, match=r"^loss became nan"):
        fit.step(np.full((8, 3), np.nan, np.float32), 1.0)


def test_auto_goes_by_the_work_ahead():
    chosen = [choose_backend("auto", torch.device("cpu"), updates) for updates in (10, 1000, 5000)]
    assert chosen == ["eager", "traced", "inductor"]


COMPILE = f"""
import runpy, torch
print(runpy.run_path({__file__!r})["fitted"](torch.nn.Identity, True).engine.backend)
"""


@pytest.mark.slow
def test_a_compiler_that_fails_falls_back_to_traced(tmp_path):
    done = python("-c", COMPILE, CXX=shutil.which("false"), CANTER_CACHE=str(tmp_path))
    assert done.stdout.strip() == "traced"
    assert done.stderr.count("could not compile") == 1 and "Traceback" not in done.stderr


def test_compiled_agrees_with_eager_and_its_cache_gives_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_CACHE", str(tmp_path))
    layer = TRACEABLE["dropout and batch norm"]
    cold = fitted(layer, "inductor", 50)
    assert cold.engine.backend == "inductor"
    torch.testing.assert_close(
        tensors(cold), tensors(fitted(layer, "eager", 50)), atol=1e-5, rtol=0
    )
    script = f"""
import runpy, sys
t = runpy.run_path({__file__!r})
fit = t["fitted"](t["TRACEABLE"]["dropout and batch norm"], True, 50)
print(fit.engine.backend, "torch._inductor.compile_fx" in sys.modules, fit.optimizer.flat.tolist())
"""
    assert (
        python("-c", script, OMP_NUM_THREADS="1").stdout.strip()
        == f"inductor False {cold.optimizer.flat.tolist()}"
    )


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt_and_another_processor_has_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_CACHE", str(tmp_path))
    python("-c", COMPILE)
    libraries = list(tmp_path.glob("*.so"))
    for library in libraries:
        library.write_bytes(library.read_bytes()[:5000])
    assert python("-c", COMPILE).stdout.strip() == "inductor"
    assert libraries and all(library.stat().st_size > 5000 for library in libraries)
    assert python("-c", COMPILE, ATEN_CPU_CAPABILITY="default").stdout.strip() == "inductor"
    assert len(list(tmp_path.glob("*.so"))) == 2 * len(libraries)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRACEABLE)
def test_compiled_agrees_on_other_layers(name):
    compiled = fitted(TRACEABLE[name], "inductor")
    assert compiled.engine.backend == "inductor"
    torch.testing.assert_close(tensors(compiled), tensors(fitted(TRACEABLE[name], "eager")))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lstm", "gru", "convolution", "spectral norm"])
def test_a_layer_learns_on_a_gpu_as_on_the_cpu(name, notices):
    found, wanted = (fitted(TRACEABLE[name], "traced", device=x) for x in ("cuda", "cpu"))
    assert (found.engine.backend, notices) == ("traced", [])
    torch.testing.assert_close(tensors(found), tensors(wanted), check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["traced", "inductor"])
def test_a_cuda_graph_agrees_with_eager(backend, notices):
    graphed, eager = (fitted(TRACEABLE["layer norm"], b, 50, "cuda") for b in (backend, "eager"))
    assert (graphed.engine.backend, notices) == (backend, [])
    torch.testing.assert_close(tensors(graphed), tensors(eager), atol=1e-4, rtol=0)
