"""Cheaper arithmetic for the networks inside an update. Weights and losses stay float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor

Precision = Literal["float32", "tf32", "bf16"]
_bf16_on: ContextVar[str | None] = ContextVar("bf16_on", default=None)


@contextmanager
def using_precision(precision: str, device: torch.device) -> Iterator[None]:
    """Around an update, and around its capture, since a CUDA graph keeps the kernels it saw."""
    token = _bf16_on.set(device.type if precision == "bf16" else None)
    backends: Any = torch.backends
    kinds = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [(kind, kind.fp32_precision) for kind in kinds if device.type == "cuda"]
    for kind, _ in before:
        kind.fp32_precision = "ieee" if precision == "float32" else "tf32"
    try:
        yield
    finally:
        _bf16_on.reset(token)
        for kind, setting in before:
            kind.fp32_precision = setting


def reduced(network: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """``network(*inputs)`` as float32, computed in bfloat16 if the update that is running is."""
    if torch.compiler.is_compiling() or (device := _bf16_on.get()) is None:
        return network(*inputs)
    # Autocast's cache would keep the weights from before an optimiser's step.
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        return network(*inputs).float()
