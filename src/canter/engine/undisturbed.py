"""Stretches of a run in which nothing can change what a graph has frozen.

Before each call a step checks its guards, its modules' modes and its tensors' addresses, which
takes as long as a small update itself. Where only Canter's code has had the learner since the last
call, there is nothing to find.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_stretch: ContextVar[object | None] = ContextVar("stretch", default=None)
current_stretch = _stretch.get


@contextmanager
def undisturbed() -> Iterator[None]:
    """Inside, no callback runs. A step with no code of the user's is checked at its first call."""
    token = _stretch.set(object())
    try:
        yield
    finally:
        _stretch.reset(token)
