import pytest
import torch
from naive import CONTINUOUS, B, batch_of
from probes import assert_same_bits, small, tensors

import canter


def updated(**setup):
    learner = small("sac", optimizer="sgd").build(CONTINUOUS, **setup)
    torch.manual_seed(0)
    for _ in range(3):
        learner.step(batch_of(torch.rand(B, 2)), torch.randn(2, B, 2))
    assert learner.engine.backend == setup["compile"]
    return learner


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "bf16"), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in ("tf32", "bf16"))],
)
def test_less_precision_is_near_float32_and_leaves_the_weights_in_it(device, precision):
    exact = updated(compile="eager", device=device)
    eager, traced = (
        updated(compile=x, device=device, precision=precision) for x in ("eager", "traced")
    )
    torch.testing.assert_close(tensors(traced), tensors(exact), atol=3e-3, rtol=0.03)
    if device == "cpu":
        assert_same_bits(eager, traced)
        assert not torch.equal(eager.critic_optimizer.flat, exact.critic_optimizer.flat)


def test_an_unknown_precision_is_refused():
    with pytest.raises(canter.UsageError, match="Did you mean 'bf16'"):
        canter.SAC().build(CONTINUOUS, precision="fp16")
