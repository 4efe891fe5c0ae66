"""A learning rate that follows how far each round moves the policy (Rudin et al., 2022)."""

import torch
from torch import Tensor, nn

FACTOR, TOLERANCE = 1.5, 2.0
LEAST, MOST = 1e-5, 1e-2


class AdaptiveRate(nn.Module):
    """It begins at ``start``, and stays from ``LEAST`` to ``MOST``, or no further out than that."""

    value: Tensor

    def __init__(self, start: float, desired_kl: Tensor) -> None:
        super().__init__()
        self._desired_kl, self._range = desired_kl, (min(start, LEAST), max(start, MOST))
        self.register_buffer("value", desired_kl.new_tensor(start))

    def follow(self, kl: Tensor, share: Tensor | None = None) -> None:
        """Before a step at that ``share`` of the rate, with the KL since the round began.

        A KL of 0 says only that no step was taken yet. Nor does it rise against a share below 1.
        """
        is_far = kl > self._desired_kl * TOLERANCE
        is_near = (kl < self._desired_kl / TOLERANCE) & (kl > 0)
        if share is not None:
            is_near = is_near & (share >= 1)
        raised = torch.where(is_near, self.value * FACTOR, self.value)
        self.value.copy_(torch.where(is_far, self.value / FACTOR, raised).clamp(*self._range))
