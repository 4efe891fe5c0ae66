"""Discounted sums along time. Legend: T time, N envs, B batch, K steps."""

import torch
from torch import Tensor


def backward_sums(terms: Tensor, discount: Tensor) -> Tensor:
    """``out[t] = terms[t] + discount[t] * out[t + 1]``, over [T, N].

    Each pass doubles the span that is summed, so this takes log2(T) tensor operations, not T.
    """
    out, discount = terms.clone(), discount.to(terms.dtype, copy=True)
    span = 1
    while span < len(out):
        out[:-span] += discount[:-span] * out[span:]
        discount[:-span] = discount[:-span] * discount[span:]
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
) -> Tensor:
    """GAE (Schulman et al., 2016), over [T, N]: ``A[t] = δ[t] + γλ A[t + 1]`` within an episode.

    A truncated episode, and the last row, bootstrap from ``next_value``. A terminated one does not.
    """
    delta = reward + gamma * next_value * ~terminated - value
    return backward_sums(delta, gamma * gae_lambda * ~(terminated | truncated))


def running_returns(reward: Tensor, first: Tensor, carried: Tensor, gamma: float) -> Tensor:
    """``out[t] = reward[t] + γ out[t - 1]`` over [T, N], from ``carried``, anew at ``first``."""
    terms = torch.cat([carried[None], reward.to(carried.dtype)])
    discount = gamma * torch.cat([first[:1], ~first]).to(carried.dtype)
    return backward_sums(terms.flip(0), discount.flip(0)).flip(0)[1:]


def n_step_return(reward: Tensor, follows: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The discounted sum of [B, K] rewards, and how many steps [B] it covers.

    ``follows`` [B, K - 1] says whether each later step continues the one before it.
    """
    counted = torch.cat([torch.ones_like(follows[:, :1]), follows], 1).to(reward.dtype).cumprod(1)
    powers = gamma ** torch.arange(reward.shape[1], device=reward.device, dtype=reward.dtype)
    return (reward * counted * powers).sum(1), counted.sum(1).long()
