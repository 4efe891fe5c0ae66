"""Refuse a method whose result does not follow from its arguments, or that changes anything."""

from collections import deque
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.engine.randomness import lent
from canter.envs.faults import Fault

PROBED_ENVS = 5
"""Unlike most sizes in an env, so that a mix-up of axes shows."""
SMALL = 1024
"""Entries of a dict or an array, up to which each call is checked for a change to them."""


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


def attributes_of(env: Any) -> dict[str, tuple[Any, int]]:
    """Each, and what its dicts and plain objects hold, with a number that an edit changes."""
    found = dict(vars(env))
    for name, value in vars(env).items():
        if isinstance(value, dict) and len(value) <= SMALL:
            found |= {f"{name}[{key!r}]": x for key, x in value.items()}
        elif not callable(value) and not isinstance(value, Tensor | ModuleType):
            found |= {f"{name}.{key}": x for key, x in getattr(value, "__dict__", {}).items()}
    return {name: (value, _edits(value)) for name, value in found.items()}


def _edits(value: Any) -> int:
    if isinstance(value, Tensor):
        return 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray) and value.size <= SMALL:
        return hash(value.tobytes())
    return len(value) if isinstance(value, list | deque) else 0


def require_unchanged(name: str, env: Any, before: Mapping[str, tuple[Any, int]]) -> None:
    """One that was absent or None may be filled, as a cache is."""
    now = attributes_of(env)
    for key, (old, edits) in before.items():
        new, new_edits = now.get(key, (None, 0))
        is_equal = type(old) in (int, float, str) and type(new) is type(old) and new == old
        if old is not None and not is_equal and (new is not old or new_edits != edits):
            raise Fault(
                None,
                f"{name}() changes self.{key}, but one object stands for all the envs, and reset() "
                "runs at every step. Keep it in the state that reset() and step() return.",
                usage=True,
            )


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
