"""Choosing a back end and a device, from the work ahead and never from a clock."""

import torch

from canter.core.errors import UsageError, notice, unknown
from canter.engine.native.libraries import missing_compiler

BACKENDS = ("eager", "traced", "inductor")
COMPILE_FROM = {"cpu": 2_000, "cuda": 12_000}
"""Small updates from which compiling pays on a cold cache. It saves under 1 ms on each."""
TRACE_FROM = 64
"""Small updates from which tracing pays: it takes as long as about 40 eager ones."""


def choose_backend(compile: bool | str, device: torch.device, updates: float | None = None) -> str:
    """The back end for ``compile``, where the work ahead is that of so many small ``updates``."""
    if isinstance(compile, bool):
        backend = "inductor" if compile else "eager"
    elif compile in BACKENDS:
        backend = compile
    elif compile != "auto":
        raise unknown("compile setting", compile, ("auto", "true", "false", *BACKENDS))
    elif updates is None:
        backend = "traced"
    elif updates >= COMPILE_FROM[device.type]:
        backend = "inductor"
    else:
        backend = "traced" if updates >= TRACE_FROM else "eager"
    if backend == "inductor" and device.type == "cpu" and (compiler := missing_compiler()):
        notice(
            f"no C++ compiler ({compiler}) is on the path, so updates run traced, which is slower. "
            "Install one, or name it in CXX."
        )
        return "traced"
    return backend


def check_device(name: str | torch.device) -> torch.device:
    kind, _, index = str(name).lower().partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise unknown("device", str(name), ("auto", "cpu", "cuda", "cuda:0"))
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise UsageError(
            f"device {str(name)!r} is not there: PyTorch sees {count} GPUs. Use 'cpu'."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
