"""The signals that ask a run to checkpoint and stop.

Terminals and schedulers send them to every process of a job. The main one decides what follows.
"""

import signal
from collections.abc import Iterable

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")
STOP_SIGNALS = {getattr(signal, name) for name in _NAMES if hasattr(signal, name)}


def mask_signals(how: str, numbers: Iterable[int]) -> Iterable[int]:
    """``signal.pthread_sigmask``, with ``how`` by name. On Windows it does nothing."""
    if hasattr(signal, "pthread_sigmask"):
        return signal.pthread_sigmask(getattr(signal, how), numbers)
    return ()
