"""IMPALA's residual image encoder (Espeholt et al., 2018, figure 3, right)."""

from torch import Tensor, nn

FILTERS, FEATURES = (16, 32, 32), 256
WORK_OF_A_PIXEL = 2000
"""Its multiply-adds on 4×84×84, over the size of that input."""


class ConvolutionalBlock(nn.Sequential):
    def __init__(self, filters: int) -> None:
        first, second = (nn.Conv2d(filters, filters, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def impala(channels: int, height: int, width: int, *, layer_norm: bool = False) -> nn.Sequential:
    """Three stages that each halve the image and pass it through two residual blocks."""
    layers: list[nn.Module] = []
    for filters in FILTERS:
        layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [ConvolutionalBlock(filters), ConvolutionalBlock(filters)]
        channels, height, width = filters, (height + 1) // 2, (width + 1) // 2
    layers += [nn.ReLU(), nn.Flatten(), nn.Linear(channels * height * width, FEATURES)]
    layers += [nn.LayerNorm(FEATURES)] if layer_norm else []
    return nn.Sequential(*layers, nn.ReLU())
