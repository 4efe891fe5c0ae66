"""Distributions of returns on a fixed grid. Legend: B batch, K atoms."""

import torch
from torch import Tensor


def project(values: Tensor, probs: Tensor, low: float, high: float) -> Tensor:
    """Mass ``probs`` at ``values``, both [B, K], moved onto K even atoms from low to high.

    Each share goes to its two nearest atoms, by nearness (Bellemare et al., 2017, equation 7).
    """
    count = probs.shape[1]
    place = (values.clamp(low, high) - low) * ((count - 1) / (high - low))
    if probs.is_cuda:  # where scatter_add adds in no fixed order
        distance = (place[:, :, None] - torch.arange(count, device=probs.device)).abs()
        return (probs[:, :, None] * (1 - distance).clamp(min=0)).sum(1)
    below = place.floor().clamp(0, count - 2)
    upward = probs * (place - below)
    index = below.long()
    lower = torch.zeros_like(probs).scatter_add(1, index, probs - upward)
    return lower.scatter_add(1, index + 1, upward)


def midpoints(count: int, device: torch.device | None = None) -> Tensor:
    """The levels of ``count`` quantiles that each stand for an equal share."""
    return (torch.arange(count, device=device) + 0.5) / count
