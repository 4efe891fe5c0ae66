"""Many runs of a step in one native call, against the same step called once at a time."""

import numpy as np
import pytest
import torch
from probes import assert_same_bits
from torch import nn

from canter import DivergedError, UsageError
from canter.buffers.minibatches import Minibatches
from canter.engine import Engine
from canter.engine.undisturbed import undisturbed
from canter.nets.statistics import Scaler


class Fit(nn.Module):
    def __init__(self, target, engine):
        super().__init__()
        self.engine, self.network = engine, nn.Linear(3, 1)
        self.optimizer = engine.optimizer(self.network, lr=0.1)
        self.batches = Minibatches(8, engine.stream("minibatches"))
        self.batches.load(x=torch.arange(180.0).view(60, 3).sin(), y=target)
        self.step = engine.update(self._step)

    def _step(self, batch):
        loss = batch.mean((self.network(batch["x"])[:, 0] - batch["y"]).square())
        return {"loss": loss, "norm": self.optimizer.minimize(loss)}

    def epoch(self):
        return self.batches.epoch(torch.ones(60, 1, dtype=torch.bool))


def pair(target, backend="inductor"):
    return [Engine(0, compile=backend).build(Fit, target) for _ in range(2)]


@pytest.mark.parametrize("backend", ["inductor", "traced"])
def test_an_epoch_in_one_call_is_its_updates_one_by_one(backend):
    together, singly = pair(torch.linspace(0, 1, 60), backend)
    for _ in range(3):
        assert not together.step.over(together.epoch())
        for batch in singly.epoch():
            singly.step(batch)
    assert_same_bits(together, singly)
    assert vars(together.engine.counts) == vars(singly.engine.counts)
    assert together.engine.metrics() == singly.engine.metrics()
    seen = []
    assert together.step.over(together.epoch(), until=lambda x: seen.append(x) or len(seen) == 3)
    assert (together.engine.updates, seen[-1]) == (27, together.step.latest)


def test_an_epoch_stops_at_the_update_that_diverges():
    together, singly = pair(torch.zeros(60).index_fill(0, torch.tensor(7), torch.inf))
    with pytest.raises(DivergedError, match="loss became"):
        together.step.over(together.epoch())
    with pytest.raises(DivergedError, match="loss became"):
        for batch in singly.epoch():
            singly.step(batch)
    assert 1 < together.engine.updates == singly.engine.updates < 8


@pytest.mark.parametrize("backend", ["inductor", "traced", "eager"])
def test_a_procedure_runs_as_often_as_it_is_told(backend):
    state = torch.tensor([0, 1])
    step = Engine(compile=backend).procedure(
        lambda: state.copy_(torch.stack([state[1], state.sum()]))
    )
    for times in 1, 0, 49:
        step(times)
    assert (state[0].item(), step.engine.counts.calls) == (12_586_269_025, 50)  # Fibonacci's 50th


def scaled(scaler, obs, nothing, more):
    return scaler(obs[0]).sum(1) + more


def test_a_pass_over_any_number_of_rows_needs_one_graph(libraries):
    engine = Engine(compile=True)
    scaler = engine.serve(Scaler(torch.ones(3), torch.full((3,), 0.5), 0))
    for count in 1, 255, 256, 257, 1024, 1300:
        rows = (torch.arange(6.0 * count).view(count, 6)[:, ::2] % 7,), None, torch.arange(count)
        assert torch.equal(engine.over_rows(scaled, scaler)(*rows), scaled(scaler, *rows))
    assert (len(libraries), engine.counts.calls) == (1, 0)


def test_a_stretch_spares_only_canters_own_steps_their_checks():
    engine, x = Engine(compile="traced"), np.ones(3, np.float32)
    scaler, gain = engine.serve(Scaler(torch.zeros(3), torch.ones(3), 0)), [2]
    own, users = engine.function(scaler), engine.function(lambda x: gain[0] * x)
    assert own(x).sum() == 3 and own.shortcut() is None
    with undisturbed():
        assert (own(x).sum(), own(2 * x).sum(), users(x).sum()) == (3, 6, 6)
        assert own.shortcut() is not None and users.shortcut() is None
        gain[0] = 3
        assert users(x).sum() == 9
    with undisturbed():
        assert own.shortcut() is None


def test_a_frozen_weight_is_found_at_the_start_of_the_next_stretch():
    learner, _ = pair(torch.zeros(60))
    with undisturbed():
        learner.step.over(learner.epoch())
    learner.network.weight.requires_grad_(False)
    with undisturbed(), pytest.raises(UsageError, match="was frozen"):
        learner.step.over(learner.epoch())
