"""Calls of a ``TorchEnv``'s methods, with the shapes and dtypes of their results checked.

No check here looks at a value, so none is left in a graph. Each raises ``Fault``.
Legend: N envs, M mask entries.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from canter.core.entities import Entities
from canter.core.errors import UsageError
from canter.core.gym_spaces import to_space
from canter.core.masks import axes_of_parts, parts_of
from canter.core.spaces import MASK_KEY, Leaves, Space
from canter.core.specs import EnvSpec
from canter.engine.trace.recording import UntraceableError
from canter.envs import masks
from canter.envs.faults import Fault, raised
from canter.envs.tensor.purity import attributes_of, require_unchanged
from canter.envs.tensor.rng import Rng
from canter.envs.values import brief, field, split

_SIGNATURES = {
    "reset": "reset(self, rng)",
    "observe": "observe(self, state)",
    "step": "step(self, state, action, rng)",
}


def dtype_of(leaf: Space) -> torch.dtype:
    return getattr(torch, leaf.dtype)


def _misuse(text: str) -> Fault:
    return Fault(None, text, usage=True)


def _with_remedy(fault: Fault, state: Any) -> Fault:
    """For PyTorch's words on the usual slips of someone who is used to one env at a time."""
    if re.search(
        "Boolean value of Tensor|only one element tensors|converted to Scalar", fault.text
    ):
        remedy = (
            "A tensor holds all the envs, so use torch.where in place of if, and such functions as "
            "torch.maximum, torch.cos and torch.stack in place of Python's."
        )
    elif isinstance(state, Mapping) and re.search("size|shape|dimension", fault.text):
        shapes = ", ".join(f"{key} {list(x.shape)}" for key, x in state.items())
        remedy = (
            f"For {_rows(state)} envs, the state has {shapes}. rng adds the axis of envs itself."
        )
    else:
        return fault
    return Fault(None, f"{fault.text}. {remedy}", fault.usage)


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {_named(value.dtype)} tensor of shape {list(value.shape)}"
    return brief(value) if value is None or isinstance(value, Real) else f"a {type(value).__name__}"


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _conformed(name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
    """Only axes of length one may differ, so nothing broadcasts. No fraction is cut off."""
    if not isinstance(value, Tensor) or (
        value.shape[:1] != shape[:1]
        or [n for n in value.shape[1:] if n != 1] != [n for n in shape[1:] if n != 1]
    ):
        raise _misuse(
            f"{name} is {_shown(value)}. Return a tensor of shape {list(shape)}, where {shape[0]} "
            "is the number of envs."
        )
    if dtype is not None and not torch.can_cast(value.dtype, dtype):
        raise _misuse(
            f"{name} is {_named(value.dtype)}, but has to fit {_named(dtype)}. Correct the dtype "
            f"that its space or reset() gives it, or convert it with .to(torch.{_named(dtype)})."
        )
    value = value if value.shape == shape else value.reshape(shape)
    return value if dtype is None else value.to(dtype)


def _per_env(name: str, value: Any, count: int, dtype: torch.dtype | None = None) -> Tensor:
    """A reward, a flag or a step key. A Python number stands for that in every env."""
    if isinstance(value, Real):
        value = torch.full((count,), value)  # type: ignore[call-overload]
    return _conformed(name, value, (count,), dtype)


def _space(env: Any, name: str) -> Space:
    kind = type(env).__name__
    if getattr(env, name, None) is None:
        raise UsageError(f"{kind} has no {name}. Set it to the Gymnasium space of one env.")
    space = to_space(getattr(env, name), name)
    for leaf in space.leaves:
        if leaf.dtype != leaf.stored_dtype:
            raise UsageError(
                f"{kind}'s {name} has the dtype {leaf.dtype}, which PyTorch hardly computes with. "
                f"Use {leaf.stored_dtype}."
            )
    return space


def check_max_steps(env: Any) -> None:
    limit = env.max_steps
    if limit is not None and (type(limit) is bool or not isinstance(limit, Integral) or limit < 1):
        raise UsageError(
            f"{type(env).__name__}.max_steps is {brief(limit)}. Give a whole number, at least 1, "
            "or None for no time limit."
        )


class Methods:
    """``spec`` is complete once a mask has been read."""

    def __init__(self, env: Any, entities: Sequence[Entities] = ()) -> None:
        self.env = env
        for name, signature in _SIGNATURES.items():
            home = getattr(getattr(env, name), "__qualname__", "")
            if home == f"TorchEnv.{name}":
                raise UsageError(f"{type(env).__name__} has no {name}. Define {signature}.")
        check_max_steps(env)
        self.obs, self.action = _space(env, "observation_space"), _space(env, "action_space")
        has_method = callable(getattr(env, "mask", None))
        if has_method and not self.action.choices:
            raise UsageError(
                f"{type(env).__name__} has a mask, but its actions, {self.action}, have no "
                "discrete choice. Remove or rename that method."
            )
        self.mask_source = masks.find_source(self.action, self.obs, has_method, None)
        self.entities = entities
        self.spec = self._spec_with(dependent_mask=False)
        self._has_seen_mask = False

    def _spec_with(self, dependent_mask: bool) -> EnvSpec:
        spec = EnvSpec(self.obs, self.action, mask=self.mask_source, dependent_mask=dependent_mask)
        return spec.with_entities(self.entities)

    def _call(self, name: str, *args: Any) -> Any:
        before = {} if name == "render" else attributes_of(self.env)
        try:
            result = getattr(self.env, name)(*args)
        except UntraceableError:
            raise
        except Exception as error:
            if isinstance(error, TypeError) and not error.__traceback__.tb_next:  # type: ignore[union-attr]
                signature = _SIGNATURES.get(name, f"{name}(self, state)")
                raise _misuse(f"{error}. Define it as {signature}.") from error
            raise _with_remedy(raised(None, f"{name}()", error), args[0]) from error
        require_unchanged(name, self.env, before)
        return result

    def reset(self, rng: Rng) -> dict[str, Tensor]:
        state = self._call("reset", rng)
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise _misuse(f"reset() returned {_shown(state)}. Return a dict of tensors, by name.")
        for key, value in state.items():
            if not isinstance(value, Tensor) or value.shape[:1] != (rng.n_envs,):
                raise _misuse(
                    f"reset() gave state[{key!r}] as {_shown(value)}. Give a tensor whose first "
                    f"axis is the {rng.n_envs} envs, as in torch.zeros(rng.n_envs)."
                )
        if not state:
            raise _misuse("reset() returned an empty state. Give it at least one tensor.")
        return dict(state)

    def observe(self, state: Mapping[str, Tensor]) -> Leaves:
        count, obs = _rows(state), self._call("observe", dict(state))
        if not self.obs.is_leaf and isinstance(obs, Tensor):
            raise _misuse(f"observe() returned one tensor, but its space is {self.obs}.")
        return tuple(
            _conformed(field("observation", path), value, (count, *leaf.shape), dtype_of(leaf))
            for (path, leaf), value in zip(
                self.obs.named_leaves, split(None, self.obs, obs), strict=True
            )
        )

    def mask(self, state: Mapping[str, Tensor], obs: Leaves) -> Tensor | None:
        """Flat, from the method or from the observation, and among the rows that are present."""
        if self.mask_source is None:
            return self.spec.mask_layout.among_present(None, obs)
        if self.mask_source == "obs":
            given = self.obs.unflatten(obs)[MASK_KEY]
        else:
            given = self._call("mask", dict(state))
        count, parts, mask = _rows(state), [*parts_of(given, self.action)], None
        if parts and all(isinstance(x, Tensor) and x.shape[:1] == (count,) for x in parts):
            if not self._has_seen_mask:
                axes = axes_of_parts([tuple(x.shape[1:]) for x in parts], self.action)
                self.spec, self._has_seen_mask = self._spec_with(bool(axes)), True
            mask = self.spec.mask_layout.flat(
                [x if x.dtype == torch.bool else x > 0 for x in parts]
            )
            given = torch.cat([x.reshape(count, -1) for x in parts], 1) if mask is None else given
        if mask is None:
            mask = _conformed("the action mask", given, (count, self.spec.mask_size), None) > 0
        return self.spec.mask_layout.among_present(mask, obs)

    def step(
        self, state: Mapping[str, Tensor], action: Leaves, rng: Rng
    ) -> tuple[dict[str, Tensor], Tensor, Tensor, Mapping[str, Any]]:
        """The next state, the reward, whether it terminated, and the step keys as they came."""
        result = self._call("step", dict(state), self.action.unflatten(action), rng)
        if not isinstance(result, tuple | list) or len(result) not in (3, 4):
            found = f"{len(result)} values" if isinstance(result, tuple) else _shown(result)
            raise _misuse(
                f"step() returned {found}. Return (state, reward, terminated), and if you like a "
                "dict of step keys. Truncation comes from max_steps."
            )
        after, reward, terminated = result[:3]
        info = result[3] if len(result) == 4 else {}
        if not isinstance(after, Mapping) or after.keys() != state.keys():
            found = f"the keys {list(after)}" if isinstance(after, Mapping) else _shown(after)
            raise _misuse(
                f"step() returned {found} as the state, where reset() gave {list(state)}. Return "
                "the same keys, as in {**state, 'x': x}."
            )
        if not isinstance(info, Mapping):
            raise _misuse(
                f"step() returned {_shown(info)} as its fourth value. Give a dict of step keys, or "
                "nothing. Truncation comes from max_steps."
            )
        after = {
            key: _conformed(f"step()'s state[{key!r}]", after[key], tuple(old.shape), old.dtype)
            for key, old in state.items()
        }
        reward = _per_env("the reward", reward, rng.n_envs)
        reward = reward if reward.dtype == torch.float64 else reward.float()
        return after, reward, _per_env("terminated", terminated, rng.n_envs, torch.bool), info

    def render(self, state: Mapping[str, Tensor]) -> Any:
        """The first env's picture, as an array."""
        frames = self._call("render", {key: value[:1] for key, value in state.items()})
        if not isinstance(frames, Tensor) or frames.ndim != 4:
            raise _misuse(f"render() returned {_shown(frames)}. Give [N, height, width, 3].")
        return frames[0].numpy(force=True).copy()


def _rows(state: Mapping[str, Tensor]) -> int:
    return len(next(iter(state.values())))


def entries(info: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Those of a nested dict are named by their paths."""
    for key, value in info.items():
        yield f"{path}{key}", value
        if isinstance(value, Mapping):
            yield from entries(value, f"{path}{key}/")


def is_number(value: Any) -> bool:
    """Whether it is one number for each env."""
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.shape[1:].numel() == 1)


def number(name: str, value: Any, count: int) -> Tensor:
    """A step key, as float64 [N]."""
    return _per_env(f"the step key {name!r}", value, count).double()
