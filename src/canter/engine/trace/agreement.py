"""Whether a graph has left the same state behind as the code that it stands for."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCE = 1e-3
"""Of how far the step itself moved a tensor."""
NOISE = 10.0
"""Times how far two eager runs are apart. Adam turns rounding in a zero gradient into steps."""


def within_noise(
    before: Sequence[Tensor],
    eager: Sequence[Tensor],
    again: Sequence[Tensor],
    replayed: Sequence[Tensor],
) -> bool:
    """For kernels that add in no fixed order, with which ``again`` differs from ``eager`` too."""
    return all(_is_close(*each) for each in zip(before, eager, again, replayed, strict=True))


def _is_close(before: Tensor, eager: Tensor, again: Tensor, replayed: Tensor) -> bool:
    if torch.equal(eager.view(torch.uint8), replayed.view(torch.uint8)):  # so NaN equals NaN
        return True
    if not torch.equal(eager.isfinite(), replayed.isfinite()):
        return False

    def distance(other: Tensor) -> Tensor:
        return (eager.double() - other.double()).nan_to_num(0, 0, 0).norm()

    allowed = NOISE * distance(again)
    if eager.is_floating_point():
        rounding = torch.finfo(eager.dtype).eps * distance(torch.zeros_like(eager))
        allowed += TOLERANCE * distance(before) + rounding
    return bool(distance(replayed) <= allowed)
