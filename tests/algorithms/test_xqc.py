"""XQC's whole update beside a naive one, and its parts under other algorithms."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from naive import CONTINUOUS, B, batch_of
from probes import QUIET, Bandit, learn, small
from torch.nn import functional as F

import canter
from canter.nets.layers import BatchNorm, UnitLinear

ATOMS, LR, TAU = 11, 1e-2, 0.1


def forward(body, x, by_batch):
    for layer in body:
        if isinstance(layer, BatchNorm):
            mean, var = layer.running_mean, layer.running_var
            if by_batch:
                mean, var = x.mean(0), x.var(0, correction=0)
                layer.running_mean = 0.99 * layer.running_mean + 0.01 * mean.detach()
                layer.running_var = 0.99 * layer.running_var + 0.01 * var.detach()
            x = (x - mean) / (var + 1e-3).sqrt() * layer.weight + layer.bias
        else:
            x = F.linear(x, layer.weight, layer.bias) if hasattr(layer, "weight") else x.relu()
    return x


def sample(actor, obs, noise, by_batch):
    mean, log_std = forward(actor, obs, by_batch).chunk(2, 1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
    before = mean + normal.scale * noise
    return before.tanh(), (normal.log_prob(before) + 2 * before.cosh().log()).sum(1)


def descend(optimizer, loss, bodies):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for layer in (x for body in bodies for x in body if isinstance(x, UnitLinear)):
        layer.weight.data = F.normalize(layer.weight.data, dim=1)


class Naive:
    def __init__(self, learner):
        self.actor = copy.deepcopy(learner.policy.network.body)
        self.critics = [copy.deepcopy(x.body) for x in learner.critics]
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = torch.tensor(math.log(0.3), requires_grad=True)
        groups = [x for c in self.critics for x in c.parameters()], self.actor.parameters()
        self.optimizers = [torch.optim.Adam(x, LR) for x in (*groups, [self.log_alpha])]
        self.grid = torch.linspace(-5, 5, ATOMS)

    @torch.no_grad()
    def target(self, batch, rows, log_prob):
        later = [forward(x, rows, True)[B:].softmax(1) for x in self.targets]
        target = torch.zeros(B, ATOMS)
        for i in range(B):
            probs = min((x[i] for x in later), key=lambda p: p @ self.grid)
            for p, z in zip(probs, self.grid, strict=True):
                z = batch.reward[i] + batch.discount[i] * (z - self.log_alpha.exp() * log_prob[i])
                target[i] += p * (1 - (z.clamp(-5, 5) - self.grid).abs()).clamp(min=0)
        return target

    def step(self, batch, noise, with_actor):
        (obs,), (next_obs,) = batch.obs, batch.next_obs
        with torch.no_grad():
            action, log_prob = sample(self.actor, next_obs, noise[0], False)
        rows = torch.cat([torch.cat([obs, batch.action], 1), torch.cat([next_obs, action], 1)])
        target = self.target(batch, rows, log_prob)
        loss = sum(F.cross_entropy(forward(x, rows, True)[:B], target) for x in self.critics)
        descend(self.optimizers[0], loss, self.critics)
        if with_actor:
            action, log_prob = sample(self.actor, obs, noise[1], True)
            seen = torch.cat([obs, action], 1)
            q = torch.minimum(
                *(forward(x, seen, False).softmax(1) @ self.grid for x in self.critics)
            )
            loss = (self.log_alpha.exp().detach() * log_prob - q).mean()
            descend(self.optimizers[1], loss, [self.actor])
            descend(self.optimizers[2], self.log_alpha * (1 - log_prob.mean().detach()), [])
        for target, critic in zip(self.targets, self.critics, strict=True):
            for ours, theirs in zip(target.parameters(), critic.parameters(), strict=True):
                ours.data.lerp_(theirs.data, TAU)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_six_updates_are_those_of_a_naive_version(backend):
    sizes = {"hidden": (8, 8), "critic_hidden": (16, 16), "atoms": ATOMS}
    rates = {"lr": LR, "tau": TAU, "initial_entropy_coef": 0.3}
    options = canter.XQC(**sizes, **rates, normalize_obs=False, normalize_reward=False)
    learner = options.build(CONTINUOUS, compile=backend)
    naive, first = Naive(learner), copy.deepcopy(learner.policy.network.body[1].weight)
    torch.manual_seed(0)
    for number in range(6):
        batch, noise = batch_of(torch.rand(B, 2)), torch.randn(2, B, 2)
        learner.step(batch, noise, with_actor=number % 3 == 2)
        naive.step(batch, noise, number % 3 == 2)
    assert learner.engine.backend == backend and not first.allclose(naive.actor[1].weight)
    ours = [learner.policy.network, *learner.critics, *learner.target_critics.network]
    for found, wanted in zip(ours, [naive.actor, *naive.critics, *naive.targets], strict=True):
        pair = [dict(x.named_parameters()) for x in (found.body, wanted)]
        torch.testing.assert_close(*pair, atol=2e-5, rtol=0)
    assert learner.entropy_coef().item() == pytest.approx(naive.log_alpha.exp().item(), rel=1e-5)


@pytest.mark.parametrize(("name", "env"), [("td3", "Pendulum-v1"), ("rainbow", "CartPole-v1")])
def test_other_algorithms_keep_unit_weights_too(name, env):
    run = canter.train(small(name, network="unit_norm"), env, steps=80, **QUIET)
    learning = [
        x for x in run.learner.modules() if type(x) is UnitLinear and x.weight.requires_grad
    ]
    assert run.learner.engine.updates and len(learning) >= 2
    for layer in learning:
        torch.testing.assert_close(layer.weight.norm(dim=1), torch.ones(len(layer.weight)))


def test_on_policy_algorithms_refuse_them():
    with pytest.raises(canter.UsageError, match="network 'unit_norm'"):
        canter.PPO(network="unit_norm")


def test_a_grid_that_no_scale_serves_is_pointed_out(notices):
    small("xqc", normalize_reward=False, max_value=900).build(CONTINUOUS)
    assert not notices
    small("xqc", normalize_reward=False).build(CONTINUOUS)
    assert "only returns within ±5" in notices[0]


def test_categorical_critics_of_sac_learn_the_whole_distribution():
    """A toss that pays 1 one time in four, and otherwise -2."""
    rng = np.random.default_rng(0)
    env = partial(Bandit, spaces.Box(-1, 1), lambda *_: 1 if rng.random() < 0.25 else -2)
    options = {"atoms": 7, "max_value": 3, "normalize_reward": False, "lr": canter.Linear(2e-2, 0)}
    learner = learn("sac", env, 500, **options).learner
    probs = learner.critics(learner.policy.prepare((torch.zeros(1, 1),)), torch.zeros(1, 1))
    assert probs.softmax(2)[0, 0].tolist() == pytest.approx([0, 0.75, 0, 0, 0.25, 0, 0], abs=0.08)
