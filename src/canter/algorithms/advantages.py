"""The size of a round's advantages, and how large a step it warrants. Legend: T time, N envs."""

import numpy as np
import torch
from torch import Tensor, nn

from canter.buffers.rounds import Rollout
from canter.core.batches import Batch
from canter.engine.distributed.ranks import Ranks
from canter.ops.losses import approximate_kl, standardize
from canter.policies.normalizers import Normalization

ALIKE = 0.02
"""Rewards are all but constant where their deviation is at most this share of their mean."""
MAX_IMPORTANCE = 4.0


def _lag_corrected(advantage: Tensor, batch: Batch) -> Tensor:
    """Weighted from an older policy that acted to the round's first (Hilton et al., 2022).

    The trust region stays around the latter. Around the former, it would halve each step.
    """
    return advantage * batch["lag"].exp().clamp(max=MAX_IMPORTANCE) if "lag" in batch else advantage


def lag_metrics(batch: Batch) -> dict[str, Tensor]:
    """How far those two policies are apart."""
    if "lag" not in batch:
        return {}
    return {"policy/lag_kl": batch.mean(approximate_kl(batch["lag"].where(batch.weight > 0, 0)))}


def batch_advantage(batch: Batch, standardized: bool) -> Tensor:
    """What a policy gradient weighs each of the batch's rows by, [B]."""
    advantage = batch["advantage"]
    return _lag_corrected(
        standardize(advantage, batch.weight) if standardized else advantage, batch
    )


class AdvantageScale(nn.Module):
    """Standardises advantages, and gives the share of the learning rate that a round deserves.

    Once a task of survival is solved, no episode terminates and every step pays the same, so the
    advantages are the critic's noise. Standardising and Adam both blow that up to full-sized steps,
    on which the policy wanders off. So in such a round, steps shrink with the advantages' mean
    square, below that of ``floor``. Until a first round of another kind, they do not:
    wandering is then the only way to find the goal.

    ``over`` is ``round``, ``batch``, or ``None`` to leave advantages as they are.
    Standardising each batch by itself would shrink those that hold a rare large reward, and so
    favour gambles.
    """

    mean: Tensor
    deviation: Tensor
    step_share: Tensor

    def __init__(self, normalization: Normalization, over: str | None, floor: float) -> None:
        super().__init__()
        self._over, self._floor, self._ranks = over, floor, Ranks.current()
        self._normalization = (normalization,)  # in a tuple, so that it is not a submodule
        for name, start in (("mean", 0.0), ("deviation", 1.0), ("step_share", 1.0)):
            self.register_buffer(name, torch.tensor(start), persistent=False)

    def measure(self, advantage: Tensor, rollout: Rollout) -> None:
        """Take in a round, and its ``advantage`` [T * N]."""
        columns = advantage.view_as(rollout.reward), rollout.reward, rollout.terminated
        own = torch.stack([column.double() for column in columns]).flatten(1)
        if not rollout.alive.all():
            own = own[:, rollout.alive.flatten()]
        sums = torch.stack([own.new_full((3,), own.shape[1]), own.sum(1), own.square().sum(1)])
        count, total, squares = self._ranks.stack(sums).sum(0).numpy(force=True)
        mean, square = total / max(count[0], 1), squares / max(count[0], 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        self.mean.fill_(mean[0])
        self.deviation.fill_(deviation[0])
        (normalization,) = self._normalization
        if mean[2] > 0 or deviation[1] > ALIKE * abs(mean[1]):
            normalization.pace = 1.0
        elif normalization.pace and self._floor:
            normalization.pace = min(max(float(square[0]) / self._floor**2, 1e-6), 1)
        self.step_share.fill_(normalization.pace or 1)

    def forward(self, batch: Batch) -> Tensor:
        if self._over != "round":
            return batch_advantage(batch, self._over == "batch")
        return _lag_corrected((batch["advantage"] - self.mean) / (self.deviation + 1e-8), batch)
