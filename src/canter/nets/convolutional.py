"""The default encoders of images."""

from torch import Tensor, nn

WORK_OF_A_PIXEL = {"plain": 330, "impala": 2000}
"""Multiply-adds on 4×84×84, over the size of that input."""


def cnn(
    channels: int,
    height: int,
    width: int,
    *,
    layer_norm: bool = False,
    padded: bool = False,
    bottleneck: int | None = None,
) -> nn.Sequential:
    """The Nature CNN from 64 pixels up (Mnih et al., 2015), and fewer layers below.

    At most sizes its strides miss the last few rows and columns. One that is ``padded`` sees all.
    """
    if min(height, width) >= 64 and not padded:
        plan, features = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512
    elif max(height, width) > 16:
        plan, features = [(16, 3, 2, 1), (32, 3, 2, 1)], 256
    else:
        plan, features = [(16, 3, 1, 0)], 128
    layers: list[nn.Module] = []
    while plan or height * width > 256:
        filters, kernel, stride, padding = plan.pop(0) if plan else (64, 3, 2, 1)
        layers.append(nn.Conv2d(channels, filters, kernel, stride, padding))
        layers += [nn.GroupNorm(1, filters), nn.ReLU()] if layer_norm else [nn.ReLU()]
        height, width = ((size + 2 * padding - kernel) // stride + 1 for size in (height, width))
        channels = filters
    last = _last_layers(channels * height * width, features, layer_norm, bottleneck)
    return nn.Sequential(*layers, *last)


class ResidualConvolutions(nn.Sequential):
    def __init__(self, filters: int) -> None:
        first, second = (nn.Conv2d(filters, filters, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def impala(
    channels: int,
    height: int,
    width: int,
    *,
    layer_norm: bool = False,
    bottleneck: int | None = None,
) -> nn.Sequential:
    """Three stages that halve the image, each with two residual blocks (Espeholt et al., 2018)."""
    layers: list[nn.Module] = []
    for filters in (16, 32, 32):
        layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [ResidualConvolutions(filters), ResidualConvolutions(filters)]
        channels, height, width = filters, (height + 1) // 2, (width + 1) // 2
    last = _last_layers(channels * height * width, 256, layer_norm, bottleneck)
    return nn.Sequential(*layers, nn.ReLU(), *last)


def _last_layers(
    inputs: int, features: int, layer_norm: bool, bottleneck: int | None
) -> list[nn.Module]:
    """Beside hundreds of features, a critic hardly sees its action. A ``bottleneck`` leaves few."""
    if bottleneck:
        return [nn.Flatten(), nn.Linear(inputs, bottleneck), nn.LayerNorm(bottleneck), nn.Tanh()]
    norm = [nn.LayerNorm(features)] if layer_norm else []
    return [nn.Flatten(), nn.Linear(inputs, features), *norm, nn.ReLU()]
