"""Wrappers that give any body a second, random input. Without it they are deterministic."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.nets.layers import ACTIVATIONS
from canter.ops.atoms import midpoints

COSINES = 64


class Noisy(nn.Module):
    """Learned, factorised Gaussian noise on each linear layer (Fortunato et al., 2018)."""

    def __init__(self, body: nn.Module, deviation: float) -> None:
        super().__init__()
        self.body = body
        layers = {name: x for name, x in body.named_modules() if isinstance(x, nn.Linear)}
        if not layers:
            raise UsageError(
                "noise goes on nn.Linear layers, and the critic has none. Turn it off."
            )
        self._names = [f"{name}." if name else "" for name in layers]
        # The last column is the bias's.
        self.deviations = nn.ParameterList(
            torch.full((x.out_features, x.in_features + 1), deviation / math.sqrt(x.in_features))
            for x in layers.values()
        )
        self._sizes = [size for x in layers.values() for size in x.weight.shape]
        self.noise_size = sum(self._sizes)

    def deviations_of(self, layer: str) -> list[Tensor]:
        """Of the linear layer with that name in this module."""
        pairs = zip(self._names, self.deviations, strict=True)
        return [deviation for name, deviation in pairs if f"body.{name}" == f"{layer}."]

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """``noise`` is [noise_size] standard normals, which the whole batch shares."""
        if noise is None:
            return self.body(x)
        factors = (noise.sign() * noise.abs().sqrt()).split(self._sizes)
        means = dict(self.body.named_parameters())
        moved: dict[str, Tensor] = {}
        for name, deviation, rows, columns in zip(
            self._names, self.deviations, factors[::2], factors[1::2], strict=True
        ):
            changes = {"weight": deviation[:, :-1] * rows.outer(columns)}
            changes["bias"] = deviation[:, -1] * rows
            moved |= {
                name + k: means[name + k] + v for k, v in changes.items() if name + k in means
            }
        return torch.func.functional_call(self.body, moved, (x,))


class ImplicitQuantiles(nn.Module):
    """``body(stem(x) * embedding(level))`` at each of K levels (Dabney et al., 2018)."""

    even: Tensor
    frequencies: Tensor

    def __init__(
        self, inputs: int, stem: Sequence[int], activation: str, body: nn.Module, count: int
    ) -> None:
        super().__init__()
        layers = [nn.Linear(inputs, stem[0]), ACTIVATIONS[activation]()] if stem else []
        self.stem = nn.Sequential(*layers)
        self.embedding = nn.Linear(COSINES, stem[0] if stem else inputs)
        self.body = body
        self.register_buffer("even", midpoints(count)[None], persistent=False)
        self.register_buffer("frequencies", math.pi * torch.arange(COSINES), persistent=False)

    def forward(self, x: Tensor, levels: Tensor | None = None) -> Tensor:
        """[B, F] and levels [B, K] to [B, outputs * K], the levels of one output together."""
        levels = self.even if levels is None else levels
        embedded = self.embedding((levels[:, :, None] * self.frequencies).cos()).relu()
        output = self.body((self.stem(x)[:, None] * embedded).flatten(0, 1))
        return output.unflatten(0, (-1, levels.shape[1])).transpose(1, 2).flatten(1)
