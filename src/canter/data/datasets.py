"""Logged transitions, in the env's own layout and units. Legend: D transitions, B batch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.actions import ActionLayout
from canter.core.batches import Batch
from canter.core.errors import UsageError, first_line
from canter.core.specs import EnvSpec, Leaves, Space

_CHUNK = 65_536


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Make one with ``from_arrays``."""

    spec: EnvSpec
    obs: Leaves  # [D, ...]
    action: Leaves  # [D, ...]
    reward: Any = None  # [D]
    next_obs: Leaves | None = None  # [D, ...]
    terminated: Any = None  # [D]
    truncated: Any = None  # [D]
    mask: Any = None  # [D, M]

    @classmethod
    def from_arrays(
        cls,
        obs: Any,
        action: Any,
        reward: Any = None,
        next_obs: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        *,
        mask: Any = None,
        spec: EnvSpec | None = None,
    ) -> "Dataset":
        """One row for each transition. ``obs`` and ``action`` may be dicts or tuples of arrays.

        Without ``spec``, or an env in ``train``, the spaces are inferred: integers of one column
        are discrete, and float actions are bounded by their own range.
        """
        inferred = EnvSpec(
            _infer(obs, "obs"), _infer(action, "action"), mask=None if mask is None else "info"
        )
        columns = {"reward": reward, "terminated": terminated, "truncated": truncated}
        dataset = cls(
            inferred,
            _leaves(inferred.obs, obs, "obs"),
            _leaves(inferred.action, action, "action"),
            next_obs=None if next_obs is None else _leaves(inferred.obs, next_obs, "next_obs"),
            mask=None if mask is None else np.asarray(mask) != 0,
            **{
                name: None if x is None else np.asarray(x).reshape(-1)
                for name, x in columns.items()
            },
        )
        dataset._check_rows()
        return dataset if spec is None else dataset.for_spec(spec)

    def __len__(self) -> int:
        return len(self.obs[0])

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} transitions, obs={self.spec.obs}, action={self.spec.action})"

    def for_spec(self, spec: EnvSpec) -> "Dataset":
        """The same rows, checked against an env's spaces and laid out in their order."""
        changes = {
            name: _fit(space, ours.unflatten(getattr(self, name)), name)
            for name, space, ours in (
                ("obs", spec.obs, self.spec.obs),
                ("next_obs", spec.obs, self.spec.obs),
                ("action", spec.action, self.spec.action),
            )
            if getattr(self, name) is not None
        }
        return replace(self, spec=spec, **changes)

    def sample(self, batch_size: int, rng: np.random.Generator, layout: ActionLayout) -> Batch:
        """A uniform batch as arrays, with actions in a policy's units."""
        rows = rng.integers(len(self), size=batch_size)
        action = layout.encode(tuple(leaf[rows] for leaf in self.action))
        mask = None if self.mask is None else self.mask[rows]
        return Batch(tuple(leaf[rows] for leaf in self.obs), action, None, (), None, mask)

    def obs_chunks(self) -> Iterator[Leaves]:
        for start in range(0, len(self), _CHUNK):
            yield tuple(leaf[start : start + _CHUNK] for leaf in self.obs)

    def _check_rows(self) -> None:
        if not len(self):
            raise UsageError("the dataset has no rows.")
        for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated", "mask"):
            column = getattr(self, name)
            for array in (
                () if column is None else column if isinstance(column, tuple) else (column,)
            ):
                if len(array) != len(self):
                    raise UsageError(
                        f"{name} has {len(array):,} rows, but obs has {len(self):,}. Give one row "
                        "for each transition."
                    )
                _refuse(name, array, ~np.isfinite(array), "is not finite. Drop or repair that row")


def _refuse(name: str, array: NDArray[Any], bad: NDArray[np.bool_], complaint: str) -> None:
    if bad.any():
        row = int(bad.reshape(len(bad), -1).any(1).argmax())
        raise UsageError(f"{name} in row {row} ({array[row][bad[row]].flat[0]}) {complaint}.")


def _infer(value: Any, name: str) -> Space:
    if isinstance(value, Mapping):
        return Space("dict", children={key: _infer(value[key], name) for key in sorted(value)})
    if isinstance(value, tuple):
        return Space("tuple", children={i: _infer(part, name) for i, part in enumerate(value)})
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(
            f"{name} is not an array with rows of one shape: {first_line(error)}"
        ) from None
    if array.dtype.kind not in "biuf" or not array.ndim or not len(array):
        raise UsageError(f"{name} must be an array of numbers with a row for each transition.")
    shape, dtype = array.shape[1:], array.dtype.name
    if array.dtype.kind == "b":
        return Space("multi_binary", shape, dtype, 0, 1)
    if array.dtype.kind in "iu" and (name == "action" or not shape):
        kind: Any = "multi_discrete" if shape else "discrete"
        return Space(kind, shape, dtype, np.minimum(array.min(0), 0), array.max(0))
    if name == "action":
        return Space("box", shape, dtype, array.min(0), array.max(0))
    return Space("box", shape, dtype, *((0, 255) if dtype == "uint8" else (None, None)))


def _leaves(space: Space, value: Any, name: str) -> Leaves:
    try:
        return tuple(np.asarray(leaf) for leaf in space.flatten(value))
    except (KeyError, IndexError, TypeError) as error:
        raise UsageError(
            f"the dataset's {name} does not fit {space}: {first_line(error)}"
        ) from None


def _fit(space: Space, value: Any, name: str) -> Leaves:
    fitted = []
    for leaf, array in zip(space.leaves, _leaves(space, value, name), strict=True):
        if (
            array.dtype.kind not in "biuf"
            or not array.ndim
            or array[0].size != leaf.size
            or (array.ndim > 2 and array.shape[1:] != leaf.shape)
        ):
            raise UsageError(
                f"the dataset's {name} has rows of shape {array.shape[1:]}, but the env's space is "
                f"{leaf}. Use the env that the data came from."
            )
        array = array.reshape(len(array), *leaf.shape)
        if leaf.kind != "box":
            _refuse(name, array, array % 1 != 0, f"is not a whole number, as {leaf} needs")
        if leaf.kind != "box" or name == "action":
            slack = 1e-5 * np.maximum(1, np.abs(array))
            outside = (array < leaf.low - slack) | (array > leaf.high + slack)
            _refuse(name, array, outside, f"is outside {leaf}. Give it in the env's own units")
        fitted.append(array)
    return tuple(fitted)
