"""Whatever the user gave as an env, in one form that can make envs."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from canter.core.entities import as_entities, with_room_of
from canter.core.errors import CanterError, EnvError, UsageError, first_line
from canter.core.frames import stacked_space
from canter.core.names import resolve, resolve_call
from canter.core.options import Declared, Option
from canter.core.seeds import derive
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.envs import registry, sharing
from canter.envs.external import envpool
from canter.envs.kinds import (
    display_name,
    entry_point,
    for_gymnasium,
    is_env,
    is_vector,
    look_up,
    opens_torch_env,
    require_supported,
)
from canter.envs.layers import (
    code_of_layers,
    is_game,
    is_torch_env,
    layers,
    observation_space,
    vector_observation_space,
)
from canter.envs.quirks import is_plain, is_readable
from canter.envs.restore.copies import as_first_given, differs_from_copy, duplicate, note_use
from canter.envs.restore.unseeded import seeded_entropy
from canter.envs.step_keys import StepKeys
from canter.envs.values import brief
from canter.envs.wrappers.action_repeat import repeat_actions
from canter.envs.wrappers.atari import is_atari, make_atari
from canter.envs.wrappers.frame_stack import stack_frames
from canter.envs.wrappers.joint import JointEnv
from canter.envs.wrappers.normalizing import pass_observations, pass_rewards
from canter.envs.wrappers.skills import WithSkill
from canter.processes.pickling import adopt_variables, dumps, export_variables
from canter.usercode.generators import Lender, Streams, Unlent
from canter.usercode.reach import Reach

BATCH_SLOTS = 32
"""Episodes of a ``TorchEnv`` that are played side by side, which takes no longer than a few do."""
_COPIED_VECTORS = (gym.vector.SyncVectorEnv, CartPoleVectorEnv)
_FRAME_STACK = Declared("frame_stack", int, Option("", low=1, high=1000), 1)
_ACTION_REPEAT = Declared("action_repeat", int | None, Option("", low=1, high=100), None)


class EnvSource:
    """An id, ``module:callable``, factory, env or vector env, with its arguments and wrappers."""

    def __init__(
        self,
        env: Any,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Callable[[Any], Any] | str] = (),
        frame_stack: int = 1,
        step_keys: Sequence[str] = (),
        action_repeat: int | None = None,
        entities: Any = (),
    ) -> None:
        self.entities = as_entities(entities)
        self.frame_stack: int = _FRAME_STACK.convert(frame_stack)
        self.action_repeat: int | None = _ACTION_REPEAT.convert(action_repeat)
        """``None`` is 1, or that of the policy that plays."""
        self.skills = 0
        """With how many skills its observations come."""
        self.step_keys = StepKeys([step_keys] if isinstance(step_keys, str) else step_keys)
        self.given_keys: set[str] | None = None
        """The step keys that training's envs have given, if those are in this process."""
        if isinstance(wrappers, str) or callable(wrappers):
            wrappers = (wrappers,)
        self._kwargs = dict(env_kwargs or {})
        self._wrappers = [resolve_call(x) if isinstance(x, str) else x for x in wrappers]
        for wrapper in self._wrappers:
            if not callable(wrapper):
                raise UsageError(f"wrappers holds {brief(wrapper)}. Give functions of an env.")
        self._registration, self._task, named = look_up(env)
        self._size: int | None = None
        """The number of envs that the task is made with."""
        self._factory: Callable[..., Any] | None = None
        self._template: Any = None
        self._foreign_ids: dict[str, bytes] = {}
        self._is_torch_env = self._registration is not None and opens_torch_env(
            self._registration.entry_point
        )
        self._reach: Reach | None = None
        self._met: list[Any] = []
        """The user's code in the envs that were made here, which a factory need not name."""
        self._kinds: set[type] = set()
        self.lender = Lender()
        self.said: set[str] = set()
        """Notices about these envs that are not to be given again."""
        self._in_use: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.instance: Any = None
        """The env that the user handed over, if any. Canter never closes it."""
        self.name: str = display_name(env)
        self._is_copied, self._fixed = True, 0
        self.loans = sharing.Loans(env, self._kwargs, self.name)
        self.with_state = True
        """Whether a game of several agents is asked for its ``state()`` at each step."""
        self.scoring = False
        """Whether its envs are for scores, which are in the env's own units and of whole games."""
        self.raw_obs: bool | None = True
        """Whether ``NormalizeObservation`` is passed over. With ``None``, unless it is fitted."""
        self.clip_reward = self._registration is not None and is_atari(self._registration)
        if self._registration is None:
            given: Any = named or (resolve(env) if isinstance(env, str) else env)
            self._is_torch_env = opens_torch_env(given)
            if callable(given) and not is_env(given):
                self._factory = given.as_gymnasium if is_torch_env(given) else given
            else:
                self._adopt(given)

    def _adopt(self, env: Any) -> None:
        require_supported(env, "env")
        if self._kwargs:
            raise UsageError(
                "env_kwargs cannot apply to an env that is already made. Pass its id or class."
            )
        self.instance = env
        core = layers(env)[-1]
        if is_vector(env):
            self._fixed = int(next(x.num_envs for x in layers(env) if hasattr(x, "num_envs")))
            if envpool.can_be_remade(core):
                self.instance, self._factory = None, functools.partial(envpool.remade, env)
                return
        # A simulator of many envs may well seem to be copied, and then share its memory.
        self._is_copied = not is_vector(env) or isinstance(core, _COPIED_VECTORS)
        self._is_copied &= not any(map(sharing.says_it_is_real, (env, *self._wrappers)))
        try:
            self._template = as_first_given(env) if self._is_copied else None
        except Exception:
            self._is_copied = False
        if self._is_copied and differs_from_copy(env, core):
            raise UsageError(
                f"this {self.name} was changed after it was made, in a way that its copies would "
                "lack. Pass a function that makes the env and changes it."
            )

    @property
    def repeatable(self) -> bool:
        """Whether more copies can be made. Of a factory, that shows once it has made one."""
        return self._is_copied and self.loans.env is None

    @property
    def fixed_n_envs(self) -> int | None:
        """The only number of envs that is possible, where that is known without making more."""
        return self._fixed or (None if self.repeatable or is_vector(self.loans.env) else 1)

    @property
    def is_real(self) -> bool:
        """Whether its env is to take no step but those that the user asked for."""
        return self.loans.is_real

    def make(self, original: bool = False, seed: int | None = None) -> Any:
        """A new env, wrapped. With ``original``, or no way to copy it, the user's own instance.

        What it draws from shared generators as it is made follows from ``seed``.
        """
        try:
            self.reach()
            with Streams(self.lender, derive(seed or 0, "making")).lent(), seeded_entropy():
                return self._taken(original)
        except CanterError:
            raise
        except gym.error.UnregisteredEnv as error:
            if not self._foreign_ids:
                raise UsageError(f"making {self.name} failed: {first_line(error)}") from error
            registry.adopt(self._foreign_ids)
            self._foreign_ids = {}
            return self.make(original, seed)
        except Exception as error:
            misused = isinstance(error, gym.error.DependencyNotInstalled) or (
                isinstance(error, TypeError) and "argument" in str(error)
            )
            kind = UsageError if misused else EnvError
            text = f"making {self.name} raised {first_line(error)}"
            if "Expected env to be a `gymnasium.Env`" in text:
                text += ". To wrap a TorchEnv, pass wrappers=, or call its as_gymnasium() first."
            if "Simulation context already exists" in text:
                text += (
                    " Isaac Lab allows one simulation in a process: close the other, or pass the "
                    "env that is open, or evaluate with eval_workers=1."
                )
            raise kind(text) from error

    def _taken(self, original: bool) -> Any:
        bare = self.loans.take(functools.partial(self._bare, original), not self._is_copied)
        require_supported(bare, f"what {self.name} returned")
        try:
            env = self._wrapped(bare)
        except UsageError:
            self.release(bare)
            raise
        if sharing.says_it_is_real(env):
            if self.instance is not None and bare is not self.instance:  # a copy must take no step
                env = self._wrapped(bare := self.instance)
            self.loans.mark(bare, is_ours=self.instance is None)
        self.loans.note_wrapped(bare, env)
        return env

    def _wrapped(self, env: Any) -> Any:
        env = env.as_gymnasium() if is_torch_env(env) else env
        env = envpool.with_game_scores(env, whole_games=self.scoring)
        for wrapper in self._wrappers:
            env = wrapper(env)
            require_supported(env, f"what the wrapper {display_name(wrapper)} returned")
        if self.raw_obs is not False:
            pass_observations(env, unless_fitted=self.raw_obs is None)
        if self.scoring:
            pass_rewards(env)
        if (times := self.action_repeat or 1) > 1:
            env = repeat_actions(env, times, self.step_keys, self.name, is_vector(env))
        env = WithSkill(env, self.skills) if self.skills else env
        if is_game(env):
            return JointEnv(env, self.with_state, self.step_keys, self.frame_stack, self.entities)
        if self.frame_stack == 1 or is_vector(env):  # whose frames are stacked as it is stepped
            return env
        return stack_frames(env, self.frame_stack, self.name)

    def makes_batch(self) -> bool:
        """Whether it is known, with nothing made, to give a ``TorchEnv`` with no wrapper."""
        return self._is_torch_env and not (self._wrappers or self.skills)

    def reach(self, env: Any = None) -> Reach:
        """The user's code behind these envs, and the values that all of them share."""
        if self._reach is None:
            self._reach = self.read_again()
            self.lender.learn(self._reach)
        if env is not None:
            code = code_of_layers(env)
            self._kinds.update(each for each in code if isinstance(each, type))
            if self._reach.add(code):
                self.lender.learn(self._reach)
                self._met += code
        return self._reach

    def read_again(self) -> Reach:
        """That, with the values as they are now."""
        reach = Reach([*self.code, *self._wrappers, *self._met])
        reach.add_arguments(self._kwargs)
        return reach

    @property
    def code(self) -> list[Any]:
        if self._registration is not None:
            return [entry_point(self._registration)]
        made = self.instance if self._template is None else self._template
        return [self._factory] if made is None else code_of_layers(made)

    @property
    def is_readable(self) -> bool:
        """Whether ``reach`` has all the code that could put something rare in an info."""
        return bool(self._kinds) and all(map(is_readable, self._kinds))

    def streams_for(self, env: Any) -> Streams:
        self.reach(env)
        return Unlent() if is_plain(env) else Streams(self.lender)

    @property
    def takes_any_size(self) -> bool:
        """Whether it makes a vector env whose size Canter chooses."""
        return self._can_be_sized and not (self._task and self._task.has_own_size)

    @property
    def is_simulator(self) -> bool:
        """Whether it is known, with nothing made, that many rows cost little more than a few."""
        return self._task is not None and self._task.is_simulator

    @property
    def _can_be_sized(self) -> bool:
        return self._task is not None and "num_envs" not in self._kwargs

    def sized(self, n_envs: int, *, is_asked: bool = False) -> "EnvSource":
        """With that many envs, where the size of a vector env is Canter's or the user's to give."""
        applies = self._can_be_sized if is_asked else self.takes_any_size
        return self.changed(_size=n_envs) if applies else self

    def apart_from(self, training: "EnvSource") -> "EnvSource":
        """This source, which hands out an env that is training's only if that can be lent."""
        if self.is_real and self.loans.env is training.loans.env and not self.loans.is_marked:
            raise UsageError(
                f"eval_env is the very {self.name} that trains, which cannot be copied, so "
                "evaluating would cut its episodes short. Pass a second one, or eval_episodes=0. "
                f"To do so all the same, set its metadata[{sharing.REAL!r}] to True."
            )
        return self.changed(_in_use=training._in_use)

    def for_scores(self) -> "EnvSource":
        """What it learns of these envs' draws is kept from training, which must not change."""
        return self.changed(scoring=True, lender=Lender(), _reach=None, given_keys=None)

    def seen_by(self, policy: Any) -> "EnvSource":
        """With ``NormalizeObservation``, held actions and entities as when ``policy`` learned."""
        source = self.with_entities_of(policy)
        if not isinstance(spec := getattr(policy, "spec", None), EnvSpec):
            return source.changed(raw_obs=None)
        times = self.action_repeat or spec.action_repeat
        return source.changed(raw_obs=spec.raw_obs, action_repeat=times, skills=spec.skills)

    def with_entities_of(self, policy: Any) -> "EnvSource":
        known = [each for spec in _specs_of(policy) for each in spec.entities]
        return self.changed(entities=with_room_of(self.entities, known))

    def stacked_for(self, policy: Any) -> "EnvSource":
        """This source, with its frames stacked if that is all it lacks to suit ``policy``."""
        wanted = [spec.obs for spec in _specs_of(policy)]
        frames = max((leaf.frames for space in wanted for leaf in space.leaves), default=1)
        if frames == 1 or self.frame_stack > 1:
            return self
        env = self.make()
        try:
            if isinstance(env, JointEnv):
                spaces = [group.spec.obs for group in env.game.groups]
            elif is_vector(env):
                spaces = [vector_observation_space(env)]
            elif getattr(env, "observation_space", None) is not None:
                spaces = [observation_space(env)]
            else:
                return self
        finally:
            self.release(env)
        offered = [stacked_space(x, frames) for x in spaces]
        suits = any(_is_part(shown, space) for shown in offered for space in wanted)
        return self.changed(frame_stack=frames) if suits else self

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
            return gym.make(for_gymnasium(self._registration), **kwargs)
        if self._factory is not None:
            size = {} if self._size is None else {"num_envs": self._size}
            env = envpool.made_by(functools.partial(self._factory, **self._kwargs, **size))
            core = layers(env)[-1]
            if self._in_use.get(id(core), self) is core:
                raise UsageError(
                    f"{self.name} returned the same env twice. Make a new one at each call, or "
                    "pass the env itself, which Canter then copies."
                )
            with contextlib.suppress(TypeError):  # Not everything can be weakly referred to.
                self._in_use[id(core)] = core
            return env
        if self.instance is not None and (original or not self._is_copied):
            return self.instance
        return duplicate(self._template)

    def release(self, env: Any) -> None:
        """Close an env that ``make`` returned, unless it is the user's own."""
        self._in_use.pop(id(layers(env)[-1]), None)
        if self.loans.give_back(env):
            return
        if any(layer is self.instance for layer in layers(env)):
            if self._template is not None:
                note_use(self.instance, self._template)
        elif hasattr(env, "close"):
            env.close()

    def fingerprint(self) -> bytes | None:
        """Changes where a factory keeps state between calls, which workers would not share."""
        try:
            return dumps((self._registration, self._factory, self._kwargs, self._wrappers))
        except Exception:
            return None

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
        if not self._is_copied or self.is_real:
            raise TypeError("it cannot be copied")
        # The instance may have been stepped since the template was taken.
        foreign = {**self._foreign_ids, **registry.export()}
        return {**vars(self), "instance": None, "_in_use": None, "_foreign_ids": foreign} | {
            "_reach": export_variables(self.reach()),
            "lender": None,
            "_met": [],
            "_kinds": set(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        adopt_variables(state["_reach"])
        vars(self).update(state, _in_use=WeakValueDictionary(), _reach=None, lender=Lender())

    def __repr__(self) -> str:
        return f"EnvSource({self.name})"


def _is_part(shown: Space, wanted: Space) -> bool:
    """By their shapes. An env may leave out the keys that a policy's actor does not read."""
    if len(shown.leaves) >= len(wanted.leaves):
        return [x.shape for x in shown.leaves] == [x.shape for x in wanted.leaves]
    shapes = {path: leaf.shape for path, leaf in wanted.named_leaves}
    return all(shapes.get(path) == leaf.shape for path, leaf in shown.named_leaves)


def _specs_of(policy: Any) -> list[EnvSpec]:
    specs = [getattr(each, "spec", None) for each in getattr(policy, "roles", [policy])]
    return [spec for spec in specs if isinstance(spec, EnvSpec)]


SOURCE_SETTINGS = (
    "env_kwargs",
    "wrappers",
    "frame_stack",
    "step_keys",
    "action_repeat",
    "entities",
)
"""The arguments of ``as_source``, for those who take them among other settings."""


def as_source(
    env: Any,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    frame_stack: int = 1,
    step_keys: Sequence[str] = (),
    action_repeat: int | None = None,
    entities: Any = (),
) -> EnvSource:
    if not isinstance(env, EnvSource):
        return EnvSource(env, env_kwargs, wrappers, frame_stack, step_keys, action_repeat, entities)
    if env_kwargs or wrappers or frame_stack != 1 or step_keys or action_repeat or entities:
        raise UsageError(f"give {', '.join(SOURCE_SETTINGS)} to the EnvSource, not beside it.")
    return env
