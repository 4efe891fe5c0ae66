"""What a user hands to ``act``, checked and made into a batch of tensors."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.errors import UsageError, first_line
from canter.core.masks import parts_of
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import EnvSpec


def _tensor(value: Any, device: torch.device) -> Tensor:
    # Always a copy: BLAS can round differently on memory that is aligned differently.
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    array = np.array(value, order="C")
    return torch.tensor(np.array(array.tolist()) if array.dtype == object else array, device=device)


def _given(space: Space, value: Any) -> list[Any]:
    """The leaves of ``value``, with ``None`` for those under a key that it lacks."""
    if value is not None and (space.is_leaf or space.is_ragged):
        is_list = space.is_text and isinstance(value, list | tuple)
        return list(space.flatten(value, batched=is_list))
    if space.is_leaf:
        return [None]
    leaves = []
    for key, child in space.children.items():
        lacks = value is None or (isinstance(value, dict) and key not in value)
        leaves += _given(child, None if lacks else value[key])
    return leaves


def batch_obs(
    space: Space,
    obs: Any,
    device: torch.device,
    needed: Collection[int] | None = None,
    is_told: bool = False,
) -> tuple[Leaves, bool]:
    """Leaves [B, ...], and whether ``obs`` had a batch axis. Only the ``needed`` must be there.

    Where the last leaf ``is_told`` the agent, one number serves a whole batch.
    """
    has_info = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
    if has_info and space.kind != "tuple" and space.form != "sequence":
        raise UsageError("this looks like reset()'s (obs, info). Pass the observation alone.")
    if (
        space.kind == "dict"
        and not space.is_ragged
        and isinstance(obs, list)
        and all(isinstance(x, Mapping) for x in obs)
    ):
        raise UsageError("this is a list of observations. Give one dict of stacked arrays.")
    try:
        given = {i: _tensor(x, device) for i, x in enumerate(_given(space, obs)) if x is not None}
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(f"the observation does not fit {space}: {first_line(error)}") from None
    if missing := [i for i in needed or range(len(space.leaves)) if i not in given]:
        raise UsageError(f"the observation lacks {space.named_leaves[missing[0]][0]!r} of {space}.")
    first = min(given)
    leading = given[first].shape[: max(given[first].ndim - len(space.leaves[first].shape), 0)][:1]
    if is_told and (last := len(space.leaves) - 1) in given and not given[last].ndim:
        given[last] = given[last].expand(leading).contiguous()
    for index, x in given.items():
        path, leaf = space.named_leaves[index]
        name = f"the observation's {path!r}" if path else "the observation"
        if x.shape != (*leading, *leaf.shape):
            raise UsageError(
                f"{name} has shape {tuple(x.shape)}, but the policy takes {leaf.shape}, or a "
                "batch of that."
            )
        if x.is_floating_point() and not x.isfinite().all():
            raise UsageError(f"{name} holds NaN or infinity, so no action follows from it.")
        if x.is_floating_point() and np.dtype(leaf.dtype).kind != "f" and x.frac().any():
            raise UsageError(
                f"{name} holds fractions, but the env's is {leaf}. Pass it as the env gives it: "
                "the policy does its own scaling."
            )
        if leaf.kind in ("discrete", "multi_discrete"):
            codes = x.cpu().numpy()
            if ((codes < leaf.low) | (codes > leaf.high)).any():
                raise UsageError(f"{name} is {codes.tolist()}, which is outside {leaf}.")
    shapes = [(*(leading or [1]), *leaf.shape) for leaf in space.leaves]
    leaves = [
        given[i].view(shape) if i in given else torch.zeros(shape, device=device)
        for i, shape in enumerate(shapes)
    ]
    return tuple(leaves), bool(leading)


def misscaled_image(space: Space, leaves: Leaves) -> str | None:
    """A notice for an image that lies far outside its bounds, as bytes do for one from 0 to 1."""
    for (path, leaf), x in zip(space.named_leaves, leaves, strict=True):
        if leaf.is_grid and not (x.dtype == torch.uint8 and leaf.dtype == "uint8"):
            low, high = leaf.low.min(), leaf.high.max()
            if (largest := float(x.float().max())) > high + (high - low):
                return f"{path or 'the image'} holds {largest:g}, but the env's is {leaf}."
    return None


def shows_mask(spec: EnvSpec) -> bool:
    """Whether the observation holds the mask, wherever else the env has it."""
    shown = spec.obs.children.get(MASK_KEY)
    is_alike = shown is not None and shown.size == spec.mask_size
    return spec.mask == "obs" or (is_alike and spec.mask in ("method", "info"))


def shown_mask(spec: EnvSpec, obs: Any) -> Any:
    """For a caller who gave no mask: that in ``obs``, or ``None`` where the env has none."""
    if not spec.has_own_mask:
        return None
    if shows_mask(spec) and isinstance(obs, Mapping) and MASK_KEY in obs:
        return obs[MASK_KEY]
    if spec.mask == "obs":
        raise UsageError(f"the observation lacks {MASK_KEY!r}. Give it there, or as mask=.")
    source = "env.action_masks()" if spec.mask == "method" else f"info[{MASK_KEY!r}]"
    raise UsageError(
        "this policy was trained with action masks, and may act illegally without one. Pass "
        f"mask={source}, or a mask of ones to allow every action."
    )


def batch_mask(spec: EnvSpec, mask: Any, obs: Leaves, batched: bool = False) -> Tensor | None:
    """Flat and boolean, from any form that an env may give, and among the rows that ``obs`` has."""
    layout = spec.mask_layout
    flat = None if mask is None else _flat_mask(spec, mask, obs[0], batched)
    flat = layout.among_present(flat, obs)
    if flat is not None and not all(some.all() for some in layout.possible(flat)):
        among = " among the rows that are present" * layout.reads_obs
        raise UsageError(f"the mask allows no action{among}. At least one entry must be true.")
    return flat


def host_mask(spec: EnvSpec, mask: Any, obs: Any) -> Any:
    """The same in NumPy, for one observation as the env gives it."""
    cpu = torch.device("cpu")
    leaves = batch_obs(spec.obs, obs, cpu)[0] if spec.mask_layout.reads_obs else (torch.zeros(1),)
    flat = batch_mask(spec, mask, leaves)
    return None if flat is None else flat.numpy()


def _flat_mask(spec: EnvSpec, mask: Any, like: Tensor, batched: bool) -> Tensor:
    count, layout = len(like), spec.mask_layout
    try:
        parts = [_tensor(part, like.device) for part in parts_of(mask, spec.action)]
        is_sound = all(x.dtype == torch.bool or (x.double() >= 0).all() for x in (parts[0], *parts))
    except (IndexError, TypeError, ValueError):
        remedy = "Call it" if callable(mask) else "Give 1 for each legal choice, and 0 for the rest"
        raise UsageError(f"the mask is {mask!r:.60}, not an array. {remedy}.") from None
    if not is_sound:
        raise UsageError("the mask has negative entries or NaN. Use 1 for legal and 0 for not.")
    rows = [x if batched and x.shape[:1] == (count,) else x[None] for x in parts]
    if count > 1 and parts[0].shape == (count * layout.values,):
        rows = [parts[0].view(count, -1)]
    flat = layout.flat([x != 0 for x in rows]) if all(len(x) == count for x in rows) else None
    if flat is None:
        shapes = " and ".join(str(list(part.shape)) for part in parts)
        wanted = (
            f"[{count}, {layout.values}] for this batch"
            if count > 1
            else f"{layout.values} entries"
        )
        wanted += f", or a table of {list(layout.choices)}" * layout.dependent
        raise UsageError(f"the mask has shape {shapes}, but {spec.action} takes {wanted}.")
    return flat


def _floats(value: Any, device: torch.device) -> Tensor:
    """float32, or empty if ``value`` is not numbers, so that the caller's size check refuses it."""
    try:
        return _tensor(value, device).float()
    except (TypeError, ValueError):
        return torch.empty(0)


def batch_state(size: int, state: Any, count: int, device: torch.device) -> Tensor | None:
    """[B, S] float32, or ``None`` for a fresh one."""
    if state is None:
        return None
    tensor = _floats(state, device)
    if not size or tensor.shape[-1:] != (size,) or tensor.numel() != count * size:
        raise UsageError(
            f"the state must be {size} numbers for each observation. Pass what step returned last, "
            "or None at the start of an episode."
        )
    if not tensor.isfinite().all():
        raise UsageError("the state holds NaN or infinity, so no action follows from it.")
    return tensor.view(count, size)


def batch_reward(reward: Any, count: int, device: torch.device) -> Tensor | None:
    """[B] float32."""
    if reward is None:
        return None
    tensor = _floats(reward, device)
    if tensor.numel() != count or not tensor.isfinite().all():
        raise UsageError(
            f"the reward is {reward!r:.40}. Give a finite number for each observation."
        )
    return tensor.view(count)
