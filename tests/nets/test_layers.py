import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal, kl_divergence
from torch.utils.flop_counter import FlopCounterMode

from canter.core.gym_spaces import to_space
from canter.nets.convolutional import cnn
from canter.nets.distributions import Categoricals, Gaussian, Mixed
from canter.nets.layers import BatchRenorm, mlp, multiply_adds


def test_batch_renorm_is_batch_norm_at_first_and_then_its_running_statistics():
    torch.manual_seed(0)
    layer, x = BatchRenorm(3), 0.5 + 1.5 * torch.randn(16, 3)
    plain = torch.nn.functional.batch_norm(x, None, None, training=True, eps=layer.EPS)
    torch.testing.assert_close(layer(x), plain)
    layer.batches.fill_(layer.WARM_UP)
    expected = layer.eval()(x)
    found = layer.train()(x.requires_grad_())
    torch.testing.assert_close(found, expected)
    # The gradient still knows that moving the whole batch moves its mean too.
    assert torch.autograd.grad(found.sum(), x)[0].abs().max() == pytest.approx(0, abs=1e-5)


def test_simba_is_an_embedding_then_residual_blocks_then_a_norm():
    torch.manual_seed(0)
    embed, *blocks, _, last = network = mlp(3, (4, 4), 2, "relu", "simba")
    x = torch.randn(5, 3)
    hidden, norm = embed(x), torch.nn.functional.layer_norm
    for _, widen, _, narrow in (block.branch for block in blocks):
        assert widen.out_features == 16
        hidden = hidden + narrow(widen(norm(hidden, [4])).relu())
    assert len(blocks) == 2
    torch.testing.assert_close(network(x), last(norm(hidden, [4])))


def test_kl_divergences_match_pytorchs_under_a_mask():
    torch.manual_seed(0)
    mask, ours, theirs = torch.tensor([[1, 0, 1, 1, 1]]).bool(), [], []
    for mean, log_std, logits in [(*torch.randn(2, 6, 2), torch.randn(6, 5)) for _ in range(2)]:
        ours.append(Mixed(Gaussian(mean, log_std), Categoricals(logits, (3, 2), mask)))
        choices = (Categorical(logits=logits[:, None, part]) for part in ([0, 2], [3, 4]))
        theirs.append([Normal(mean, log_std.exp()), *choices])
    expected = sum(kl_divergence(*pair).sum(1) for pair in zip(*theirs, strict=True))
    torch.testing.assert_close(ours[0].kl(ours[1]), expected)


@pytest.mark.parametrize(
    ("shape", "hidden", "style", "network"),
    [
        ((17,), (256, 256), "mlp", lambda: mlp(17, (256, 256), 1, "relu")),
        ((17,), (128, 128), "simba", lambda: mlp(17, (128, 128), 1, "relu", "simba")),
        ((4, 84, 84), (), "mlp", lambda: cnn(4, 84, 84)),
    ],
)
def test_the_estimate_of_work_is_near_pytorchs_count(shape, hidden, style, network):
    with FlopCounterMode(display=False) as counter:
        network()(torch.zeros(1, *shape))
    obs = to_space(spaces.Box(0, 255, shape, np.uint8))
    assert multiply_adds(obs, hidden, style) == pytest.approx(counter.get_total_flops() / 2, 0.1)
