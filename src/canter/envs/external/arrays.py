"""The few operations that a ready vector env needs, on NumPy arrays or on a device's tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.errors import DivergedError, UsageError
from canter.core.gym_spaces import bounds
from canter.core.spaces import Leaves, Space
from canter.envs.faults import Fault
from canter.envs.values import ActionGuard, ObservationGuard, conform
from canter.envs.wrappers.frame_stack import concatenate


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_finite(tensor: Any) -> bool:
    """A sum is ten times as quick as a look at each number, but it may overflow."""
    return not tensor.is_floating_point() or bool(
        tensor.sum().isfinite() or tensor.isfinite().all()
    )


def _across(rows: Any, batch: Any) -> Any:
    return rows.reshape(-1, *[1] * (batch.ndim - 1))


class HostArrays:
    device: str | None = None

    def __init__(self, obs: Space, action: Space) -> None:
        self._observations = ObservationGuard(obs)
        self._actions = ActionGuard(action)

    def own(self, name: str, value: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """A contiguous copy of what the env returned."""
        return np.array(conform(None, name, value, shape, np.dtype(dtype)), order="C")

    def copy(self, batch: Any) -> Any:
        return batch.copy()

    def concatenate(self, parts: Sequence[Any], axis: int) -> Any:
        return concatenate(parts, axis)

    def put(self, array: Any) -> Any:
        """A NumPy array, where the env's arrays are."""
        return array

    def host(self, batch: Any) -> Any:
        return batch

    def same(self, first: Any, second: Any) -> bool:
        return bool(np.array_equal(first, second))

    def fill(self, batch: Any, rows: Any, source: Any) -> None:
        """Copy those ``rows`` [N] that are true on the host."""
        np.copyto(batch, source, where=_across(rows, batch))

    def void_rows(self, batch: Any) -> Any:
        """[N] on the host: which hold NaN or an infinity."""
        return ~np.isfinite(batch).reshape(len(batch), -1).all(1)

    def is_sound(self, obs: Leaves) -> bool:
        return self._observations.passes(obs)

    def check(self, obs: Leaves) -> None:
        if not self.is_sound(obs):
            self._observations.check(tuple(map(self.host, obs)))

    def clean(self, action: Leaves, count: int) -> Leaves:
        return self._actions.clean(action, count)


class DeviceArrays(HostArrays):
    """Observations and actions stay on the device. Only verdicts about them come to the host."""

    def __init__(self, obs: Space, action: Space, device: Any) -> None:
        super().__init__(obs, action)
        self._torch = sys.modules["torch"]
        self.device = str(device)
        self._obs, self._action = obs, action
        self._obs_bounds = [[self.put(x) for x in bounds(leaf)] for leaf in obs.leaves]
        self._action_bounds = [[self.put(x) for x in bounds(leaf)] for leaf in action.leaves]

    def own(self, name: str, value: Any, shape: tuple[int, ...], dtype: str) -> Any:
        if not is_tensor(value):
            return self.put(super().own(name, value, shape, dtype))
        if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
            found = tuple(value.shape)
            raise Fault(None, f"{name} has shape {found}, but its space says {shape}.")
        cast = value.detach().reshape(shape).to(self.device, getattr(self._torch, dtype))
        return cast.clone(memory_format=self._torch.contiguous_format)

    def copy(self, batch: Any) -> Any:
        return batch.clone()

    def concatenate(self, parts: Sequence[Any], axis: int) -> Any:
        return self._torch.cat(parts, axis).contiguous()

    def put(self, array: Any) -> Any:
        return self._torch.as_tensor(array, device=self.device)

    def host(self, batch: Any) -> Any:
        return batch.cpu().numpy()

    def same(self, first: Any, second: Any) -> bool:
        return bool(self._torch.equal(first, second))

    def fill(self, batch: Any, rows: Any, source: Any) -> None:
        if rows.any():
            self._torch.where(self.put(_across(rows, batch)), source, batch, out=batch)

    def void_rows(self, batch: Any) -> Any:
        return self.host(~batch.isfinite().reshape(len(batch), -1).all(1))

    def is_sound(self, obs: Leaves) -> bool:
        return all(
            _is_finite(batch) if leaf.kind == "box" else ((batch >= low) & (batch <= high)).all()
            for batch, leaf, (low, high) in zip(
                obs, self._obs.leaves, self._obs_bounds, strict=True
            )
        )

    def clean(self, action: Leaves, count: int) -> Leaves:
        if not (isinstance(action, tuple | list) and all(map(is_tensor, action))):
            return tuple(self.put(batch) for batch in super().clean(action, count))
        shapes = [(count, *leaf.shape) for leaf in self._action.leaves]
        if (found := [tuple(batch.shape) for batch in action]) != shapes:
            raise UsageError(f"the actions have shapes {found}, but {self._action} needs {shapes}.")
        cleaned = []
        for batch, (low, high) in zip(action, self._action_bounds, strict=True):
            if batch.is_floating_point():
                if not _is_finite(batch):
                    raise DivergedError("an action is not finite: the policy has diverged.")
                batch = batch if low.is_floating_point() else batch.round()
            cleaned.append(batch.detach().to(self.device, low.dtype).clamp(low, high))
        return tuple(cleaned)
