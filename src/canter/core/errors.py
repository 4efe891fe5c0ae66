"""What Canter raises, and how it words a refusal or a notice."""

import difflib
import importlib
import logging
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from canter.core.habits import advice, attribute_advice

MAX_NOTICES = 100
_OURS = ("canter", "torch", "contextlib")
_KEPT: ContextVar[list[str] | None] = ContextVar("notices", default=None)
_ONLY = {
    "burn_in": "off-policy and offline algorithms, such as DQN and SAC",
    **dict.fromkeys(
        ("hindsight", "prioritized", "random_shift"), "off-policy algorithms, such as DQN and SAC"
    ),
    "atoms": "Rainbow, SAC, XQC, CrossQ and TD3",
    "munchausen": "DQN, Rainbow, QRDQN and IQN",
}


class CanterError(Exception):
    """A failure whose message names the cause and the remedy."""


class UsageError(CanterError, ValueError):
    """A name, option or combination that cannot work, found before any training."""


class ForeignAttributeError(UsageError, AttributeError):
    """Another library's method was asked for. To ``hasattr``, it is simply missing."""


class EnvError(CanterError, RuntimeError):
    """An environment raised, died, hung or returned something unusable."""


class StorageError(CanterError):
    """A file is missing, damaged, foreign or too new, or could not be written."""


class DivergedError(CanterError, ArithmeticError):
    """A loss, gradient or other training quantity is no longer finite."""


def notice(message: str) -> None:
    """Say one line on the ``canter`` logger, which prints to standard error by default."""
    kept = _KEPT.get()
    if kept is not None and message not in kept and len(kept) < MAX_NOTICES:
        kept.append(message)
    logging.getLogger("canter").warning("canter: %s", message)


@contextmanager
def keeping_notices() -> Iterator[list[str]]:
    """A list that fills with the notices given meanwhile. Within another, it is that one's."""
    outer = _KEPT.get()
    kept = [] if outer is None else outer
    _KEPT.set(kept)
    try:
        yield kept
    finally:
        _KEPT.set(outer)


def first_line(error: BaseException) -> str:
    """Another library's exception, cut down to fit into a one-line message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


def place_of(error: BaseException) -> str:
    """Where it was raised: in the user's code, if any was running."""
    frames = [*traceback.walk_tb(error.__traceback__)]
    own = [x for x in frames if str(x[0].f_globals.get("__name__")).partition(".")[0] not in _OURS]
    frame, line = (own or frames)[-1]
    return f"(in {frame.f_code.co_name}, {os.path.basename(frame.f_code.co_filename)}:{line})"


def in_words(error: BaseException) -> str:
    """Canter's own errors explain themselves, and any other needs its type and its place."""
    is_ours = isinstance(error, CanterError)
    return str(error) if is_ours else f"{first_line(error)} {place_of(error)}"


def unknown(what: str, name: object, choices: Iterable[str]) -> UsageError:
    """The error for a mistyped name, with the nearest valid one."""
    by_folded = {choice.lower(): choice for choice in choices}
    message = f"unknown {what} {name!r}."
    if owners := _ONLY.get(str(name).lstrip("-").replace("-", "_")):
        return UsageError(f"{message} It is an option of {owners}.")
    by_name = {x.lstrip("-").replace("-", "_"): choice for x, choice in by_folded.items()}
    if advised := advice(what, str(name), by_name):
        ours, form = advised
        meant = f" Did you mean {by_name[ours]!r}?" if ours else ""
        return UsageError(f"{message}{meant} {form}")
    few = len(by_folded) <= 12
    near = difflib.get_close_matches(str(name).lower(), by_folded, 1, 0.4 if few else 0.6)
    if near:
        message += f" Did you mean {by_folded[near[0]]!r}?"
    if few and by_folded:
        message += f" Choose from: {', '.join(by_folded.values())}."
    elif not near:
        message += " Nothing has a similar name."
    return UsageError(message)


def refuse_habit(owner: str, attribute: str) -> None:
    """For an attribute that is missing: if it is another library's, say what Canter has for it."""
    if remark := attribute_advice(attribute):
        raise ForeignAttributeError(f"{owner} has no {attribute}. {remark}") from None


def missing_attribute(self: object, name: str) -> Any:
    """A ``__getattr__`` that adds nothing but ``refuse_habit``."""
    refuse_habit(type(self).__name__, name)
    return object.__getattribute__(self, name)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs {module}, which could not be imported ({error}). Install Canter's "
            f"{extra!r} extra: pip install '.[{extra}]' in Canter's folder."
        ) from error
