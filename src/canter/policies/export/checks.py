"""Whether an exported file gives its policy's actions. Legend: B batch, M mask entries."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.actions import UNBOUNDED
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import EnvSpec
from canter.nets.features import Image
from canter.policies.export.formats import Runner
from canter.policies.export.graph import Exportable, Signature
from canter.policies.inputs import batch_mask

BATCHES = (1, 1, 5, 64)
ROUNDING = 1e-4
"""How far another runtime's sums may move a network's outputs, as a share of the largest."""
NUDGES = 256
_CARRIED = "state", "reward"


def check(
    run: Runner,
    policy: Exportable,
    signature: Signature,
    rng: np.random.Generator,
    keeps_float64: bool = True,
) -> str | None:
    """The first difference between the file and the policy, in words, if there is one.

    Unless the file ``keeps_float64``, both are given only numbers that a float32 can hold.
    """
    spec = policy.spec
    for count in BATCHES:
        inputs, mask = examples(policy, signature, count, rng)
        if not keeps_float64:
            inputs = tuple(map(_as_in_float32, inputs, signature.inputs.values()))
        obs = inputs[: len(spec.obs.leaves)]
        found, (state, reward) = run(inputs), map(signature.arguments(inputs)[1].get, _CARRIED)
        action, next_state = policy.step(spec.obs.unflatten(obs), state, mask=mask, reward=reward)
        wanted = signature.results(action if state is None else (action, next_state))
        for name, theirs, ours in zip(signature.outputs, found, wanted, strict=True):
            if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
                return (
                    f"gives {name} as {theirs.dtype} {theirs.shape} where the policy gives "
                    f"{ours.dtype} {ours.shape}"
                )
        if state is not None:
            # Its last action may differ as the action itself may, at a tie.
            cell = slice(-feedback.size if (feedback := policy.prepare.feedback) else None)
            if not np.allclose(found[-1][:, cell], next_state[:, cell], ROUNDING, ROUNDING):
                return f"gives another next state than the policy, in a batch of {count}"
            found, wanted = found[:-1], wanted[:-1]
        flat = batch_mask(spec, mask, tuple(map(torch.tensor, obs)), batched=True)
        for row in range(count):
            one, theirs, ours = (tuple(x[row, None] for x in side) for side in (obs, found, wanted))
            if _outside(spec.action, theirs, ours) is None:
                continue
            legal = None if flat is None else flat[row, None]
            before = (None if x is None else torch.tensor(x[row, None]) for x in (state, reward))
            output = policy.output(tuple(torch.tensor(x) for x in one), policy.paid(*before))[0]
            near = _nearby_actions(policy, output, legal, theirs, ours, rng)
            if place := _outside(spec.action, theirs, near):
                leaf, index = place
                return (
                    f"gives {theirs[leaf].flat[index]:.7g} for {list(signature.outputs)[leaf]} "
                    f"where the policy gives {ours[leaf].flat[index]:.7g}, in a batch of {count}"
                )
    return None


def _as_in_float32(x: Any, leaf: Space) -> Any:
    return x.astype(np.float32).astype(x.dtype) if leaf.kind == "box" else x


def _outside(space: Space, action: Leaves, accepted: Leaves) -> tuple[int, int] | None:
    """The leaf and position of a scalar that lies outside the range of the ``accepted`` batch."""
    for number, (leaf, x, others) in enumerate(zip(space.leaves, action, accepted, strict=True)):
        slack: Any = 0.0
        if x.dtype.kind == "f":
            width = np.where(_is_bounded(leaf), leaf.high - leaf.low, 1)
            slack = 1e-6 * width + np.spacing(abs(others).max(0))
        inside = (x >= others.min(0) - slack) & (x <= others.max(0) + slack)
        if not inside.all():
            return number, int(inside.argmin())
    return None


def _nearby_actions(
    policy: Exportable,
    output: Tensor,
    mask: Any,
    found: Leaves,
    wanted: Leaves,
    rng: np.random.Generator,
) -> Leaves:
    """The policy's actions for one observation, as rounding nudges its network's outputs.

    Only the two disputed choices stay legal, so a tie shows up however many actions share it.
    """
    layout, legal = policy.layout, None
    if layout.choices:
        codes = np.concatenate([np.arange(count) for count in layout.choices])
        both = np.concatenate([layout.encode(side) for side in (found, wanted)])
        disputed = (both[:, layout.continuous :].repeat(layout.choices, 1) == codes).any(0)
        legal = policy.spec.mask_layout.flat([torch.tensor(disputed[None])])
        legal = (legal if mask is None else legal & mask).expand(NUDGES, -1)
    signs = torch.tensor(rng.choice([-1.0, 1.0], (NUDGES, output.shape[1])), dtype=output.dtype)
    nudged = output + signs * ROUNDING * output.abs().max().clamp(min=1)
    return layout.decode(policy.rule(nudged, legal, None).numpy())


def examples(
    policy: Exportable, signature: Signature, count: int, rng: np.random.Generator
) -> tuple[Leaves, Any]:
    """An array [B, ...] for each input, and the mask that they hold, or ``None``."""
    spec, prepare = policy.spec, policy.prepare
    leaves = [_within(leaf, count, rng) for leaf in spec.obs.leaves]
    for index in prepare.normalized:
        steps: Any = prepare.leaves[index]
        moments, leaf = getattr(steps[1], "moments", None), spec.obs.leaves[index]
        if moments and moments.count:
            # Far from its statistics the normaliser clips, and every observation looks the same.
            mean, deviation = moments.mean.cpu().numpy(), moments.variance.sqrt().cpu().numpy()
            values = rng.normal(mean, deviation, (count, *steps[0].output.shape))
            if isinstance(steps[0], Image):  # back to the env's order of axes
                axes = steps[0].axes
                values = values.reshape([(count, *leaf.shape)[axis] for axis in axes])
                values = values.transpose(np.argsort(axes))
            values = values.reshape(count, *leaf.shape) * math.prod(steps[0].divisors)
            leaves[index] = values.clip(leaf.low, leaf.high).astype(leaf.dtype)
    for table in spec.tables:
        if table.present is not None:
            leaves[table.present][:] = rng.integers(2, size=leaves[table.present].shape)
            leaves[table.present][:, 0] = 1
    shape = (count, policy.state_size)
    state = [rng.uniform(-1, 1, shape).astype(np.float32)] if policy.state_size else []
    state += [rng.standard_normal(count, np.float32)] if policy.sees_reward else []
    if not spec.has_own_mask:
        return (*leaves, *state), None
    if signature.mask_apart:
        mask = _masks(spec, [spec.action.choices] * spec.dependent_mask, count, rng)[0]
        return (*leaves, mask, *state), mask
    obs, shown = spec.obs.unflatten(leaves), spec.obs[MASK_KEY]
    pairs = zip(
        _masks(spec, [x.shape for x in shown.leaves], count, rng), shown.leaves, strict=True
    )
    obs[MASK_KEY] = shown.unflatten([x.astype(leaf.dtype) for x, leaf in pairs])
    return (*spec.obs.flatten(obs), *state), obs[MASK_KEY]


def _masks(
    spec: EnvSpec, shapes: Sequence[tuple[int, ...]], count: int, rng: np.random.Generator
) -> list[Any]:
    """A mask in parts of those shapes, or flat, which allows from one action to all."""
    layout, shapes = spec.mask_layout, shapes or [(spec.mask_size,)]
    sizes = [math.prod(shape) for shape in shapes]
    groups = sizes if layout.dependent else layout.choices
    mask = np.concatenate([_mask(size, count, rng) for size in groups], 1)
    if layout.dependent or layout.reads_obs:  # so that all its parts agree on one action
        mask[:, np.cumsum([0, *groups[:-1]])] = True
    parts = np.split(mask, np.cumsum(sizes)[:-1], 1)
    return [part.reshape(count, *shape) for part, shape in zip(parts, shapes, strict=True)]


def _is_bounded(leaf: Space) -> Any:
    return (leaf.low > -UNBOUNDED) & (leaf.high < UNBOUNDED)


def _within(leaf: Space, count: int, rng: np.random.Generator) -> Any:
    shape, bounded = (count, *leaf.shape), _is_bounded(leaf)
    low, high = np.where(bounded, leaf.low, 0), np.where(bounded, leaf.high, 0)
    whole = np.dtype(leaf.dtype).kind != "f"
    uniform = (
        np.floor(rng.uniform(low, high + 1, shape)) if whole else rng.uniform(low, high, shape)
    )
    normal = np.clip(0, leaf.low, leaf.high) + rng.standard_normal(shape)
    if leaf.kind == "box" and not leaf.is_image and not whole:
        # Bounds are often far wider than anything that the env shows.
        bounded = bounded & (rng.random((count, *[1] * len(leaf.shape))) < 0.5)
    return np.where(bounded, uniform, normal).clip(leaf.low, leaf.high).astype(leaf.dtype)


def _mask(choices: int, count: int, rng: np.random.Generator) -> Any:
    """[B, choices], from one legal action to all."""
    mask = rng.random((count, choices)) < rng.random((count, 1))
    mask[np.arange(count), rng.integers(choices, size=count)] = True
    return mask
