"""Discounted sums along time. Legend: T time, N envs, B batch, K steps."""

import torch
from torch import Tensor


def backward_sums(terms: Tensor, discount: Tensor) -> Tensor:
    """``out[t] = terms[t] + discount[t] * out[t + 1]``, over [T, N].

    Each pass doubles the span that is summed, so this takes log2(T) tensor operations, not T.
    """
    out, discount = terms.clone(), discount[:-1].to(terms.dtype)
    span = 1
    while span < len(out):
        out[:-span].add_(discount * out[span:])
        discount = discount[:-span] * discount[span:]
        span *= 2
    return out


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
    alive: Tensor | None = None,
) -> Tensor:
    """GAE (Schulman et al., 2016), over [T, N]: ``A[t] = δ[t] + γλ A[t + 1]`` within an episode.

    A truncated episode, and the last row, bootstrap from ``next_value``. A terminated one does not.
    A row that is not ``alive`` is skipped over.
    """
    delta = reward + gamma * next_value * ~terminated - value
    decay = torch.full_like(delta, gamma * gae_lambda)
    if alive is not None:
        delta, decay = delta.where(alive, 0), decay.where(alive, 1)
    return backward_sums(delta, decay * ~(terminated | truncated))


def running_returns(
    reward: Tensor, first: Tensor, carried: Tensor, gamma: float, alive: Tensor | None = None
) -> Tensor:
    """``out[t] = reward[t] + γ out[t - 1]`` over [T, N], from ``carried``, anew at ``first``."""
    reward = reward.to(carried.dtype)
    decay = torch.full_like(reward, gamma)
    if alive is not None:
        reward, decay = reward.where(alive, 0), decay.where(alive, 1)
    terms, discount = torch.cat([carried[None], reward]), torch.cat([decay[:1], decay * ~first])
    return backward_sums(terms.flip(0), discount.flip(0)).flip(0)[1:]


def n_step_rows(follows: Tensor, alive: Tensor, n_step: int) -> Tensor:
    """Which of [B, K] consecutive rows a return sums: up to ``n_step``, and none past a break.

    ``follows`` [B, K - 1] says whether each later row continues the one before it.
    """
    unbroken = torch.cat([torch.zeros_like(alive[:, :1]), ~follows], 1).cumsum(1) == 0
    return unbroken & alive & (alive.cumsum(1) <= n_step)


def n_step_return(reward: Tensor, counted: Tensor, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """Of the ``counted`` of [B, K] rewards: the discounted sum, γ ** count, and the last row."""
    count = counted.cumsum(1).to(reward.dtype)
    total = (reward * gamma ** (count - 1).clamp(min=0)).where(counted, 0).sum(1)
    rows = torch.arange(reward.shape[1], device=reward.device)
    return total, gamma ** count[:, -1], (rows * counted).amax(1)
