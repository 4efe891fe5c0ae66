"""Wherever a module keeps a Python number that changes, a traced run ends like an eager one."""

import pytest
import torch
from probes import QUIET

import canter
from canter.testing.comparing import assert_same_bits

HOMES = {
    "class": (lambda m: m.shared, lambda m: setattr(m, "shared", m.shared + 1)),
    "dict": (lambda m: m.table["k"], lambda m: m.table.update(k=m.table["k"] + 1)),
    "list": (lambda m: m.row[-1], lambda m: m.row.append(m.row[-1] + 1)),
    "tuple": (lambda m: m.pair[0], lambda m: setattr(m, "pair", (m.pair[0] + 1, 0))),
}


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("changed_by", ["callback", "forward"])
def test_a_changing_number_is_noticed(home, changed_by, notices):
    read, change = HOMES[home]

    class Scaling(torch.nn.Module):
        shared = 1.0

        def __init__(self, obs_spec):
            super().__init__()
            self.table, self.row, self.pair = {"k": 1.0}, [1.0], (1.0, 0)

        def forward(self, x):
            if changed_by == "forward" and self.training:
                change(self)
            return x * read(self)

    class Changing:
        def on_round(self, context):
            if changed_by == "callback":
                change(context.learner.policy.network.encoding.encoder)

    algorithm = canter.PPO(encoder=Scaling, hidden=(4,), rollout_steps=16, epochs=2)
    settings = {**QUIET, "steps": 48, "n_envs": 2, "callbacks": [Changing()]}
    traced, eager = (
        canter.train(algorithm, "CartPole-v1", compile=compile, **settings).learner
        for compile in ("traced", False)
    )
    assert_same_bits(traced, eager, "a traced run and an eager one")
    assert any("Python attribute Scaling." in line for line in notices)
