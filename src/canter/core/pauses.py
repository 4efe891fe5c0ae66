"""Tell whoever shows a run's progress that it waits for the compiler."""

from typing import Protocol
from weakref import WeakSet


class Listener(Protocol):
    def on_compiling(self) -> None: ...

    def on_prepared(self) -> None:
        """A step is ready. The time that this took says nothing of the run's speed."""


LISTENERS: WeakSet[Listener] = WeakSet()
