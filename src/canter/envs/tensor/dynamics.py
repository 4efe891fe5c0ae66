"""A ``TorchEnv`` with its time limit, action repeat, frame stack and step keys, as pure functions.

Legend: N envs, M mask entries, S step keys.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from canter.core.batches import each_array, host_copy
from canter.core.gym_spaces import bounds
from canter.core.seeds import stream
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.engine.trace.globals import is_library
from canter.envs.faults import Fault
from canter.envs.layers import layers
from canter.envs.masks import no_legal_action, random_legal
from canter.envs.sources import EnvSource
from canter.envs.step_keys import StepSums, matches
from canter.envs.tensor.methods import Methods, dtype_of, entries, is_number, number
from canter.envs.tensor.purity import PROBED_ENVS, call_twice
from canter.envs.tensor.rng import Rng
from canter.envs.values import ObservationGuard, not_finite
from canter.envs.wrappers.action_repeat import with_repeat
from canter.envs.wrappers.frame_stack import FrameStack, Stacker

_METHODS = ("reset", "observe", "step", "mask")


class Scene(NamedTuple):
    """Where N episodes stand."""

    state: dict[str, Tensor]
    obs: Leaves  # [N, ...] with their frames stacked
    mask: Any  # [N, M], or None


class Outcome(NamedTuple):
    scene: Scene
    reward: Tensor  # [N] float64
    terminated: Tensor  # [N]
    truncated: Tensor  # [N]
    numbers: Any  # [N, S] float64 by ``Dynamics.names``, or None


def each_tensor(function: Callable[..., Any], *scenes: Scene) -> Scene:
    return Scene(*each_array(function, *map(tuple, scenes)))


def own_copy(tensor: Tensor) -> Tensor:
    """What the env returned may be a view, or the very tensor that it returned elsewhere."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """By ``rows``, which is bool [N] or a single one."""
    extra = (1,) * (other.ndim - 1) if rows.ndim else ()
    return torch.where(rows.view(-1, *extra) if extra else rows, chosen, other)


def is_finite(values: Tensor) -> Tensor:
    """In half the operators of PyTorch's own."""
    return values.abs() < math.inf


class Dynamics:
    """Of ``made``, which ``is_batchable``. Its methods raise ``Fault``.

    They run on a twin of the user's env, in which a number can be replaced by a tensor.
    """

    def __init__(self, made: Any, source: EnvSource, info_keys: Sequence[str] = ()) -> None:
        *wrappers, self.env = layers(made)
        self.twin, self.source = copy.copy(self.env), source
        self.methods = methods = Methods(self.twin, source.entities)
        limits = [x._max_episode_steps for x in wrappers if type(x) is gym.wrappers.TimeLimit]
        self._limit = min(limits, default=None)
        frames = [x.stacked_space.leaves for x in wrappers if type(x) is FrameStack]
        depth = max((leaf.frames for leaves in frames for leaf in leaves), default=1)
        self._stacker = Stacker(methods.obs, depth, 1, torch.cat) if depth > 1 else None
        obs = self._stacker.space if self._stacker else methods.obs
        self._spec = dataclasses.replace(methods.spec, obs=obs)
        self.move_to(torch.device("cpu"))
        info = self._probe()
        spec = dataclasses.replace(methods.spec, obs=obs).with_entities(source.entities)
        self._spec = with_repeat(spec, source.action_repeat)
        self._find_names(info, tuple(info_keys))

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self._ranges = [
            [torch.tensor(np.array(x), device=device) for x in bounds(leaf)] * (leaf.kind != "box")
            for leaf in self._spec.obs.leaves
        ]

    def spec(self, n_envs: int) -> EnvSpec:
        device = None if self.device.type == "cpu" else str(self.device)
        return dataclasses.replace(self._spec, n_envs=n_envs, tensor_device=device)

    def _probe(self) -> Mapping[str, Any]:
        """One step, with each method called twice. Returns its step keys."""
        methods, seeds = self.methods, range(PROBED_ENVS)
        state = call_twice("reset", lambda: methods.reset(Rng.from_seeds(seeds)))
        obs = call_twice("observe", methods.observe, state)
        mask = call_twice("mask", methods.mask, state, obs)
        action = self.random_action(mask, PROBED_ENVS, stream(0, "probe"))

        def step(state: Any, action: Leaves) -> Any:
            return methods.step(state, action, Rng.from_seeds(seeds, 1))

        return call_twice("step", step, state, action)[3]

    def random_action(self, mask: Any, count: int, rng: np.random.Generator) -> Leaves:
        legal = None if mask is None else host_copy(mask)
        chosen = random_legal(self._spec.action, legal, count, rng)
        return tuple(torch.tensor(leaf, device=self.device) for leaf in chosen)

    def _find_names(self, info: Mapping[str, Any], info_keys: tuple[str, ...]) -> None:
        keys, found = self.source.step_keys, dict(entries(info))
        for name in (*keys, *info_keys):
            if name in found:
                number(name, found[name], PROBED_ENVS)
        self._numbers = {name for name, value in found.items() if is_number(value)}
        self.given = {name for name in self._numbers if any(matches(key, name) for key in keys)}
        """The step keys that were asked for, and that the env gives."""
        sums = StepSums(keys, self._spec, 1, info_keys)
        self.step_keys = list(sums.add(dict.fromkeys(self.given, 0.0)))
        labels, self.summed = sums.end(0)
        self.info_keys = [
            x for x in dict.fromkeys(("is_success", *info_keys)) if x in self._numbers
        ]
        self.names = [*self.step_keys, *self.info_keys]
        self._labels = [*labels, *self.info_keys]

    def _placed(self) -> AbstractContextManager[Any]:
        """So that a tensor which the env makes from nothing lies beside its state."""
        return nullcontext() if self.device.type == "cpu" else self.device

    def _scene(self, state: dict[str, Tensor], stacks: Leaves | None) -> Scene:
        obs = self.methods.observe(state)
        mask = self.methods.mask(state, obs)
        return Scene(state, self._stacker.push(stacks, obs) if self._stacker else obs, mask)

    def mask(self, state: dict[str, Tensor]) -> Any:
        """Where it has a method of its own."""
        with self._placed():
            methods = self.methods
            return methods.mask(state, methods.observe(state) if methods.entities else ())

    def begin(self, key: Tensor) -> Scene:
        with self._placed():
            return self._scene(self.methods.reset(Rng(key)), None)

    def step(self, scene: Scene, action: Leaves, key: Tensor, steps: Tensor) -> Outcome:
        """``steps`` [N] counts this one. Nothing is reset."""
        times, before, keys = self._spec.action_repeat, scene.state, len(self.step_keys)
        steps = steps if times == 1 else (steps - 1) * times + 1
        with self._placed():
            state, total, terminated, truncated, sums = self._once(before, action, key, steps)
            for _ in range(times - 1):
                # One that has ended takes its last step again, since no step may follow that.
                on = ~(terminated | truncated)
                before = {name: where(on, state[name], x) for name, x in before.items()}
                steps = steps + on.long()
                state, reward, terminated, truncated, last = self._once(before, action, key, steps)
                total = where(on, total + reward, total)
                if sums is not None:
                    sums = torch.cat([where(on, sums + last, sums)[:, :keys], last[:, keys:]], 1)
            return Outcome(self._scene(state, scene.obs), total, terminated, truncated, sums)

    def _once(self, state: Any, action: Leaves, key: Tensor, steps: Tensor) -> tuple[Any, ...]:
        """One of the env's own steps: an ``Outcome``, but with a state in place of the scene."""
        state, reward, terminated, info = self.methods.step(state, action, Rng(key, steps))
        limits = [steps >= x for x in (self.twin.max_steps, self._limit) if x is not None]
        truncated = reduce(torch.logical_or, limits) if limits else torch.zeros_like(terminated)
        return state, reward.double(), terminated, truncated, self._columns(info, len(key))

    def typed(self, action: Leaves) -> Leaves:
        """A policy's leaves in the env's dtypes."""
        pairs = zip(action, self._spec.action.leaves, strict=True)
        return tuple(batch.to(dtype_of(leaf)) for batch, leaf in pairs)

    def info(self, numbers: Sequence[float]) -> dict[str, float]:
        """An episode's, from its sum of each step key and its last of each info key."""
        return dict(zip(self._labels, numbers, strict=True))

    def final_obs(self, outcome: Outcome, before: Scene) -> Leaves:
        """No value rests on the observation after a termination, so it need not be finite."""
        return tuple(map(partial(_standing_in, outcome.terminated), outcome.scene.obs, before.obs))

    def _columns(self, info: Mapping[str, Any], count: int) -> Tensor | None:
        found, keys = dict(entries(info)), self.source.step_keys
        for name in sorted(found.keys() - self._numbers) if keys else ():
            if is_number(found[name]) and any(matches(key, name) for key in keys):
                text = f"step() gave the step key {name!r}, which its first step lacked"
                raise Fault(None, f"{text}. Give the same keys at every step.", usage=True)
        columns = [number(name, found.get(name, 0.0), count) for name in self.names]
        return torch.stack(columns, 1) if columns else None

    def usable(self, obs: Leaves, mask: Any = None) -> list[Tensor]:
        """Tests [N, ...] that must hold: those of ``ObservationGuard``, and a legal action."""
        tests = [_usable(x, *ends) for x, ends in zip(obs, self._ranges, strict=True)]
        return [*(x for x in tests if x is not None), *self._possible(mask)]

    def payable(self, outcome: Outcome) -> list[Tensor]:
        """The same for the reward and the step keys."""
        sums = [outcome.numbers[:, : len(self.step_keys)]] if self.step_keys else []
        return [is_finite(x) for x in (outcome.reward, *sums)]

    def _possible(self, mask: Any) -> list[Tensor]:
        return [] if mask is None else self._spec.mask_layout.possible(mask)

    def final_mask(self, mask: Any) -> Any:
        """Once an episode has ended, a choice with nothing legal allows everything."""
        return None if mask is None else self._spec.mask_layout.at_the_end(mask)

    def check_scene(self, obs: Leaves, mask: Any = None) -> None:
        """On the host, where it can say what is wrong."""
        ObservationGuard(self._spec.obs).check(each_array(host_copy, obs))
        if mask is not None:
            self.check_masks(host_copy(mask))

    def check_masks(self, mask: Any) -> None:
        for env in np.flatnonzero(~np.hstack(self._possible(mask)).all(1)).tolist():
            raise no_legal_action(env, self._spec.mask_layout)

    def check_payment(self, reward: Any, extras: Mapping[str, Any]) -> None:
        columns = {"reward": reward} | {f"info[{name!r}]": x for name, x in extras.items()}
        for name, column in each_array(host_copy, columns).items():
            for env in np.flatnonzero(~np.isfinite(column)).tolist():
                raise not_finite(env, name, column[env])

    def watched(self, function: Callable[..., None]) -> Callable[..., None]:
        """``function`` as the engine should see it: as the holder of the env's own methods.

        It then guards what those read, and nothing else that ``function`` leads to.
        """
        found = [getattr(self.twin, name, None) for name in _METHODS]
        own = [x for x in found if x and not is_library(getattr(x, "__module__", None))]
        return partial(lambda *_, **keywords: function(**keywords), *own)


def all_hold(tests: Sequence[Tensor]) -> Tensor:
    return reduce(and_, [test.all() for test in tests])


def _standing_in(terminated: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if not new.is_floating_point():
        return new
    return where(terminated & ~is_finite(new).reshape(len(new), -1).all(1), old, new)


def _usable(values: Tensor, low: Any = None, high: Any = None) -> Tensor | None:
    """A Box's bounds are only advice."""
    if low is None:
        return is_finite(values) if values.is_floating_point() else None
    return (values >= low) & (values <= high)
