import copy

import pytest
import torch
from torch import nn

from canter import Linear, UsageError
from canter.engine import Engine

CASES = [
    ("adam", torch.optim.Adam, {}),
    ("adam", torch.optim.Adam, {"weight_decay": 0.1, "eps": 1e-3, "betas": (0.5, 0.9)}),
    ("adamw", torch.optim.AdamW, {"weight_decay": 0.1}),
    ("rmsprop", torch.optim.RMSprop, {}),
    ("rmsprop", torch.optim.RMSprop, {"alpha": 0.9, "momentum": 0.5, "weight_decay": 0.1}),
    ("sgd", torch.optim.SGD, {}),
    ("sgd", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
]


class Fit(nn.Module):
    def __init__(self, method, settings, engine):
        super().__init__()
        self.engine = engine
        self.net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
        self.optimizer = engine.optimizer(self.net, method=method, **settings)
        self.step = engine.update(lambda x: {"norm": self.optimizer.minimize(loss_of(self.net, x))})


def loss_of(net, x):
    return (net(x) - x[:, :2]).square().mean()


@pytest.mark.parametrize("backend", ["eager", "traced"])
@pytest.mark.parametrize("max_grad_norm", [None, 0.3])
@pytest.mark.parametrize(("method", "peer", "settings"), CASES)
def test_fifty_steps_on_a_schedule_match_torch_optim(
    method, peer, settings, max_grad_norm, backend
):
    own = {**settings, "lr": Linear(1e-2, 1e-3), "max_grad_norm": max_grad_norm}
    fit = Engine(compile=backend, steps=50).build(Fit, method, own)
    twin = copy.deepcopy(fit.net)
    optimizer, generator = peer(twin.parameters(), **settings), torch.Generator().manual_seed(0)
    for step in range(50):
        x = torch.randn(8, 3, generator=generator)
        fit.engine.clock.step = step
        fit.step(x)
        optimizer.param_groups[0]["lr"] = 1e-2 - 9e-3 * step / 50
        optimizer.zero_grad()
        loss_of(twin, x).backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), max_grad_norm or float("inf"))
        optimizer.step()
        assert fit.step.latest["norm"] == pytest.approx(float(norm), rel=1e-3)
    assert fit.engine.backend == backend
    torch.testing.assert_close(fit.net.state_dict(), twin.state_dict(), atol=2e-5, rtol=0)


def test_a_shared_parameter_has_one_owner_and_a_frozen_one_has_none():
    engine, shared, head, frozen = Engine(), nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
    first = engine.optimizer(shared, frozen.requires_grad_(False), lr=0.1)
    second = engine.optimizer(shared, head, lr=0.1)
    assert list(map(id, first.owned)) == list(map(id, shared.parameters()))
    assert list(map(id, second.owned)) == list(map(id, head.parameters()))
    with pytest.raises(UsageError, match="nothing to learn"):
        engine.optimizer(shared, lr=0.1)


def test_a_target_follows_by_tau_and_takes_the_statistics():
    engine, net = Engine(), nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer, target = engine.optimizer(net, lr=0.1), engine.target(net)
    before = net[0].weight.detach().clone()
    optimizer.minimize(net(torch.arange(8.0).view(4, 2)).pow(3).sum() + net[0].weight.sum())
    assert torch.equal(target.network[0].weight, before)
    target.follow(0.25)
    torch.testing.assert_close(target.network[0].weight, 0.75 * before + 0.25 * net[0].weight)
    assert torch.equal(target.network[1].running_mean, net[1].running_mean)
    assert net[1].running_mean.any() and not target.train().network.training
