"""The weight of an entropy bonus: given, or learned (Haarnoja et al., 2018, section 5)."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from canter.core.schedules import Rate
from canter.engine import Engine


class Temperature(nn.Module):
    def __init__(
        self, engine: Engine, given: Literal["auto"] | Rate, start: float, lr: Rate
    ) -> None:
        super().__init__()
        self.fixed = None if isinstance(given, str) else engine.scalar("entropy_coef", given)
        if self.fixed is None:
            self.logarithm = nn.Parameter(torch.tensor(math.log(start)))
            self.optimizer = engine.optimizer(self.logarithm, lr=lr)

    def forward(self) -> Tensor:
        return self.logarithm.detach().exp() if self.fixed is None else self.fixed

    def rescale(self, factor: float) -> None:
        """A learned weight is in the scaled rewards' units, and moves with them."""
        if self.fixed is None:
            self.logarithm.add_(math.log(factor))

    def adapt(self, surplus: Tensor) -> None:
        """Lower a learned weight if the entropy is above its target, and otherwise raise it."""
        if self.fixed is None:
            self.optimizer.minimize(self.logarithm * surplus.detach())
