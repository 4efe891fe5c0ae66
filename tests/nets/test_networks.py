import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

import canter
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.envs import to_space
from canter.nets.convolutional import cnn
from canter.nets.distributions import Categoricals, Gaussian, Mixed, squashed_sample
from canter.nets.features import converter


def test_a_mixed_distribution_matches_torch_distributions():
    torch.manual_seed(0)
    mean, log_std, logits = torch.randn(5, 2), torch.randn(2), torch.randn(5, 5)
    mask = torch.tensor([True, True, True, False, True]).expand(5, 5)
    ours = Mixed(Gaussian(mean, log_std), Categoricals(logits, (2, 3), mask))
    action = ours.choose(torch.randn(5, 7))
    normal = distributions.Normal(mean, log_std.exp())
    groups = [
        distributions.Categorical(logits=x)
        for x in logits.masked_fill(~mask, -torch.inf).split([2, 3], 1)
    ]
    log_prob = sum(group.log_prob(action[:, 2 + i]) for i, group in enumerate(groups))
    torch.testing.assert_close(
        ours.log_prob(action), normal.log_prob(action[:, :2]).sum(1) + log_prob
    )
    torch.testing.assert_close(
        ours.entropy(), normal.entropy().sum(1) + sum(g.entropy() for g in groups)
    )


def test_gumbel_noise_samples_the_softmax_of_the_legal_actions():
    logits = torch.tensor([0.2, 0.6, 5.0, 0.2]).log().expand(20_000, 4)
    noise = torch.tensor(np.random.default_rng(0).gumbel(size=(20_000, 4)))
    drawn = Categoricals(logits, (4,), torch.tensor([True, True, False, True])).choose(noise)
    assert (drawn.long().flatten().bincount() / 20_000).tolist() == pytest.approx(
        [0.2, 0.6, 0, 0.2], abs=0.01
    )


def test_a_squashed_density_stays_finite_where_tanh_saturates():
    _, log_prob = squashed_sample(
        Gaussian(torch.full((1, 1), 50.0), torch.zeros(1)), torch.zeros(1, 1)
    )
    assert float(log_prob) == pytest.approx(100 - np.log(4) - 0.5 * np.log(2 * np.pi))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((3, 40, 48), (3, 40, 48)),
        ((40, 48, 3), (3, 40, 48)),
        ((4, 84, 84), (4, 84, 84)),
        ((8, 8, 12), (12, 8, 8)),
        ((32, 20), (1, 32, 20)),
        ((2, 20, 30, 3), (6, 20, 30)),
    ],
)
def test_images_arrive_channels_first_in_the_unit_range(shape, expected):
    image = converter(Space("box", shape, "uint8", 0, 255))(
        torch.full((2, *shape), 255, dtype=torch.uint8)
    )
    assert image.shape == (2, *expected) and image.unique().tolist() == [1]


def test_channel_order_moves_no_pixel():
    picture = torch.arange(6 * 7 * 3, dtype=torch.uint8).view(1, 6, 7, 3)
    converted = converter(Space("box", (6, 7, 3), "uint8", 0, 255))(picture)
    torch.testing.assert_close(converted[0, 1] * 255, picture[0, :, :, 1].float())


@pytest.mark.parametrize(
    "size", [(5, 5), (10, 10), (5, 200), (40, 48), (64, 64), (210, 160), (480, 640)]
)
def test_the_cnn_fits_small_and_large_images(size):
    network = cnn(3, *size)
    assert network(torch.zeros(1, 3, *size)).ndim == 2
    assert sum(p.numel() for p in network.parameters()) < 10**7


def test_codes_are_one_hot_from_their_start():
    leaf = to_space(spaces.MultiDiscrete([2, 3], start=[10, -1]))
    assert converter(leaf)(torch.tensor([[11, -1]])).tolist() == [[0, 1, 1, 0, 0]]


PRIVILEGED = EnvSpec(
    to_space(
        spaces.Dict(seen=spaces.Box(-9, 9, (2,)), sim=spaces.Dict(secret=spaces.Box(-9, 9, (1,))))
    ),
    to_space(spaces.Box(-1, 1, (1,))),
)


@pytest.mark.parametrize("name", ["ppo", "reinforce", "sac", "td3"])
def test_a_privileged_critic_sees_what_the_actor_does_not(name):
    learner = canter.preset(name, actor_keys=["seen"], critic_keys=["seen", "sim.secret"]).build(
        PRIVILEGED
    )
    views = [{"seen": [1.0, 2.0], "sim": {"secret": [secret]}} for secret in (0.0, 5.0)]
    assert learner.policy.act(views[0]) == learner.policy.act(views[1])
    assert learner.policy.act({"seen": [1.0, 2.0]}) == learner.policy.act(views[1])
    with pytest.raises(canter.UsageError, match="lacks 'sim.secret'"):
        learner.value({"seen": [1.0, 2.0]})
    assert learner.value(views[0]) != learner.value(views[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actor_keys": ["sen"]}, "Did you mean 'seen'"),
        ({"encoder": nn.Identity()}, "not an instance"),
        ({"encoder": lambda: nn.Identity()}, r"encoder\(obs_spec\)"),
        ({"encoder": lambda spec: nn.Linear(3, 3)}, "the encoder failed on a batch of Dict"),
        ({"actor": lambda inputs, outputs: nn.Linear(inputs, 7)}, r"Return \[batch, 1\]"),
        ({"critic": lambda inputs, outputs: 3}, "returned a int"),
    ],
)
def test_a_network_that_cannot_work_is_refused_when_built(options, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.PPO(**options).build(PRIVILEGED)
