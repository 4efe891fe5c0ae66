"""Whatever the user gave as an env, in one form that can make envs."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym

from canter.core.errors import CanterError, EnvError, UsageError, first_line
from canter.core.names import resolve
from canter.core.options import Declared, Option
from canter.core.specs import Space
from canter.envs import registry
from canter.envs.atari import is_atari, make_atari
from canter.envs.joint import JointEnv
from canter.envs.layers import is_game, layers, observation_space, package
from canter.envs.pickling import dumps
from canter.envs.stacking import stack_frames, stacked_space
from canter.envs.values import brief

_FRAME_STACK = Declared("frame_stack", int, Option("", low=1, high=1000), 1)


def is_vector(env: Any) -> bool:
    if isinstance(env, gym.vector.VectorEnv):
        return True
    # GPU simulators often subclass gymnasium.Env, or nothing, and say how many envs they hold.
    return hasattr(layers(env)[-1], "num_envs") and (
        not isinstance(env, gym.Env) or hasattr(layers(env)[-1], "single_action_space")
    )


def _is_env(thing: Any) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "step") and hasattr(thing, "reset")


def _require_supported(env: Any, origin: str) -> None:
    if isinstance(env, ModuleType) and hasattr(env, "env"):
        raise UsageError(
            f"{origin} is the module {env.__name__}. Pass its function env, or parallel_env."
        )
    if isinstance(env, gym.Env) and callable(getattr(env, "observation_space", None)):
        raise UsageError(
            f"{origin} is a gymnasium.Env with a space for each agent. Subclass PettingZoo's "
            "ParallelEnv or AECEnv instead."
        )
    if "gym" in package(env):
        raise UsageError(
            f"{origin} is an env of the old gym package. Subclass gymnasium.Env, or wrap it in "
            "shimmy.GymV21CompatibilityV0 or GymV26CompatibilityV0."
        )
    if "stable_baselines3" in package(env) and hasattr(env, "step_wait"):
        raise UsageError(
            f"{origin} is a Stable-Baselines3 VecEnv, which has the old four-value step. Pass the "
            "function that makes one env, and n_envs."
        )
    if not _is_env(env):
        raise UsageError(
            f"{origin} is {brief(env)}, not an env. Give a Gymnasium id, 'module:callable', an "
            "env, or a function that returns one."
        )


class EnvSource:
    """An id, ``module:callable``, factory, env or vector env, with its arguments and wrappers."""

    def __init__(
        self,
        env: Any,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Callable[[Any], Any] | str] = (),
        frame_stack: int = 1,
    ) -> None:
        self.frame_stack: int = _FRAME_STACK.convert(frame_stack)
        if isinstance(wrappers, str) or callable(wrappers):
            wrappers = (wrappers,)
        self._kwargs = dict(env_kwargs or {})
        self._wrappers = [resolve(each) if isinstance(each, str) else each for each in wrappers]
        for wrapper in self._wrappers:
            if not callable(wrapper):
                raise UsageError(f"wrappers holds {brief(wrapper)}. Give functions of an env.")
        game = registry.find_game(env) if isinstance(env, str) else None
        self._registration = registry.find(env) if isinstance(env, str) and not game else None
        self._factory: Callable[..., Any] | None = None
        self._template: Any = None
        self._foreign_ids: dict[str, bytes] = {}
        self._in_use: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.instance: Any = None
        """The env that the user handed over, if any. Canter never closes it."""
        self.name: str = env if isinstance(env, str) else _display_name(env)
        self.repeatable = True
        """Whether more copies can be made."""
        self.with_state = True
        """Whether a game of several agents is asked for its ``state()`` at each step."""
        self.fixed_n_envs: int | None = None
        """The only number of envs that is possible, where that is known without making any."""
        self.clip_reward = self._registration is not None and is_atari(self._registration)
        if self._registration is None:
            given = game or (resolve(env) if isinstance(env, str) else env)
            if callable(given) and not _is_env(given):
                self._factory = given
            else:
                self._adopt(given)

    def _adopt(self, env: Any) -> None:
        _require_supported(env, "env")
        if self._kwargs:
            raise UsageError(
                "env_kwargs cannot apply to an env that is already made. Pass its id or class."
            )
        self.instance = env
        if is_vector(env):
            self.repeatable = False
            self.fixed_n_envs = int(next(x.num_envs for x in layers(env) if hasattr(x, "num_envs")))
            return
        try:
            self._template = copy.deepcopy(env)
        except Exception:
            self.repeatable, self.fixed_n_envs = False, 1

    def make(self, original: bool = False) -> Any:
        """A new env, wrapped. With ``original``, or no way to copy it, the user's own instance."""
        try:
            env = self._bare(original)
            _require_supported(env, f"what {self.name} returned")
            for wrapper in self._wrappers:
                env = wrapper(env)
                _require_supported(env, f"what the wrapper {_display_name(wrapper)} returned")
            if self.frame_stack > 1:
                env = self._stacked(env)
            if is_game(env):
                env = JointEnv(env, self.with_state)
        except CanterError:
            raise
        except gym.error.UnregisteredEnv as error:
            if not self._foreign_ids:
                raise UsageError(f"making {self.name} failed: {first_line(error)}") from error
            registry.adopt(self._foreign_ids)
            self._foreign_ids = {}
            return self.make(original)
        except Exception as error:
            misused = isinstance(error, gym.error.DependencyNotInstalled) or (
                isinstance(error, TypeError) and "argument" in str(error)
            )
            kind = UsageError if misused else EnvError
            raise kind(f"making {self.name} raised {first_line(error)}") from error
        return env

    def _stacked(self, env: Any) -> Any:
        try:
            if is_vector(env):
                raise UsageError(
                    f"frame_stack cannot apply to {self.name}, which is a vector env. Pass the "
                    "function that makes one env, and n_envs."
                )
            if is_game(env):
                raise UsageError(
                    f"frame_stack cannot apply to {self.name}, which has several agents. Stack "
                    "their observations in a PettingZoo wrapper, or use a recurrent policy."
                )
            return stack_frames(env, self.frame_stack, self.name)
        except UsageError:
            self.release(env)
            raise

    def stacked_for(self, policy: Any) -> "EnvSource":
        """This source, with its frames stacked if that is all it lacks to suit ``policy``."""
        wanted = getattr(getattr(policy, "spec", None), "obs", None)
        frames = max(leaf.frames for leaf in wanted.leaves) if isinstance(wanted, Space) else 1
        if frames == 1 or self.frame_stack > 1:
            return self
        env = self.make()
        try:
            if is_vector(env) or getattr(env, "observation_space", None) is None:
                return self
            offered = stacked_space(observation_space(env), frames)
        finally:
            self.release(env)
        shapes = [[leaf.shape for leaf in space.leaves] for space in (offered, wanted)]  # type: ignore[union-attr]
        return self.changed(frame_stack=frames) if shapes[0] == shapes[1] else self

    def changed(self, **attributes: Any) -> "EnvSource":
        twin = object.__new__(EnvSource)  # copy.copy would go through __getstate__
        vars(twin).update(vars(self), **attributes)
        return twin

    def _bare(self, original: bool) -> Any:
        if self._registration is not None:
            # Canter checks every step itself, and says more about what it finds.
            kwargs: dict[str, Any] = {"disable_env_checker": True, **self._kwargs}
            if is_atari(self._registration):
                return make_atari(self._registration, kwargs)
            return gym.make(self._registration, **kwargs)
        if self._factory is not None:
            env = self._factory(**self._kwargs)
            core = layers(env)[-1]
            if self._in_use.get(id(core), self) is core:
                raise UsageError(
                    f"{self.name} returned the same env twice. Make a new one at each call, or "
                    "pass the env itself, which Canter then copies."
                )
            with contextlib.suppress(TypeError):  # Not everything can be weakly referred to.
                self._in_use[id(core)] = core
            return env
        if self.instance is not None and (original or not self.repeatable):
            return self.instance
        return copy.deepcopy(self._template)

    def release(self, env: Any) -> None:
        """Close an env that ``make`` returned, unless it is the user's own."""
        self._in_use.pop(id(layers(env)[-1]), None)
        if not any(layer is self.instance for layer in layers(env)) and hasattr(env, "close"):
            env.close()

    @property
    def recipe(self) -> tuple[Any, ...]:
        """The user's code and arguments from which envs are made."""
        return self._registration, self._factory, self._kwargs, self._wrappers

    def send(self, message: Any) -> bytes:
        """Serialise something that holds this source, for a child process."""
        try:
            return dumps(message)
        except Exception as error:
            raise UsageError(
                f"{self.name} cannot be sent to another process ({first_line(error)}). Pass a "
                "function that builds the env and all that it holds, or use workers=0."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        if not self.repeatable:
            raise TypeError("it is an env instance that cannot be copied")
        # The instance may have been stepped since the template was taken.
        foreign = {**self._foreign_ids, **registry.export()}
        return {**vars(self), "instance": None, "_in_use": None, "_foreign_ids": foreign}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _in_use=WeakValueDictionary())

    def __repr__(self) -> str:
        return f"EnvSource({self.name})"


def as_source(
    env: Any, env_kwargs: Mapping[str, Any] | None, wrappers: Sequence[Any], frame_stack: int = 1
) -> EnvSource:
    if not isinstance(env, EnvSource):
        return EnvSource(env, env_kwargs, wrappers, frame_stack)
    if env_kwargs or wrappers or frame_stack != 1:
        raise UsageError(
            "give env_kwargs, wrappers and frame_stack to the EnvSource, not beside it."
        )
    return env


def code_behind(env: Any) -> list[Any]:
    """The functions and classes that make ``env``, found without making it."""
    if _is_env(env):
        return [type(layer) for layer in layers(env)]
    if not isinstance(env, str):
        return [env]
    if registry.find_game(env):
        return []
    if (registration := registry.find(env)) is None:
        return code_behind(resolve(env))
    if isinstance(entry := registration.entry_point, str):  # loading it could take long
        module, _, name = entry.partition(":")
        entry = getattr(sys.modules.get(module), name, None)
    return [entry]


def _display_name(thing: Any) -> str:
    while isinstance(thing, functools.partial):
        thing = thing.func
    if _is_env(thing):
        core = layers(thing)[-1]
        if is_game(core):
            return str(getattr(core, "metadata", {}).get("name") or type(core).__name__)
        return str(getattr(getattr(core, "spec", None), "id", None) or type(core).__name__)
    return str(getattr(thing, "__name__", type(thing).__name__))
