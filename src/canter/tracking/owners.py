"""Which process does a piece of work, said so that another can later tell whether it lives."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import psutil

Life = Literal["alive", "suspended", "gone", "unknown"]
_SLACK = 2.0
"""Seconds by which two readings of when a process began may differ."""


def this_process() -> dict[str, Any]:
    """As JSON values. When it began tells it from a later one that is given its id."""
    began = psutil.Process().create_time()
    return {**_place(), "pid": os.getpid(), "began": began, "uptime": began - psutil.boot_time()}


def life_of(owner: Mapping[str, Any]) -> Life:
    """``unknown`` for a process on another host or in another container. It sends no signal."""
    if any(owner.get(key) != value for key, value in _place().items()):
        return "unknown"
    try:
        process = psutil.Process(owner["pid"])
        began, state = process.create_time(), process.status()
        # Setting the clock moves the first of these on Linux, and the second elsewhere.
        gaps = began - owner["began"], began - psutil.boot_time() - owner["uptime"]
    except psutil.NoSuchProcess:
        return "gone"
    except (psutil.Error, KeyError, TypeError, ValueError, OverflowError):
        return "unknown"
    if state == psutil.STATUS_ZOMBIE or min(map(abs, gaps)) > _SLACK:
        return "gone"
    return "suspended" if state == psutil.STATUS_STOPPED else "alive"


def _place() -> dict[str, str]:
    """Containers may share a host's name, and yet number their processes apart."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return {"host": socket.gethostname(), "namespace": namespace}
