"""On-policy defaults follow the number of envs: deep rounds, in few large batches."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from canter.core.options import declared
from canter.core.rhythms import Scalable

FEW_ENVS = 32
"""Up to this many, every default and preset stays as it is."""
BATCHES = (4, 8, 16, 32)
ENOUGH_UPDATES = 15_000
"""About what PPO's defaults take in the default budget."""
SIZES = ("rollout_steps", "batch_size")


def fitted(algorithm: Any, n_envs: int, steps: int, has_images: bool = False) -> Any:
    """With the largest batches that leave ``steps`` enough updates, or that images allow."""
    candidates = _candidates(algorithm, n_envs)
    for sizes in () if has_images else candidates:
        if "batch_size" not in sizes:
            break
        if steps * getattr(algorithm, "epochs", 1) / sizes["batch_size"] >= ENOUGH_UPDATES:
            return replace(algorithm, **sizes)
    return replace(algorithm, **candidates[-1]) if candidates[-1] else algorithm


def as_fitted_before(algorithm: Any, stored: Mapping[str, Any], n_envs: int) -> Any:
    """With the ``stored`` options' sizes, if these defaults can have led to them."""
    for sizes in (_open_sizes(algorithm), *_candidates(algorithm, n_envs)):
        if sizes and sizes.items() <= stored.items():
            return replace(algorithm, **sizes)
    return algorithm


def _open_sizes(algorithm: Any) -> dict[str, int]:
    """Those that nobody has fixed."""
    sizes = {name: getattr(algorithm, name, None) for name in SIZES}
    return {name: int(x) for name, x in sizes.items() if isinstance(x, Scalable)}


def _candidates(algorithm: Any, n_envs: int) -> list[dict[str, int]]:
    """Values for the open sizes, the largest batches first."""
    if not (sizes := _open_sizes(algorithm)) or n_envs <= FEW_ENVS:
        return [sizes]
    length = algorithm.unrolled  # so that no sequence is cut short
    deep = math.ceil(algorithm.least_depth / length) * length * n_envs
    if deep <= sizes.get("rollout_steps", declared(type(algorithm))["rollout_steps"].default):
        return [sizes]
    if "rollout_steps" in sizes:
        sizes["rollout_steps"] = deep
    if "batch_size" not in sizes:
        return [sizes]
    rows = math.ceil(sizes.get("rollout_steps", algorithm.rollout_steps) / n_envs) * n_envs
    each = (math.ceil(rows / count / length) * length for count in BATCHES)
    return [sizes | {"batch_size": max(size, sizes["batch_size"])} for size in each]
