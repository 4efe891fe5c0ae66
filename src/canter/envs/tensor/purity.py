"""Refuse a method whose result does not follow from its arguments, or that changes them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from canter.engine.randomness import lent
from canter.envs.faults import Fault

PROBED_ENVS = 5
"""Unlike most sizes in an env, so that a mix-up of axes shows."""


def tensors_of(tree: Any) -> list[Tensor]:
    if isinstance(tree, Mapping | tuple | list):
        parts = tree.values() if isinstance(tree, Mapping) else tree
        return [x for part in parts for x in tensors_of(part)]
    return [tree] if isinstance(tree, Tensor) else []


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        x.shape == y.shape and bool(((x == y) | (x.isnan() & y.isnan())).all())
        for x, y in zip(first, second, strict=True)
    )


def is_close(first: Tensor, second: Tensor) -> bool:
    """Alike but for rounding."""
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    if is_alike and (first.is_floating_point() or first.is_complex()):
        return torch.allclose(first, second, rtol=1e-4, atol=1e-4, equal_nan=True)
    return is_alike and torch.equal(first, second)


def call_twice(name: str, method: Callable[..., Any], *arguments: Any) -> Any:
    """Its result. The global generators differ between the calls, and are left as they were."""
    given, results = [x.clone() for x in tensors_of(arguments)], []
    for seed in range(2):
        with torch.no_grad(), lent(seed, torch.device("cpu")):
            result = method(*arguments)
        results.append([x.clone() for x in tensors_of(result)])
        if not _same(given, tensors_of(arguments)):
            raise Fault(
                None,
                f"{name}() changed one of its arguments in place. Make a new tensor, as x = x + v "
                "does and x += v does not, or clone() it first.",
                usage=True,
            )
    if not _same(*results):
        raise Fault(
            None,
            f"{name}() gave two results for the same arguments. Draw only from rng, and keep all "
            "that changes in the state, not in self.",
            usage=True,
        )
    return result
