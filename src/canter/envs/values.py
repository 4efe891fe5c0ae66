"""Checks and conversions for what passes to and from an env. Each raises ``Fault``."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from canter.core.errors import DivergedError, UsageError
from canter.core.gym_spaces import bounds
from canter.core.spaces import Leaves, Space
from canter.envs.faults import Fault, old_api

PLAIN_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64, np.int32})
_FEW = 128
_TOP_BYTES = {
    np.dtype(f"f{size}"): slice(size - 1 if sys.byteorder == "little" else 0, None, size)
    for size in (4, 8)
}


def field(name: str, path: str) -> str:
    return f"{name}[{path!r}]" if path else name


def brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."


def as_array(value: Any) -> Any:
    """A numeric array, or ``None`` where the value is not numbers."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    if array.dtype == object and all(isinstance(x, Real | np.bool_) for x in array.flat):
        array = np.array(array.tolist())  # as a row of a table with columns of several types is
    return array if array.dtype.kind in "biuf" else None


def is_void(value: Any) -> bool:
    """Whether a leaf is ``None`` or not finite, as many envs make the one after a termination."""
    array = as_array(value)
    return array is None or (array.dtype.kind == "f" and 0 in np.isfinite(array).tobytes())


def standing_in(env: int | None, space: Space, obs: Any, previous: Leaves) -> Any:
    """A terminated step's observation, on which no value rests, with ``previous`` where void."""
    if obs is None:
        return space.unflatten(previous)
    leaves = split(env, space, obs)
    if not any(map(is_void, leaves)):
        return obs
    pairs = zip(leaves, previous, strict=True)
    return space.unflatten([old if is_void(new) else new for new, old in pairs])


def conform(env: int | None, name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """``value`` in that shape and dtype. Only axes of length one may differ: nothing broadcasts."""
    array = as_array(value)
    if array is None:
        raise Fault(env, f"{name} is {brief(value)}. Return an array of numbers of shape {shape}.")
    if array.shape != shape:
        if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            raise Fault(
                env, f"{name} has shape {array.shape}, but its space says {shape}. Make them agree."
            )
        array = array.reshape(shape)
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    if cast.dtype.kind != "f" and not (cast == array).all():
        raise Fault(
            env,
            f"{name} holds {array[cast != array].flat[0]}, which its space's dtype {cast.dtype} "
            "cannot hold. Correct the value or the space.",
        )
    return cast


def split(env: int | None, space: Space, obs: Any, batched: bool = False) -> Leaves:
    """The leaves of an observation."""
    try:
        return space.flatten(obs, batched)
    except UsageError as error:
        raise Fault(env, str(error)) from None
    except (KeyError, IndexError, TypeError) as error:
        found = f"lacks the key {error}" if isinstance(error, KeyError) else f"is {brief(obs)}"
        raise Fault(env, f"observation {found}, but its space is {space}.") from None


def split_reset(env: int | None, result: Any, infos: Any = Mapping) -> tuple[Any, Any]:
    if not (
        isinstance(result, tuple | list)
        and len(result) == 2
        and (result[1] is None or isinstance(result[1], infos))
    ):
        raise old_api(env, f"reset() returned {brief(result)} with no info")
    return result[0], result[1]


def scalar(env: int | None, name: str, value: Any) -> float:
    """A reward or a flag that did not come as a plain number."""
    array = as_array(value)
    if array is None or array.size != 1:
        wanted = "one number" if name == "reward" else "True or False"
        raise Fault(env, f"{name} is {brief(value)}. Return {wanted}.")
    return float(array.item())


def not_finite(env: int | None, name: str, value: float) -> Fault:
    shown = "NaN" if math.isnan(value) else value
    return Fault(env, f"{name} holds {shown}, which is not finite. Fix or clip it in the env.")


def numbers(env: int, info: Any, keys: Sequence[str]) -> dict[str, float]:
    """``is_success`` and the entries named by ``keys``, where an episode's last info has them."""
    found: dict[str, float] = {}
    if isinstance(info, Mapping):
        for key in ("is_success", *keys):
            if info.get(key) is None:
                continue
            array = as_array(info[key])
            if array is not None and array.size == 1:
                found[key] = float(array.item())
            elif key in keys:
                raise Fault(
                    env, f"info[{key!r}] is {brief(info[key])}. info_keys takes single numbers."
                )
    return found


def _has_not_finite(batch: Any) -> bool:
    """Searching bytes takes a third of ``all()``'s time, and for a few floats less still."""
    if batch.size <= _FEW and (tops := _TOP_BYTES.get(batch.dtype)):
        # A float that is not finite has all ones in its exponent, which follows its sign.
        top = batch.tobytes()[tops]
        if 0x7F not in top and 0xFF not in top:
            return False
    return 0 in np.isfinite(batch).tobytes()


def _detector(leaf: Space) -> Callable[[Any], bool] | None:
    """A test for unusable values in a batch."""
    if leaf.kind == "box":
        return _has_not_finite if np.dtype(leaf.dtype).kind == "f" else None
    if leaf.kind == "discrete":
        least, most = int(leaf.low), int(leaf.high)

        def outside(batch: Any) -> bool:
            values = batch.tolist()
            return not (least <= min(values) and max(values) <= most)

        return outside
    low, high = bounds(leaf)
    return lambda batch: 1 in ((batch < low) | (batch > high)).tobytes()


def _culprit(leaf: Space, batch: Any) -> tuple[int, Any]:
    """The first row that holds an unusable value, and that value."""
    bad = (
        ~np.isfinite(batch) if leaf.kind == "box" else ~((batch >= leaf.low) & (batch <= leaf.high))
    )
    where = tuple(np.argwhere(bad)[0])
    return int(where[0]), batch[where].item()


class ObservationGuard:
    """Refuses NaN, infinities and discrete values out of range. A Box's bounds are only advice."""

    def __init__(self, space: Space) -> None:
        self._tests = [
            (position, path, leaf, test)
            for position, (path, leaf) in enumerate(space.named_leaves)
            if (test := _detector(leaf))
        ]

    def passes(self, obs: Leaves) -> bool:
        return not any(unusable(obs[position]) for position, _, _, unusable in self._tests)

    def check(self, obs: Leaves) -> None:
        for position, path, leaf, unusable in self._tests:
            if unusable(obs[position]):
                env, value = _culprit(leaf, obs[position])
                name = field("observation", path)
                if leaf.kind == "box":
                    raise not_finite(env, name, value)
                raise Fault(env, f"{name} holds {value}, outside {leaf}. Correct it or the space.")


def _cleaner(name: str, leaf: Space) -> Callable[[Any, int], Any]:
    """The function that checks one leaf's batch of actions, and copies it into the leaf's dtype."""
    dtype, shape, unusable = np.dtype(leaf.dtype), leaf.shape, _detector(leaf)
    is_box, whole = leaf.kind == "box", dtype.kind != "f"
    # With a batch axis of their own, the bounds need no broadcasting against a batch of one.
    low, high = (bound[None] for bound in bounds(leaf))
    legal = range(int(leaf.low), int(leaf.high) + 1) if leaf.kind == "discrete" else None

    def clean(batch: Any, count: int) -> Any:
        if type(batch) is not np.ndarray:
            batch = np.asarray(batch)
        if legal is not None and batch.shape == (1,) == (count,) and batch.item() in legal:
            return batch.astype(dtype)
        if batch.shape != (count, *shape):
            raise UsageError(
                f"{name} has shape {batch.shape}, but {count} env(s) with {leaf} need "
                f"{(count, *shape)}."
            )
        if unusable and unusable(batch):
            env, value = _culprit(leaf, batch)
            message = f"{name} for env {env} holds {value}"
            if is_box:
                raise DivergedError(f"{message}: the policy has diverged. Try a lower lr.")
            raise UsageError(f"{message}, which is outside {leaf}.")
        if not is_box:
            return batch.astype(dtype)
        if whole and batch.dtype.kind == "f":
            batch = np.rint(batch)
        batch = np.minimum(np.maximum(batch, low), high)
        return batch if batch.dtype == dtype else batch.astype(dtype)

    return clean


class ActionGuard:
    """Turns a batch of actions into what the action space contains."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._cleaners = [
            _cleaner(field("action", path), leaf) for path, leaf in space.named_leaves
        ]
        # Indexing a batch of scalars would give NumPy scalars, which a Box does not contain.
        self._plain = space.is_leaf and space.shape != ()
        self._scalars = space.kind == "discrete"

    def clean(self, action: Leaves, count: int) -> Leaves:
        """New arrays in the space's dtype, with each Box clipped to its bounds."""
        cleaners = self._cleaners
        if type(action) not in (tuple, list) or len(action) != len(cleaners):
            raise UsageError(
                f"actions must be a tuple of {len(cleaners)} array(s), one for each leaf of "
                f"{self._space}, but got {brief(action)}. Use spec.action.flatten(actions)."
            )
        if len(cleaners) == 1:
            return (cleaners[0](action[0], count),)
        return tuple(clean(batch, count) for clean, batch in zip(cleaners, action, strict=True))

    def rows(self, action: Leaves) -> Any:
        """Each row in the env's layout, on a copy that the env may change or keep."""
        if self._scalars:
            return action[0]
        if self._plain:
            return action[0].copy()
        copies = [batch.copy() for batch in action]
        pairs = list(zip(copies, self._space.leaves, strict=True))
        return [
            self._space.unflatten(
                [
                    batch[row] if leaf.kind == "discrete" else batch[row, ...]
                    for batch, leaf in pairs
                ]
            )
            for row in range(len(copies[0]))
        ]


def filler(space: Space, count: int) -> Leaves:
    """A batch of the space's values that lie nearest to zero."""
    return tuple(
        np.clip(zeros, *bounds(leaf))
        for zeros, leaf in zip(space.zeros(count), space.leaves, strict=True)
    )
