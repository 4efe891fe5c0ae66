"""The default network bodies."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from canter.core.spaces import Space
from canter.nets.convolutional import WORK_OF_A_PIXEL
from canter.nets.features import one_hot_width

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
Activation = Literal[*ACTIVATIONS]  # type: ignore[valid-type]
Style = Literal["mlp", "layer_norm", "simba", "batch_norm", "unit_norm"]
_WIDENING = 4


def mlp(
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    activation: str,
    style: str = "mlp",
    dropout: float = 0.0,
) -> nn.Sequential:
    sizes = [inputs, *hidden]
    if style == "unit_norm":
        return _unit_norm_mlp(sizes, outputs, activation, dropout)
    layers: list[nn.Module] = [BatchRenorm(inputs)] if style == "batch_norm" else []
    for number, (before, after) in enumerate(pairwise(sizes)):
        if style == "simba":
            layers += [nn.Linear(before, after)] if before != after or not number else []
            layers.append(ResidualBlock(after, activation, dropout))
            continue
        layers.append(nn.Linear(before, after))
        layers += [Dropout(dropout)] if dropout else []
        layers += [nn.LayerNorm(after)] if style == "layer_norm" else []
        layers.append(ACTIVATIONS[activation]())
        layers += [BatchRenorm(after)] if style == "batch_norm" else []
    layers += [nn.LayerNorm(sizes[-1])] if style == "simba" and hidden else []
    return nn.Sequential(*layers, nn.Linear(sizes[-1], outputs))


def _unit_norm_mlp(
    sizes: list[int], outputs: int, activation: str, dropout: float
) -> nn.Sequential:
    """XQC's body (Palenicek et al., 2026)."""
    layers: list[nn.Module] = [BatchNorm(sizes[0], shifts=False)]
    for before, after in pairwise(sizes):
        layers += [UnitLinear(before, after, bias=False), *[Dropout(dropout)] * bool(dropout)]
        layers += [BatchNorm(after), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, UnitLinear(sizes[-1], outputs))


def multiply_adds(obs: Space, hidden: Sequence[int], style: str, cnn: str = "plain") -> int:
    """Roughly, for one observation through the default encoder and ``mlp``, but its last layer."""
    pixels = sum(leaf.size for leaf in obs.leaves if leaf.is_image)
    widths = [obs.size - pixels + sum(map(one_hot_width, obs.choices)), *hidden]
    blocks = sum(2 * _WIDENING * width**2 for width in hidden) if style == "simba" else 0
    return WORK_OF_A_PIXEL[cnn] * pixels + sum(a * b for a, b in pairwise(widths)) + blocks


class Dropout(nn.Dropout):
    """Dropout that stays on in a target network, as DroQ's does (Hiraoka et al., 2022)."""

    trains_in_targets = True


class ResidualBlock(nn.Module):
    """``x + MLP(LayerNorm(x))``, four times as wide inside: SimBa's block (Lee et al., 2025)."""

    def __init__(self, width: int, activation: str, dropout: float = 0.0) -> None:
        super().__init__()
        inner = mlp(width, [_WIDENING * width], width, activation, dropout=dropout)
        self.branch = nn.Sequential(nn.LayerNorm(width), *inner)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class BatchRenorm(nn.Module):
    """Batch norm that, after a warm-up, is corrected to its running statistics (Ioffe, 2017)."""

    MOMENTUM, EPS, WARM_UP = 0.01, 1e-3, 100_000
    running_mean: Tensor
    running_var: Tensor
    batches: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        usual = (self.running_var + self.EPS).rsqrt()
        if not self.training:
            return (x - self.running_mean) * (usual * self.weight) + self.bias
        mean = x.mean(0)
        centred = x - mean
        variance = centred.square().mean(0)
        inverse = (variance + self.EPS).rsqrt()
        with torch.no_grad():
            warm = self.batches >= self.WARM_UP
            stretch = (usual / inverse).clamp(1 / 3, 3).where(warm, 1)
            shift = ((mean - self.running_mean) * usual).clamp(-5, 5).where(warm, 0)
            self.running_mean.lerp_(mean, self.MOMENTUM)
            self.running_var.lerp_(variance, self.MOMENTUM)
            self.batches += 1
        return centred * (inverse * stretch * self.weight) + (shift * self.weight + self.bias)


class BatchNorm(BatchRenorm):
    """With no correction. A target network, too, goes by its batch's own statistics."""

    WARM_UP = 2**62
    trains_in_targets = True

    def __init__(self, width: int, shifts: bool = True) -> None:
        """A shift that the next norm undoes has rounding for a gradient, which Adam follows."""
        super().__init__(width)
        if not shifts:
            del self.bias
            self.register_buffer("bias", torch.zeros(width), persistent=False)


class UnitLinear(nn.Linear):
    """Each unit's incoming weights have length 1, at first and after each step of its optimiser.

    Weights before a norm would otherwise grow, and the steps shrink in proportion.
    """

    is_constrained = True

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.constrain()

    @torch.no_grad()
    def constrain(self) -> None:
        self.weight.mul_((self.weight.square().sum(1, keepdim=True) + 1e-24).rsqrt())


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Inside, dropout is off, and batch norm uses its running statistics and leaves them alone."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def one_hot(action: Tensor, choices: Sequence[int]) -> Tensor:
    """[..., A] with each of its last columns spread over that choice's values."""
    if not choices:
        return action
    continuous = action.shape[-1] - len(choices)
    parts = [action[..., :continuous]] if continuous else []
    for column, count in enumerate(choices, continuous):
        codes = torch.arange(count, device=action.device)
        parts.append((action[..., column, None] == codes).float())
    return torch.cat(parts, -1)


def beside(first: Tensor | None, second: Tensor | None) -> Any:
    """The columns of both, or of whichever is there."""
    if first is None or second is None:
        return second if first is None else first
    return torch.cat([first, second], -1)


def flatten(obs_spec: object) -> nn.Module:
    """An ``encoder=`` that hands an image to the body as a plain vector."""
    return nn.Flatten()


def initialize_orthogonally(network: nn.Module, last_gain: float = math.sqrt(2)) -> None:
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        if isinstance(layer, UnitLinear):
            layer.constrain()


def dueling(output: Tensor) -> Tensor:
    """[B, 1 + M, ...] to [B, M, ...]: a state value plus centred advantages (Wang et al., 2016)."""
    value, advantage = output[:, :1], output[:, 1:]
    return value + advantage - advantage.mean(1, keepdim=True)
