"""Wherever a step finds Python state, a change to it has the effect that it has in eager."""

import array
import contextvars
import dataclasses
import functools
import itertools
import multiprocessing
import os
import random
import sys
import types

import numpy as np
import pytest
import torch
from probes import QUIET, assert_same_bits
from torch import nn

import canter
from canter import parts

# What a script defines, how its function f(x) reads that, and how it is changed.
HOMES = {
    "number": ("G = 1.0", "x * G", "G = 3.0"),
    "flag": ("G = None", "x if G is None else x * G", "G = torch.tensor(3.0)"),
    "dict": ("G = {'a': {'k': 1.0}}", "x * G['a']['k']", "G['a']['k'] = 3.0"),
    "new key": ("G = {}", "x * G.get('k', 1.0)", "G['k'] = 3.0"),
    "list": ("G = [1.0]", "x * G[-1]", "G.append(3.0)"),
    "set": ("G = set()", "x * (3 if 'on' in G else 1)", "G.add('on')"),
    "array": ("G = np.ones(2, 'f')", "x * torch.from_numpy(G)", "G[1] = 3"),
    "array.array": ("G = array.array('f', [1])", "x * G[0]", "G[0] = 3"),
    "shared number": ("G = multiprocessing.RawValue('d', 1)", "x * G.value", "G.value = 3"),
    "environment": ("", "x * float(os.environ.get('GAIN', 1))", "patch.setenv('GAIN', '3')"),
    "context": ("G = contextvars.ContextVar('G')", "x * G.get(1.0)", "G.set(3.0)"),
    "module": ("config.G = 1.0", "x * config.G", "config.G = 3.0"),
    "module by name": ("config.G = 1.0", "x * getattr(config, 'G')", "config.G = 3.0"),
    "import": (
        "config.G = 1.0\ndef g():\n from some_config import G\n return G",
        "x * g()",
        "config.G = 3.0",
    ),
    "globals()": ("G = 1.0", "x * globals()['G']", "G = 3.0"),
    "dataclass": (
        "G = dataclasses.make_dataclass('C', ['k'], slots=True)(1.0)",
        "x * G.k",
        "G.k = 3.0",
    ),
    "frozen dataclass": (
        "G = dataclasses.make_dataclass('C', ['k'], frozen=True)([1.0])",
        "x * dataclasses.astuple(G)[0][0]",
        "G.k[0] = 3.0",
    ),
    "class": ("class C: k = 1.0\nclass D(C): pass", "x * D.k", "C.k = 3.0"),
    "shadowed class": ("class C: k = 1.0\nG = C()", "x * G.k", "G.k = 3.0"),
    "property": (
        "class C:\n k = 1.0\n p = property(lambda self: self.k)\nG = C()",
        "x * G.p",
        "G.k = 3.0",
    ),
    "method": ("class C:\n def m(self): return self.k\nG = C(); G.k = 1", "x * G.m()", "G.k = 3"),
    "helper": ("G = 1.0\ng = torch.no_grad()(lambda: G)", "x * g()", "G = 3.0"),
    "cached helper": (
        "G = 1.0\ng = functools.cache(lambda: G); g()",
        "x * g()",
        "G = 3; g.cache_clear()",
    ),
    "argument": ("G = types.SimpleNamespace(k=1)\ng = lambda c: c.k", "x * g(G)", "G.k = 3"),
    "default": ("G = [1.0]\ndef g(k=G): return k[0]", "x * g()", "G[0] = 3.0"),
    "partial": ("G = [1.0]\ng = functools.partial(sum, G)", "x * g()", "G[0] = 3.0"),
    "function's own": ("g = lambda: 0; g.k = 1.0", "x * g.k", "g.k = 3.0"),
    "comprehension": ("G = 1.0", "sum([x * G for _ in 'ab'])", "G = 3.0"),
    "closure": (
        "def make(k):\n def put(v):\n  nonlocal k\n  k = v\n return lambda: k, put\n"
        "g, put = make(1)",
        "x * g()",
        "put(3)",
    ),
    "rebound function": ("g = torch.tanh", "g(x)", "g = torch.sin"),
    "rebound tensor": ("G = torch.ones(2)", "x * G", "G = G * 3"),
    "tensor's data": ("G = torch.ones(2)", "x * G", "G.data = G * 3"),
    "tensor as a list": ("G = torch.ones(2)", "x * G.tolist()[0]", "G.mul_(3)"),
    "tensor as an array": ("G = torch.ones(2)", "x * float(np.asarray(G.numpy())[0])", "G.mul_(3)"),
    "other network": ("G = nn.Sequential(nn.Tanh())", "G(x)", "G[0] = nn.Sigmoid()"),
    "backward pass": (
        "G = 1.0\nclass F(torch.autograd.Function):\n"
        " forward = staticmethod(lambda _, x: x.clone())\n"
        " backward = staticmethod(lambda _, slope: slope * G)",
        "F.apply(x)",
        "G = 3.0",
    ),
    "attribute that is None": (
        "layer.k = None",
        "x if layer.k is None else x * layer.k",
        "layer.k = torch.tensor(3.0)",
    ),
    "new attribute": ("", "x * getattr(layer, 'k', 1.0)", "layer.k = 3.0"),
    "deep attribute": (
        "layer.a = [types.SimpleNamespace(k=1)]",
        "x * layer.a[0].k",
        "layer.a[0].k = 3",
    ),
    "new forward": ("", "x", "layer.forward = torch.sin"),
    "slope": ("", "x", "fit.net[2].negative_slope = 0.7"),
    "hook": ("", "x", "fit.net[0].register_forward_hook(lambda _, __, y: y * 3)"),
    "gradient hook": ("", "x", "fit.net[0].weight.register_hook(lambda slope: slope * 3)"),
    "hook removed": (
        "hook = fit.net[0].register_forward_hook(lambda _, __, y: y * 3)",
        "x",
        "hook.remove()",
    ),
}
# What the step itself moves on, which must be where it would be after as many eager steps.
MOVING = {
    "counter": ("G = 0\ndef g():\n global G\n G += 1\n return 1 + (G > 5)", "x * g()", "G"),
    "log": ("G = []", "G.append(1) or x", "len(G)"),
    "kept output": ("def g(x):\n layer.last = x.sum()\n return x", "g(x)", "layer.last.item()"),
    "iterator": ("G = itertools.count()", "x * (1 + (next(G) > 5))", "next(G)"),
    "rare draw": ("G = random.Random(0)", "x * (1 + (G.random() < 0.3))", "G.random()"),
    "rare NumPy draw": (
        "G = np.random.default_rng(1)",
        "x * (1 + (G.random() < 0.2))",
        "G.random()",
    ),
    "global draw": ("", "x * (1 + (random.random() < 1e-9) + (np.random.rand() < 1e-9))", "0"),
    "first call": (
        "G = {}\ndef g(x):\n if not G:\n  G['done'] = True\n  fit.net[3].bias.data.add_(1)\n"
        " return x",
        "g(x)",
        "G",
    ),
}
HARMLESS = {
    "another global": ("G, H = 1.0, 1.0", "x * G", "H = 3.0"),
    "another key": ("G = {'k': 1.0, 'n': 0}", "x * G['k']", "G['n'] += 1"),
    "another attribute": ("G = types.SimpleNamespace(k=1, n=[])", "x * G.k", "G.n.append(0)"),
    "an equal number": ("G = 0.5", "x * G", "G = float('0.5')"),
    "a tensor in place": ("G = torch.ones(2)", "x * G", "G.mul_(1.1)"),
    "a hook elsewhere": ("", "x", "nn.Tanh().register_forward_hook(print)"),
    "a cache": (
        "G = {}\ndef g(n):\n if n not in G: G[n] = torch.arange(n)\n return G[n]",
        "x * g(2)",
        "g(3)",
    ),
}
IMPORTS = (
    array,
    contextvars,
    dataclasses,
    functools,
    itertools,
    multiprocessing,
    os,
    random,
    types,
)


class Calling(nn.Module):
    def forward(self, x):
        return self.f(x)


class Fit(nn.Module):
    def __init__(self, engine):
        super().__init__()
        self.engine = engine
        self.net = nn.Sequential(nn.Linear(2, 2), Calling(), nn.LeakyReLU(), nn.Linear(2, 1))
        self.optimizer = engine.optimizer(self.net, lr=0.05, method="sgd")
        self.step = engine.update(self._step)

    def _step(self, x):
        return {"norm": self.optimizer.minimize((self.net(x) - 1).square().mean())}


def scripted(setup, read, backend, patch):
    """A learner whose second layer is ``read``, the script's names, and a way to train."""
    fit, config = parts.Engine(compile=backend).build(Fit), types.ModuleType("some_config")
    patch.setitem(sys.modules, "some_config", config)
    names = {"__name__": "script", "np": np, "torch": torch, "nn": nn, "config": config}
    names |= {x.__name__: x for x in IMPORTS} | {"fit": fit, "layer": fit.net[1], "patch": patch}
    exec(f"{setup}\nlayer.f = lambda x: {read}", names)

    def train(steps):
        for _ in range(steps):
            fit.step(torch.linspace(-2, 2, 8).view(4, 2))

    return fit, names, train


def changed_late(setup, read, change, backend, times=1):
    with pytest.MonkeyPatch.context() as patch:
        fit, names, train = scripted(setup, read, backend, patch)
        train(2)
        before = fit.engine.backend
        for _ in range(times):
            exec(change, names)
            train(1)
    return fit, before


@pytest.mark.parametrize("home", HOMES)
def test_a_late_change_has_its_effect(home, notices):
    (traced, before), (eager, _) = (changed_late(*HOMES[home], x) for x in ("traced", "eager"))
    assert_same_bits(traced, eager)
    assert before == ("eager" if home.startswith("tensor as") else "traced")
    assert traced.engine.backend == "eager" and len(notices) == 1


@pytest.mark.parametrize("name", MOVING)
def test_recording_does_not_move_what_the_step_moves(name, monkeypatch):
    setup, read, probe = MOVING[name]
    ends = []
    for backend in ("traced", "eager"):
        fit, names, train = scripted(setup, read, backend, monkeypatch)
        train(9)
        ends.append((fit, fit.engine.backend, eval(probe, names)))
    assert_same_bits(ends[0][0], ends[1][0])
    assert ends[0][1:] == ends[1][1:]


@pytest.mark.parametrize("name", HARMLESS)
def test_a_change_that_makes_no_difference_keeps_the_graph(name, notices):
    traced, eager = (changed_late(*HARMLESS[name], x, times=12)[0] for x in ("traced", "eager"))
    assert_same_bits(traced, eager)
    assert (traced.engine.backend, notices) == ("traced", [])


def test_the_notice_names_the_global(notices):
    changed_late(*HOMES["dict"], "traced")
    assert "since the global G['a']['k'] changed" in notices[0]


GAIN = 1.0


class Scaled(nn.Module):
    def __init__(self, obs_spec):
        super().__init__()

    def forward(self, x):
        return x * GAIN


class ScaledOutsideUpdates(Scaled):
    def forward(self, x):
        return x if self.training else x * GAIN


def scaled_losses(learner, batch):
    return {"loss/critic": (parts.td_errors(learner, batch, True)[2] - GAIN).square().mean()}


@parts.options
class ScaledLoss(parts.QOptions):
    def build(self, spec, seed=0, **setup):
        def learner(engine):
            policy = parts.make_q_policy(self, spec, engine)
            return parts.QLearner(self, policy, engine, scaled_losses)

        return parts.Engine(seed, **setup).build(learner)


class Flipping:
    def on_start(self, context):
        self.on_round(context)

    def on_round(self, context):
        global GAIN
        GAIN = -3.0 if context.step >= 32 else 1.0


class Retuning:
    def on_round(self, context):
        if context.step == 32:
            context.learner.options = dataclasses.replace(context.learner.options, tau=0.9)


DQN = {"hidden": (4,), "learning_starts": 16, "batch_size": 4, "epsilon": 0.0, "update_every": 4}
PPO = {"hidden": (4,), "rollout_steps": 16, "epochs": 1}


@pytest.mark.parametrize(
    ("algorithm", "callback"),
    [
        (canter.PPO(encoder=Scaled, **PPO), Flipping),
        (canter.DQN(encoder=ScaledOutsideUpdates, **DQN), Flipping),
        (ScaledLoss(**DQN), Flipping),
        (canter.DQN(tau=0.1, **DQN), Retuning),
    ],
    ids=["network", "acting", "loss", "options"],
)
def test_a_callback_changes_a_traced_run_as_it_does_an_eager_one(algorithm, callback, notices):
    settings = {**QUIET, "steps": 48, "n_envs": 2, "callbacks": [callback()]}
    traced, eager = (
        canter.train(algorithm, "CartPole-v1", compile=compile, **settings).learner
        for compile in ("traced", False)
    )
    assert_same_bits(traced, eager)
    assert len(notices) == 1 and "runs eagerly" in notices[0]


@pytest.mark.slow
def test_a_compiled_run_follows_a_global_and_resumes_exactly_afterwards(tmp_path):
    def train(steps, **more):
        algorithm = canter.PPO(encoder=Scaled, lr=0.01, **PPO)
        settings = {**QUIET, "n_envs": 2, "callbacks": [Flipping()], "compile": True, **more}
        return canter.train(algorithm, "CartPole-v1", steps=steps, **settings)

    whole, eager = train(96), train(96, compile=False)
    torch.testing.assert_close(whole.policy.state_dict(), eager.policy.state_dict())
    for cut in (32, 48):  # before and after a step has met the change
        train(cut, out=tmp_path / str(cut))
        resumed = canter.resume(tmp_path / str(cut), steps=96, callbacks=[Flipping()])
        assert_same_bits(resumed.learner, whole.learner)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: nn.utils.vector_to_parameters(
            torch.tensor([0.0] * 8 + [0, 9]), net.parameters()
        ),
        lambda net: setattr(net[0], "bias", nn.Parameter(torch.tensor([-9.0, 9]))),
    ],
    ids=["data", "parameter"],
)
def test_a_collector_plays_the_weights_that_its_policy_has_now(change):
    with canter.make_envs("CartPole-v1", 2, workers=0) as envs:
        policy = canter.DQN(hidden=(), epsilon=0.0).build(envs.spec).policy
        policy.network.body[0].bias.data.copy_(torch.tensor([9.0, -9]))
        replay = canter.ReplayBuffer(envs.spec, 8)
        collector = canter.Collector(policy, envs, replay)
        collector.collect(steps=4)
        change(policy.network.body)
        collector.collect(steps=4)
    assert replay.tables()["action"].flatten().tolist() == [0] * 4 + [1] * 4
