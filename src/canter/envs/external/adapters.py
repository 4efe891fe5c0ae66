"""What each kind of ready vector env can do about resets, seeds and calls."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from canter.core.errors import UsageError
from canter.core.protocols import State
from canter.envs.external import envpool
from canter.envs.layers import layers, owner, stacked_frames
from canter.envs.masks import METHOD
from canter.envs.restore.journal import Call, apply

Seeds = Sequence[int | None]
ROW_ARGUMENTS = ("reset_mask", "env_idx", "env_ids")
"""Gymnasium's, ManiSkill's and mjlab's ways to name the envs to reset."""


class Adapter:
    """An env of which nothing is known beyond Gymnasium's vector interface."""

    seeds_each = False
    """Whether each env's episodes can be given seeds of their own."""
    resets_rows = False
    """Whether ``reset_rows`` works, and cancels a pending autoreset."""
    rows_by = "reset_mask"
    """The one of ``ROW_ARGUMENTS`` by which ``reset`` is told the envs to reset."""
    frames = 1
    is_atari = False
    is_simulator = False
    """Whether it is a robot simulator, too slow to make and to step for trial episodes."""
    unrestorable = "the vector env cannot be reseeded env by env, and has no state_dict()"

    def __init__(self, env: Any) -> None:
        self.env, self.core = env, layers(env)[-1]
        self.size = int(self.core.num_envs)
        self.trusted = env is self.core and type(self) is not Adapter
        """Whether ``reset_rows`` is known to leave the other envs alone."""
        self.mode = self._declared_mode()
        self.resets_rows = self.resets_rows or self.mode is AutoresetMode.DISABLED

    @property
    def is_doubtful(self) -> bool:
        """Whether its mode has to be found out.

        A simulator's class shares its metadata with wrappers, which write their own mode into it.
        """
        shared = isinstance(self.core, gym.Env) and "metadata" not in vars(self.core)
        claimed = shared and self.mode is AutoresetMode.SAME_STEP and type(self) is Adapter
        return self.mode is None or (claimed and not isinstance(self.env, gym.vector.VectorEnv))

    def _declared_mode(self) -> AutoresetMode | None:
        mode = getattr(self.core, "autoreset_mode", None)
        for layer in layers(self.env):
            metadata = getattr(layer, "metadata", None)
            # ALE writes its own mode into the dict that all vector envs inherit.
            if isinstance(metadata, Mapping) and metadata is not gym.vector.VectorEnv.metadata:
                mode = mode or metadata.get("autoreset_mode")
        if not isinstance(mode, str):
            return mode
        by_name = {known.value.lower(): known for known in AutoresetMode}
        if (name := mode.lower().replace("_", "")) not in by_name:
            raise UsageError(f"autoreset_mode is {mode!r}. Use a gymnasium.vector.AutoresetMode.")
        return by_name[name]

    def reset(self, seeds: Seeds) -> Any:
        return self.env.reset(seed=seeds[0])

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def reset_rows(self, rows: Any, seeds: Seeds) -> Any:
        """Reset the envs marked in ``rows``, and return the whole batch. ``seeds`` is by env."""
        if self.rows_by == "reset_mask":
            return self.env.reset(options={"reset_mask": rows})
        chosen = rows.nonzero()[0] if isinstance(rows, np.ndarray) else rows.nonzero()[:, 0]
        if self.rows_by == "env_ids":
            return self.env.reset(env_ids=chosen)
        return self.env.reset(options={"env_idx": chosen})

    @contextmanager
    def sparing(self, rows: Any) -> Iterator[None]:
        """Undo what wrappers do to the other envs' entries when those ``rows`` are reset."""
        before = [
            (layer, name, copy.deepcopy(value))
            for layer in layers(self.env)[:-1]
            for name, value in vars(layer).items()
            if isinstance(value, list) or int(getattr(value, "ndim", 0))
            if len(value) == self.size
        ]
        yield
        for layer, name, old in before:
            # NormalizeReward's running return outlives an episode, but for a same-step reset.
            spared = np.ones_like(rows) if name == "accumulated_reward" else ~rows
            new = getattr(layer, name)
            if type(new) is type(old) and getattr(getattr(new, "flags", None), "writeable", True):
                for row in np.flatnonzero(spared).tolist() if isinstance(new, list) else [spared]:
                    new[row] = old[row]

    def cancel_autoreset(self, rows: Any) -> None:
        """For envs that have just ended, where ``reset_rows`` alone would not do it."""

    def progress(self) -> State:
        """What is kept of an env that cannot be restored, such as where its curriculum stands."""
        return {}

    def load_progress(self, progress: State) -> None:
        """Before the reset that begins its new episodes."""

    def has_masks(self) -> bool:
        return owner(self.env, METHOD) is not None

    def masks(self) -> Any:
        found = getattr(owner(self.env, METHOD), METHOD)
        return found() if callable(found) else found

    def apply(self, call: Call) -> list[tuple[Any, bool]]:
        return [apply(self.env, call)] * self.size


class _SubEnvs(Adapter):
    """Gymnasium's ``SyncVectorEnv`` and ``AsyncVectorEnv``."""

    seeds_each = resets_rows = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._local = isinstance(self.core, SyncVectorEnv)
        if self._local and self.trusted:
            self.frames = stacked_frames(self.core.envs[0])
            self.mode = AutoresetMode.DISABLED
        self._own_masks = super().has_masks()

    def step(self, action: Any) -> Any:
        if not (self._local and self.trusted):
            return self.env.step(action)
        # Its own same-step reset would be wasted, and overwrites a final observation whose array
        # the env reuses.
        declared, self.core.autoreset_mode = self.core.autoreset_mode, self.mode
        try:
            return self.env.step(action)
        finally:
            self.core.autoreset_mode = declared

    def reset(self, seeds: Seeds) -> Any:
        return self.env.reset(seed=list(seeds) if self.seeds_each else seeds[0])

    def reset_rows(self, rows: Any, seeds: Seeds) -> Any:
        seed = list(seeds) if self.seeds_each else None
        return self.env.reset(seed=seed, options={"reset_mask": rows})

    def cancel_autoreset(self, rows: Any) -> None:
        # Without shared memory a worker keeps its autoreset pending across a reset, and would
        # swallow the next action. A step of that worker alone uses it up.
        if self.mode is AutoresetMode.NEXT_STEP and not (self._local or self.core.shared_memory):
            for row in rows:
                self.core.parent_pipes[row].send(("step", None))
                self.core.parent_pipes[row].recv()

    def _each_has(self, name: str) -> bool:
        # Asking for what an env lacks would end an asynchronous env's workers.
        return all(self.core.call("has_wrapper_attr", name))

    def has_masks(self) -> bool:
        return self._own_masks or self._each_has(METHOD)

    def masks(self) -> Any:
        return super().masks() if self._own_masks else self.core.call(METHOD)

    def apply(self, call: Call) -> list[tuple[Any, bool]]:
        if not self._each_has(call.name):
            return super().apply(call)
        if self._local:
            return [apply(env, call) for env in self.core.envs]
        if call.kwargs is None:
            self.core.set_attr(call.name, [call.args[0]] * self.size)
            return [(None, True)] * self.size
        return [(each, True) for each in self.core.call(call.name, *call.args, **call.kwargs)]


class _CartPole(Adapter):
    """Gymnasium's native CartPole ignores ``reset_mask``, so its rows are reset from outside."""

    seeds_each = resets_rows = True

    def reset(self, seeds: Seeds) -> Any:
        self.core.reset(seed=seeds[0])
        return self.reset_rows(np.ones(self.size, bool), seeds)

    def reset_rows(self, rows: Any, seeds: Seeds) -> Any:
        core = self.core
        for row in np.flatnonzero(rows).tolist():
            draws = core.np_random if seeds[row] is None else np.random.default_rng(seeds[row])
            core.state[:, row] = draws.uniform(core.low, core.high, 4)
        core.steps[rows] = 0
        core.prev_done[rows] = False
        return core.state.T.astype(np.float32), {}


class _Atari(Adapter):
    seeds_each = resets_rows = is_atari = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if self.core.batch_size != self.size:
            raise UsageError("the Atari env is asynchronous. Make it without batch_size.")
        self.frames = self.core.single_observation_space.shape[0] if env is self.core else 1

    def reset(self, seeds: Seeds) -> Any:
        return self.env.reset(seed=np.array([-1 if seed is None else seed for seed in seeds]))

    def reset_rows(self, rows: Any, seeds: Seeds) -> Any:
        chosen = np.array([-1 if seed is None else seed for seed in seeds])[rows]
        return self.env.reset(seed=chosen, options={"reset_mask": rows})


class _EnvPool(Adapter):
    unrestorable = "EnvPool cannot save its envs"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        config = self.core.config
        if config["batch_size"] != self.size or config["max_num_players"] != 1:
            raise UsageError("this EnvPool is asynchronous or has several players. Use neither.")
        # Its partial resets return only the chosen rows, which wrappers do not expect.
        self.resets_rows = env is self.core
        self.is_atari = "episodic_life" in config and "stack_num" in config
        if self.is_atari:
            self.frames = (
                config["stack_num"] if config.get("gray_scale") and self.resets_rows else 1
            )

    def reset(self, seeds: Seeds) -> Any:
        if None not in seeds:  # only a new EnvPool takes seeds
            *wrappers, _ = layers(self.env)
            self.core = envpool.remade(self.core, env_seed=list(seeds))
            (wrappers[-1] if wrappers else self).env = self.core
        return self.env.reset()

    def reset_rows(self, rows: Any, seeds: Seeds) -> Any:
        obs, info = self.env.reset(np.flatnonzero(rows).astype(np.int32))

        def spread(part: Any) -> Any:
            if isinstance(part, Mapping):
                return {key: spread(value) for key, value in part.items()}
            whole = np.zeros((self.size, *part.shape[1:]), part.dtype)
            whole[info["env_id"]] = part
            return whole

        return spread(obs), spread(info)


def adapter_of(env: Any) -> Adapter:
    core = layers(env)[-1]
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        return _SubEnvs(env)
    if type(env) is CartPoleVectorEnv:
        return _CartPole(env)
    if envpool.is_envpool(core):
        if not isinstance(core, gym.vector.VectorEnv):
            raise UsageError("this EnvPool has another interface. Use envpool.make_gymnasium.")
        return _EnvPool(env)
    if envpool.is_atari_vector(core):
        return _Atari(env)
    return Adapter(env)
