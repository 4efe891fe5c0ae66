"""Random streams of its own for code, such as an env, that draws from generators which are shared.

Those are the global ones of ``random``, NumPy and PyTorch, and any in the user's modules and
classes. While that code runs they hold its states, and afterwards they are as they were.
"""

import ctypes
import functools
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from canter.core.seeds import derive
from canter.usercode.contents import atoms, is_generator
from canter.usercode.reach import Reach

WATCHED = 1024
"""Every generator is lent for that many calls at first, and then for one in so many."""
_NAMED_BY = {
    "random": re.compile(r"random\b"),
    "numpy.random": re.compile(r"numpy\.random(?!\.(default_rng|[A-Z]))|scipy\.stats"),
    "torch": re.compile(r"torch\.(rand|normal|bernoulli|multinomial|poisson|distributions|manual)"),
}
_MERSENNE_BYTES = 624 * 4 + 4
_NO_KEY = [0] * 624


class _Shared(Protocol):
    """One generator, of whichever library. Its states can be compared."""

    generator: Any

    def get(self) -> Any: ...
    def set(self, state: Any) -> None: ...
    def seed(self, seed: int) -> None: ...


_Loan = tuple[str, _Shared, Any, Any]
"""A generator with its name, its owner's state and, if it is watched, the borrower's."""


class _Words(NamedTuple):
    """A state of Python's generator, as it lies in this interpreter's memory."""

    memory: bytes
    spare: float | None

    def portable(self) -> Any:
        _Python(generator := random.Random(0)).set(self)
        return generator.getstate()


class _Python:
    """Its own ``getstate`` takes as long as two steps of a small env, so this copies its memory."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        address = id(generator) + object.__basicsize__  # the position and the words follow
        self._memory = (ctypes.c_char * _MERSENNE_BYTES).from_address(address)

    def get(self) -> Any:
        return _Words(self._memory.raw, self.generator.gauss_next)

    def set(self, state: Any) -> None:
        if type(state) is _Words:
            self._memory.raw, self.generator.gauss_next = state
        else:
            self.generator.setstate(state)

    def seed(self, seed: int) -> None:
        self.generator.seed(seed)


class _Torch:
    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def get(self) -> Any:
        state = self.generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)

    def set(self, state: Any) -> None:
        torch = sys.modules["torch"]
        self.generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)


class _Bits:
    """The bit generator behind one of NumPy's."""

    def __init__(self, generator: Any, bits: Any) -> None:
        self.generator, self._bits = generator, bits

    def get(self) -> Any:
        state = self._bits.state
        inner = {key: np.asarray(part).tolist() for key, part in state["state"].items()}
        rest = {key: part.tolist() for key, part in state.items() if isinstance(part, np.ndarray)}
        return {**state, **rest, "state": inner}

    def set(self, state: Any) -> None:
        self._bits.state = state

    def seed(self, seed: int) -> None:
        self._bits.state = type(self._bits)(seed).state


class _Legacy:
    """A ``RandomState``, which also keeps the second of each pair of normal draws.

    Its own ``get_state`` takes as long as ten steps of a small env, so this copies its memory.
    """

    def __init__(self, generator: Any, bits: Any) -> None:
        self.generator, self._bits = generator, bits  # held, so that its memory lasts
        self._memory = (ctypes.c_char * _MERSENNE_BYTES).from_address(bits.ctypes.state_address)

    def get(self) -> Any:
        state = self._memory.raw, self._take_spare()
        self._put(*state)
        return state

    def set(self, state: Any) -> None:
        self._take_spare()
        self._put(*state)

    def _take_spare(self) -> float | None:
        """Leaves it with none. A draw that moves no memory was the spare."""
        words, drawn = self._memory.raw, self.generator.standard_normal()
        if self._memory.raw == words:
            return drawn
        self.generator.standard_normal()
        return None

    def _put(self, words: bytes, spare: float | None) -> None:
        if spare is not None:
            self.generator.set_state(("MT19937", _NO_KEY, 0, True, spare))
        self._memory.raw = words

    def seed(self, seed: int) -> None:
        self.generator.seed(seed % 2**32)


def _shared(generator: Any) -> _Shared:
    if isinstance(generator, np.random.Generator):
        return _Bits(generator, generator.bit_generator)
    if isinstance(generator, np.random.RandomState):
        bits = generator._bit_generator
        return (_Legacy if type(bits) is np.random.MT19937 else _Bits)(generator, bits)
    return _Python(generator) if isinstance(generator, random.Random) else _Torch(generator)


def reseed(generator: Any, seed: int) -> None:
    _shared(generator).seed(seed)


def _global_generators() -> Mapping[str, _Shared]:
    torch: Any = sys.modules.get("torch")
    is_loaded = hasattr(torch, "default_generator")
    of_torch = (torch.default_generator, *torch.cuda.default_generators) if is_loaded else ()
    return _named(np.random.mtrand._rand._bit_generator, *of_torch)


@functools.lru_cache(1)
def _named(_bits: Any, *of_torch: Any) -> Mapping[str, _Shared]:
    """Made anew if NumPy is given another bit generator, or PyTorch or its GPUs are loaded."""
    found = {"random": random._inst, "numpy.random": np.random.mtrand._rand}  # type: ignore[attr-defined]
    found |= {f"cuda:{k - 1}" if k else "torch": x for k, x in enumerate(of_torch)}
    return {name: _shared(generator) for name, generator in found.items()}


class Lender:
    """Learns which generators some code draws from, since lending them all would slow every step.

    It goes by what the user's code names, and by watching, which finds a library's draws too.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._users: dict[str, _Shared] = {}
        self.used: dict[str, _Shared] = {}
        self.drawn: set[str] = set()
        """Those that were seen to move."""

    def learn(self, reach: Reach) -> None:
        for name, variable in reach.variables.items():
            held = filter(is_generator, atoms(variable.value))
            self.add({f"{name}{number or ''}": x for number, x in enumerate(held)})
        for name, shared in _global_generators().items():
            if name in _NAMED_BY and any(map(_NAMED_BY[name].match, reach.borrowed)):
                self.used[name] = shared

    def add(self, generators: Mapping[str, Any]) -> None:
        """Generators of the user's, by name."""
        for name, generator in generators.items():
            if all(generator is not known.generator for known in self.everyone.values()):
                self._users[name] = self.used[name] = _shared(generator)

    @property
    def everyone(self) -> dict[str, _Shared]:
        return {**_global_generators(), **self._users}

    def stop_watching(self) -> None:
        self._calls = WATCHED

    def is_watching(self) -> bool:
        self._calls += 1
        return self._calls <= WATCHED or not self._calls % WATCHED


class Streams:
    """One borrower's states. Each begins from the latest seed when it is first needed."""

    def __init__(self, lender: Lender, seed: int = 0) -> None:
        self._lender = lender
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed = seed
        self._states: dict[str, Any] = {}

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        watch = self._lender.is_watching()
        if not (lent := self._lender.everyone if watch else self._lender.used):
            return function(*args, **kwargs)
        loans = self._borrow(lent, watch)
        try:
            return function(*args, **kwargs)
        finally:
            self._give_back(loans)

    @contextmanager
    def lent(self, watch: bool = False) -> Iterator[None]:
        """Borrow every generator. With ``watch``, those that move are lent from then on."""
        loans = self._borrow(self._lender.everyone, watch)
        try:
            yield
        finally:
            self._give_back(loans)

    def _borrow(self, lent: Mapping[str, _Shared], watch: bool) -> list[_Loan]:
        loans = []
        for name, shared in lent.items():
            theirs = shared.get()
            if (ours := self._states.get(name)) is None:
                shared.seed(derive(self._seed, "streams", name))
            else:
                shared.set(ours)
            loans.append((name, shared, theirs, (ours or shared.get()) if watch else None))
        return loans

    def _give_back(self, loans: list[_Loan]) -> None:
        for name, shared, theirs, watched in loans:
            self._states[name] = ours = shared.get()
            shared.set(theirs)
            if watched and ours != watched:
                self._lender.used[name] = shared
                self._lender.drawn.add(name)

    def state_dict(self) -> dict[str, Any]:
        used = ((name, x) for name, x in self._states.items() if name in self._lender.used)
        states = {name: x.portable() if type(x) is _Words else x for name, x in used}
        return {"seed": self._seed, "states": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._states = state["seed"], dict(state["states"])
        everyone = self._lender.everyone
        self._lender.used |= {name: everyone[name] for name in self._states if name in everyone}


class Unlent(Streams):
    """For an env that is known to draw from its own generator alone."""

    def __init__(self) -> None:
        super().__init__(Lender())

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


@contextmanager
def own_generators(*names: str | int, but: str = "") -> Iterator[None]:
    """Inside, the global generators, ``but`` for one, start from a seed derived from ``names``."""
    seed, loans = derive(0, *names), []
    for name, shared in _global_generators().items():
        if name != but:
            loans.append((shared, shared.get()))
            shared.seed(derive(seed, "streams", name))
    try:
        yield
    finally:
        for shared, theirs in loans:
            shared.set(theirs)
