"""Linear systems that are known only by their products."""

from collections.abc import Callable

import torch
from torch import Tensor


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, iterations: int) -> Tensor:
    """The x with ``product(x) = b``, for a symmetric positive definite matrix."""
    x, residual, direction = torch.zeros_like(b), b, b
    size = first_size = residual @ residual
    for _ in range(iterations):
        if size <= 1e-12 * first_size:  # solved, as far as float32 goes
            break
        image = product(direction)
        length = size / (direction @ image)
        x, residual = x + length * direction, residual - length * image
        before, size = size, residual @ residual
        direction = residual + (size / before) * direction
    return x
