"""Augmentation of images. Legend: B batch."""

import torch
from torch import Tensor


def shifted(images: Tensor, offsets: Tensor, axes: tuple[int, int]) -> Tensor:
    """Each of ``images`` [B, ...] moved by its ``offsets`` [B, 2] along those two axes.

    The edge fills what is uncovered, as if the image were padded with it and then cropped
    (Kostrikov et al., 2021).
    """
    for axis, offset in zip(axes, offsets.unbind(1), strict=True):
        size = images.shape[axis]
        places = (torch.arange(size, device=images.device) + offset[:, None]).clamp(0, size - 1)
        shape = [len(images), *(size if each == axis else 1 for each in range(1, images.ndim))]
        images = images.gather(axis, places.view(shape).expand(images.shape))
    return images
