"""A ``TorchEnv`` as one env with Gymnasium's interface. It runs eagerly, on the CPU."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from canter.core.errors import UsageError
from canter.core.spaces import MASK_KEY
from canter.envs.faults import Fault
from canter.envs.tensor.methods import Methods
from canter.envs.tensor.rng import Rng, key_of, later_seed, signed

_GOAL_METHODS = ("compute_reward", "compute_terminated", "compute_truncated")


class GymnasiumForm(gym.Env[Any, Any]):
    """``reset(seed=)`` begins the episode that this seed gives in any row of a batch.

    The attributes of ``torch_env`` can be read and set through it. ``state`` is a batch of one.
    """

    _lineage: Any
    """The key of the last seed that was given, from which those of later episodes follow."""
    _episode: int

    def __init__(self, torch_env: Any, render_mode: str | None = None) -> None:
        methods, draws = Methods(torch_env), callable(getattr(torch_env, "render", None))
        if render_mode is not None and not (draws and render_mode == "rgb_array"):
            raise UsageError(
                f"{type(torch_env).__name__} cannot render as {render_mode!r}. A TorchEnv with a "
                "method render(state) renders as 'rgb_array'."
            )
        vars(self).update(
            torch_env=torch_env,
            observation_space=copy.deepcopy(torch_env.observation_space),
            action_space=copy.deepcopy(torch_env.action_space),
            metadata={"render_modes": ["rgb_array"] * draws, "render_fps": 30},
            render_mode=render_mode,
            state=None,
            _methods=methods,
            _key=None,
            _lineage=None,
            _episode=0,
            _steps=0,
        )
        if methods.mask_source == "method":
            self.action_masks = self._action_masks

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        if name.startswith("__") or "torch_env" not in own:
            raise AttributeError(name)
        found = getattr(own["torch_env"], name)
        return partial(self._of_goals, found) if name in _GOAL_METHODS else found

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or hasattr(type(self), name)
        holder = self.torch_env if not is_own and hasattr(self.torch_env, name) else self
        object.__setattr__(holder, name, value)

    @contextmanager
    def _running(self) -> Iterator[Methods]:
        try:
            with torch.no_grad():
                yield self._methods
        except Fault as fault:
            when = f"at step {self._steps} of an episode"
            raise fault.error(when, type(self.torch_env).__name__) from fault.__cause__

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._episode, self._steps = self._episode + 1, 0
        if seed is not None or self._lineage is None:
            seed = int(self.np_random.integers(2**63)) if seed is None else seed
            self._key = self._lineage = key_of(torch.tensor([signed(seed)]))
            self._episode = 0
        else:
            self._key = key_of(later_seed(self._lineage, torch.tensor(self._episode)))
        with self._running() as methods:
            self.state = methods.reset(Rng(self._key))
            return self._shown({})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.state is None:
            raise gym.error.ResetNeeded("call reset() before step().")
        batch, self._steps = self._batch_of(action), self._steps + 1
        with self._running() as methods:
            rng = Rng(self._key, torch.tensor(self._steps))
            self.state, reward, terminated, info = methods.step(self.state, batch, rng)
            obs, info = self._shown(_first_row(info))
        limit = self.torch_env.max_steps
        truncated = limit is not None and self._steps >= limit
        return obs, reward.item(), bool(terminated), bool(truncated), info

    def _batch_of(self, action: Any) -> tuple[Tensor, ...]:
        """As in training, the env only sees actions that lie within a Box's bounds."""
        space, batch = self._methods.action, []
        try:
            for leaf, part in zip(space.leaves, space.flatten(action), strict=True):
                given = np.reshape(part, (1, *leaf.shape))
                within = np.clip(given, leaf.low, leaf.high).astype(leaf.dtype)
                if leaf.kind != "box" and (within != given).any():
                    raise ValueError
                batch.append(torch.from_numpy(within))
        except (KeyError, IndexError, TypeError, ValueError):
            raise UsageError(f"{action!r:.60} is not an action of {space}.") from None
        return tuple(batch)

    def _shown(self, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        methods = self._methods
        pairs = zip(methods.obs.leaves, methods.observe(self.state), strict=True)
        rows = [(leaf, np.array(batch.numpy(force=True))) for leaf, batch in pairs]
        obs = [x[0] if leaf.kind == "discrete" else x[0, ...] for leaf, x in rows]
        if methods.mask_source == "method":
            info[MASK_KEY] = self._action_masks().astype(np.int8)
        return methods.obs.unflatten(obs), info

    def _action_masks(self) -> Any:
        with self._running() as methods:
            return np.array(methods.mask(self.state, ())[0].numpy(force=True))  # type: ignore[index]

    def _of_goals(self, method: Any, achieved: Any, desired: Any, info: Any) -> Any:
        """Gymnasium's goal methods take arrays, with a batch axis or without."""
        space = self._methods.obs["achieved_goal"]
        is_single = np.ndim(space.flatten(achieved)[0]) == len(space.leaves[0].shape)

        def batch(goal: Any) -> Any:
            leaves = [torch.tensor(np.asarray(leaf)) for leaf in space.flatten(goal)]
            return space.unflatten([leaf[None] if is_single else leaf for leaf in leaves])

        with torch.no_grad():
            answers = method(batch(achieved), batch(desired), info).numpy()
        return answers[0] if is_single else answers

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        with self._running() as methods:
            return methods.render(self.state)

    def __str__(self) -> str:
        return f"<{type(self.torch_env).__name__} as a Gymnasium env>"


def open_as_gymnasium(kind: Any, /, render_mode: str | None = None, **kwargs: Any) -> GymnasiumForm:
    return GymnasiumForm(kind(**kwargs), render_mode)


def _first_row(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _first_row(part) for key, part in value.items()}
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.numel() == 1 else np.array(value[0].numpy(force=True))
