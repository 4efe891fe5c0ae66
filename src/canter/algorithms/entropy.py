"""The weight of an entropy bonus: given, or learned (Haarnoja et al., 2018, section 5)."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from canter.core.schedules import Rate
from canter.engine import Engine


class Temperature(nn.Module):
    """With ``choices_share``, it holds a second weight, for the choices in a mixed action."""

    def __init__(
        self,
        engine: Engine,
        given: Literal["auto"] | Rate,
        start: float,
        lr: Rate,
        choices_share: float | None = None,
    ) -> None:
        super().__init__()
        self.choices_share = choices_share or 0.0
        self.of_choices = None if choices_share is None else Temperature(engine, given, start, lr)
        self.fixed = None if isinstance(given, str) else engine.scalar("entropy_coef", given)
        if self.fixed is None:
            self.logarithm = nn.Parameter(torch.tensor(math.log(start)))
            self.optimizer = engine.optimizer(self.logarithm, lr=lr)

    def forward(self) -> Tensor:
        return self.logarithm.detach().exp() if self.fixed is None else self.fixed

    def weigh(self, log_prob: Tensor) -> Tensor:
        """``α log π`` [B], of what the head's ``sample`` gave."""
        if self.of_choices is None:
            return self() * log_prob
        return self() * log_prob[:, 0] + self.of_choices() * log_prob[:, 1]

    def rescale(self, factor: float) -> None:
        """A learned weight is in the scaled rewards' units, and moves with them."""
        if self.fixed is None:
            self.logarithm.add_(math.log(factor))
        if self.of_choices is not None:
            self.of_choices.rescale(factor)

    def adapt(self, surplus: Tensor) -> None:
        """Lower a learned weight if the entropy is above its target, and otherwise raise it."""
        if self.fixed is None:
            self.optimizer.minimize(self.logarithm * surplus.detach())
