"""Munchausen targets (Vieillard et al., 2020). Legend: B batch, J actions, K numbers."""

from torch import Tensor

LEAST_LOG_POLICY = -1.0


def munchausen(
    q: Tensor, action: Tensor, next_q: Tensor, discount: Tensor, weight: float, temperature: float
) -> tuple[Tensor, Tensor]:
    """``α clip(τ log π(a | s)) + γ τ H(π(s'))`` [B] to add to the reward, and π(s') [B, J].

    π is the softmax of Q-values [B, J] over τ, and ``action`` [B, 1] is a column of them.
    """
    taken = temperature * _log_policy(q, temperature).gather(1, action).squeeze(1)
    log_probs = _log_policy(next_q, temperature)
    entropy = -(log_probs.exp() * log_probs).sum(1)
    bonus = weight * taken.clamp(min=LEAST_LOG_POLICY) + discount * temperature * entropy
    return bonus, log_probs.exp()


def _log_policy(q: Tensor, temperature: float) -> Tensor:
    """The floor keeps an illegal action's finite, however low the temperature."""
    return ((q - q.amax(1, keepdim=True)) / temperature).clamp(min=-1e30).log_softmax(1)


def under_policy(numbers: Tensor, probs: Tensor) -> Tensor:
    """The expectation [B, K] of ``numbers`` [B, J, K]."""
    return (probs[:, :, None] * numbers).sum(1)
