"""The default network bodies."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

Activation = Literal[
    "tanh",
    "relu",
    "elu",
    "gelu",
    "silu",
    "leaky_relu",
    "relu6",
    "selu",
    "mish",
    "softplus",
    "sigmoid",
]
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "relu6": nn.ReLU6,
    "selu": nn.SELU,
    "mish": nn.Mish,
    "softplus": nn.Softplus,
    "sigmoid": nn.Sigmoid,
}


def mlp(inputs: int, hidden: Sequence[int], outputs: int, activation: str) -> nn.Sequential:
    sizes = [inputs, *hidden]
    layers: list[nn.Module] = []
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], outputs))


def flatten(obs_spec: object) -> nn.Module:
    """An ``encoder=`` that hands an image to the body as a plain vector."""
    return nn.Flatten()


def cnn(channels: int, height: int, width: int) -> nn.Sequential:
    """The Nature CNN from 64 pixels up (Mnih et al., 2015), and fewer layers below."""
    if min(height, width) >= 64:
        plan, features = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512
    elif max(height, width) > 16:
        plan, features = [(16, 3, 2, 1), (32, 3, 2, 1)], 256
    else:
        plan, features = [(16, 3, 1, 0)], 128
    layers: list[nn.Module] = []
    while plan or height * width > 256:
        filters, kernel, stride, padding = plan.pop(0) if plan else (64, 3, 2, 1)
        layers += [nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU()]
        height, width = ((size + 2 * padding - kernel) // stride + 1 for size in (height, width))
        channels = filters
    dense = nn.Linear(channels * height * width, features)
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU())


def initialize_orthogonally(network: nn.Module, last_gain: float = math.sqrt(2)) -> None:
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def dueling(output: Tensor) -> Tensor:
    """[B, 1 + M] to Q-values [B, M]: a state value plus centred advantages (Wang et al., 2016)."""
    value, advantage = output[:, :1], output[:, 1:]
    return value + advantage - advantage.mean(1, keepdim=True)
