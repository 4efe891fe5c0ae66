"""Critics that give a distribution of returns on a grid (Bellemare et al., 2017).

Legend: B batch, K atoms.
"""

from torch import Tensor

from canter.algorithms.values import HasPolicy, critic_report
from canter.core.batches import Batch
from canter.ops.atoms import project


def expected(logits: Tensor, support: Tensor) -> Tensor:
    """[..., K] to the mean return [...]."""
    return (logits.softmax(-1) * support).sum(-1)


def categorical_report(
    learner: HasPolicy,
    batch: Batch,
    logits: Tensor,
    next_values: Tensor,
    next_probs: Tensor,
    support: Tensor,
    limits: tuple[float, float],
) -> dict[str, Tensor]:
    """The cross-entropy of ``logits`` [..., B, K] from the projected target, and its metrics.

    The next step's return is ``next_values``, [K] or [B, K], with ``next_probs`` [B, K]. ``limits``
    are the ends of the ``support`` [K]. A priority is the divergence from the target.
    """
    reward = learner.normalization.scale(batch.reward)
    returns = reward[:, None] + batch.discount[:, None] * next_values
    target, log_probs = project(returns, next_probs, *limits), logits.log_softmax(-1)
    cross_entropy = -(target * log_probs).sum(-1)
    kl = cross_entropy + (target * (target + 1e-12).log()).sum(1)
    outside = (returns < limits[0]) | (returns > limits[1])
    report = critic_report(learner, batch, cross_entropy, kl, (log_probs.exp() * support).sum(-1))
    return {**report, "critic/clipped": (next_probs * outside).sum(1).mean()}
