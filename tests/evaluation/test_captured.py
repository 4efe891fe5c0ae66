"""An evaluator that reuses its graph scores as one that has never seen a policy."""

import pytest
import torch
from torch import nn

import canter

OFFSET = 0.0


class Tuned(nn.Linear):
    """Has a setting of its own, a global one and a tensor that no ``state_dict`` holds."""

    scale, draws = 1.0, False

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.shift = torch.zeros(outputs)

    def forward(self, x):
        noise = torch.randn_like(self.shift) if self.draws else 0
        return self.scale * super().forward(x) + self.shift + OFFSET + noise


def layer(policy):
    return next(x for x in policy.modules() if isinstance(x, Tuned))


@pytest.mark.parametrize(("deterministic", "memory"), [(True, None), (False, "gru")])
def test_only_a_change_that_weights_cannot_carry_is_captured_again(
    deterministic, memory, monkeypatch, notices
):
    with canter.make_envs("Pendulum-v1") as envs:
        policy = canter.PPO(actor=Tuned, memory=memory).build(envs.spec).policy
    ours, runs = layer(policy), []
    steps = [
        (lambda: None, True),
        (lambda: ours.weight.data.add_(0.1), False),
        (lambda: ours.shift.add_(0.1), False),
        (lambda: setattr(ours, "scale", 0.5), True),
        (lambda: monkeypatch.setitem(globals(), "OFFSET", 0.1), True),
        (lambda: setattr(ours, "draws", True), True),
    ]
    settings = {"episodes": 9, "max_steps": 3, "deterministic": deterministic}
    with canter.Evaluator("Pendulum-v1", **settings) as evaluator:
        for change, captures in steps:
            change()
            before = evaluator._scorer._captured._kept
            evaluator.submit(policy)
            assert (evaluator._scorer._captured._kept is not before) == captures
            runs.append(evaluator.wait()[0].returns.tolist())
            policy.backend = "eager"
            assert runs[-1] == canter.evaluate(policy, "Pendulum-v1", **settings).returns.tolist()
            policy.backend = "traced"
    assert len({*map(tuple, runs)}) == len(runs) and not any("eagerly" in x for x in notices)
