"""The signals that ask a run to checkpoint and stop.

Terminals and schedulers send them to every process of a job. The main one decides what follows.
"""

import signal

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
STOP_SIGNALS = {getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
