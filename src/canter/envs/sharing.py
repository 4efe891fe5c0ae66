"""Envs of which there can be only one: a real system, or the one simulation of a process.

Whoever asks for such an env while it is open is given that one. It is closed after its last user.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakMethod

import gymnasium as gym

from canter.core.errors import CanterError, UsageError, first_line, notice
from canter.envs.kinds import is_vector
from canter.envs.layers import layer_stacks, layers
from canter.envs.quirks import is_plain
from canter.envs.simulators.adapters import is_isaac_lab

REAL = "real_system"
"""In an env's ``metadata``, true says that it is one."""
_PLAIN = (bool, int, float, str, tuple, list, dict, type(None))


@dataclass
class _Shared:
    env: Any
    is_ours: bool
    """Whether Canter made it, and so closes it."""
    is_real: bool
    is_marked: bool = False
    """Whether it or a wrapper says that it is real, which otherwise is only assumed."""
    users: int = 1


_open: dict[Hashable, _Shared] = {}
_trainers: dict[Hashable, WeakMethod[Callable[[], None]]] = {}
_keepers: list[None] = []


def says_it_is_real(env: Any) -> bool:
    """For an env, or the class of a wrapper."""
    stacks = [[env]] if isinstance(env, type) else layer_stacks(env)
    held = (getattr(layer, "metadata", None) for stack in stacks for layer in stack)
    return any(isinstance(each, Mapping) and each.get(REAL) for each in held)


class Loans:
    """Makes a source's envs, or lends the one that there is. Equal sources find the same one."""

    def __init__(self, env: Any, kwargs: Mapping[str, Any], name: str) -> None:
        given = {key: x if isinstance(x, _PLAIN) else id(x) for key, x in kwargs.items()}
        maker = env if isinstance(env, str) else id(layers(env)[-1])
        self._key: Hashable = maker, repr(sorted(given.items()))
        self._name, self._is_sent = name, False
        self._vectors: list[Any] = []
        """The vector envs that it has made and that are open, in case it can make no more."""
        self._inside: dict[int, Any] = {}
        """What ``take`` gave, by the wrapper round it that cannot be looked through."""

    @property
    def env(self) -> Any:
        """The one env, while that is open, if there can be no second."""
        return _open[self._key].env if self._key in _open else None

    @property
    def is_real(self) -> bool:
        return self._key in _open and _open[self._key].is_real

    @property
    def is_marked(self) -> bool:
        return self._key in _open and _open[self._key].is_marked

    @property
    def is_simulation(self) -> bool:
        """Whether its one env is a batch that evaluation may borrow without being asked to."""
        is_apart = isinstance(layers(self.env)[-1], gym.vector.AsyncVectorEnv)
        return self.env is not None and not (self.is_real or is_apart)

    def take(self, make: Callable[[], Any], is_only: bool) -> Any:
        """``is_only`` says that ``make`` gives the user's own env, of which there is no copy."""
        if self._key not in _open:
            try:
                return self._noted(make(), is_only)
            except Exception as error:
                if isinstance(error, CanterError) or not self._vectors:
                    raise
                notice(f"making a second {self._name} raised {first_line(error)}")
                _open[self._key] = _Shared(self._vectors[0], True, False)
        self.announce()
        _open[self._key].users += 1
        return self.env

    def _noted(self, env: Any, is_only: bool) -> Any:
        is_local = not is_vector(env) or isinstance(layers(env)[-1], gym.vector.SyncVectorEnv)
        if is_only or is_isaac_lab(env):
            _open[self._key] = _Shared(env, not is_only, is_only and is_local)
        elif not (is_local or is_plain(env)):
            self._vectors.append(env)
        return env

    def note_wrapped(self, taken: Any, wrapped: Any) -> None:
        is_kept = taken is self.env or any(taken is each for each in self._vectors)
        if is_kept and (outer := layers(wrapped)[-1]) is not layers(taken)[-1]:
            self._inside[id(outer)] = taken

    def mark(self, env: Any, is_ours: bool) -> None:
        """An env that ``take`` gave, or the user's own, has turned out to be a real system."""
        shared = _open.setdefault(self._key, _Shared(env, is_ours, True))
        shared.is_real = shared.is_marked = True
        if self._is_sent:
            self.give_back(env)
            raise UsageError(
                f"{self._name} is a real system, which stays in one process. Use workers=0 and "
                "eval_workers=0, and leave overlap out."
            )

    def give_back(self, env: Any) -> bool:
        """Returns whether it was lent. If not, it is the caller's to close."""
        core = layers(self._inside.pop(id(layers(env)[-1]), env))[-1]
        self._vectors[:] = [each for each in self._vectors if layers(each)[-1] is not core]
        if layers(self.env)[-1] is not core:
            return False
        _open[self._key].users -= 1
        _close_unused()
        return True

    def listen(self, before_loan: Callable[[], None]) -> None:
        """That method of the envs which train in it is called before anyone else resets it."""
        key = self._key
        _trainers[key] = WeakMethod(before_loan, lambda gone: _forget(key, gone))

    def announce(self) -> None:
        trainer = _trainers.get(self._key) if self._key in _open else None
        if before_loan := trainer and trainer():
            before_loan()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_vectors": [], "_inside": {}, "_is_sent": True}


def _forget(key: Hashable, gone: Any) -> None:
    if _trainers.get(key) is gone:
        del _trainers[key]


def _close_unused() -> None:
    for key in [key for key, each in _open.items() if not (each.users or _keepers)]:
        if (shared := _open.pop(key)).is_ours and hasattr(shared.env, "close"):
            shared.env.close()


@contextlib.contextmanager
def keeping_open() -> Iterator[None]:
    """Meanwhile none is closed, so that a look at its spaces does not cost a second start."""
    _keepers.append(None)
    try:
        yield
    finally:
        _keepers.pop()
        _close_unused()
