"""The signals that ask a run to checkpoint and stop.

Terminals and schedulers send them to every process of a job. The main one decides what follows.
"""

import signal

STOP_SIGNALS = {getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, x)}
