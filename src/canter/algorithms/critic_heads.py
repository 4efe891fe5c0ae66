"""What a Q-function's outputs stand for: the mean return, or its distribution on a grid.

Each head has ``outputs``, the width that it needs; ``values``, the mean returns; and ``report``,
the loss from ``r + γ (Q' - cost)``, where Q' is the least of the ``later`` critics' outputs.

Legend: B batch, E critics, K atoms.
"""

from typing import Any

import torch
from torch import Tensor, nn

from canter.algorithms.values import HasPolicy, critic_report, least
from canter.core.batches import Batch
from canter.core.errors import notice
from canter.ops.atoms import project
from canter.policies.normalizers import Normalization


class Scalar:
    """[E, B]. The loss is ``weight`` times the squared error."""

    def __init__(self, outputs: int = 1, weight: float = 0.5) -> None:
        self.outputs, self._weight = outputs, weight

    def fit_scale(self, normalization: Normalization, *parts: nn.Module) -> None:
        normalization.preserve(*parts)

    def values(self, outputs: Tensor) -> Tensor:
        return outputs

    def report(
        self, learner: HasPolicy, batch: Batch, q: Tensor, later: Tensor, cost: Tensor | None = None
    ) -> dict[str, Tensor]:
        next_value = least(later) if cost is None else least(later) - cost
        error = q - (learner.normalization.scale(batch.reward) + batch.discount * next_value)
        return critic_report(learner, batch, self._weight * error.square(), error, q)


class Categorical(nn.Module):
    """[E, B, K] logits (Bellemare et al., 2017). Q' is the distribution with the least mean."""

    support: Tensor

    def __init__(self, atoms: int, max_value: float) -> None:
        super().__init__()
        self.outputs, self._limits = atoms, (-max_value, max_value)
        self.register_buffer("support", torch.linspace(*self._limits, atoms), persistent=False)

    def fit_scale(self, normalization: Normalization, *parts: nn.Module) -> None:
        normalization.keep_within(*self._limits)

    def values(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)

    def report(
        self, learner: HasPolicy, batch: Batch, q: Tensor, later: Tensor, cost: Tensor | None = None
    ) -> dict[str, Tensor]:
        every = later.softmax(2)
        lowest = (every * self.support).sum(2).argmin(0)
        probs = every.gather(0, lowest[None, :, None].expand_as(every[:1]))[0]
        values = self.support if cost is None else self.support - cost[:, None]
        reward = learner.normalization.scale(batch.reward)
        returns = reward[:, None] + batch.discount[:, None] * values
        return categorical_report(learner, batch, q, returns, probs, self.support, self._limits)


def critic_head(options: Any, weight: float = 0.5) -> Scalar | Categorical:
    if options.atoms is None:
        return Scalar(weight=weight)
    if not options.normalize_reward and options.max_value == type(options).max_value:
        notice(
            f"these critics know only returns within ±{options.max_value:g}, and rewards are not "
            "scaled to fit. Set max_value to the largest, or leave normalize_reward on."
        )
    return Categorical(options.atoms, options.max_value)


def categorical_report(
    learner: HasPolicy,
    batch: Batch,
    logits: Tensor,
    returns: Tensor,
    probs: Tensor,
    support: Tensor,
    limits: tuple[float, float],
) -> dict[str, Tensor]:
    """The cross-entropy of ``logits`` [..., B, K] from the projected target, and its metrics.

    The target is ``returns`` with ``probs``, both [B, K]. ``limits`` are the ends of the
    ``support`` [K]. A priority is the divergence from the target.
    """
    target, log_probs = project(returns, probs, *limits), logits.log_softmax(-1)
    cross_entropy = -(target * log_probs).sum(-1)
    kl = cross_entropy + (target * (target + 1e-12).log()).sum(1)
    outside = (returns < limits[0]) | (returns > limits[1])
    report = critic_report(learner, batch, cross_entropy, kl, (log_probs.exp() * support).sum(-1))
    return {**report, "critic/clipped": (probs * outside).sum(1).mean()}
