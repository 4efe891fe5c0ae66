"""What a user hands to ``act``, checked and made into a batch of tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.errors import UsageError, first_line
from canter.core.specs import Leaves, Space


def _tensor(value: Any, device: torch.device) -> Tensor:
    # Always a copy: BLAS can round differently on memory that is aligned differently.
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    return torch.tensor(np.array(value, order="C"), device=device)


def batch_obs(space: Space, obs: Any, device: torch.device) -> tuple[Leaves, bool]:
    """Leaves [B, ...], and whether ``obs`` had a batch axis of its own."""
    if (
        isinstance(obs, tuple)
        and len(obs) == 2
        and isinstance(obs[1], dict)
        and space.kind != "tuple"
    ):
        raise UsageError("this looks like reset()'s (obs, info). Pass the observation alone.")
    try:
        leaves = [_tensor(leaf, device) for leaf in space.flatten(obs)]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(f"the observation does not fit {space}: {first_line(error)}") from None
    leading = leaves[0].shape[: max(leaves[0].ndim - len(space.leaves[0].shape), 0)][:1]
    for (path, leaf), x in zip(space.named_leaves, leaves, strict=True):
        name = f"the observation's {path!r}" if path else "the observation"
        if x.shape != (*leading, *leaf.shape):
            raise UsageError(
                f"{name} has shape {tuple(x.shape)}, but the policy takes {leaf.shape}, or a "
                "batch of that."
            )
        if x.is_floating_point() and not x.isfinite().all():
            raise UsageError(f"{name} holds NaN or infinity, so no action follows from it.")
        if leaf.kind in ("discrete", "multi_discrete"):
            codes = x.cpu().numpy()
            if ((codes < leaf.low) | (codes > leaf.high)).any():
                raise UsageError(f"{name} is {codes.tolist()}, which is outside {leaf}.")
    return tuple(x if leading else x[None] for x in leaves), bool(leading)


def batch_mask(space: Space, mask: Any, count: int, device: torch.device) -> Tensor:
    """[B, M] bool. A mask for several choices may come flat, or as one array for each."""
    if isinstance(mask, tuple | list) and np.ndim(mask[0]) == 1:
        mask = np.concatenate([np.asarray(part) for part in mask])
    tensor, size = _tensor(mask, device), sum(space.choices)
    if tensor.numel() != count * size:
        raise UsageError(
            f"the mask has {tensor.numel()} entries, but {space} takes {size} for each observation."
        )
    tensor = tensor.reshape(count, size) != 0
    if not all(group.any(1).all() for group in tensor.split(list(space.choices), 1)):
        raise UsageError("the mask allows no action. At least one entry must be true.")
    return tensor
