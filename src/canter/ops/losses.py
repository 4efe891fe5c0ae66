"""Losses, one value for each of B samples. None of them reduces over the batch."""

import torch
from torch import Tensor


def clipped_surrogate(
    ratio: Tensor, advantage: Tensor, clip: Tensor | float, dual_clip: float | None = None
) -> Tensor:
    """PPO's ``-min(rA, clip(r, 1 - ε, 1 + ε) A)`` (Schulman et al., 2017).

    With ``dual_clip`` c, a negative advantage costs at most ``-cA`` (Ye et al., 2020).
    """
    objective = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)  # type: ignore[arg-type]
    if dual_clip is not None:
        objective = torch.where(advantage < 0, objective.maximum(dual_clip * advantage), objective)
    return -objective


def clipped_squared_error(
    value: Tensor, target: Tensor, old_value: Tensor, clip: Tensor | float | None
) -> Tensor:
    """The larger squared error of ``value``, and of it held within ``clip`` of ``old_value``."""
    error = (value - target).square()
    if clip is None:
        return error
    held = old_value + (value - old_value).clamp(-clip, clip)  # type: ignore[arg-type]
    return error.maximum((held - target).square())


def huber(error: Tensor) -> Tensor:
    """``e² / 2`` up to ``|e| = 1``, and linear beyond."""
    return torch.nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")


def expectile(error: Tensor, level: float) -> Tensor:
    """``|τ - 1(e < 0)| e²``, which is least where the estimate is the τ-expectile."""
    return torch.where(error < 0, 1 - level, level) * error.square()


def quantile_huber(quantiles: Tensor, levels: Tensor, targets: Tensor) -> Tensor:
    """``|τ - 1(u < 0)| huber(u)``, u = target - quantile, averaged over targets (Dabney, 2018).

    ``quantiles`` [..., B, K] at ``levels`` [K] or [B, K], and ``targets`` [B, K'], to [..., B, K].
    """
    error = targets[:, None, :] - quantiles[..., None]
    held = error.detach().clamp(-1, 1)
    weight = torch.where(held < 0, 1 - levels[..., None], levels[..., None])
    # With the clamp held fixed, this has Huber's value and gradient in half of the operations.
    return (weight * held * (error - 0.5 * held)).mean(-1)


def quantile_loss(
    quantiles: Tensor, levels: Tensor, targets: Tensor, match_mean: bool = True
) -> Tensor:
    """``quantile_huber``, whose bounded gradient all but ignores a rare large return.

    With ``match_mean`` it only shapes the quantiles around their mean, and a squared error, as
    steep as it is for small errors, moves that mean to the targets' expectation.
    """
    if not match_mean:
        return quantile_huber(quantiles, levels, targets)
    mean = quantiles.mean(-1, keepdim=True)
    shape = quantile_huber(quantiles + (mean.detach() - mean), levels, targets)
    return shape + 0.25 * (mean - targets.mean(1, keepdim=True)).square()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """``r - 1 - log r``: an estimate of KL(old ‖ new) that is unbiased and never negative."""
    return log_ratio.exp() - 1 - log_ratio


def standardize(values: Tensor, weight: Tensor) -> Tensor:
    """To mean 0 and deviation 1 under ``weight`` [B], which sums to 1."""
    centered = values - (weight * values).sum()
    return centered / ((weight * centered.square()).sum().sqrt() + 1e-8)
