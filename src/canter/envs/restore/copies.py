"""Copies of an env that the user made, with all that was changed in it since."""

import copy
import hashlib
import io
import pickle
import types
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym

from canter.processes.pickling import Pickler, lost_in_copies
from canter.usercode.contents import digest
from canter.usercode.generators import own_generators

_USED: WeakKeyDictionary[Any, tuple[bytes, Any]] = WeakKeyDictionary()


class _Copier(Pickler):
    """Classes and functions stay themselves, but for a closure over an env, which is copied too."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.kept: list[Any] = []

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, types.FunctionType) and _holds_env(obj):
            return None
        if isinstance(obj, gym.Env) and hasattr(type(obj), "__deepcopy__"):
            obj = copy.deepcopy(obj)
        elif not isinstance(obj, type | types.FunctionType | types.ModuleType):
            return None
        self.kept.append(obj)
        return len(self.kept) - 1


def _holds_env(function: types.FunctionType) -> bool:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        named += [cell.cell_contents] if cell != types.CellType() else []
    return any(isinstance(each, gym.Env) for each in named)


def _state_of(env: Any) -> bytes:
    _Copier(file := io.BytesIO()).dump(env)
    return hashlib.sha256(file.getvalue()).digest()


def note_use(env: Any, template: Any) -> None:
    """The user's instance has been trained in, and ``template`` is a copy from before."""
    with suppress(Exception):  # by now it holds what cannot be copied
        _USED[env] = _state_of(env), template


def as_first_given(env: Any) -> Any:
    """A copy, without what Canter's use has left in it, unless the user has touched it since."""
    with suppress(KeyError, TypeError):
        state, template = _USED[env]
        if state == _state_of(env):
            return template
    return duplicate(env)


def duplicate(env: Any) -> Any:
    file = io.BytesIO()
    copier = _Copier(file)
    copier.dump(env)
    file.seek(0)

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: Any) -> Any:
            return copier.kept[number]

    return Reader(file).load()


def differs_from_copy(env: Any, core: Any) -> bool:
    """Whether a copy plays otherwise, which is only tried where it lacks a part of ``core``."""
    if not (isinstance(env, gym.Env) and lost_in_copies(core)):
        return False
    twin = duplicate(env)
    try:
        return _trace(twin) != _trace(env)
    finally:
        twin.close()


def _trace(env: Any) -> str:
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    seen = []
    with own_generators("copies"), suppress(Exception):  # it may refuse a random action
        seen.append(copy.deepcopy(env.reset(seed=0)[0]))
        for _ in range(50):
            obs, reward, terminated, truncated, _ = env.step(actions.sample())
            seen += [copy.deepcopy(obs), reward]
            if terminated or truncated:
                break
    return digest(seen)
